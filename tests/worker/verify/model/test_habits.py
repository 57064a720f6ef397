"""What real models do in their forward pass, and the reference must bear."""

import pytest
import torch

from runner import Failure
from runner.core.contract import CannotCheck
from runner.testing import faulty, run_check
from runner.worker.models.lending import is_large
from runner.worker.verify.float64 import upcast
from tests.worker.models import zoo
from tests.worker.verify import habits


def model(kind, how, **args):
    return zoo.own(f"{habits.__name__}:{kind}", args={"how": how, **args}, inputs=[{"shape": [16, 32]}])


@pytest.mark.parametrize("check", ["forward", "backward"])
@pytest.mark.parametrize(
    ("how", "limit"),
    [("autocast", 3e-2), ("autocast on the target", 3e-2), ("bfloat16", 3e-2), ("to fp16", 4e-3), ("legacy", 4e-3)],
)
def test_limits_follow_the_dtypes_that_the_model_asks_for(check, how, limit):
    values = run_check(check, layers="all", **model("Mixed", how))
    assert 1e-4 < values["error"] < values["limit"] == limit
    with pytest.raises(Failure, match=r"aten\.addmm"):
        run_check(check, during=faulty("addmm", lambda result: result * 1.02), **model("Mixed", how))


@pytest.mark.parametrize(
    ("how", "fault"),
    [
        ("autocast off", lambda: faulty("addmm", lambda result: result.bfloat16().float())),
        ("as it comes", lambda: faulty("tanh", lambda result: result.bfloat16())),
        ("plain", lambda: torch.autocast("cpu", torch.bfloat16)),
    ],
)
def test_half_precision_that_the_model_did_not_ask_for_widens_no_limit(how, fault):
    with pytest.raises(Failure, match=r"limit 1\.0e-04"):
        run_check("forward", ops="none", during=fault(), **model("Mixed", how))


@pytest.mark.parametrize("how", ["chained", "out", "items", "views", "foreach", "inference", "returned"])
def test_the_reference_reads_back_what_it_writes_to_a_global(how):
    assert run_check("forward" if how == "returned" else "backward", **model("Scratch", how))["error"] < 1e-6
    with pytest.raises(Failure, match=f"relative error {2 if how == 'returned' else 4}.0e-02"):
        run_check("forward", ops="none", during=faulty("addmm", lambda result: result * 1.02), **model("Scratch", how))


def test_a_model_that_counts_its_calls_in_a_global_is_no_fault_of_the_target():
    with pytest.raises(ValueError, match="carries from call to call"):
        run_check("forward", **model("Scratch", "counts"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("how", "words"),
    [("assert", "AssertionError"), ("device", "ValueError: Expected a cuda device"), ("script", ".*float32 only")],
)
def test_an_error_in_the_reference_is_said_to_be_there(how, words):
    with pytest.raises(CannotCheck, match=rf"^the CPU reference of model '\w+' raised {words}.*, at habits.py:\d+"):
        run_check("forward", **model("Insisting", how))


def test_so_is_one_in_a_model_that_is_too_large_to_try_again_with_whole_weights(monkeypatch):
    def no_room(rounding, tensor):
        if is_large(tensor):
            raise MemoryError
        return tensor.double()

    monkeypatch.setattr(upcast, "float64_copy_of", no_room)
    with pytest.raises(CannotCheck, match="raised AssertionError"):
        run_check("forward", **model("Insisting", "assert", size=2048))


def test_a_wrong_op_fails_a_model_whose_reference_raises():
    with pytest.raises(Failure, match=r"aten\.addmm"):
        run_check("forward", during=faulty("addmm", lambda result: result * 1.02), **model("Insisting", "assert"))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("how", ["cleared", "kept", "read", "only"])
def test_a_model_may_run_a_backward_pass_of_its_own(how, dtype):
    assert run_check("backward", dtype=dtype, ops="none", **model("Differentiating", how))["gradients"] == 4
    with pytest.raises(Failure):
        doubled = faulty("tanh_backward", lambda gradient: gradient * 2)
        run_check("backward", dtype=dtype, ops="none", during=doubled, **model("Differentiating", how))
