"""What a pass is, and the steps that a pass on the target and its float64 reference have in common.

A pass is one forward call of a model and, if gradients are wanted, one backward call.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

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

# The reference follows a discrete decision of the target if its input is within this many times the precision's limit.
DECISION_SLACK = 10
# The gradient of the model's first input has this name, among those of the parameters.
INPUT = "(input)"
# Messages and comparisons name a buffer with this prefix.
BUFFER = "buffer "
# This is added to the model's seed, so that the weights of the loss are not the numbers that its inputs were drawn
# from.
LOSS_SEED_OFFSET = 0x7F4A7C15

ContextFactory = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class PassOptions:
    """How to run a pass."""

    precision: Precision
    gradients: bool = False  # whether there is a backward call
    autocast: bool = False  # the precision comes from autocast; otherwise the model and its inputs are cast to it
    input_gradient: bool = False  # whether the first input gets a gradient too

    @property
    def storage(self) -> torch.dtype:
        """The dtype in which the device holds the weights and the inputs."""
        return torch.float32 if self.autocast else self.precision.dtype

    @property
    def slack(self) -> float:
        """How far the reference may move a tensor to follow a decision, as a share of its largest value."""
        return DECISION_SLACK * self.precision.limit

    def decisions(self, of_ops: bool = False) -> Decisions:
        """Returns an empty record for the discrete decisions of such a pass."""
        return Decisions(self.slack, self.gradients, of_ops)


@dataclass
class DeviceUse:
    """What a forward call was seen to ask of the device."""

    computed: bool = False  # an op on the device did more than copy or fill
    downloaded: bool = False  # values went from the device to the host


@dataclass(frozen=True)
class Pass:
    """The results of a pass, on the CPU, and what else the judge must know of it."""

    outputs: dict[str, Tensor]  # the float and complex outputs
    gradients: dict[str, Tensor] = field(default_factory=dict)  # by parameter; one that got no gradient is left out
    discrete: dict[str, Tensor] | None = None  # the integer and boolean outputs, or None if they are not compared
    buffers: dict[str, Tensor] | None = None  # the buffers that the pass changed, or None if they are not compared
    decisions: Decisions | None = None  # None if they were not recorded
    dtypes: frozenset[torch.dtype] = frozenset()  # the dtypes that its ops returned
    padding: tuple[Tensor, ...] = ()  # the masks by which torch dropped padded positions; true where a token is
    loss_scale: float = 1.0
    arithmetic: Arithmetic = IEEE  # how the device that ran it rounds
    device_use: DeviceUse = field(default_factory=lambda: DeviceUse(computed=True))
    repeats: bool = False  # a second pass gave the same outputs, bit for bit


@dataclass(frozen=True)
class Float64Pass(Pass):
    """The results of a pass in float64 on the CPU."""

    gradient_sizes: dict[str, list[Size]] = field(default_factory=dict)  # `sizes_of` each gradient
    drew_random_numbers: bool = False  # the model used torch's random number generator
    requested_dtypes: frozenset[torch.dtype] = frozenset()  # the half precisions that the model's own code asked for
    diverged: DivergedInputs = field(default_factory=dict)  # inputs of decisions that were far from the target's


def forward_and_backward(
    model: Computation,
    module: nn.Module,
    inputs: Arguments,
    loss_scale: float,
    around_forward: ContextFactory = nullcontext,
    around_backward: ContextFactory = nullcontext,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Runs `module`, a copy of the model, and returns its float outputs and its other outputs.

    The gradients are left on the parameters. A `loss_scale` of 0 means that there is no backward call.
    """
    with around_forward():
        outputs, discrete = split_outputs(model.results(module, inputs))
    detached = {name: tensor.detach() for name, tensor in outputs.items()}
    if loss_scale and outputs:
        loss = weighted_loss(outputs, loss_weights(outputs, model.seed))
        if loss.requires_grad:
            with around_backward():
                (loss * loss_scale).backward()
    return detached, discrete


@trusted()
def buffers_of(module: nn.Module) -> dict[str, Tensor]:
    """Returns a copy on the CPU of each of the module's buffers."""
    return {BUFFER + name: buffer.detach().to("cpu", copy=True) for name, buffer in module.named_buffers()}


def changed_buffers(module: nn.Module, before: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the buffers that are new or have changed since `buffers_of` returned `before`."""
    after = buffers_of(module)
    return {name: now for name, now in after.items() if name not in before or not same_bits(now, before[name])}


def trainable(module: nn.Module, inputs: Arguments, options: PassOptions) -> tuple[dict[str, Tensor], Arguments]:
    """Returns the tensors whose gradients are wanted, by name, and the inputs to call the model with."""
    leaves: dict[str, Tensor] = {name: p for name, p in module.named_parameters() if p.requires_grad}
    first = next(iter(inputs.tensors()), None)
    if first is None or not first.is_floating_point() or not options.input_gradient:
        return leaves, inputs
    leaves[INPUT] = first.requires_grad_()
    # The model gets a clone, as it may overwrite its input, which autograd does not allow for a leaf.
    return leaves, inputs.map(lambda tensor: tensor.clone() if tensor is first else tensor)


@trusted()
def loss_weights(outputs: dict[str, Tensor], seed: int) -> dict[str, Tensor]:
    """Draws a random weight for each output element.

    The loss is a weighted sum, because a plain mean would leave most gradients zero after a LayerNorm.
    """
    generator = torch.Generator().manual_seed(seed + LOSS_SEED_OFFSET)
    with without_dispatch_modes():  # the reference's modes would draw in float64, which gives other numbers
        return {
            name: torch.randn(tensor.shape, generator=generator, dtype=torch.float32) / math.sqrt(tensor.numel() or 1)
            for name, tensor in outputs.items()
        }


def weighted_loss(outputs: dict[str, Tensor], weights: dict[str, Tensor]) -> Tensor:
    """Returns the sum of all output elements, each times its weight."""
    sums = []
    for name, output in outputs.items():
        weighted = output * weights[name].to(output.device)
        if weighted.is_complex():
            weighted = weighted.real + weighted.imag
        sums.append(weighted.sum())
    return torch.stack(sums).sum()
