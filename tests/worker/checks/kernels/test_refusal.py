"""What a device says when it lacks a kernel, and what it says when it is broken."""

import pytest

from runner.testing import faulty
from runner.worker.backends.cpu import Cpu
from runner.worker.backends.refusal import is_refusal
from runner.worker.checks.kernels.table import Op, Sample
from runner.worker.faults.replacing import replacing
from tests.worker.checks.kernels.planted import ops_named, swept

FLASH = "_scaled_dot_product_flash_attention_for_cpu"
NO_PLAN = "cuDNN Frontend error: [cudnn_frontend] Error: No execution plans support the graph."


def raising(text):
    def wrong(*args, **kwargs):
        raise RuntimeError(text)

    return wrong


@pytest.mark.parametrize(("kernel", "what"), [(FLASH, ""), (f"{FLASH}_backward", " backward")])
def test_a_shape_that_cudnn_has_no_plan_for_is_unsupported_and_the_others_are_compared(kernel, what):
    fault = replacing(kernel, raising(NO_PLAN), lambda first, *args, **kwargs: first.shape[-1] == 128)
    op = ops_named("attention", "attention[flash]")[0]
    samples = (Sample(*[(1, 2, 8, size)] * 3) for size in (64, 128, 32))
    sweep = swept([op.also(*samples, layouts=())], during=fault)
    assert not sweep.failures
    assert sweep.unsupported == {f"attention[flash]{what}": f"2 of 6 samples: {NO_PLAN}"}
    assert not sweep.lacking  # a model would get another kernel


@pytest.mark.parametrize(
    "text",
    [
        "cuDNN Frontend error: [cudnn_frontend] Error: No valid execution plans built.",
        "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        "CUDA error: operation not supported",
    ],
)
def test_a_plan_that_fails_to_build_or_to_run_is_an_error(text):
    with pytest.raises(RuntimeError, match=r"attention\[flash\].* raised RuntimeError"):
        swept(ops_named("attention", "attention[flash]"), during=replacing(FLASH, raising(text)))


@pytest.mark.parametrize(
    "error",
    [
        NotImplementedError("Could not run 'aten::histc' with arguments from the 'Acme' backend."),
        RuntimeError("\"avg_pool3d_out_frame\" not implemented for 'BFloat16'"),
        RuntimeError("No available kernel. Aborting execution."),
        RuntimeError("MPS: Unsupported Border padding mode"),
        RuntimeError("ConvTranspose 3D with BF16 or FP16 types is not supported on MPS"),
        RuntimeError("Output channels > 65536 not supported at the MPS device. "),
        RuntimeError("MPS does not support cumsum op with int64 input"),
        RuntimeError("Unsupported dtype Half"),
        RuntimeError("Bad StatusOr access: UNIMPLEMENTED: Dynamic shapes"),
        TypeError("BFloat16 is not supported on MPS"),
    ],
)
def test_a_refusal_names_what_is_lacking(error):
    assert is_refusal(error, native=True)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("unsupported"),
        RuntimeError("the provided PTX was compiled with an unsupported toolchain."),
        RuntimeError("system has unsupported display driver / cuda driver combination"),
        RuntimeError("unsupported operation: more than one element of the written-to tensor refers to one location"),
        RuntimeError("the firmware is in a state that is not supported"),
        RuntimeError("an illegal memory access\nNote that debugging is not supported on CUDA graphs"),
        RuntimeError("false INTERNAL ASSERT FAILED at Copy.cpp:9, please report a bug. Unsupported dtype Half"),
        TypeError("unsupported operand type(s) for +: 'float' and 'NoneType'"),
        OSError(95, "Operation not supported on CPU 3"),
    ],
)
def test_any_other_error_is_none_whatever_words_it_has(error):
    assert not is_refusal(error, native=False)


LACKING = "\"gelu_backward\" not implemented for 'Float'"


def gelu(during):
    return swept(ops_named("elementwise", "gelu")[:1], during=during)


def test_a_forward_pass_is_judged_though_its_backward_pass_is_refused():
    with replacing("gelu_backward", raising(LACKING)):
        healthy, wrong = gelu(None), gelu(faulty("gelu"))
    assert (healthy.failures, healthy.compared["gelu"]) == ({}, 9)
    assert healthy.unsupported == {"gelu backward": f"9 of 9 samples: {LACKING}"}
    assert "output: " in wrong.failures["gelu"]


def test_an_error_of_the_backward_pass_does_not_hide_a_wrong_forward_pass():
    with replacing("gelu_backward", raising("unsupported")), pytest.raises(RuntimeError, match=r"(?s)output: .*raised"):
        gelu(faulty("gelu"))


class Lazy(Cpu):
    """It says what it lacks only when it is made to run its graph."""

    compiles_each_shape = True
    pending = None

    def synchronize(self):
        error, self.pending = self.pending, None
        if error:
            raise error


def on_a_lazy_device(refused, during=None):
    backend = Lazy()

    def later(op, *args, **kwargs):
        backend.pending = RuntimeError(LACKING)
        return op(*args, **kwargs)

    with replacing(refused, later):
        return swept(ops_named("elementwise", "gelu")[:1], during=during, target=backend)


def test_a_lazy_device_is_asked_again_for_the_forward_pass_alone():
    assert list(on_a_lazy_device("gelu_backward").unsupported) == ["gelu backward"]
    assert "output: " in on_a_lazy_device("gelu_backward", faulty("gelu")).failures["gelu"]
    refused = on_a_lazy_device("gelu")
    assert (list(refused.unsupported), refused.compared.total()) == (["gelu"], 0)


def test_a_device_that_has_accepted_an_op_cannot_refuse_it_later(monkeypatch):
    monkeypatch.setattr(Cpu, "synchronize", raising(LACKING))
    with pytest.raises(RuntimeError, match=r"gelu\(.* raised RuntimeError"):
        gelu(None)


@pytest.mark.parametrize(
    ("wrong", "finding"),
    [
        (lambda x, y: [(x * y).detach(), (x + y).detach()], "gradient of operand 0: the device gave none"),
        (lambda x, y: [x * y.detach(), x + y.detach()], "gradient of operand 1: the device gave none"),
        (lambda x, y: [x * y], "output 1: the device gave none"),
        (lambda x, y: [None, x + y], "output 0: the device gave none"),
        (lambda x, y: None, "output 0: the device gave none"),
        (lambda x, y: [x * y, x + y, x], "output 2: there should be no such result"),
    ],
)
def test_the_device_must_give_the_results_that_the_reference_has(wrong, finding):
    op = Op("op", wrong, [Sample((9,), (9,))], reference=lambda x, y: [x * y, x + y])
    assert finding in swept([op]).verdict()


def test_a_result_must_be_on_the_device(monkeypatch):
    monkeypatch.setattr(Cpu, "holds", lambda self, tensor: False)
    assert "device of output: it was left on cpu" in gelu(None).verdict()
