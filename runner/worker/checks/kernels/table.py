"""The records in which the tables of ops are written. docs/kernels.md shows how to add an op."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from runner.worker.checks.kernels.distributions import Distribution
from runner.worker.verify.op import Kind

# These lengths are just past 2^15 and 2^16, where a 16-bit index overflows.
PAST_15 = 2**15 + 1
PAST_16 = 2**16 + 1
# This length is also a multiple of 8, so that vectorised and tensor-core kernels accept it.
PAST_16_ALIGNED = 2**16 + 520

# These are the usual sets of layouts. In a MIXED layout, some operands are transposed and the others are contiguous.
STRIDED = ("transposed", "sliced", "offset", "padded")
MIXED = ("transposed first", "transposed rest")
IMAGE_LAYOUTS = ("channels-last", *STRIDED)

Shape = tuple[int, ...]
OpFunction = Callable[..., Any]  # takes a sample's operands and options, and returns a tensor, several or None


@dataclass(frozen=True)
class Operand:
    """A tensor that an op takes. In a sample, a bare shape stands for an operand with these defaults."""

    shape: Shape
    values: str | None = None  # a range from values.py, for an operand that cannot take the op's own ranges
    below: int = 0  # if set, the operand holds int64 indices below this number
    gradient: bool = True  # whether it requires a gradient
    host: bool = False  # whether it stays on the host
    dtype: torch.dtype | None = None  # if set, a float operand has this dtype and not that of the case

    def __str__(self) -> str:
        words = [str(list(self.shape))]
        if self.values:
            words.append(self.values)
        if self.below:
            words.append(f"below {self.below}")
        if self.host:
            words.append("on the host")
        return " ".join(words)


def of(values: str, *shape: int) -> Operand:
    """Returns an operand that always has this range of values."""
    return Operand(shape, values)


def constant(values: str, *shape: int) -> Operand:
    """Returns an operand that always has this range of values, and requires no gradient."""
    return Operand(shape, values, gradient=False)


def indices(below: int, *shape: int, unique: bool = False) -> Operand:
    return Operand(shape, "unique" if unique else None, below, gradient=False)


def mask(*shape: int) -> Operand:
    return constant("mask", *shape)


class Sample:
    """The arguments of one call: its operands in order, and then its options by keyword.

    Its text seeds the operands, and known_faults.yaml matches that text.
    """

    def __init__(self, *operands: Operand | Shape, **options: Any) -> None:
        self.operands = [operand if isinstance(operand, Operand) else Operand(operand) for operand in operands]
        self.options = options
        self.size = max(math.prod(operand.shape) for operand in self.operands)

    def __str__(self) -> str:
        return ", ".join([*map(str, self.operands), *(f"{key}={value!r}" for key, value in self.options.items())])


@dataclass(frozen=True)
class Op:
    """One row of a table: a function of torch, and the samples to call it on. Several rows may share a name."""

    name: str
    call: OpFunction  # what it writes into its operands is compared too
    samples: Sequence[Sample] = ()  # each runs in every layout, and the first also in every range
    more: Sequence[Sample] = ()  # each runs contiguous and in one other layout; the layouts take turns
    kind: Kind = Kind.SUMMING
    ranges: Sequence[str] = ("unit",)  # ranges from values.py; every sample runs in the first
    layouts: Sequence[str] = STRIDED  # layouts from layouts.py, besides `contiguous`
    backward: bool = True
    reference: OpFunction | None = None  # replaces `call` in the reference, if that cannot run in float64 on the CPU
    distribution: Distribution | None = None  # a random op is judged by this, as it has no reference
    to_host: bool = False  # whether its output belongs on the host
    optional: bool = False  # whether torch gives a model another kernel where the device refuses this one

    def also(self, *more: Sample, **changes: Any) -> "Op":
        """Returns a row for the same op with these samples as its `more`, and with these fields changed."""
        return replace(self, samples=(), more=more, **changes)
