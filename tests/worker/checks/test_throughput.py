import itertools
from types import SimpleNamespace

import pytest
import torch

from runner.core.contract import Failure, Skip
from runner.testing import run_check
from runner.worker.backends import open_backend
from runner.worker.checks.shared import pacing, products
from runner.worker.checks.throughput import streams
from runner.worker.pytorch.dtypes import PRECISIONS
from tests.worker.checks.shared.mishaps import FaultyCall, described_as, does_nothing, lowest_bit_flips, small  # noqa: F401


def throughput(**entry):
    return run_check("throughput", duration="0.000001s", machine={}, **entry)


def each_timing_takes(monkeypatch, seconds):
    monkeypatch.setattr(pacing, "time", SimpleNamespace(perf_counter=itertools.count(0, seconds).__next__))


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_rates_are_the_work_over_the_time(monkeypatch, dtype):
    each_timing_takes(monkeypatch, 0.5)
    values = throughput(dtype=dtype)
    assert values["tflops"] == pytest.approx(products.BURST * 2 * 64 * 256 * 64 / 0.5 / 1e12)
    assert values["bandwidth"] == pytest.approx(streams.PASSES * 2 * 2**18 / 0.5 / 1e9)
    assert values["error"] < values["limit"]
    assert not values.keys() & {"to_device", "to_host", "tflops_share"}


def test_the_clock_starts_on_an_idle_device_and_stops_when_it_is_idle_again(monkeypatch):
    events = []
    monkeypatch.setattr(pacing, "time", SimpleNamespace(perf_counter=lambda: events.append("clock") or 0))
    pacing.timed(SimpleNamespace(synchronize=lambda: events.append("wait")), lambda: events.append("work"))
    assert events == ["wait", "clock", "work", "wait", "clock"]


@pytest.mark.parametrize(("seconds", "room", "size"), [(1, 2**30, 64), (1e-6, 2**30, 256), (1e-6, 2**21, 128)])
def test_products_grow_until_they_take_long_enough_or_memory_ends(monkeypatch, seconds, room, size):
    each_timing_takes(monkeypatch, seconds)
    monkeypatch.setattr(products, "MAX_SIZE", 256)
    monkeypatch.setattr(pacing, "MAX_HOST_BYTES", room)
    assert products.sized_for(open_backend("cpu"), PRECISIONS["fp32"], 0).shape == (size, 4 * size, size)


def test_a_known_card_gets_its_share_of_the_peak_and_a_slow_one_a_warning(monkeypatch):
    described_as(monkeypatch, name="NVIDIA H100 80GB HBM3", memory=81079 * 2**20)
    each_timing_takes(monkeypatch, 0.5)
    values = throughput(dtype="fp32")
    assert values["tflops_share"] == pytest.approx(values["tflops"] / 67)
    assert values["bandwidth_share"] == pytest.approx(values["bandwidth"] / 3350)
    assert "of this device's peak, 67 TFLOP/s" in values["warnings"][0]
    each_timing_takes(monkeypatch, 2e-7)
    assert not throughput(dtype="fp32")["warnings"]


def test_tf32_does_not_apply_to_a_device_without_it():
    with pytest.raises(Skip, match="has no TF32"):
        throughput(dtype="tf32")


def test_tf32_cannot_pass_for_fp32():
    def rounding(op, args, kwargs):
        return op(*(operand.half().float() for operand in args), **kwargs)

    with pytest.raises(Failure, match="the first product is wrong"):
        throughput(dtype="fp32", during=FaultyCall("mm", rounding, lasting=True))


@pytest.mark.parametrize("instead", [lowest_bit_flips, does_nothing])
def test_a_timed_product_is_verified(instead):
    with pytest.raises(Failure, match="differ from the first result"):
        throughput(during=FaultyCall("mm", instead, at=20))


@pytest.mark.parametrize("instead", [lowest_bit_flips, does_nothing])
def test_a_pass_through_memory_is_verified(instead):
    with pytest.raises(Failure, match="through the memory of cpu came back changed"), FaultyCall("add", instead, at=6):
        streams.memory_bandwidth(open_backend("cpu"), 0)


@pytest.mark.parametrize("instead", [lowest_bit_flips, does_nothing])
@pytest.mark.parametrize("at", [3, 4], ids=["to the device", "to the host"])
def test_a_copy_is_verified(instead, at):
    with pytest.raises(Failure, match="to cpu and back came back changed"), FaultyCall("copy_", instead, at):
        streams.transfer_rates(open_backend("cpu"), 0)


@pytest.mark.slow
def test_a_speed_floor_is_an_expectation(project):
    done = project.run("""
        targets: cpu
        checks:
          - {check: throughput, duration: 0.1s, expect: {tflops: "> 0", bandwidth: "> 0"}}
          - {check: throughput, name: floor, dtype: fp32, duration: 0.1s, expect: {tflops: ">= 600"}}
    """)
    assert done.outcomes == {"throughput[cpu]": "passed", "floor[cpu,fp32]": "failed"}


@pytest.mark.parametrize("target", [pytest.param(t, marks=getattr(pytest.mark, t)) for t in ("xla", "cuda", "mps")])
def test_a_device_of_its_own_has_transfer_rates(target):
    values = throughput(target=target)
    assert min(values["to_device"], values["to_host"]) > 0


@pytest.mark.cuda
@pytest.mark.real_hardware("its products take gigabytes of device memory, and would take a CPU many minutes")
def test_the_largest_product_is_within_its_limit_in_every_precision():
    backend = open_backend("cuda")
    for name in filter(backend.native, PRECISIONS):
        with backend.float32(fast=name == "tf32"):
            large = products.VerifiedProducts(backend, PRECISIONS[name], 8192, 0)
            large.time_burst()
        assert large.count == products.BURST
        del large
        torch.cuda.empty_cache()
