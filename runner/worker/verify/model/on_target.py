"""Runs one pass of a model on the target, and brings its outputs, buffers and gradients back to the CPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from runner.accelerators.arithmetic import Arithmetic
from runner.core.contract import CannotCheck, Failure, Skip
from runner.core.reasons.blame import Blame
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.models.footprint import within_host_memory
from runner.worker.models.graphs import names_a_dtype
from runner.worker.models.inputs import Arguments
from runner.worker.models.lending import is_large
from runner.worker.models.model import Model
from runner.worker.models.quantised import can_be_cast, has_packed_weights
from runner.worker.pytorch.dtypes import dtype_name
from runner.worker.verify.float64 import (
    ContextFactory,
    Deferred,
    Pass,
    PassOptions,
    buffers_of,
    changed_buffers,
    forward_and_backward,
    trainable,
    trim_heap,
)

LOSS_SCALES = (2.0**10, 2.0**5, 1.0, 2.0**-5, 2.0**-10)  # for fp16: lowered while gradients overflow


def run_with_loss_scale(backend: Backend, model: Model, options: PassOptions) -> Pass:
    """As the model's user would run it, with nothing watching. fp16 gets the highest loss scale that it can bear."""
    for scale in LOSS_SCALES if options.gradients and options.precision.dtype is torch.float16 else (1.0,):
        result = run_pass(backend, model, options, scale)
        if options.precision.dtype is not torch.float16 or not _overflowed(result):
            break
        if not _overflowed(run_pass(backend, model, options, 2 * scale)):
            raise Failure(unrepeated_nan(backend, scale), blame=Blame.TRANSIENT)
    return result


def unrepeated_nan(backend: Backend, scale: float) -> str:
    return (
        f"a gradient on {backend.device} was NaN or infinite at a loss scale of {scale:g}, and the same work at twice "
        "that scale is finite, so it was no overflow: the result does not repeat"
    )


def run_pass(
    backend: Backend,
    model: Model,
    options: PassOptions,
    scale: float = 1.0,
    *,
    whole: ContextFactory = nullcontext,
    forward: ContextFactory = nullcontext,
    wrap: Callable[[nn.Module], Any] = lambda module: module,
    fetch_gradients: bool = True,
    placed: nn.Module | None = None,
) -> Pass:
    """`whole` is entered around forward and backward, and `forward` around that alone. `wrap` gives what to call.

    `placed` is a copy from `on_device` to go on with, where one module is to be called several times.
    """
    with on_device(backend, model, options, placed) as (module, inputs), torch.set_grad_enabled(options.gradients):
        leaves, inputs = trainable(module, inputs, options)
        before = buffers_of(module)

        @contextmanager
        def around() -> Iterator[None]:
            with autocast_for(backend, options), forward():
                yield

        with whole(), _dropping_gradients(leaves if options.gradients and not fetch_gradients else {}):
            outputs, discrete = forward_and_backward(model, wrap(module), inputs, scale * options.gradients, around)
        outputs = copied_to_host(backend, outputs, model.spread)
        gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None and fetch_gradients}
        gradients = copied_to_host(backend, gradients, model.spread)
        with trusted():
            return Pass(  # an output may be a tensor that the model keeps, and will write to again
                {name: tensor.clone() for name, tensor in outputs.items()},
                {name: _unscaled(g, scale) for name, g in gradients.items()} if scale != 1 else gradients,
                {name: tensor.to("cpu", copy=True) for name, tensor in discrete.items()},
                changed_buffers(module, before),
                loss_scale=scale,
                arithmetic=arithmetic_of(backend, options),
            )


def _dropping_gradients(leaves: dict[str, Tensor]) -> ExitStack:
    """Each large gradient is freed as soon as it is complete."""

    def drop(leaf: Tensor) -> None:
        leaf.grad = None
        trim_heap(backward=True)

    stack = ExitStack()
    for leaf in filter(is_large, leaves.values()):
        stack.callback(leaf.register_post_accumulate_grad_hook(drop).remove)
    return stack


def _unscaled(gradient: Tensor, scale: float) -> Tensor:
    if is_large(gradient):  # in float32 they would take twice the room
        return Deferred(gradient.shape, lambda index: gradient[index].double() / scale)
    return gradient.float().div_(scale)


@contextmanager
def on_device(
    backend: Backend, model: Model, options: PassOptions, placed: nn.Module | None = None
) -> Iterator[tuple[nn.Module, Arguments]]:
    """A copy of the model and its inputs on the device, under the settings that the precision means."""

    @trusted()  # on the host, and no op of the model
    def stored(tensor: Tensor) -> Tensor:
        return tensor.to(options.storage) if tensor.dtype is torch.float32 else tensor

    with (
        backend.float32(fast=options.precision.name == "tf32"),
        backend.suited_to(model.held, options.precision.dtype),
        within_host_memory(model.name, "a pass") if backend.host_memory and not model.builtin else nullcontext(),
    ):
        try:
            module = model.borrowed(backend, options.storage) if placed is None else placed
            yield module, model.inputs().map(stored).to(backend.device)
        finally:
            if backend.device.type == "cpu":
                model.lender.take_back()


def arithmetic_of(backend: Backend, options: PassOptions) -> Arithmetic:
    precision = options.precision
    bits = precision.bits if precision.name == "tf32" else backend.product_bits(precision.name)
    return replace(backend.arithmetic(), products=2.0 ** (1 - bits)) if bits else backend.arithmetic()


def require_autocast(backend: Backend, options: PassOptions) -> None:
    if options.autocast and (why := backend.why_no_autocast(options.precision.dtype)):
        lacking = f"torch {torch.__version__} has no {options.precision.name} autocast on {backend.device}"
        raise Skip(f"not applicable: {lacking}: {why}", applicable=False)


def require_supported(backend: Backend, model: Model, options: PassOptions) -> None:
    """What a kind of model rules out, on any machine."""
    if model.builtin:
        return
    if has_packed_weights(model.held) and (backend.device.type != "cpu" or options.precision.name != "fp32"):
        reason = f"not applicable: torch runs the quantised layers of model {model.name!r} only on the CPU, in fp32"
        raise Skip(reason, applicable=False)
    if options.storage is model.dtype:
        return
    own, wanted = dtype_name(model.dtype), dtype_name(options.storage)
    if names_a_dtype(model.held):
        raise CannotCheck(
            f"the graph of model {model.name!r} has its dtypes written into it, so it runs only in {own}: "
            f"check it with `dtype: {own}`, or export it again in {wanted}"
        )
    if not can_be_cast(model.held, options.storage):
        raise CannotCheck(
            f"the quantised weights of model {model.name!r} cannot be cast to {wanted}: check it with `dtype: {own}`"
        )


def autocast_for(backend: Backend, options: PassOptions) -> ExitStack:
    stack = ExitStack()
    if options.autocast:
        stack.enter_context(torch.autocast(backend.device.type, options.precision.dtype))
    return stack


def copied_to_host(backend: Backend, tensors: dict[str, Tensor], spread: bool = False) -> dict[str, Tensor]:
    backend.synchronize()
    holds = (lambda tensor: tensor.device.type == backend.device.type) if spread else backend.holds
    if stray := next((name for name, tensor in tensors.items() if not holds(tensor)), None):
        raise Failure(f"{stray} is on {tensors[stray].device}, not on {backend.device}")
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


@trusted()
def _overflowed(result: Pass) -> bool:
    """Whether a lower loss scale could help. It cannot where the outputs are NaN already."""
    finite = all(gradient.to_dense().isfinite().all() for gradient in result.gradients.values())
    return not finite and not any(output.isnan().any() for output in result.outputs.values())
