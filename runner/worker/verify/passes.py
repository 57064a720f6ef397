"""One pass of a model on the target: its outputs, buffers and, if asked, gradients, brought back to the CPU."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from runner.accelerators.arithmetic import IEEE, Arithmetic
from runner.core.blame import Blame
from runner.core.contract import CannotCheck, Failure, Skip
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.compat import without_dispatch_modes
from runner.worker.dtypes import Precision, dtype_name
from runner.worker.models.footprint import within_host_memory
from runner.worker.models.graphs import names_a_dtype
from runner.worker.models.inputs import Arguments
from runner.worker.models.lending import is_large
from runner.worker.models.model import Model
from runner.worker.models.outputs import split_outputs
from runner.worker.models.quantised import can_be_cast, has_packed_weights
from runner.worker.verify.decisions import Decisions, Strayed
from runner.worker.verify.exact import same_bits
from runner.worker.verify.heap import trim_heap
from runner.worker.verify.lazy import Deferred
from runner.worker.verify.sizes import Size

LOSS_SCALES = (2.0**10, 2.0**5, 1.0, 2.0**-5, 2.0**-10)  # for fp16: lowered while gradients overflow
FOLLOW_WITHIN = 10  # times the precision's limit
INPUT = "(input)"
BUFFER = "buffer "
Surroundings = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class PassOptions:
    precision: Precision
    gradients: bool = False
    autocast: bool = False  # else the model and its inputs are cast
    input_gradient: bool = False

    @property
    def storage(self) -> torch.dtype:
        return torch.float32 if self.autocast else self.precision.dtype

    @property
    def slack(self) -> float:
        return FOLLOW_WITHIN * self.precision.limit

    def decisions(self, of_ops: bool = False) -> Decisions:
        return Decisions(self.slack, self.gradients, of_ops)


@dataclass
class Work:
    """What a forward pass was seen to ask of the device."""

    computed: bool = False  # an op did more there than to copy or to fill
    downloaded: bool = False  # values went from it to the host


@dataclass(frozen=True)
class Pass:
    outputs: dict[str, Tensor]  # those that are float or complex
    gradients: dict[str, Tensor] = field(default_factory=dict)  # by parameter; one that got none is left out
    discrete: dict[str, Tensor] | None = None  # the integer and boolean outputs; None where they are not compared
    buffers: dict[str, Tensor] | None = None  # those that the pass changed; None where they are not compared
    decisions: Decisions | None = None
    dtypes: frozenset[torch.dtype] = frozenset()  # of the results of its ops
    padding: tuple[Tensor, ...] = ()  # the masks, true where a token is, by which torch dropped padded positions
    loss_scale: float = 1.0
    arithmetic: Arithmetic = IEEE  # of the device
    work: Work = field(default_factory=lambda: Work(computed=True))
    repeats: bool = False  # a second pass gave the same outputs, bit for bit
    sizes: dict[str, list[Size]] = field(default_factory=dict)  # of a reference: `sizes_of` each gradient
    drew: bool = False  # of a reference: whether the model drew random numbers from torch
    asked: frozenset[torch.dtype] = frozenset()  # of a reference: the half precisions that the model's code named
    strayed: Strayed = field(default_factory=dict)  # of a reference: where it followed the target a long way


def run_on(backend: Backend, model: Model, options: PassOptions) -> Pass:
    """As the model's user would run it, with nothing watching. fp16 gets the highest loss scale that it can bear."""
    for scale in LOSS_SCALES if options.gradients and options.precision.dtype is torch.float16 else (1.0,):
        result = one_pass(backend, model, options, scale)
        if options.precision.dtype is not torch.float16 or not _overflowed(result):
            break
        if not _overflowed(one_pass(backend, model, options, 2 * scale)):
            raise Failure(unrepeated_nan(backend, scale), blame=Blame.TRANSIENT)
    return result


def unrepeated_nan(backend: Backend, scale: float) -> str:
    return (
        f"a gradient on {backend.device} was NaN or infinite at a loss scale of {scale:g}, and the same work at twice "
        "that scale is finite, so it was no overflow: the result does not repeat"
    )


def one_pass(
    backend: Backend,
    model: Model,
    options: PassOptions,
    scale: float = 1.0,
    *,
    whole: Surroundings = nullcontext,
    forward: Surroundings = nullcontext,
    wrap: Callable[[nn.Module], Any] = lambda module: module,
    fetch_gradients: bool = True,
    placed: nn.Module | None = None,
) -> Pass:
    """`whole` is entered around forward and backward, and `forward` around that alone. `wrap` gives what to call.

    `placed` is a copy from `prepared` to go on with, where one module is to be called several times.
    """
    with prepared(backend, model, options, placed) as (module, inputs), torch.set_grad_enabled(options.gradients):
        leaves, inputs = trainable(module, inputs, options)
        before = buffers_of(module)

        @contextmanager
        def around() -> Iterator[None]:
            with casting(backend, options), forward():
                yield

        with whole(), _dropping_gradients(leaves if options.gradients and not fetch_gradients else {}):
            outputs, discrete = forward_and_backward(model, wrap(module), inputs, scale * options.gradients, around)
        outputs = fetched(backend, outputs, model.spread)
        gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None and fetch_gradients}
        gradients = fetched(backend, gradients, model.spread)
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


def forward_and_backward(
    model: Model,
    module: Any,
    inputs: Arguments,
    scale: float,
    around: Surroundings = nullcontext,
    around_backward: Surroundings = nullcontext,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the float outputs and the others. With a loss `scale` of 0 there is no backward pass."""
    with around():
        outputs, discrete = split_outputs(model.results(module, inputs))
    values = {name: tensor.detach() for name, tensor in outputs.items()}
    if scale and outputs and (loss := projection(outputs, directions(outputs, model.seed))).requires_grad:
        with around_backward():
            (loss * scale).backward()
    return values, discrete


@contextmanager
def prepared(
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


def casting(backend: Backend, options: PassOptions) -> ExitStack:
    stack = ExitStack()
    if options.autocast:
        stack.enter_context(torch.autocast(backend.device.type, options.precision.dtype))
    return stack


def fetched(backend: Backend, tensors: dict[str, Tensor], spread: bool = False) -> dict[str, Tensor]:
    backend.synchronize()
    holds = (lambda tensor: tensor.device.type == backend.device.type) if spread else backend.holds
    if stray := next((name for name, tensor in tensors.items() if not holds(tensor)), None):
        raise Failure(f"{stray} is on {tensors[stray].device}, not on {backend.device}")
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


@trusted()
def buffers_of(module: nn.Module) -> dict[str, Tensor]:
    """Copies on the CPU."""
    return {BUFFER + name: buffer.detach().to("cpu", copy=True) for name, buffer in module.named_buffers()}


def changed_buffers(module: nn.Module, before: dict[str, Tensor]) -> dict[str, Tensor]:
    after = buffers_of(module)
    return {name: now for name, now in after.items() if name not in before or not same_bits(now, before[name])}


def trainable(module: nn.Module, inputs: Arguments, options: PassOptions) -> tuple[dict[str, Tensor], Arguments]:
    """The tensors whose gradients are wanted, and the inputs to call the model with."""
    leaves: dict[str, Tensor] = {name: p for name, p in module.named_parameters() if p.requires_grad}
    first = next((tensor for tensor in inputs.tensors()[:1] if tensor.is_floating_point()), None)
    if first is None or not options.input_gradient:
        return leaves, inputs
    leaves[INPUT] = first.requires_grad_()
    return leaves, inputs.map(lambda tensor: tensor.clone() if tensor is first else tensor)  # it may be overwritten


@trusted()
def directions(outputs: dict[str, Tensor], seed: int) -> dict[str, Tensor]:
    """Seeded weights for each output element. A plain mean would leave most gradients zero after a LayerNorm."""
    generator = torch.Generator().manual_seed(seed + 0x7F4A7C15)
    with without_dispatch_modes():  # in float64 they would be other numbers
        return {
            name: torch.randn(tensor.shape, generator=generator, dtype=torch.float32) / math.sqrt(tensor.numel() or 1)
            for name, tensor in outputs.items()
        }


def projection(outputs: dict[str, Tensor], weights: dict[str, Tensor]) -> Tensor:
    """The loss."""
    products = (tensor * weights[name].to(tensor.device) for name, tensor in outputs.items())
    return torch.stack([(p.real + p.imag if p.is_complex() else p).sum() for p in products]).sum()


@trusted()
def _overflowed(result: Pass) -> bool:
    """Whether a lower loss scale could help. It cannot where the outputs are NaN already."""
    finite = all(gradient.to_dense().isfinite().all() for gradient in result.gradients.values())
    return not finite and not any(output.isnan().any() for output in result.outputs.values())
