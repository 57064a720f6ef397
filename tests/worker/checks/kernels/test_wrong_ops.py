"""A sample that fails in the sweep goes to the op checker, which names the ATen op and says whose fault it is."""

import itertools
from contextlib import nullcontext

import pytest
import torch

from runner.core.contract import Context, Failure
from runner.machine.diagnose import diagnose_op
from runner.testing import faulty
from runner.worker.backends import open_backend
from runner.worker.checks import kernels
from runner.worker.checks.kernels.table import Op, Sample
from runner.worker.faults.replacing import replacing
from tests.worker.checks.kernels.planted import offset, ops_named, scale, spoiling

EXP = Op("exp", torch.exp, [Sample((33, 65))])
GELU = Op("gelu", torch.nn.functional.gelu, [Sample((33, 65))])


@pytest.fixture
def failed(monkeypatch):
    """Returns a function that runs the check on some ops under some faults, and returns its message and values."""
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0"))

    def run(ops, fault, other_fault=None, dtype="fp32", known_faults="warn"):
        values, backend = {}, open_backend("cpu")
        ctx = Context(0, "cpu", {}, {}, lambda: backend, lambda sent: values.update(sent.get("values", {})))
        monkeypatch.setattr(kernels, "table", lambda *_: ops)
        with pytest.raises(Failure) as failure, fault, other_fault or nullcontext():
            kernels.kernels(ctx, family="any", dtype=dtype, known_faults=known_faults, workload=None)
        return str(failure.value), values

    return run


def rules_that_match(message):
    return [diagnosis.rule for diagnosis in diagnose_op(message, "cpu", {})]


def overwrites_a_guard(op, x):
    x.as_strided((1,), (1,), x.storage_offset() - 1).add_(64)
    return op(x)


def pool_times(factor):
    return replacing("_adaptive_avg_pool3d", lambda op, x, size: (op(x.float(), size) * factor).to(x.dtype))


def large_pool():
    return [op for op in ops_named("pooling", "adaptive_avg_pool3d", "bf16") if "fraction" in op.ranges]


@pytest.mark.parametrize("kernel", ["gelu", "gelu_backward"])
def test_a_failure_names_the_aten_op_of_either_pass_and_its_blame(failed, kernel):
    message, values = failed([EXP, GELU], faulty(kernel))
    assert (values["op"], values["blame"]) == (f"aten.{kernel}", "kernel")
    assert message.startswith("gelu([33, 65]), contiguous, unit values, seed 0\n")
    assert __file__ not in message
    assert rules_that_match(message) == ["blame-kernel"]


def test_the_sample_is_run_again_in_the_layout_that_failed(failed):
    message, values = failed([EXP], replacing("exp", spoiling(scale), offset))
    assert values["op"] == "aten.exp" and message.startswith("exp([33, 65]), offset")


def test_a_fault_that_comes_and_goes_is_blamed_on_the_hardware(failed):
    calls = itertools.count()
    _, values = failed([EXP], replacing("exp", spoiling(scale), lambda x: next(calls) < 2))
    assert (values["op"], values["blame"]) == ("aten.exp", "transient")


def test_a_failure_stands_as_it_is_where_the_op_checker_finds_nothing(failed):
    calls = itertools.count()
    once = replacing("exp", spoiling(scale), lambda x: next(calls) == 0)
    for fault in (once, replacing("exp", overwrites_a_guard, offset)):
        message, values = failed([EXP], fault)
        assert message.startswith("exp([33, 65])") and "aten." not in message
        assert not values.keys() & {"op", "blame", "known_fault"}


def test_a_setting_is_blamed_only_if_it_explains_every_failure(failed):
    def with_onednn():
        return replacing("gelu", spoiling(scale), lambda *args, **kwargs: torch.backends.mkldnn.enabled)

    assert failed([GELU, EXP], with_onednn())[1]["blame"] == "setting"
    assert failed([GELU, EXP], with_onednn(), faulty("exp"))[1]["blame"] == "kernel"
    assert "blame" not in failed([GELU, EXP], with_onednn(), replacing("exp", overwrites_a_guard, offset))[1]


def test_a_known_fault_of_another_op_is_not_taken_for_the_cause(failed):
    message, values = failed([*large_pool(), EXP], pool_times(0.2), faulty("exp", torch.neg), "bf16", "fail")
    assert "known fault cpu-adaptive-pool-sum" in message
    assert (values["op"], values.get("known_fault")) == ("aten.exp", None)
    assert rules_that_match(message) == ["blame-kernel"]


def test_an_error_beyond_the_bound_of_the_sweep_is_no_known_fault(failed):
    """The table allows the ATen op an error of 0.95 here, and the sweep's sample only 0.9."""
    assert "known_fault" not in failed(large_pool(), pool_times(0.07), dtype="bf16")[1]
