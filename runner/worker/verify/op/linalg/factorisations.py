"""The conditions of factorisations, determinants and eigenvalues."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from runner.worker.verify.op.linalg.conditions import (
    UNDERFLOW,
    Condition,
    Conditions,
    Problem,
    column_norms,
    conditions_of,
    diagonal,
    elementwise,
    holds,
    identity,
    mirrored,
    normwise,
    term_sizes,
    zero_pivot,
)
from runner.worker.verify.references import NoReference

# Balancing a matrix stops after this many sweeps. The value is empirical.
BALANCING_SWEEPS = 32
# No element of L is larger than this after pivoting. The bound is 1, or the root of 2 for a complex matrix, since
# LAPACK picks complex pivots by |re| + |im|.
LARGEST_MULTIPLIER = 1.5


def orthonormal(result: int, claim: str, columns: Tensor, scale: float) -> Condition:
    unit = identity(columns.shape[-1], columns)
    return elementwise(result, claim, columns.mH @ columns, unit, torch.tensor(scale))


def reference_svd(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the CPU's SVD in float64. The singular values are recomputed from the vectors, not taken on trust."""
    u, _, vh = torch.linalg.svd(a, full_matrices=False)
    return u, (u.conj() * (a @ vh.mH)).sum(-2).real.abs(), vh


def diagonalises(result: int, claim: str, a: Tensor, u: Tensor, values: Tensor, vh: Tensor, scale: float) -> Conditions:
    """Yields the conditions that `u @ diag(values) @ vh` equals `a`."""
    norm = scale * values.abs().amax(-1)
    yield from normwise(result, claim, u * values[..., None, :] @ vh, a, norm)
    # An error in one value is spread over all of that product, and shows more plainly here.
    gaps = (u.conj() * (a @ vh.mH)).sum(-2) - values
    yield Condition(result, claim, gaps.abs()[..., None, :], norm[..., None, None] + UNDERFLOW)


@conditions_of("_linalg_svd", unique=(1,))
def svd(problem: Problem, a: Tensor, full_matrices: bool, compute_uv: bool, driver: str | None) -> Conditions:
    if driver == "gesvda":
        raise NoReference("its driver, gesvda, is approximate by design")
    a = problem.set_matrix(a)
    u, s, vh = problem.results
    count = min(a.shape[-2:])
    if compute_uv:
        yield orthonormal(0, "U.mH @ U = I", u, problem.orthogonal_factor)
        yield orthonormal(2, "Vh @ Vh.mH = I", vh.mH, problem.orthogonal_factor)
    else:
        u, _, vh = reference_svd(a)
    yield from diagonalises(
        1, "U @ diag(S) @ Vh = A", a, u[..., :count], s, vh[..., :count, :], problem.orthogonal_factor
    )
    yield holds(1, "S is descending and not negative", s.diff(append=s[..., :1] * 0) <= 0, 1)


@conditions_of("_linalg_eigh", unique=(0,))
def eigh(problem: Problem, a: Tensor, triangle: str, compute_v: bool) -> Conditions:
    a = problem.set_matrix(mirrored(a, triangle.upper() == "U"))
    values, vectors = problem.results
    if compute_v:
        yield orthonormal(1, "V.mH @ V = I", vectors, problem.orthogonal_factor)
    else:
        vectors = torch.linalg.eigh(a).eigenvectors
    yield from diagonalises(0, "V @ diag(L) @ V.mH = A", a, vectors, values, vectors.mH, problem.orthogonal_factor)
    yield holds(0, "the eigenvalues are ascending", values.diff() >= 0, 1)


def _balancing(a: Tensor) -> Tensor:
    """Returns a column `d` for which each row of `a * d.mT / d` is about as long as the column that it crosses."""
    scales = torch.ones((*a.shape[:-1], 1), dtype=torch.float64)
    for _ in range(BALANCING_SWEEPS):
        balanced = a * scales.mT / scales
        ratios = ((column_norms(balanced.mT) + UNDERFLOW) / (column_norms(balanced) + UNDERFLOW)).mT
        uneven = ratios.log2().abs() > 1
        if not uneven.any():
            break
        scales = scales * ratios.where(uneven, 1) ** 0.25  # This is half a step, since all rows move at once.
    return scales


@conditions_of("linalg_eig", "_linalg_eigvals", "linalg_eigvals")
def eig(problem: Problem, a: Tensor) -> Conditions:
    """Checks that each eigenvalue that the CPU finds is among the device's, to within its own condition number.

    A kernel may balance the matrix first. Its errors are then small for the balanced matrix, and not for this one.
    """
    a = problem.set_matrix(a).to(torch.complex128)
    values = problem.results[0][..., None, :]
    scales = _balancing(a)
    norm, balanced_norm = (
        problem.orthogonal_factor * torch.linalg.matrix_norm(matrix, keepdim=True) + UNDERFLOW
        for matrix in (a, a * scales.mT / scales)
    )
    # An eigenvalue's condition number is 1 / |overlap|, from its left and right eigenvectors of length 1.
    right = torch.linalg.eig(a).eigenvectors
    left = torch.linalg.inv_ex(right).inverse.mT
    left = (left / column_norms(left)).nan_to_num(0, 0, 0)
    overlap = (left * right).sum(-2, keepdim=True)
    expected = ((left * (a @ right)).sum(-2, keepdim=True) / overlap).nan_to_num(0, 0, 0)
    cpu_residual = column_norms(a @ right - right * expected) + column_norms(a.mT @ left - left * expected)
    scale = norm + balanced_norm * column_norms(left * scales) * column_norms(right / scales)
    scale = scale + cpu_residual / problem.roundoff
    gaps = (values.mT - expected).abs().amin(-2, keepdim=True)
    has_vectors = len(problem.results) > 1
    sizes = None if has_vectors else expected.abs()
    yield Condition(0, "each eigenvalue of A is among them", gaps, scale / overlap.abs(), sizes)
    gap = (values.sum(-1) - diagonal(a).sum(-1, keepdim=True)).abs()[..., None]
    yield Condition(0, "they add up to the trace of A", gap, norm * math.sqrt(a.shape[-1]))
    if has_vectors:
        vectors = problem.results[1]
        yield elementwise(1, "each eigenvector has length 1", column_norms(vectors), torch.ones(()), torch.ones(()))
        scale = norm + balanced_norm * scales.amax(-2, keepdim=True) * column_norms(vectors / scales)
        yield Condition(1, "A @ V = V @ diag(L)", column_norms(a @ vectors - vectors * values), scale, column_norms(a))


@conditions_of("linalg_qr")
def qr(problem: Problem, a: Tensor, mode: str) -> Conditions:
    a = problem.set_matrix(a)
    q, r = problem.results
    yield holds(1, "R is upper triangular", r.tril(-1) == 0, 2)
    if mode == "r":
        terms = problem.orthogonal_factor * column_norms(a).mT * column_norms(a)
        yield elementwise(1, "R.mH @ R = A.mH @ A", r.mH @ r, a.mH @ a, terms)
    else:
        yield from _qr(problem, a, q, r, q_position=0, r_position=1)


@conditions_of("geqrf")
def geqrf(problem: Problem, a: Tensor) -> Conditions:
    packed, tau = problem.results
    count = min(a.shape[-2:])
    q = torch.linalg.householder_product(packed[..., :count], tau)
    yield from _qr(problem, problem.set_matrix(a), q, packed[..., :count, :].triu(), q_position=1, r_position=0)


def _qr(problem: Problem, a: Tensor, q: Tensor, r: Tensor, q_position: int, r_position: int) -> Conditions:
    """Checks `Q @ R = A` relative to each column's own length, which is how Householder's method rounds."""
    yield orthonormal(q_position, "Q.mH @ Q = I", q, problem.orthogonal_factor)
    lengths = column_norms(a) + UNDERFLOW
    by_column, by_row = normwise(
        r_position, "Q @ R = A", q @ r / lengths, a / lengths, torch.tensor(problem.orthogonal_factor)
    )
    yield by_column
    yield replace(by_row, errors=by_row.errors / math.sqrt(a.shape[-1]))  # A row may gather the errors of all columns.


@conditions_of("linalg_cholesky_ex", unique=(0,))
def cholesky(problem: Problem, a: Tensor, upper: bool, check_errors: bool) -> Conditions:
    a = problem.set_matrix(mirrored(a, upper))
    factor, info = problem.results
    lower = factor.mH if upper else factor
    refused = info != 0
    yield elementwise(0, "L @ L.mH = A", lower @ lower.mH, a, term_sizes(lower, lower.mH)).unless(refused)
    shaped = (lower.triu(1) == 0).all(-1) & (diagonal(lower).real >= 0)
    yield holds(0, "L is triangular, with a positive diagonal", shaped, 1).unless(refused)
    if refused.any():  # Refusing is right for a matrix that rounding alone could make indefinite.
        roots = diagonal(a).abs().sqrt().clamp_min(UNDERFLOW)
        spectrum = torch.linalg.eigvalsh(a / roots[..., None] / roots[..., None, :])
        definite = (spectrum[..., 0] > problem.limit * spectrum[..., -1].abs()) & (roots.square() > UNDERFLOW).all(-1)
        yield holds(1, "info is 0 for a positive definite matrix", ~(refused & definite), 0)


@conditions_of("cholesky", unique=(0,))
def cholesky_that_raises(problem: Problem, a: Tensor, upper: bool) -> Conditions:
    problem.results = [*problem.results, torch.zeros(a.shape[:-2])]  # The op returned, so each `info` was 0.
    return cholesky(problem, a, upper, True)


def unpacked_lu(packed: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `P @ L` and `U`. Pivot `i` is the row, counted from 1, with which row `i` was swapped."""
    rows, count = packed.shape[-2], min(packed.shape[-2:])
    lower = packed[..., :count].tril(-1) + torch.eye(rows, count)
    others = (pivots.long() - 1).clamp(0, rows - 1).expand(*packed.shape[:-2], count)
    order = torch.arange(rows).expand(packed.shape[:-1]).clone()
    for row, other in enumerate(others.split(1, -1)):
        moved = order.gather(-1, other)
        order.scatter_(-1, other, order[..., row : row + 1].clone())
        order[..., row : row + 1] = moved
    return lower.take_along_dim(order.argsort()[..., None], -2), packed[..., :count, :].triu()


def is_lu(result: int, a: Tensor, lower: Tensor, upper: Tensor, pivoted: bool = True) -> Conditions:
    """Yields the conditions that `lower @ upper` is an LU factorisation of `a`. `lower` includes the permutation."""
    product = elementwise(result, "P @ L @ U = A", lower @ upper, a, term_sizes(lower, upper))
    if not pivoted:
        yield product.unless(zero_pivot(upper))
        return
    yield product
    # Without a bound on L, huge factors would set their own limit.
    has_pivot = (diagonal(upper).abs() > UNDERFLOW)[..., None, :]
    large = (lower.abs() > LARGEST_MULTIPLIER) & lower.isfinite() & has_pivot
    yield holds(result, "no element of L is over 1", ~large, 2)


def transposed_lu(a: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Marks the matrices whose factors are those of the transpose, which torch takes if that saves it a copy."""
    product, terms = lower @ upper, term_sizes(lower, upper)
    own, other = (((product - side).abs() / terms).nan_to_num(0).amax((-2, -1), keepdim=True) for side in (a, a.mT))
    return other < own


def reports_zero_pivot(result: int, info: Tensor, upper: Tensor) -> Condition:
    agrees = (info != 0) == zero_pivot(upper)
    return holds(result, "info tells of a zero pivot", agrees | ~diagonal(upper).isfinite().all(-1), 0)


@conditions_of("linalg_lu_factor_ex")
def lu_factor(problem: Problem, a: Tensor, pivot: bool, check_errors: bool) -> Conditions:
    packed, pivots, info = problem.results
    lower, upper = unpacked_lu(packed, pivots)
    yield from is_lu(0, problem.set_matrix(a, divides=True), lower, upper, pivot)
    yield reports_zero_pivot(2, info, upper)


@conditions_of("linalg_lu")
def lu(problem: Problem, a: Tensor, pivot: bool) -> Conditions:
    p, lower, upper = problem.results
    yield from is_lu(2, problem.set_matrix(a, divides=True), p @ lower if pivot else lower, upper, pivot)
    yield holds(1, "L is lower triangular, with ones on its diagonal", lower.triu() == torch.eye(*lower.shape[-2:]), 2)
    yield holds(2, "U is upper triangular", upper.tril(-1) == 0, 2)
    if pivot:
        yield holds(0, "P is a permutation", ((p == 0) | (p == 1)).all(-1) & (p.sum(-1) == 1) & (p.sum(-2) == 1), 1)


@conditions_of("_linalg_det", "_linalg_slogdet", unique=(0, -3))
def determinant(problem: Problem, a: Tensor) -> Conditions:
    """Checks that the LU factors are right, and that the determinant follows from them."""
    a = problem.set_matrix(a, divides=True)
    *found, packed, pivots = problem.results
    lower, upper = unpacked_lu(packed, pivots)
    yield from is_lu(len(found), a.mT.where(transposed_lu(a, lower, upper), a), lower, upper)
    pivot_values = diagonal(upper)[..., None, :]
    swaps = (pivots != torch.arange(1, a.shape[-1] + 1)).sum(-1)[..., None, None]
    sign = pivot_values.sgn().prod(-1, keepdim=True) * (-1) ** swaps
    logs = pivot_values.abs().log()
    found = [tensor[..., None, None] for tensor in found]
    if len(found) == 2:
        yield from _is_sign_and_logarithm(found[0], found[1], sign, logs)
    else:
        yield _is_product_of_pivots(problem, found[0], sign, logs)


def _is_sign_and_logarithm(found_sign: Tensor, found_log: Tensor, sign: Tensor, logs: Tensor) -> Conditions:
    yield elementwise(0, "the sign is that of the pivots", found_sign, sign, torch.ones(()))
    log = logs.sum(-1, keepdim=True)
    gap = (found_log - log).abs().masked_fill(found_log == log, 0)
    terms = 1 + logs.nan_to_num(0, 0, 0).abs().sum(-1, keepdim=True)
    yield Condition(1, "it is the sum of the pivots' logarithms", gap, terms)


def _is_product_of_pivots(problem: Problem, found: Tensor, sign: Tensor, logs: Tensor) -> Condition:
    size = logs.sum(-1, keepdim=True).exp()
    product = replace(
        elementwise(0, "it is the product of the pivots", found, sign * size, torch.zeros(())), scale=size
    )
    # A kernel multiplies the pivots in any order, so a part of the product may leave the dtype's range.
    logs = logs.nan_to_num(0, 0, 0)
    largest_log = torch.maximum(logs.clamp_min(0).sum((-2, -1)), -logs.clamp_max(0).sum((-2, -1)))
    may_overflow = largest_log > -math.log(torch.finfo(problem.dtype).tiny)
    return product.unless(may_overflow & ~(product.errors < problem.limit * size)[..., 0, 0])


def unpacked_ldl(packed: Tensor, pivots: Tensor, hermitian: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the three factors of LAPACK's `sytrf`. Two negative pivots in a row mark a 2 by 2 block of D."""
    size = packed.shape[-1]
    lowers, blocks = packed.tril(-1).reshape(-1, size, size), diagonal(packed).diag_embed().reshape(-1, size, size)
    for lower, block, swaps in zip(lowers, blocks, pivots.reshape(-1, size).tolist(), strict=True):
        steps = []
        row = 0
        while row < size:
            last = min(row + 1, size - 1) if swaps[row] < 0 else row
            if last > row:
                block[last, row], lower[last, row] = lower[last, row], 0
            steps.append((row, last, min(abs(swaps[row]), size) - 1))
            row = last + 1
        diagonal(lower).fill_(1)
        for row, last, other in reversed(steps):  # Each swap moves only the columns from its own step on.
            if last != other:
                lower[[last, other], row:] = lower[[other, last], row:]
    lowers = lowers.view(packed.shape)
    return lowers, mirrored(blocks.view(packed.shape), False, hermitian), lowers.mH if hermitian else lowers.mT


@conditions_of("linalg_ldl_factor_ex")
def ldl_factor(problem: Problem, a: Tensor, hermitian: bool, check_errors: bool) -> Conditions:
    a = problem.set_matrix(mirrored(a, False, hermitian), divides=True)
    packed, pivots, info = problem.results
    lower, blocks, upper = unpacked_ldl(packed, pivots, hermitian)
    singular = (blocks == 0).all(-1).any(-1)
    product = elementwise(0, "L @ D @ L.mT = A", lower @ blocks @ upper, a, term_sizes(lower, blocks, upper))
    yield product.unless(singular & (info != 0))
    yield holds(2, "info is 0 unless a pivot is zero", (info == 0) | singular | ~blocks.isfinite().all(-1).all(-1), 0)
