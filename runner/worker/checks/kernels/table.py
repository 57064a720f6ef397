"""The records that the tables of ops are written in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.worker.checks.kernels.distributions import Distribution
from runner.worker.verify.op import Kind

PAST_15 = 2**15 + 1
PAST_16 = 2**16 + 1
PAST_16_EVEN = 2**16 + 520  # a multiple of 8, so that vectorised and tensor-core kernels take it too

STRIDED = ("transposed", "sliced", "offset", "padded")
MIXED = ("transposed first", "transposed rest")


@dataclass(frozen=True)
class Operand:
    """A tensor that an op takes. A bare shape stands for one with these defaults."""

    shape: tuple[int, ...]
    values: str | None = None  # a key of RANGES, for an operand that cannot take the op's own ranges
    below: int = 0  # if set, it holds int64 indices below this
    gradient: bool = True
    host: bool = False  # it stays on the host

    def __str__(self) -> str:
        notes = [self.values, self.below and f"below {self.below}", self.host and "on the host"]
        return " ".join([str(list(self.shape)), *(str(note) for note in notes if note)])


def of(values: str, *shape: int) -> Operand:
    return Operand(shape, values)


def constant(values: str, *shape: int) -> Operand:
    return Operand(shape, values, gradient=False)


def indices(below: int, *shape: int, unique: bool = False) -> Operand:
    return Operand(shape, "unique" if unique else None, below, gradient=False)


def mask(*shape: int) -> Operand:
    return constant("mask", *shape)


class Sample:
    """One call: operands in order, then options by keyword."""

    def __init__(self, *operands: Operand | tuple[int, ...], **options: Any) -> None:
        self.operands = [operand if isinstance(operand, Operand) else Operand(operand) for operand in operands]
        self.options = options
        self.size = max(math.prod(operand.shape) for operand in self.operands)

    def __str__(self) -> str:
        return ", ".join([*map(str, self.operands), *(f"{key}={value!r}" for key, value in self.options.items())])


@dataclass(frozen=True)
class Op:
    name: str
    call: Callable[..., Any]  # returns a tensor or several; what it writes into its operands is compared as well
    samples: Sequence[Sample] = ()  # each runs in every layout, and the first in every range
    more: Sequence[Sample] = ()  # each runs contiguous and in one other layout, taken in turn
    kind: Kind = Kind.SUMMING
    ranges: Sequence[str] = ("unit",)  # the first is the one that all samples run in
    layouts: Sequence[str] = STRIDED
    backward: bool = True
    reference: Callable[..., Any] | None = None  # where `call` itself cannot run in float64 on the CPU
    distribution: Distribution | None = None  # for a random op, which is judged by its distribution
    to_host: bool = False  # its output belongs on the host
    optional: bool = False  # one of several kernels for an op: where it is refused, torch gives a model another

    def also(self, *more: Sample, **changes: Any) -> "Op":
        """The same op on further samples, with other ranges, layouts or directions."""
        return replace(self, **{"samples": (), "more": more, **changes})
