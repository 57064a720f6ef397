import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

from runner.core.contract import Failure
from runner.testing import run_check
from runner.worker.backends import Memory
from runner.worker.backends.cpu import Cpu
from runner.worker.checks.shared import exhaustion
from tests.worker.checks.train.trainees import TOKENS, described

MIB = 2**20


def machine(**figures):
    return mock.patch.object(Cpu, "memory", lambda self: replace(Memory(2**33, 2**32), **figures))


def test_the_estimate_is_sixteen_bytes_a_parameter_and_two_more_when_mixed():
    values = run_check("memory", model="mlp")
    assert (values["weights"], values["gradients"], values["moments"]) == (4 * 1236, 4 * 1236, 8 * 1236)
    assert (values["estimate_fp32"], values["estimate_mixed"]) == (16 * 1236, 18 * 1236)
    assert values["estimate_fp32"] <= values["used"] < values["estimate_fp32"] + 100  # Adam also counts its steps
    assert values["used"] < values["peak"] < values["free"] <= values["limit"]
    assert "memory" in values["refusal"]


@pytest.mark.slow
def test_frozen_weights_have_no_gradient_and_tied_ones_count_once():
    adapter = run_check("memory", **described("Adapter"))
    assert (adapter["weights"], adapter["gradients"]) == (4 * (72 + 40), 4 * 40)
    assert run_check("memory", **described("Tied", TOKENS))["estimate_fp32"] == 16 * 128


def test_parameters_that_get_no_gradient_are_no_false_alarm():
    values = run_check("memory", **described("SpareHead"))
    assert values["used"] < values["estimate_fp32"]


def test_the_peak_includes_activations_that_are_freed_again():
    values = run_check("memory", **described("Greedy", args=[MIB]))
    assert 8 * MIB <= values["peak"] < 13 * MIB  # the ones and their product, or the ones and their gradients
    assert values["used"] < 100


@pytest.mark.slow
def test_mixed_precision_lowers_the_peak_of_a_model_that_is_mostly_activations():
    model = described("torch.nn:Linear", [{"shape": [512, 4]}], args=[4, 64])
    assert run_check("memory", **model, dtype="mixed")["peak"] < run_check("memory", **model)["peak"]


def test_a_model_too_large_for_the_host_fails_before_anything_is_allocated():
    with (
        mock.patch("runner.worker.checks.memory.measure_training", side_effect=AssertionError),
        pytest.raises(Failure, match=r"too large to train: .* take 19\.31 KiB in fp32, and cpu has 20 KiB free"),
    ):
        run_check("memory", model="mlp", during=machine(free=20 * 1024))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux overcommits")
def test_activations_beyond_the_free_memory_are_refused_rather_than_touched():
    with pytest.raises(Failure, match="a training step of model 'own' ran out of memory"):
        run_check("memory", **described("Greedy", args=[256 * MIB]), during=machine(free=500 * MIB))
    assert torch.empty(256 * MIB).numel()  # the cap is lifted again


def test_another_error_of_the_model_is_not_called_a_shortage():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        run_check("memory", **described("torch.nn:Linear", args=[3, 3]))


@pytest.mark.parametrize(("used", "peak"), [(0, 0), (30000, 20000), (30000, 2**34)])
def test_an_allocator_whose_figures_are_impossible_fails(used, peak):
    with pytest.raises(Failure, match="are impossible: it holds 19,776 bytes"):
        run_check("memory", model="mlp", during=machine(used=used, peak=peak))


def test_an_allocators_own_figures_are_preferred():
    values = run_check("memory", model="mlp", during=machine(used=30000, peak=40000))
    assert (values["meter"], values["used"], values["peak"]) == ("allocator", 30000, 40000)


def test_an_impossible_allocation_that_succeeds_fails():
    with pytest.raises(Failure, match="an allocation of 4 KiB on cpu succeeded"):
        run_check("memory", model="mlp", during=mock.patch.object(exhaustion, "IMPOSSIBLE_HOST_BYTES", 4096))


def test_a_refusal_that_does_not_speak_of_memory_fails():
    obscure = mock.patch.object(exhaustion, "_allocate", side_effect=RuntimeError("unknown error"))
    with pytest.raises(Failure, match="does not speak of memory: RuntimeError: unknown error"):
        run_check("memory", model="mlp", during=obscure)


def test_a_device_that_is_unusable_after_the_refusal_fails():
    lost = mock.patch.object(Cpu, "probe", side_effect=RuntimeError("device lost"))
    with pytest.raises(Failure, match="left the device unusable: device lost"):
        run_check("memory", model="mlp", during=lost)


@pytest.mark.xla
def test_xla_on_the_cpu_claims_no_peak():
    values = run_check("memory", model="mlp", target="xla")
    assert (values["meter"], values["peak"]) == ("none", None)
    assert "Out of memory" in values["refusal"]


@pytest.mark.parametrize(
    ("target", "meter"),
    [
        pytest.param("cuda", "allocator", marks=pytest.mark.cuda),
        pytest.param("tpu", "allocator", marks=pytest.mark.tpu),
        pytest.param("mps", "tensors", marks=pytest.mark.mps),
    ],
)
def test_an_accelerator_measures_at_least_the_estimate(target, meter):
    values = run_check("memory", target=target)
    assert values["meter"] == meter
    assert values["estimate_fp32"] <= values["peak"] <= values["limit"]
