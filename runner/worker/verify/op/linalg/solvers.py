"""The conditions of solvers and inverses."""

from dataclasses import replace

import torch
from torch import Tensor

from runner.worker.verify.op.linalg.conditions import (
    UNDERFLOW,
    Condition,
    Conditions,
    Problem,
    conditions_of,
    diagonal,
    elementwise,
    equilibrated,
    holds,
    identity,
    term_sizes,
    zero_pivot,
)
from runner.worker.verify.op.linalg.factorisations import (
    is_lu,
    reports_zero_pivot,
    transposed_lu,
    unpacked_ldl,
    unpacked_lu,
)


def _solves(problem: Problem, a: Tensor, terms: Tensor, x: Tensor, b: Tensor, left: bool = True) -> Condition:
    """Returns the condition that `x` solves the system. `terms` is the `term_sizes` of the factors of `a`."""
    claim = "A @ X = B" if left else "X @ A = B"
    if not left:
        a, terms, x, b = a.mT, terms.mT, x.mT, b.mT
    x_sizes = x.abs()
    if not problem.on_cpu:  # A GPU library may multiply by the inverses of diagonal blocks, which is less stable.
        x_sizes = x_sizes + term_sizes(torch.linalg.inv_ex(a).inverse.nan_to_num(1 / UNDERFLOW), b)
    return replace(elementwise(0, claim, a @ x, b, term_sizes(terms + a.abs(), x_sizes)), right_side=b)


def _inverts(a: Tensor, terms: Tensor, x: Tensor) -> Conditions:
    """Yields the conditions that `x` is the inverse of `a`.

    A method keeps either `A @ X` or `X @ A` close to the identity. These two conditions follow from either.
    """
    terms = terms + a.abs()
    yield elementwise(0, "X @ A @ X = X", x @ a @ x, x, term_sizes(x, terms, x))
    trace = (a * x.mT).sum((-2, -1), keepdim=True)
    scale = (terms * x.mT.abs()).sum((-2, -1), keepdim=True)
    yield Condition(0, "the trace of A @ X is the size of A", (trace - a.shape[-1]).abs(), scale)


def as_matrices(a: Tensor, x: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `x` and `b` as single columns if torch takes `b`, by its shape, for a vector or a batch of vectors."""
    return (x[..., None], b[..., None]) if b.ndim == 1 or b.shape == a.shape[:-1] else (x, b)


@conditions_of("_linalg_solve_ex", unique=(0,))
def solve(problem: Problem, a: Tensor, b: Tensor, left: bool, check_errors: bool) -> Conditions:
    a = problem.set_matrix(a, divides=True)
    x, packed, pivots, info = problem.results
    lower, upper = unpacked_lu(packed, pivots)
    transposed = transposed_lu(a, lower, upper)
    terms = term_sizes(lower, upper)
    if x.numel():
        solved = _solves(problem, a, terms.mT.where(transposed, terms), *as_matrices(a, x, b), left)
        yield solved.unless(zero_pivot(upper))
    yield from is_lu(1, a.mT.where(transposed, a), lower, upper)
    yield reports_zero_pivot(3, info, upper)


@conditions_of("linalg_lu_solve", unique=(0,))
def lu_solve(problem: Problem, packed: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> Conditions:
    lower, upper = unpacked_lu(packed, pivots)
    factors = (upper.mH, lower.mH) if adjoint else (lower, upper)
    a = problem.set_matrix(factors[0] @ factors[1], divides=True)
    yield _solves(problem, a, term_sizes(*factors), problem.results[0], b, left).unless(zero_pivot(upper))


@conditions_of("linalg_ldl_solve", unique=(0,))
def ldl_solve(problem: Problem, packed: Tensor, pivots: Tensor, b: Tensor, hermitian: bool) -> Conditions:
    lower, blocks, upper = unpacked_ldl(packed, pivots, hermitian)
    a = problem.set_matrix(lower @ blocks @ upper, divides=True)
    yield _solves(problem, a, term_sizes(lower, blocks, upper), problem.results[0], b)


def _triangle(a: Tensor, upper: bool, unit: bool = False) -> Tensor:
    half = a.triu(int(unit)) if upper else a.tril(-int(unit))
    return half + identity(a.shape[-1], a) if unit else half


@conditions_of("linalg_solve_triangular", unique=(0,))
def solve_triangular(problem: Problem, a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Conditions:
    a = problem.set_matrix(_triangle(a, upper, unit), divides=True)
    yield _solves(problem, a, a.abs(), problem.results[0], b, left).unless(zero_pivot(a))


@conditions_of("triangular_solve", unique=(0,))
def triangular_solve(problem: Problem, b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> Conditions:
    yield from solve_triangular(problem, a.mT if transpose else a, b, upper != transpose, True, unit)
    copy = problem.results[1]
    if copy.numel():  # The op returns no copy of a sparse matrix.
        yield holds(1, "it is a copy of A", (copy == a) | a.isnan(), 2)


@conditions_of("cholesky_solve", "_cholesky_solve_helper", unique=(0,))
def cholesky_solve(problem: Problem, b: Tensor, factor: Tensor, upper: bool) -> Conditions:
    lower = (factor.mH if upper else factor).tril()
    a = problem.set_matrix(lower @ lower.mH, divides=True)
    yield _solves(problem, a, term_sizes(lower, lower.mH), problem.results[0], b).unless(zero_pivot(lower))


@conditions_of("cholesky_inverse", unique=(0,))
def cholesky_inverse(problem: Problem, factor: Tensor, upper: bool) -> Conditions:
    lower = (factor.mH if upper else factor).tril()
    a = problem.set_matrix(lower @ lower.mH, divides=True)
    no_factor = zero_pivot(lower) | (diagonal(lower) != diagonal(lower).real).any(-1)
    for condition in _inverts(a, term_sizes(lower, lower.mH), problem.results[0]):
        yield condition.unless(no_factor)


@conditions_of("linalg_inv_ex", unique=(0,))
def inverse(problem: Problem, a: Tensor, check_errors: bool) -> Conditions:
    """Checks an inverse. The kernel returns no factors, so the CPU's give their size, with room for other pivots."""
    a = problem.set_matrix(a, divides=True)
    x, info = problem.results
    own, transposed = (term_sizes(*unpacked_lu(*torch.linalg.lu_factor_ex(side)[:2])) for side in (a, a.mT))
    terms = torch.stack([own, transposed.mT, equilibrated(a)[1]]).nan_to_num(0).amax(0)
    for condition in _inverts(a, terms, x):
        yield condition.unless(info != 0)
    if info.any():
        yield holds(1, "info is 0 for a matrix that is not singular", (info == 0) | problem.singular(), 0)
