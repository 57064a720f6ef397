"""What a pass is, and the steps that a pass on the target and its float64 reference have in common.

A pass is one forward call of a model and, if gradients are wanted, one backward call.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from runner.accelerators.arithmetic import IEEE, Arithmetic
from runner.core.trusted import trusted
from runner.worker.models.computation import Computation
from runner.worker.models.inputs import Arguments
from runner.worker.models.loss import loss_weights, weighted_loss
from runner.worker.models.outputs import split_outputs
from runner.worker.pytorch.dtypes import Precision
from runner.worker.pytorch.modes import ContextFactory
from runner.worker.verify.compare import Size, same_bits, same_tensors
from runner.worker.verify.float64.decisions import Decisions, DivergedInputs

# The reference follows a discrete decision of the target if its input is within this many times the precision's limit.
DECISION_SLACK = 10
# The gradient of the model's first input has this name, among those of the parameters.
INPUT = "(input)"
# Messages and comparisons name a buffer with this prefix.
BUFFER = "buffer "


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

    @property
    def other_grad_mode(self) -> str:
        """The words for the grad mode that such a pass does not use."""
        return "under no_grad" if self.gradients else "with grad enabled"

    def decisions(self, of_ops: bool = False) -> Decisions:
        """Returns an empty record for the discrete decisions of such a pass."""
        return Decisions(self.slack, self.gradients, of_ops)

    def autocast_on(self, device: torch.device) -> AbstractContextManager[object]:
        """Returns the autocast context of such a pass, which does nothing if the pass uses no autocast."""
        return torch.autocast(device.type, self.precision.dtype) if self.autocast else nullcontext()

    def trainable(self, module: nn.Module, inputs: Arguments) -> tuple[dict[str, Tensor], Arguments]:
        """Returns the tensors whose gradients are wanted, by name, and the inputs to call the model with."""
        leaves: dict[str, Tensor] = {name: p for name, p in module.named_parameters() if p.requires_grad}
        first = next(iter(inputs.tensors()), None)
        if first is None or not first.is_floating_point() or not self.input_gradient:
            return leaves, inputs
        leaves[INPUT] = first.requires_grad_()
        # The model gets a clone, as it may overwrite its input, which autograd does not allow for a leaf.
        return leaves, inputs.map(lambda tensor: tensor.clone() if tensor is first else tensor)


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
    has_compiled_parts: bool = False  # the model compiles parts of itself, which this pass ran uncompiled

    @property
    def all_outputs(self) -> dict[str, Tensor]:
        return self.outputs | (self.discrete or {})

    @property
    def gives_nan(self) -> bool:
        return any(output.isnan().any() for output in self.outputs.values())

    def same_outputs(self, other: "Pass") -> bool:
        """Returns whether both passes have the same float outputs, bit for bit."""
        return same_tensors(self.outputs, other.outputs, same_bits)


@dataclass(frozen=True)
class Float64Pass(Pass):
    """The results of a pass in float64 on the CPU."""

    gradient_sizes: dict[str, list[Size]] = field(default_factory=dict)  # `sizes_of` each gradient
    drew_random_numbers: bool = False  # the model used torch's random number generator
    requested_dtypes: frozenset[torch.dtype] = frozenset()  # the half precisions that the model's own code asked for
    diverged: DivergedInputs = field(default_factory=dict)  # inputs of decisions that were far from the target's


class BufferSnapshot:
    """A copy on the CPU of a module's buffers, which shows later what a pass has changed."""

    @trusted()
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._values = {BUFFER + name: buffer.detach().to("cpu", copy=True) for name, buffer in module.named_buffers()}

    def changed(self) -> dict[str, Tensor]:
        """Returns the buffers that are new or have changed since the snapshot was taken."""
        before, after = self._values, BufferSnapshot(self._module)._values
        return {name: now for name, now in after.items() if name not in before or not same_bits(now, before[name])}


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
    if model.output_names:
        outputs, discrete = map(model.renamed, (outputs, discrete), model.output_names)
    detached = {name: tensor.detach() for name, tensor in outputs.items()}
    if loss_scale and outputs:
        loss = weighted_loss(outputs, loss_weights(outputs, model.seed))
        if loss.requires_grad:
            with around_backward():
                (loss * loss_scale).backward()
    return detached, discrete
