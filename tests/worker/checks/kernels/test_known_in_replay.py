"""A saved workload's replay, and a model, meet the same bounded table of known faults as the sweep."""

import json
from unittest import mock

import pytest
import torch

from runner import Failure
from runner.core.trusted import is_trusted
from runner.testing import run_check
from runner.worker.backends.cpu import Cpu
from runner.worker.pytorch.modes import Ops
from tests.worker.models import zoo


@pytest.fixture(autouse=True)
def recorded_version(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0"))


def pool_times(factor):
    def run(op, args, kwargs):
        if op is not torch.ops.aten._adaptive_avg_pool3d.default or is_trusted():
            return op(*args, **kwargs)
        return (op(args[0].float(), *args[1:]) * factor).to(args[0].dtype)

    return Ops(run)


def replayed(tmp_path, side, factor, **options):
    volume = {"dtype": "bfloat16", "shape": [2, 4, side, side, side], "values": {"mean": 1, "std": 0.1}}
    call = {"op": "aten._adaptive_avg_pool3d.default", "arguments": {"self": volume, "output_size": [2, 2, 2]}}
    (path := tmp_path / "workload.json").write_text(json.dumps({"format": 1, "kind": "workload", "calls": [call]}))
    return run_check("kernels", workload=str(path), during=pool_times(factor), **options)


def test_an_error_of_the_recorded_size_is_a_warning(tmp_path):
    values = replayed(tmp_path, 32, 0.2)
    assert values["known_faults"] == ["cpu-adaptive-pool-sum"]
    assert "known fault cpu-adaptive-pool-sum" in values["warnings"][0]
    with pytest.raises(Failure, match="known fault cpu-adaptive-pool-sum"):
        replayed(tmp_path, 32, 0.2, known_faults="fail")


@pytest.mark.parametrize(("side", "factor"), [(32, -100), (32, float("nan")), (4, 0.2), (8, 0.2)])
def test_a_larger_error_than_such_a_call_can_have_fails(tmp_path, side, factor):
    with pytest.raises(Failure) as failure:
        replayed(tmp_path, side, factor)
    assert "known fault" not in str(failure.value)


def test_other_hardware_is_not_excused(tmp_path):
    with mock.patch.object(Cpu, "family", "acme"), pytest.raises(Failure):
        replayed(tmp_path, 32, 0.2)


@pytest.mark.parametrize(("factor", "known"), [(0.2, True), (-100, False)])
def test_a_model_fails_either_way_and_is_told_of_a_fault_that_explains_its_error(factor, known):
    model = zoo.own("torch.nn:AdaptiveAvgPool3d", args=[2], inputs=[{"shape": [2, 4, 32, 32, 32]}])
    with pytest.raises(Failure) as failure:
        run_check("forward", dtype="bf16", during=pool_times(factor), **model)
    assert ("known fault cpu-adaptive-pool-sum" in str(failure.value)) == known
