"""The conditions of solvers, inverses and least squares."""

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
    equilibrated,
    holds,
    identity,
    mirrored,
    normwise,
    term_sizes,
)
from runner.worker.verify.op.linalg.factorisations import (
    diagonalises,
    is_lu,
    reference_svd,
    tells_of_singular,
    transposed_lu,
    unpacked_ldl,
    unpacked_lu,
)

RANK_NOISE = 4  # times the root of its size, in roundings of the largest: what a zero singular value may come out as
DEFLATION, SMALL = 128, 25  # roundings, twice what `gelsd` takes for equal in a matrix that has more rows than this
ESTIMATE = 4  # times the root of its size: how far `gelsy`, which only estimates the singular values, may miss them


def _solves(problem: Problem, a: Tensor, terms: Tensor, x: Tensor, b: Tensor, left: bool = True) -> Condition:
    """`terms` has the size of the terms of each element of `a`, as the factors that the kernel uses make it up."""
    claim = "A @ X = B" if left else "X @ A = B"
    a, terms, x, b = (tensor if left else tensor.mT for tensor in (a, terms, x, b))
    reach = x.abs()
    if not problem.on_cpu:  # a GPU library may multiply by the inverses of diagonal blocks, which is less stable
        reach = reach + term_sizes(torch.linalg.inv_ex(a).inverse.nan_to_num(1 / UNDERFLOW), b)
    return replace(elementwise(0, claim, a @ x, b, term_sizes(terms + a.abs(), reach)), right_side=b)


def _inverts(a: Tensor, terms: Tensor, x: Tensor) -> Conditions:
    """A method keeps either `A @ X` or `X @ A` close to the identity. These two conditions follow from both."""
    terms = terms + a.abs()
    yield elementwise(0, "X @ A @ X = X", x @ a @ x, x, term_sizes(x, terms, x))
    trace, size = (a * x.mT).sum((-2, -1), keepdim=True), torch.tensor(a.shape[-1])
    scale = (terms * x.mT.abs()).sum((-2, -1), keepdim=True)
    yield Condition(0, "the trace of A @ X is the size of A", (trace - size).abs(), scale)


def _has_zero_pivot(factor: Tensor) -> Tensor:
    return (diagonal(factor) == 0).any(-1)


def _as_matrices(a: Tensor, x: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """torch takes `b` for a vector, or for a batch of them, if it has such a shape."""
    return (x[..., None], b[..., None]) if b.ndim == 1 or b.shape == a.shape[:-1] else (x, b)


@conditions_of("_linalg_solve_ex", unique=(0,))
def solve(problem: Problem, a: Tensor, b: Tensor, left: bool, check_errors: bool) -> Conditions:
    a, (x, packed, pivots, info) = problem.read(a, divides=True), problem.results
    lower, upper = unpacked_lu(packed, pivots)
    transposed, terms = transposed_lu(a, lower, upper), term_sizes(lower, upper)
    if x.numel():
        solved = _solves(problem, a, terms.mT.where(transposed, terms), *_as_matrices(a, x, b), left)
        yield solved.unless(_has_zero_pivot(upper))
    yield from is_lu(1, a.mT.where(transposed, a), lower, upper)
    yield tells_of_singular(3, info, upper)


@conditions_of("linalg_lu_solve", unique=(0,))
def lu_solve(problem: Problem, packed: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> Conditions:
    lower, upper = unpacked_lu(packed, pivots)
    factors = (upper.mH, lower.mH) if adjoint else (lower, upper)
    a = problem.read(factors[0] @ factors[1], divides=True)
    yield _solves(problem, a, term_sizes(*factors), problem.results[0], b, left).unless(_has_zero_pivot(upper))


@conditions_of("linalg_ldl_solve", unique=(0,))
def ldl_solve(problem: Problem, packed: Tensor, pivots: Tensor, b: Tensor, hermitian: bool) -> Conditions:
    lower, blocks, upper = unpacked_ldl(packed, pivots, hermitian)
    a = problem.read(lower @ blocks @ upper, divides=True)
    yield _solves(problem, a, term_sizes(lower, blocks, upper), problem.results[0], b)


def _triangle(a: Tensor, upper: bool, unit: bool = False) -> Tensor:
    half = a.triu(int(unit)) if upper else a.tril(-int(unit))
    return half + identity(a.shape[-1], a) if unit else half


@conditions_of("linalg_solve_triangular", unique=(0,))
def solve_triangular(problem: Problem, a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Conditions:
    a = problem.read(_triangle(a, upper, unit), divides=True)
    yield _solves(problem, a, a.abs(), problem.results[0], b, left).unless(_has_zero_pivot(a))


@conditions_of("triangular_solve", unique=(0,))
def triangular_solve(problem: Problem, b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> Conditions:
    yield from solve_triangular(problem, a.mT if transpose else a, b, upper != transpose, True, unit)
    if (copy := problem.results[1]).numel():  # a sparse matrix has none
        yield holds(1, "it is a copy of A", (copy == a) | a.isnan(), 2)


@conditions_of("cholesky_solve", "_cholesky_solve_helper", unique=(0,))
def cholesky_solve(problem: Problem, b: Tensor, factor: Tensor, upper: bool) -> Conditions:
    lower = (factor.mH if upper else factor).tril()
    a = problem.read(lower @ lower.mH, divides=True)
    yield _solves(problem, a, term_sizes(lower, lower.mH), problem.results[0], b).unless(_has_zero_pivot(lower))


@conditions_of("cholesky_inverse", unique=(0,))
def cholesky_inverse(problem: Problem, factor: Tensor, upper: bool) -> Conditions:
    lower = (factor.mH if upper else factor).tril()
    a = problem.read(lower @ lower.mH, divides=True)
    no_factor = _has_zero_pivot(lower) | (diagonal(lower) != diagonal(lower).real).any(-1)
    for condition in _inverts(a, term_sizes(lower, lower.mH), problem.results[0]):
        yield condition.unless(no_factor)


@conditions_of("linalg_inv_ex", unique=(0,))
def inverse(problem: Problem, a: Tensor, check_errors: bool) -> Conditions:
    """The kernel does not return its factors. The CPU's stand in for their size, with room for other pivots."""
    a, (x, info) = problem.read(a, divides=True), problem.results
    own, transposed = (term_sizes(*unpacked_lu(*torch.linalg.lu_factor_ex(side)[:2])) for side in (a, a.mT))
    terms = torch.stack([own, transposed.mT, equilibrated(a)[1]]).nan_to_num(0).amax(0)
    for condition in _inverts(a, terms, x):
        yield condition.unless(info != 0)
    if info.any():
        yield holds(1, "info is 0 for a matrix that is not singular", (info == 0) | problem.singular(), 0)


def _noise(problem: Problem, s: Tensor, driver: str = "") -> Tensor:
    """How far rounding may move a small singular value."""
    roundings = RANK_NOISE * math.sqrt(max(problem.matrix.shape[-2:]))
    roundings += DEFLATION * (driver == "gelsd" and s.shape[-1] > SMALL)
    return s[..., :1] * (roundings * problem.eps / 2 if problem.on_cpu else problem.limit * problem.orthogonal)


def _ranks(problem: Problem, s: Tensor, cutoff: Tensor, driver: str = "") -> tuple[Tensor, Tensor]:
    """The lowest and the highest rank that a kernel may find, since it compares rounded values with the cutoff."""
    noise = _noise(problem, s, driver)
    slack = ESTIMATE * math.sqrt(s.shape[-1]) if driver == "gelsy" else 1 + problem.limit * problem.orthogonal
    return (s > (cutoff + noise) * slack).sum(-1), (s > cutoff / slack - noise).sum(-1)


def _split(s: Tensor, rank: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns which singular values this rank keeps, the largest that it drops, and the smallest that it keeps."""
    kept = torch.arange(s.shape[-1]) < rank[..., None]
    return kept, s.where(~kept, 0).amax(-1, keepdim=True), s.where(kept, math.inf).amin(-1, keepdim=True)


@conditions_of("linalg_lstsq", unique=(0, 2, 3))
def lstsq(problem: Problem, a: Tensor, b: Tensor, rcond: float | None, driver: str | None) -> Conditions:
    """In the basis of A's singular vectors, least squares is one division for each singular value that is kept.

    The solution of least norm has no part along the other vectors. The device's rank is used, once it is plausible.
    """
    (x, squares, rank, values), (rows, columns) = problem.results, a.shape[-2:]
    (x, b), driver = _as_matrices(a, x, b), (driver or ("gelsy" if problem.on_cpu else "gels")).lower()
    # A kernel scales all columns of `b` together, so one that is not finite spoils the others.
    a = problem.read(a.where(b.isfinite().all(-1, keepdim=True).all(-2, keepdim=True), math.nan), driver == "gels")
    u, s, vh = reference_svd(a)
    if driver == "gels":  # it assumes full rank
        rank = torch.full(a.shape[:-2], s.shape[-1])
    else:
        rcond = problem.eps * max(rows, columns) if rcond is None else rcond
        lowest, highest = _ranks(problem, s, max(rcond, 0) * s[..., :1], driver)
        yield holds(2, "this is the rank of A", (lowest <= rank) & (rank <= highest), 0)
        rank = rank.clamp(lowest, highest)
    if driver in ("gelsd", "gelss"):
        yield from diagonalises(3, "U @ diag(S) @ Vh = A", a, u, values, vh, problem.orthogonal)
    else:  # a QR factorisation of full rank does not mind the scale of each column, or of each row if A is wide
        lengths = column_norms(a if rows >= columns else a.mT) + UNDERFLOW
        lengths = lengths.where((rank == s.shape[-1])[..., None, None] & (rows >= columns or driver == "gels"), 1)
        a, x, b = (a / lengths, x * lengths.mT, b) if rows >= columns else (a / lengths.mT, x, b / lengths.mT)
        u, s, vh = reference_svd(a)
    kept, dropped, smallest = (tensor[..., None] for tensor in _split(s, rank))
    s, y, c, missed = s[..., None], vh @ x, u.mH @ b, column_norms(a @ x - b)
    # The kernel solves for a matrix that is this far from A, in units of the limit. `gelsy` drops a block of R.
    moved = s[..., :1, :] + (dropped * ESTIMATE * math.sqrt(columns) / problem.limit if driver == "gelsy" else 0)
    moved, singular = moved * problem.orthogonal + UNDERFLOW, (smallest <= problem.limit * s[..., :1, :])[..., 0, 0]
    scale = moved * column_norms(x) + problem.orthogonal * column_norms(b) + UNDERFLOW
    fit = scale + moved * missed / (s - dropped).clamp_min(UNDERFLOW**2)
    claim = "X minimises the norm of A @ X - B"
    yield Condition(0, claim, (s * y - c).abs() * kept, fit, c.abs() * kept, b).unless(singular & (driver == "gels"))
    stray, turned = column_norms(x - vh.mH @ (y * kept)), moved / (smallest - dropped).clamp_min(UNDERFLOW**2)
    least = Condition(0, "X is the solution of least norm", stray, (1 + turned) * column_norms(x) + UNDERFLOW, None, b)
    yield least.unless(singular)
    if squares.numel():
        gaps = (squares.reshape(missed.shape).sqrt() - missed).abs()
        claim = "they are the squared norms of A @ X - B"
        yield Condition(1, claim, gaps, scale + UNDERFLOW**0.5 / problem.roundoff**0.5, None, b).unless(singular)


@conditions_of("linalg_pinv", unique=(0,))
def pinv(problem: Problem, a: Tensor, atol: Tensor | None, rtol: Tensor | None, hermitian: bool) -> Conditions:
    a, x = problem.read(mirrored(a, False) if hermitian else a), problem.results[0]
    u, s, vh = reference_svd(a)
    atol = torch.zeros(()) if atol is None else atol
    rtol = problem.eps * max(a.shape[-2:]) * (atol <= 0).double() if rtol is None else rtol
    lowest, highest = _ranks(problem, s, torch.maximum(atol[..., None], rtol[..., None] * s[..., :1]))
    kept, dropped, smallest = _split(s, lowest)
    expected = vh.mH * (1 / s).where(kept, 0)[..., None, :] @ u.mH
    turned = problem.orthogonal * s[..., :1] / (smallest - dropped)
    shortened = problem.products * math.sqrt(s.shape[-1]) / problem.limit  # torch ends with a matrix product
    norm = (turned + shortened) / smallest
    # A singular value that lies within rounding of the cutoff may have been kept. Its reciprocal is then the largest.
    reciprocal = 1 / (dropped + _noise(problem, s))[..., 0]
    kept_more = (highest > lowest) & (torch.linalg.matrix_norm(x - expected) > reciprocal / 2)
    # The middling singular values are inverted far more exactly than that, so they show a wrong factor sooner.
    gaps = ((vh.mT * (x @ u)).sum(-2) * s - 1).abs().where(kept, 0)
    scale = problem.orthogonal * s[..., :1] / (s - dropped) + (problem.orthogonal + shortened) * s / smallest
    inverted = Condition(0, "X inverts each singular value of A", gaps[..., None, :], scale.abs()[..., None, :])
    for condition in (*normwise(0, "X = V @ diag(1 / S) @ U.mH", x, expected, norm[..., 0]), inverted):
        yield condition.unless(kept_more & x.isfinite().all(-1).all(-1))
