import ctypes

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from runner.core.contract import CannotCheck, Failure, Skip
from runner.testing import run_check
from runner.worker.verify.checker import OpChecker, using_references
from tests.worker.references import own_kernels
from tests.worker.references.own_kernels import WRONG

MODULE = own_kernels.__name__
REFERENCES = {
    "op": {"own::rms": f"{MODULE}:plain_rms"},
    "function": {f"{MODULE}:rms": f"{MODULE}:plain_rms"},
    "apply": {f"{MODULE}:Rms.apply": f"{MODULE}:plain_rms"},
    "op in place": {"own::scale_": f"{MODULE}:plain_scale_"},
    "function in place": {f"{MODULE}:scale_": f"{MODULE}:plain_scale_"},
    "pointer": {f"{MODULE}:by_pointer": f"{MODULE}:doubled"},
}


@pytest.fixture(autouse=True)
def right_kernels():
    yield
    WRONG.clear()


def checked(check, way, references=None, args=None, **entry):
    net = {"import": f"{MODULE}:Net", "args": {"way": way, **(args or {})}, "inputs": [{"shape": [3, 7, 24]}]}
    references = REFERENCES[way] if references is None else references
    return run_check(check, models={"net": net}, model="net", references=references, **entry)


def in_checker(references, work, every=False):
    with using_references(references) as kernels, OpChecker(lambda device: True, every=every) as checker:
        work()
    assert all(kernel.called for kernel in kernels)
    return checker


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("way", ["op", "function", "apply", "op in place", "function in place"])
def test_a_right_kernel_passes_with_its_gradients(way, dtype):
    values = checked("backward", way, dtype=dtype, unused=["weight"] * (way == "op in place"))
    assert not values["unchecked_ops"]
    assert not values["warnings"]


@pytest.mark.parametrize("way", ["op", "function", "apply", "op in place", "function in place"])
def test_a_wrong_kernel_fails_with_its_line_and_its_library(way):
    WRONG["forward"] = 1.001
    with pytest.raises(
        Failure, match=r"(?s)own inputs.*own_kernels.py:\d+.*belongs to (own|tests), not to t"
    ) as caught:
        checked("forward", way)
    assert caught.value.trouble == "model"


@pytest.mark.parametrize(("fault", "result"), [("term", "grad_x"), ("dropped", "grad_weight")])
@pytest.mark.parametrize("way", ["op", "function", "apply"])
def test_a_wrong_gradient_is_named(way, fault, result):
    WRONG[fault] = 0.9
    with pytest.raises(Failure, match=rf"(?s)backward of \S+\(.*{result}.*in the backward pass of.*blame kernel"):
        checked("backward", way)


@pytest.mark.parametrize(
    ("way", "name"), [("op", "own::rms"), ("apply", f"{MODULE}:Rms.apply"), ("pointer", f"{MODULE}:by_pointer")]
)
@pytest.mark.parametrize("check", ["forward", "backward"])
def test_a_kernel_is_never_its_own_reference(check, way, name):
    WRONG["forward"] = 1.19
    with pytest.raises(Skip, match="inconclusive: the float64 reference would run") as caught:
        checked(check, way, {})
    assert f'references: {{"{name}": "MODULE:FUNCTION"}}' in str(caught.value)


def in_place(x):
    x.detach().numpy()[:] *= -1
    return x


def into_zeros(x):
    """An extension takes the address without a call that Python sees."""
    result = torch.zeros_like(x)
    ctypes.memmove(result.untyped_storage().data_ptr(), x.untyped_storage().data_ptr(), x.nbytes)
    return result


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy() * 2)


@pytest.mark.parametrize("kernel", [in_place, into_zeros, through_numpy])
def test_code_outside_of_torch_is_not_its_own_reference(kernel):
    with pytest.raises(Skip, match=f"the very kernel under test.*{kernel.__name__}"):
        run_check("forward", model=lambda x: kernel(x.sin()).cos(), inputs=[torch.randn(4, 8)])


def test_a_model_may_read_values_in_numpy_and_a_reference_may_compute_there():
    def logs(x):
        assert x.detach().numpy().size
        return x * torch.tensor([2.0])

    assert run_check("forward", model=logs, inputs=[torch.randn(4, 8)])["error"] < 1e-6
    assert run_check("forward", model=logs, reference=through_numpy, inputs=[torch.randn(4, 8)])["error"] < 1e-6


def test_the_line_that_is_shown_makes_the_case_conclusive():
    assert checked("forward", "pointer")["error"] < 1e-5


def test_memory_that_torch_fills_is_not_taken_for_the_work_of_an_extension():
    assert checked("backward", "halves", {}, dtype="bf16", ops="none")["error"] < 0.05


@pytest.mark.parametrize("check", ["autocast", "train"])
def test_the_other_checks_of_a_model_use_the_references(check):
    options = {"dtype": "bf16"} if check == "autocast" else {}
    assert checked(check, "function", **options)["references"] == {f"{MODULE}:rms": True}
    with pytest.raises(Skip, match="the very kernel under test"):
        checked(check, "op", {}, **options)


def test_a_reference_that_calls_the_kernel_proves_nothing():
    with pytest.raises((Skip, CannotCheck), match="the very kernel under test"):
        checked("forward", "apply", {f"{MODULE}:Rms.apply": f"{MODULE}:rms"})


def test_a_compiled_model_is_held_against_the_reference():
    assert checked("backward", "op", args={"compiled": True})["error"] < 1e-5
    WRONG["term"] = 0
    with pytest.raises(Failure, match=r"backward of own\.rms"):
        checked("backward", "op", args={"compiled": True})


@pytest.mark.parametrize(
    ("references", "words"),
    [
        ({"own::rsm": f"{MODULE}:plain_rms"}, "own::rsm cannot be found"),
        ({f"{MODULE}:rsm": f"{MODULE}:plain_rms"}, "rsm cannot be found"),
        ({"own::rms": f"{MODULE}:plane"}, "plane cannot be found"),
        ({f"{MODULE}:rms": f"{MODULE}:rms"}, "its own reference"),
        ({"aten::mm": f"{MODULE}:rms"}, "torch's own ops"),
    ],
)
def test_a_mistyped_name_is_an_error(references, words):
    with pytest.raises(CannotCheck, match=words):
        checked("forward", "plain", references)


def test_a_name_that_is_never_called_is_a_warning():
    references = REFERENCES["function"] | {"absent::op": f"{MODULE}:doubled"}
    absent, uncalled = checked("forward", "plain", references)["warnings"]
    assert "absent::op" in absent
    assert "rms, but no model called it" in uncalled


def test_live_callables_are_checked_and_left_as_they_were():
    def kernel(x, /, *, factor=2.0):
        return x * factor * offset

    offset, before = 1.01, (kernel.__code__, kernel.__kwdefaults__, dict(vars(kernel)), torch.ops.own.rms._op)
    references = {kernel: lambda x, factor=2.0: x * factor, own_kernels.rms_op: own_kernels.plain_rms}
    checker = in_checker(references, lambda: own_kernels.rms_op(kernel(torch.randn(4, 9)), torch.rand(9)))
    assert [fault.op.rpartition(".")[2] for fault in checker.faults] == ["kernel"]
    assert checker.compared["own.rms"] == 1
    assert before == (kernel.__code__, kernel.__kwdefaults__, vars(kernel), torch.ops.own.rms._op)
    with OpChecker(lambda device: True) as checker:
        own_kernels.rms_op(torch.randn(4, 9), torch.rand(9))
    assert "own.rms" in checker.unchecked


def test_a_function_in_c_is_replaced_in_the_modules_that_import_it(monkeypatch):
    monkeypatch.setattr(own_kernels, "native", torch._C._nn.silu, raising=False)
    checker = in_checker({f"{MODULE}:native": torch.sigmoid}, lambda: own_kernels.native(torch.randn(99)))
    assert checker.faults
    assert own_kernels.native is torch._C._nn.silu


def residual_norm(x, residual, weights):
    total = x + residual
    return own_kernels.rms(total, weights[0] * weights[1], 1e-6), total


def plain_residual_norm(x, residual, weights):
    return own_kernels.plain_rms(x + residual, weights[0] * weights[1], 1e-6), x + residual


@pytest.mark.parametrize("wrong", [False, True])
@pytest.mark.parametrize("use", ["both outputs", "the first output", "one gradient", "checkpoint", "autocast"])
def test_gradients_are_followed_however_the_call_is_used(use, wrong):
    WRONG.update({"term": 0.0} if wrong else {})
    x, weight = torch.randn(33, 50, requires_grad=True), torch.rand(50, requires_grad=True)

    def step():
        with torch.autocast("cpu", enabled=use == "autocast"):
            if use == "checkpoint":
                normed, total = checkpoint(residual_norm, x, x, (weight, weight), use_reentrant=False)
            else:
                normed, total = residual_norm(x, x, (weight, weight))
        loss = (normed * x).sum() + (total.sin().sum() if use != "the first output" else 0)
        torch.autograd.grad(loss, x) if use == "one gradient" else loss.backward()

    checker = in_checker({residual_norm: plain_residual_norm}, step)
    backward = f"backward of {__name__}:residual_norm"
    assert checker.compared[backward] == 1
    assert [fault.op for fault in checker.faults] == [backward] * wrong


@pytest.mark.parametrize(("step", "faults"), [(0.0, 0), (1.1, 1)])
def test_a_kernel_that_quantises_may_round_either_way_at_a_boundary(step, faults):
    def kernel(x):
        return (x * 37.3 + step).round().to(torch.int32)

    x = (torch.arange(1, 4001) + 0.5) / 37.3
    checker = in_checker({kernel: lambda x: (x * 37.3).round().to(torch.int32)}, lambda: kernel(x))
    assert len(checker.faults) == faults


def test_a_random_reference_is_not_compared():
    def kernel(x):
        return torch.dropout(x, 0.5, True)

    checker = in_checker({kernel: lambda x: torch.dropout(x, 0.5, True)}, lambda: kernel(torch.randn(99)))
    assert not checker.faults
    assert any(name.endswith("kernel") for name in checker.unchecked)
