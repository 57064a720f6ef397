"""The records and tools with which to state what the results of a linear algebra op must satisfy."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from runner.worker.verify.op.limits.formula import ALGORITHM_ROUNDINGS, MARGIN, TERMS_PER_TRUNCATION

# No scale is smaller than this. float32 may flush 2**-126 to zero, which is one rounding of a value of this size.
UNDERFLOW = 2.0**-102
# No unit roundoff is taken to be smaller than this, since the check's own float64 products round too.
MIN_ROUNDOFF = 2.0**-45
# A short product may lose this many roundings on a CPU. With MARGIN, that is five times the most that MKL lost.
CPU_ROUNDINGS = 16
# An accelerator's library, for which there is no such measurement, gets what a matrix product does.
ACCELERATOR_ROUNDINGS = ALGORITHM_ROUNDINGS
# Orthogonal methods get this many times the limit of an LU. LAPACK's SVDs and eigenvalues were measured at up to three
# times the error of its LU.
ORTHOGONAL_FACTOR = 3
# A Householder reflection may lose this many roundings for each row. In a constant column they all err one way, which
# was measured at 0.45.
REFLECTION_ROUNDINGS = 0.75
# Jacobi methods, which GPUs use for SVDs and eigenvalues, round once more in each rotation. cuSOLVER's singular values
# are off by up to 3.3 roundings for each row of the matrix (pytorch/pytorch#48436). This many are allowed.
JACOBI_ROUNDINGS = 24


@dataclass(frozen=True)
class Condition:
    """One thing that must hold of a result. The last two dimensions of each tensor belong to one matrix of a batch."""

    result: int  # The position, among the op's results, of the one that is blamed if the condition fails.
    claim: str  # This text completes the message "it does not hold that ...".
    errors: Tensor
    scale: Tensor | None = None  # The size of the terms that are rounded. If it is None, any error fails.
    sizes: Tensor | None = None  # The size of the values that this verifies. It is None for a side condition.
    right_side: Tensor | None = None  # The B of `A @ X = B`, whose columns are solved independently.

    def unless(self, undefined: Tensor) -> "Condition":
        """Returns this condition without the marked matrices of the batch, which then count as unverified."""
        undefined = undefined[..., None, None]
        scale = None if self.scale is None else self.scale.where(~undefined, math.inf)
        return replace(self, errors=self.errors.masked_fill(undefined, 0), scale=scale)


@dataclass
class Problem:
    """One call of a linear algebra op. Its tensors are on the host, in float64 or complex128."""

    results: Sequence[Tensor]
    dtype: torch.dtype  # The dtype in which the device computed.
    on_cpu: bool
    products: float  # The relative error of the device's matrix products, if it shortens their operands as TF32 does.
    matrix: Tensor = field(init=False)
    divides: bool = False  # The op divides by pivots, so it may give NaN for a singular matrix.

    def set_matrix(self, matrix: Tensor, divides: bool = False) -> Tensor:
        """Records the matrix as the op reads it. The limits and the excuses depend on that matrix.

        Returns the matrix with zeros for NaN and infinity, which torch's float64 kernels would refuse.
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
        return max(self.eps / 2, MIN_ROUNDOFF)

    @property
    def limit(self) -> float:
        """The fraction of a condition's scale that rounding explains. It grows as a matrix product's limit does."""
        length = max(self.matrix.shape[-2:])
        roundings = CPU_ROUNDINGS if self.on_cpu else ACCELERATOR_ROUNDINGS
        return MARGIN * self.roundoff * (roundings + math.sqrt(length) + length / TERMS_PER_TRUNCATION)

    @property
    def orthogonal_factor(self) -> float:
        """The multiple of `limit` for a method that works by reflections or rotations, as QR and the SVD do."""
        short, long = sorted(self.matrix.shape[-2:])
        roundings = REFLECTION_ROUNDINGS * long + (0 if self.on_cpu else JACOBI_ROUNDINGS * short)
        return ORTHOGONAL_FACTOR + roundings * self.roundoff / self.limit


Conditions = Iterator[Condition]
Function = TypeVar("Function", bound=Callable[..., Conditions])


@dataclass(frozen=True)
class Entry:
    """How to check one op."""

    conditions: Callable[..., Conditions]  # This takes a Problem, and then the op's arguments in their order.
    unique: tuple[int, ...]  # These results have only one right value, so a reproducer can compare them.


CONDITIONS: dict[str, Entry] = {}


def conditions_of(*names: str, unique: tuple[int, ...] = ()) -> Callable[[Function], Function]:
    """Registers a function as the source of the conditions of these ATen ops."""

    def register(function: Function) -> Function:
        CONDITIONS.update(dict.fromkeys(names, Entry(function, unique)))
        return function

    return register


def holds(result: int, claim: str, truth: Tensor, dims: int) -> Condition:
    """Returns the condition that `truth` is all true. The last `dims` dimensions of `truth` belong to one matrix."""
    broken = (~truth).unsqueeze(-1).flatten(-1 - dims).any(-1)
    return Condition(result, claim, broken[..., None, None].double())


def elementwise(result: int, claim: str, found: Tensor, expected: Tensor, terms: Tensor) -> Condition:
    """Returns the condition that `found` equals `expected`, each element to within the rounding of its own `terms`."""
    sizes = expected.abs().expand_as(found)
    return Condition(result, claim, (found - expected).abs(), terms + sizes + UNDERFLOW, sizes)


def normwise(result: int, claim: str, found: Tensor, expected: Tensor, norm: Tensor) -> Conditions:
    """Yields the conditions that the columns, and then the rows, are right to within the rounding of `norm`."""
    gap = found - expected
    scale = norm[..., None, None] + UNDERFLOW
    yield Condition(result, claim, column_norms(gap), scale, column_norms(expected))
    yield Condition(result, claim, column_norms(gap.mT), scale, column_norms(expected.mT))


def term_sizes(*factors: Tensor) -> Tensor:
    """Returns the root sum of squares of the terms in each element of a product. Rounding errors add up that way."""
    squares = factors[-1].abs().square() + UNDERFLOW**2
    for factor in reversed(factors[:-1]):
        squares = (factor.abs().square() + UNDERFLOW**2) @ squares
    return squares.sqrt_()


def column_norms(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix, dim=-2, keepdim=True)


def diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def zero_pivot(factor: Tensor) -> Tensor:
    """Marks the matrices whose triangular factor has a zero on its diagonal."""
    return (diagonal(factor) == 0).any(-1)


def identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype)


def mirrored(matrix: Tensor, upper: bool, hermitian: bool = True) -> Tensor:
    """Returns the Hermitian or symmetric matrix for which one triangle stands. The other triangle may hold anything."""
    half = matrix.triu(1) if upper else matrix.tril(-1)
    if hermitian:
        return half + half.mH + diagonal(matrix).real.diag_embed()
    return half + half.mT + diagonal(matrix).diag_embed()


def equilibrated(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Divides each row, and then each column, by its largest element. Returns that and each element's divisor."""
    rows = matrix.abs().amax(-1, keepdim=True).clamp_min(UNDERFLOW)
    divisors = rows * (matrix.abs() / rows).amax(-2, keepdim=True).clamp_min(UNDERFLOW)
    return matrix / divisors, divisors
