"""How to state what the results of a linear algebra op must satisfy."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from runner.worker.verify.op.limits.formula import ALGORITHM, MARGIN, TRUNCATION

UNDERFLOW = 2.0**-102  # float32 may flush 2**-126 to zero, which is one rounding of a value of this size
FINEST = 2.0**-45  # the least roundoff that is assumed, since the check's own float64 products round too
# Roundings that a short product may lose. With MARGIN, that is five times the most that MKL lost.
# An accelerator's library, for which there is no such measurement, gets what a matrix product does.
ON_A_CPU, ON_AN_ACCELERATOR = 16, ALGORITHM
ORTHOGONAL = 3  # times the limit of an LU: LAPACK's SVDs and eigenvalues were measured at up to three times its error
REFLECTION = 0.75  # roundings for each row. In a constant column they all err one way, which was measured at 0.45.
# Jacobi methods, which GPUs use for SVDs and eigenvalues, round once more in each rotation. cuSOLVER's singular values
# are off by up to 3.3 roundings for each row of the matrix (pytorch/pytorch#48436). This many are allowed.
JACOBI = 24


@dataclass(frozen=True)
class Condition:
    """One thing that must hold of a result. The last two dimensions of each tensor belong to one matrix of a batch."""

    result: int  # its place among the op's results
    claim: str
    errors: Tensor
    scale: Tensor | None = None  # the size of the terms, of which rounding may lose a share; None if nothing rounds
    sizes: Tensor | None = None  # of the values that it pins down; None if it is only a side condition
    right_side: Tensor | None = None  # of a system of equations, whose columns are solved independently

    def unless(self, undefined: Tensor) -> "Condition":
        """Leave out the marked matrices of the batch, which then count as proving nothing."""
        undefined = undefined[..., None, None]
        scale = None if self.scale is None else self.scale.where(~undefined, math.inf)
        return replace(self, errors=self.errors.masked_fill(undefined, 0), scale=scale)


@dataclass
class Problem:
    """One call as its conditions see it. Its tensors are on the host, in float64 or complex128."""

    results: Sequence[Tensor]
    dtype: torch.dtype  # in which the device computed
    on_cpu: bool
    products: float  # the relative error of the device's matrix products, where it shortens them as TF32 does
    matrix: Tensor = field(init=False)
    divides: bool = False

    def read(self, matrix: Tensor, divides: bool = False) -> Tensor:
        """Note the matrix as the op reads it, and whether the op may give NaN for one that is singular.

        Returns it with zeros for NaN and infinity, which torch's float64 kernels would refuse.
        """
        self.matrix, self.divides = matrix, divides
        return matrix.where(matrix.isfinite(), 0)

    def singular(self) -> Tensor:
        """Marks the matrices that rounding alone could make singular, whatever the scale of their rows and columns."""
        values = torch.linalg.svdvals(equilibrated(self.matrix.where(self.matrix.isfinite(), 0))[0])
        return values[..., -1] <= self.limit * values[..., 0]

    @property
    def eps(self) -> float:
        return torch.finfo(self.dtype).eps

    @property
    def roundoff(self) -> float:
        return max(self.eps / 2, FINEST)

    @property
    def limit(self) -> float:
        """The share of a condition's scale that rounding explains. It grows as a matrix product's limit does."""
        length, least = max(self.matrix.shape[-2:]), ON_A_CPU if self.on_cpu else ON_AN_ACCELERATOR
        return MARGIN * self.roundoff * (least + math.sqrt(length) + length / TRUNCATION)

    @property
    def orthogonal(self) -> float:
        """How many times that limit a method may lose that works by reflections or rotations, as QR and the SVD do."""
        short, long = sorted(self.matrix.shape[-2:])
        roundings = REFLECTION * long + (0 if self.on_cpu else JACOBI * short)
        return ORTHOGONAL + roundings * self.roundoff / self.limit


Conditions = Iterator[Condition]


@dataclass(frozen=True)
class Entry:
    conditions: Callable[..., Conditions]  # it takes a Problem, and then the op's arguments in their order
    unique: tuple[int, ...]  # the results that have only one right value, so that a reproducer can compare them


CONDITIONS: dict[str, Entry] = {}


def conditions_of(*names: str, unique: tuple[int, ...] = ()) -> Callable[[Any], Any]:
    """Make a function the source of the conditions of these ATen ops."""

    def register(function: Any) -> Any:
        CONDITIONS.update(dict.fromkeys(names, Entry(function, unique)))
        return function

    return register


def holds(result: int, claim: str, truth: Tensor, dims: int) -> Condition:
    """A condition with no rounding in it. The last `dims` dimensions of `truth` belong to one matrix."""
    broken = (~truth).unsqueeze(-1).flatten(-1 - dims).any(-1)
    return Condition(result, claim, broken[..., None, None].double())


def elementwise(result: int, claim: str, found: Tensor, expected: Tensor, terms: Tensor) -> Condition:
    """An equation in which each element is right to within the rounding of its own terms."""
    sizes = expected.abs().expand_as(found)
    return Condition(result, claim, (found - expected).abs(), terms + sizes + UNDERFLOW, sizes)


def normwise(result: int, claim: str, found: Tensor, expected: Tensor, norm: Tensor) -> Conditions:
    """An equation whose rows and columns are right only to within the rounding of the whole matrix's norm."""
    gap, scale = found - expected, norm[..., None, None] + UNDERFLOW
    yield Condition(result, claim, column_norms(gap), scale, column_norms(expected))
    yield Condition(result, claim, column_norms(gap.mT), scale, column_norms(expected.mT))


def term_sizes(*factors: Tensor) -> Tensor:
    """The root sum of squares of the terms in each element of a product, which is how rounding errors add up."""
    squares = factors[-1].abs().square() + UNDERFLOW**2
    for factor in reversed(factors[:-1]):
        squares = (factor.abs().square() + UNDERFLOW**2) @ squares
    return squares.sqrt_()


def column_norms(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix, dim=-2, keepdim=True)


def diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype)


def mirrored(matrix: Tensor, upper: bool, hermitian: bool = True) -> Tensor:
    """The Hermitian or symmetric matrix for which one triangle stands. The other triangle may hold anything."""
    half, middle = matrix.triu(1) if upper else matrix.tril(-1), diagonal(matrix)
    return half + half.mH + middle.real.diag_embed() if hermitian else half + half.mT + middle.diag_embed()


def equilibrated(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Divide each row, and then each column, by its largest element. Also returns what each element was divided by."""
    rows = matrix.abs().amax(-1, keepdim=True).clamp_min(UNDERFLOW)
    divisors = rows * (matrix.abs() / rows).amax(-2, keepdim=True).clamp_min(UNDERFLOW)
    return matrix / divisors, divisors
