from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

from runner.core.contract import Failure
from runner.testing import run_check
from runner.worker.backends import open_backend
from runner.worker.backends.cpu import Cpu
from runner.worker.checks.transfer.copies import Copier

SMALL = {"size": "64 kB"}
DEVICES = [torch.device("cpu", index) for index in range(3)]


@contextmanager
def bus(change=lambda route, copy, source: copy):
    """Three devices in host memory. `change` sees each copy to one, with its source's and destination's indices."""
    honest, routes = torch.Tensor.to, []

    def to(tensor, device, **options):
        copy = honest(tensor, device, **options)
        route = getattr(tensor, "home", None), torch.device(device).index, options.get("non_blocking", False)
        routes.append(route)
        copy = change(route, copy, tensor)
        copy.home = route[1]
        return copy

    with mock.patch.object(Cpu, "devices", lambda _: DEVICES), mock.patch.object(torch.Tensor, "to", to):
        yield routes


def flipped(copy):
    copy[100] ^= 1 << 7
    return copy


def test_the_cpu_passes_with_no_pairs():
    values = run_check("transfer", **SMALL)
    assert (values["devices"], values["pairs"], values["pinned"]) == (1, 0, False)
    assert values["to_device"] > 0 and values["to_host"] > 0


def test_every_ordered_pair_gets_fresh_data():
    seen = {}

    def note(route, copy, source):
        if None not in route[:2]:
            seen[route[:2]] = tuple(copy[:4].tolist())
        return copy

    assert run_check("transfer", during=bus(note), **SMALL)["pairs"] == 6
    assert seen.keys() == {(a, b) for a in range(3) for b in range(3) if a != b}
    assert len(set(seen.values())) == 6


@pytest.mark.parametrize(
    ("bad", "said"),
    [
        ((None, 1, False), r"host to cpu:1 and back arrived changed: 1 of 16,000 words differ; the first, at byte 400"),
        ((2, None, False), r"host to cpu:2 and back arrived"),
        ((None, 2, True), r"host to cpu:2 and back without blocking"),
        ((2, 0, False), r"1 of 6 copies between devices failed\na copy from cpu:2 to cpu:0 arrived"),
    ],
)
def test_one_flipped_bit_fails_and_names_the_route(bad, said):
    with pytest.raises(Failure, match=said):
        run_check("transfer", during=bus(lambda route, copy, _: flipped(copy) if route == bad else copy), **SMALL)


def test_a_copy_that_reads_its_source_after_that_was_reused_fails():
    block = torch.empty(16000, dtype=torch.int32)  # an allocator that hands out a freed block again at once
    late = bus(lambda route, copy, source: source if route[2] else copy)
    reusing = mock.patch.object(Copier, "_staging", lambda _, count: block[:count])
    with reusing, pytest.raises(Failure, match=r"without blocking.*is 0xffffffff"):
        run_check("transfer", during=late, **SMALL)


@pytest.mark.parametrize("damaged", [False, True])
def test_where_torch_is_known_to_read_a_source_late_only_that_is_excused(monkeypatch, damaged):
    block, staging = torch.empty(16000, dtype=torch.int32), Copier._staging
    calls = iter(range(1000))
    monkeypatch.setattr(Cpu, "reads_source_late", True)
    monkeypatch.setattr(
        Copier, "_staging", lambda own, count: block[:count] if next(calls) < 12 else staging(own, count)
    )
    late = bus(lambda route, copy, source: (flipped(copy) if damaged else source) if route[2] else copy)
    with pytest.raises(Failure, match="without blocking") if damaged else nullcontext():
        assert "known fault" in run_check("transfer", during=late, **SMALL)["warnings"][0]


def test_the_ranks_of_a_host_divide_the_pairs(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with bus() as routes:
        assert run_check("transfer", **SMALL)["pairs"] == 2
    assert {route[:2] for route in routes if None not in route[:2]} == {(1, 0), (1, 2)}


@pytest.mark.xla
def test_xlas_four_devices_make_twelve_pairs():
    assert run_check("transfer", target="xla", **SMALL)["pairs"] == 12


@pytest.mark.xla
def test_a_copy_between_xla_devices_really_reaches_the_second():
    backend = open_backend("xla")
    metrics = backend.xla.debug.metrics
    before = metrics.metric_data("OutboundData")[1]
    Copier(backend, 64000, seed=0).check_between(*backend.devices()[1:3])
    assert metrics.metric_data("OutboundData")[1] - before >= 2 * 64000


@pytest.mark.cuda
def test_gpus_pass_with_pinned_memory():
    values, count = run_check("transfer", target="cuda"), torch.cuda.device_count()
    assert (values["pinned"], values["pairs"]) == (True, count * (count - 1))


@pytest.mark.mps
def test_apple_silicon_passes(project):
    case = project.run("checks: [transfer]", "--target", "mps").cases["transfer[mps]"]
    assert case["outcome"] == "passed"
