"""One pass of a model on the target: its outputs, buffers and, if asked, gradients, brought back to the CPU."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from runner.accelerators.arithmetic import IEEE, Arithmetic
from runner.core.trusted import trusted
from runner.worker.models.computation import Computation
from runner.worker.models.inputs import Arguments
from runner.worker.models.outputs import split_outputs
from runner.worker.pytorch.compat import without_dispatch_modes
from runner.worker.pytorch.dtypes import Precision
from runner.worker.verify.compare import Size, same_bits
from runner.worker.verify.float64.decisions import Decisions, DivergedInputs

DECISION_SLACK = 10  # times the precision's limit
INPUT = "(input)"
BUFFER = "buffer "
ContextFactory = Callable[[], AbstractContextManager[Any]]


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
        return DECISION_SLACK * self.precision.limit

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
    drew_random_numbers: bool = False  # of a reference: whether the model drew random numbers from torch
    asked: frozenset[torch.dtype] = frozenset()  # of a reference: the half precisions that the model's code named
    diverged: DivergedInputs = field(default_factory=dict)  # of a reference: where it followed the target a long way


def forward_and_backward(
    model: Computation,
    module: Any,
    inputs: Arguments,
    scale: float,
    around: ContextFactory = nullcontext,
    around_backward: ContextFactory = nullcontext,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the float outputs and the others. With a loss `scale` of 0 there is no backward pass."""
    with around():
        outputs, discrete = split_outputs(model.results(module, inputs))
    values = {name: tensor.detach() for name, tensor in outputs.items()}
    if scale and outputs and (loss := weighted_loss(outputs, loss_weights(outputs, model.seed))).requires_grad:
        with around_backward():
            (loss * scale).backward()
    return values, discrete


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
def loss_weights(outputs: dict[str, Tensor], seed: int) -> dict[str, Tensor]:
    """Seeded weights for each output element. A plain mean would leave most gradients zero after a LayerNorm."""
    generator = torch.Generator().manual_seed(seed + 0x7F4A7C15)
    with without_dispatch_modes():  # in float64 they would be other numbers
        return {
            name: torch.randn(tensor.shape, generator=generator, dtype=torch.float32) / math.sqrt(tensor.numel() or 1)
            for name, tensor in outputs.items()
        }


def weighted_loss(outputs: dict[str, Tensor], weights: dict[str, Tensor]) -> Tensor:
    """The loss."""
    products = (tensor * weights[name].to(tensor.device) for name, tensor in outputs.items())
    return torch.stack([(p.real + p.imag if p.is_complex() else p).sum() for p in products]).sum()
