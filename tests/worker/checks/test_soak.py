from unittest.mock import Mock

import pynvml
import pytest
import torch

from runner.core.contract import Failure
from runner.testing import faulty, run_check
from runner.worker.backends import Memory, open_backend
from runner.worker.checks.shared import pacing
from runner.worker.checks.soak import load
from runner.worker.checks.soak.patterns import MemoryPatterns
from tests.machine.fake_sensors import UUID, Card
from tests.worker.checks.shared.mishaps import FaultyCall, described_as, does_nothing, lowest_bit_flips, small  # noqa: F401

FEWEST_PRODUCTS = 30  # The shortest soak has this many: the first results, sizing, and two rounds with their bursts.
LOST = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)


def soak(duration="0.000001s", **entry):
    return run_check("soak", duration=duration, machine={}, **entry)


def with_card(monkeypatch, **answers):
    described_as(monkeypatch, uuid=UUID)
    Card(monkeypatch, **answers)


def test_it_lasts_its_duration_and_reports_how_it_went():
    values = soak(0.1, dtype="fp32")
    assert values["seconds"] >= 0.1
    assert values["tflops"] == pytest.approx(2 * 64 * 256 * 64 * values["products"] / values["seconds"] / 1e12)
    assert values["ratio"] == pytest.approx(values["tflops"] / values["bare_tflops"])
    assert values["samples"][-1].keys() == {"seconds", "tflops"}
    assert 2**19 < values["memory_tested"] <= 2**20
    assert "max_temperature" not in values and not values["warnings"]


def test_the_duration_is_added_to_the_default_timeout(project):
    (case,) = project.plan("checks: [{check: soak, duration: 2h}]").cases
    assert case.entry.timeout > 7200


def test_one_flipped_bit_fails_it_whichever_product_it_is_in():
    counter = FaultyCall("mm", None, at=0)
    soak(during=counter, dtype="fp32")
    assert counter.calls == FEWEST_PRODUCTS
    for at in range(1, FEWEST_PRODUCTS + 1):
        with pytest.raises(Failure, match=r"differ from the first result.* 1 of 64 rows \(32\)"):
            soak(during=FaultyCall("mm", lowest_bit_flips, at), dtype="fp32")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_one_flipped_bit_fails_it_in_half_precision(dtype):
    with pytest.raises(Failure, match="at least 1 of products 5 to 8 differ"):
        soak(during=FaultyCall("mm", lowest_bit_flips, 8), dtype=dtype)


def test_a_product_that_does_nothing_cannot_pass_on_what_was_there():
    for at in range(1, FEWEST_PRODUCTS + 1):
        with pytest.raises(Failure, match=r"the first product is wrong|differ from the first result"):
            soak(during=FaultyCall("mm", does_nothing, at), dtype="fp32")


def test_a_product_that_is_wrong_every_time_is_found_by_the_cpu():
    def one_element(op, args, kwargs):
        op(*args, **kwargs)[63, 40] += 0.1
        return kwargs["out"]

    with pytest.raises(Failure, match=r"(?s)the first product is wrong.*worst at \[63, 40\]"):
        soak(during=FaultyCall("mm", one_element, lasting=True), dtype="fp32")


def test_a_comparison_that_sees_no_difference_fails():
    with pytest.raises(Failure, match="the comparison on the device is wrong"):
        soak(during=faulty("eq", torch.ones_like))


def test_a_count_that_does_not_move_fails():
    with pytest.raises(Failure, match="differ from the first result"):
        soak(during=FaultyCall("add_", does_nothing, lasting=True))


@pytest.mark.parametrize(("instead", "message"), [(lowest_bit_flips, "in 1 of .* bits 0x00000001"), (does_nothing, "")])
def test_a_memory_pattern_that_changes_fails_it(instead, message):
    with pytest.raises(Failure, match=f"the memory pattern changed {message}"):
        soak(during=FaultyCall("bitwise_xor", instead, at=5))


@pytest.mark.parametrize("stuck", [0, 1])
def test_a_bit_that_is_stuck_either_way_is_found(stuck):
    patterns = MemoryPatterns(open_backend("cpu"), 2**16, seed=0)
    with pytest.raises(Failure, match="block 4 of 13; first at byte 28, bits 0x00000010"):
        for inverted in (False, True):
            with patterns.held(inverted):
                patterns._blocks[3][7] = patterns._blocks[3][7] & ~16 | 16 * stuck


def test_two_blocks_at_one_address_are_found():
    patterns = MemoryPatterns(open_backend("cpu"), 2**16, seed=0)
    patterns._blocks[9] = patterns._blocks[2]
    with pytest.raises(Failure, match="block 3 of 13"), patterns.held(False):
        pass


def test_host_memory_is_never_filled_but_a_devices_own_is(monkeypatch):
    backend = open_backend("cpu")
    monkeypatch.setattr(backend, "memory", lambda: Memory(2**40, 2**39))
    assert pacing.memory_budget(backend, 0.95) == pacing.MAX_HOST_BYTES
    monkeypatch.setattr(backend, "memory", lambda: Memory(2**40, 2**20))
    assert pacing.memory_budget(backend, 0.95) == 2**17
    monkeypatch.setattr(backend, "host_memory", False)
    assert pacing.memory_budget(backend, 0.5) == 2**19


def test_a_long_soak_keeps_few_samples(monkeypatch):
    monkeypatch.setattr(load, "ROUND_SECONDS", 0)
    monkeypatch.setattr(load, "MAX_SAMPLES", 3)
    values = soak(0.1)
    assert 1 < len(values["samples"]) <= 3
    assert values["samples"][-1]["seconds"] == pytest.approx(values["seconds"], abs=1e-3)


def test_sensors_are_sampled_and_old_ecc_errors_and_a_power_cap_are_no_alarm(monkeypatch):
    cap = pynvml.nvmlClocksThrottleReasonSwPowerCap
    with_card(
        monkeypatch,
        clock=[345, 1400, 1600],
        temperature=[30, 70, 65],
        milliwatts=690_000,
        reasons=cap,
        corrected=7,
        uncorrected=2,
    )
    values = soak()
    assert values["samples"][0].items() >= {"clock": 1400, "temperature": 70, "power": 690}.items()
    assert (values["min_clock"], values["max_temperature"], values["throttles"]) == (1400, 70, ["power cap"])
    assert (values["ecc_corrected"], values["ecc_uncorrected"], values["warnings"]) == (0, 0, [])


def test_heat_and_corrected_errors_are_warnings(monkeypatch):
    with_card(monkeypatch, reasons=[0, pynvml.nvmlClocksThrottleReasonHwThermalSlowdown, 0], corrected=[1, 4])
    assert soak()["warnings"] == [
        "ECC corrected 3 memory errors during the soak",
        "the clocks were slowed by hardware thermal slowdown",
    ]


@pytest.mark.parametrize(
    "counts",
    [[0, 1], [0, 0, 0, 1], [LOST, 4, 5], [0, LOST, LOST, 1], [3, 1]],
    ids=["under load", "as memory is read back", "after a failed start", "after failed readings", "after a reset"],
)
def test_an_uncorrected_ecc_error_fails_it(monkeypatch, counts):
    with_card(monkeypatch, uncorrected=counts)
    with pytest.raises(Failure, match="1 uncorrected ECC error during"):
        soak()


@pytest.mark.parametrize(
    ("counts", "warned"),
    [
        ([LOST], 1),
        ([LOST, 0], 1),
        ([0, LOST], 1),
        ([0, pynvml.NVMLError(3)], 1),
        ([0, LOST, 0], 0),
        ([pynvml.NVMLError(3)], 0),
    ],
    ids=["always", "at first", "at last", "no longer supported", "in between", "a card without ECC"],
)
def test_an_nvml_error_that_leaves_ecc_errors_uncounted_is_a_warning(monkeypatch, counts, warned):
    with_card(monkeypatch, uncorrected=counts)
    assert ["ECC errors were not counted" in warning for warning in soak()["warnings"]] == [True] * warned


def test_an_nvml_that_does_not_start_is_a_warning(monkeypatch):
    with_card(monkeypatch)
    monkeypatch.setattr(pynvml, "nvmlInit", Mock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)))
    assert "NVML answered: Unknown Error" in soak()["warnings"][0]


@pytest.mark.xla
def test_xla_computes_and_compares_every_product():
    from torch_xla.debug import metrics

    before = (metrics.metric_data("ExecuteTime") or [0])[0]
    values = soak(0.3, target="xla")
    assert metrics.metric_data("ExecuteTime")[0] - before >= 2 * values["products"]


@pytest.mark.xla
def test_one_flipped_bit_fails_it_on_xla(monkeypatch):
    healthy, calls = torch.mm, []

    def mm(left, right, out):
        healthy(left, right, out=out)
        calls.append(None)
        if len(calls) == 20:
            out.copy_(lowest_bit_flips(out.cpu, (), {}))

    monkeypatch.setattr(torch, "mm", mm)
    with pytest.raises(Failure, match="differ from the first result"):
        soak(target="xla", dtype="fp32")


@pytest.mark.cuda
@pytest.mark.real_hardware("it reads the temperature through NVML")
def test_a_gpu_is_loaded_and_its_sensors_are_read(project):
    values = project.run("checks: [{check: soak, duration: 3s, targets: cuda}]").cases["soak[cuda]"]["values"]
    assert values["products"] > 20 and values["memory_tested"] > 2**30
    assert torch.version.hip or values["max_temperature"] > 0


@pytest.mark.mps
def test_a_mac_is_loaded():
    assert soak(1, target="mps")["products"] > 0
