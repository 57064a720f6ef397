"""Comparing tensors that must be equal, with no rounding between them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.core.trusted import trusted

WHOLE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Unequal:
    """How many elements differ, and one of them."""

    count: int
    total: int
    at: int  # in the flattened tensor
    index: list[int]
    found: Any
    expected: Any

    @classmethod
    def among(cls, bad: Tensor, found: Tensor, expected: Tensor, at: int | None = None) -> "Unequal":
        """Of the elements that `bad` marks: the first, unless `at` picks another."""
        at = int(bad.flatten().byte().argmax()) if at is None else at
        index = position(at, bad)
        values = (tensor[tuple(index)].item() for tensor in (found, expected))
        return cls(int(bad.count_nonzero()), bad.numel(), at, index, *values)

    def describe(self, verb: str = "differ", which: str = "first") -> str:
        return (
            f"{self.count:,} of {self.total:,} elements {verb}, "
            f"{which} at {self.index}: {self.found:.9g}, expected {self.expected:.9g}"
        )


@trusted()
def unequal(found: Tensor, expected: Tensor) -> Unequal | None:
    """By value, for tensors of one shape on the CPU. A NaN equals a NaN, and 0.0 equals -0.0."""
    if found.dtype == expected.dtype and same_bits(found, expected):
        return None
    bad = differing(found, expected)
    return Unequal.among(bad, found, expected) if bad.any() else None


def differing(found: Tensor, expected: Tensor) -> Tensor:
    return (found != expected) & ~(found.isnan() & expected.isnan())


@trusted()
def same_bits(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, this tells 0.0 from -0.0 and finds a NaN equal to itself."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    first, second = as_real(first), as_real(second)
    return torch.equal(first.view(WHOLE[first.itemsize]), second.view(WHOLE[first.itemsize]))


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and not unequal(as_real(first), as_real(second))


def same_tensors(
    first: dict[str, Tensor], second: dict[str, Tensor], same: Callable[[Tensor, Tensor], bool] = same_values
) -> bool:
    return first.keys() == second.keys() and all(same(tensor, second[name]) for name, tensor in first.items())


def as_real(tensor: Tensor) -> Tensor:
    """On the CPU, dense and real."""
    tensor = tensor.detach().cpu().to_dense().resolve_neg()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def position(flat: int, tensor: Tensor) -> list[int]:
    """The index of the element that stands at `flat` once the tensor is flattened."""
    return [flat // math.prod(tensor.shape[axis + 1 :]) % size for axis, size in enumerate(tensor.shape)]


def finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(nan=0, posinf=0, neginf=0)
