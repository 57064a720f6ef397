"""The registry of hand-written references. A reference is code that computes an op's result in float64 on the CPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from typing import Any

from torch import Tensor

from runner.core.reasons.excuses import Cause, WhyNot
from runner.worker.pytorch.arguments import Args, Kwargs, is_written
from runner.worker.pytorch.compat import OpOverload, schema_of, tree_leaves


class NoReference(Exception):
    """Raised for a call whose right result cannot be computed. The message tells the user why."""

    def __init__(self, words: str = "", cause: Cause = Cause.NO_REFERENCE) -> None:
        self.why_not = WhyNot(cause, words)
        super().__init__(str(self.why_not))


@dataclass(frozen=True)
class Context:
    """What a reference may need to know about a call besides its arguments."""

    # The type of the device that ran the op. Some ops are documented to differ between devices.
    device_type: str = "cpu"
    # The device's results by name, when a single call is being judged.
    actual: Mapping[str, Tensor] = field(default_factory=dict)
    # For each tensor argument of a sparse call, how many values are stored at each position.
    counts: Sequence[Tensor] = ()
    # The step to which a quantised op rounds its activations, as a multiple of the kernel's step. 0 means no rounding.
    coarseness: float = 0.0
    # Called with the op if its result could only be computed in float32.
    on_float32: Callable[[OpOverload], None] = lambda op: None


class Source(Enum):
    """Where a reference's result comes from."""

    SPARSE = "the op's meaning on dense tensors"
    DROPOUT = "the input times the mask that the device drew"
    QUANTISED = "float64 arithmetic on the same quantised weights"
    DEFINITION = "a formula in simpler ops"
    USER = "the function that the user has given for it"
    KERNEL = "the op's own CPU kernel"


@dataclass(frozen=True)
class Reference:
    """The code that computes an op. It writes in place what the op writes, and returns what the op returns."""

    source: Source
    compute: Callable[[OpOverload, Args, Kwargs, Context], Any]
    like: str = ""  # For a sparse op, this names the dense op whose axes and error limits apply.
    pointwise: bool = False  # For a sparse op, this says whether that dense op is elementwise.


# Each key holds an op's qualified name, and whether the reference is for calls on sparse tensors.
REFERENCES: dict[tuple[str, bool], Reference] = {}


def register(name: str, reference: Reference) -> None:
    """Registers the reference of an op and of its in-place form.

    `name` is one overload, as in `aten::gelu` or `aten::var.correction`, or all overloads, as in `aten::fill.*`.
    """
    REFERENCES[name, reference.source is Source.SPARSE] = reference
    registered.cache_clear()


@cache
def registered(op: OpOverload, sparse: bool = False) -> Reference | None:
    """Returns the reference that was registered for an op, if there is one."""
    if not isinstance(op, OpOverload):  # A dispatch mode also sees higher-order ops, such as `cond`.
        return None
    packet, dot, overload = op.name().partition(".")

    def find(name: str) -> Reference | None:
        return REFERENCES.get((name + dot + overload, sparse)) or REFERENCES.get((f"{name}.*", sparse))

    if reference := find(packet):
        return reference
    functional = find(packet.removesuffix("_"))
    if functional is None or sparse:  # A sparse reference does its own writing, as it may have to resize.
        return functional
    return Reference(functional.source, lambda op, args, *rest: args[0].copy_(functional.compute(op, args, *rest)))


def arguments_by_name(op: OpOverload, args: Args, kwargs: Kwargs) -> Kwargs:
    """Returns all arguments of a call in the order of the op's schema, with defaults filled in."""
    defaults = defaults_of(op)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@cache
def defaults_of(op: OpOverload) -> Kwargs:
    """Returns the default of each argument, which is None for a required one."""
    return {argument.name: argument.default_value for argument in schema_of(op).arguments}


@cache
def written_arguments(op: OpOverload) -> list[str]:
    """Names the arguments that an op writes. Some batch norms do not declare that for their running statistics."""
    return [
        argument.name
        for argument in schema_of(op).arguments
        if is_written(argument) or argument.name.startswith("running_")
    ]


def written_by(op: OpOverload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Returns the tensors that a call writes."""
    arguments = arguments_by_name(op, args, kwargs)
    written = tree_leaves([arguments[name] for name in written_arguments(op)])
    return [tensor for tensor in written if isinstance(tensor, Tensor)]
