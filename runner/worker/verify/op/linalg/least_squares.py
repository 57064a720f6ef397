"""States what the results of `lstsq` and `pinv` must satisfy.

In the basis of A's singular vectors, both are one division for each singular value that is kept. The solution of least
norm has no part along the other vectors. A kernel compares rounded singular values with its cutoff, so several ranks
may be right. The kept vectors are the less exact, the closer the smallest kept value is to the largest dropped one.
"""

import math

import torch
from torch import Tensor

from runner.worker.verify.op.linalg.conditions import (
    UNDERFLOW,
    Condition,
    Conditions,
    Problem,
    column_norms,
    conditions_of,
    holds,
    mirrored,
    normwise,
)
from runner.worker.verify.op.linalg.factorisations import diagonalises, reference_svd
from runner.worker.verify.op.linalg.solvers import as_matrices

# On a CPU, a zero singular value may come out as this many roundings of the largest, times the root of the matrix's
# size. The value is empirical.
RANK_NOISE = 4
# In a matrix larger than 25, `gelsd` treats singular values as equal if they differ by half this many roundings.
GELSD_DEFLATION, GELSD_SMALL_SIZE = 128, 25
# `gelsy` only estimates the singular values, and may miss them by this factor, times the root of the matrix's size.
# The value is empirical.
GELSY_ESTIMATE = 4


def _noise(problem: Problem, s: Tensor, driver: str = "") -> Tensor:
    """Returns how far rounding may move a small singular value."""
    if not problem.on_cpu:
        return s[..., :1] * (problem.limit * problem.orthogonal_factor)
    roundings = RANK_NOISE * math.sqrt(max(problem.matrix.shape[-2:]))
    if driver == "gelsd" and s.shape[-1] > GELSD_SMALL_SIZE:
        roundings += GELSD_DEFLATION
    return s[..., :1] * (roundings * problem.eps / 2)


def _ranks(problem: Problem, s: Tensor, cutoff: Tensor, driver: str = "") -> tuple[Tensor, Tensor]:
    """Returns the lowest and the highest rank that a healthy kernel may find."""
    noise = _noise(problem, s, driver)
    slack = (
        GELSY_ESTIMATE * math.sqrt(s.shape[-1]) if driver == "gelsy" else 1 + problem.limit * problem.orthogonal_factor
    )
    return (s > (cutoff + noise) * slack).sum(-1), (s > cutoff / slack - noise).sum(-1)


def _split(s: Tensor, rank: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns which singular values this rank keeps, the largest that it drops, and the smallest that it keeps."""
    kept = torch.arange(s.shape[-1]) < rank[..., None]
    return kept, s.where(~kept, 0).amax(-1, keepdim=True), s.where(kept, math.inf).amin(-1, keepdim=True)


@conditions_of("linalg_lstsq", unique=(0, 2, 3))
def lstsq(problem: Problem, a: Tensor, b: Tensor, rcond: float | None, driver: str | None) -> Conditions:
    """Checks that the device's rank is plausible, and then that its solution is right for that rank."""
    x, _, rank, values = problem.results
    x, b = as_matrices(a, x, b)
    rows, columns = a.shape[-2:]
    default_driver = "gelsy" if problem.on_cpu else "gels"
    driver = (driver or default_driver).lower()
    # A kernel scales all columns of `b` together, so one that is not finite spoils the others.
    finite_b = b.isfinite().all(-1, keepdim=True).all(-2, keepdim=True)
    a = problem.set_matrix(a.where(finite_b, math.nan), divides=driver == "gels")
    u, s, vh = reference_svd(a)
    if driver == "gels":  # This driver assumes full rank.
        rank = torch.full(a.shape[:-2], s.shape[-1])
    else:
        rcond = problem.eps * max(rows, columns) if rcond is None else rcond
        lowest, highest = _ranks(problem, s, max(rcond, 0) * s[..., :1], driver)
        yield holds(2, "this is the rank of A", (lowest <= rank) & (rank <= highest), dims=0)
        rank = rank.clamp(lowest, highest)
    if driver in ("gelsd", "gelss"):
        yield from diagonalises(3, "U @ diag(S) @ Vh = A", a, u, values, vh, problem.orthogonal_factor)
    else:
        # A QR factorisation of full rank does not depend on the scale of each column, or of each row if A is wide.
        lengths = column_norms(a if rows >= columns else a.mT) + UNDERFLOW
        lengths = lengths.where((rank == s.shape[-1])[..., None, None] & (rows >= columns or driver == "gels"), 1)
        if rows >= columns:
            a, x = a / lengths, x * lengths.mT
        else:
            a, b = a / lengths.mT, b / lengths.mT
        u, s, vh = reference_svd(a)
    yield from _solves_least_squares(problem, a, (u, s, vh), x, b, rank, driver)


def _solves_least_squares(
    problem: Problem, a: Tensor, svd: tuple[Tensor, Tensor, Tensor], x: Tensor, b: Tensor, rank: Tensor, driver: str
) -> Conditions:
    u, s, vh = svd
    kept, dropped, smallest = (tensor[..., None] for tensor in _split(s, rank))
    s = s[..., None]
    largest = s[..., :1, :]
    singular = (smallest <= problem.limit * largest)[..., 0, 0]
    y, c = vh @ x, u.mH @ b  # In the basis of the singular vectors, the system is `s * y = c`.
    residual = column_norms(a @ x - b)

    # The kernel solves exactly for a matrix that is this far from A, in units of the limit.
    backward_error = largest
    if driver == "gelsy":  # This driver also drops a block of R.
        backward_error = largest + dropped * GELSY_ESTIMATE * math.sqrt(a.shape[-1]) / problem.limit
    backward_error = backward_error * problem.orthogonal_factor + UNDERFLOW
    scale = backward_error * column_norms(x) + problem.orthogonal_factor * column_norms(b) + UNDERFLOW

    fit_scale = scale + backward_error * residual / (s - dropped).clamp_min(UNDERFLOW**2)
    misfit = (s * y - c).abs() * kept
    fit = Condition(0, "X minimises the norm of A @ X - B", misfit, fit_scale, sizes=c.abs() * kept, right_side=b)
    yield fit.unless(singular & (driver == "gels"))

    along_dropped = column_norms(x - vh.mH @ (y * kept))
    rotation = backward_error / (smallest - dropped).clamp_min(UNDERFLOW**2)
    least_scale = (1 + rotation) * column_norms(x) + UNDERFLOW
    yield Condition(0, "X is the solution of least norm", along_dropped, least_scale, right_side=b).unless(singular)

    squares = problem.results[1]
    if squares.numel():
        gaps = (squares.reshape(residual.shape).sqrt() - residual).abs()
        claim = "they are the squared norms of A @ X - B"
        # A squared norm may underflow, which moves the norm by the root of the smallest value that does not.
        yield Condition(1, claim, gaps, scale + UNDERFLOW**0.5 / problem.roundoff**0.5, right_side=b).unless(singular)


@conditions_of("linalg_pinv", unique=(0,))
def pinv(problem: Problem, a: Tensor, atol: Tensor | None, rtol: Tensor | None, hermitian: bool) -> Conditions:
    """Checks a pseudoinverse against that of the lowest plausible rank."""
    a = problem.set_matrix(mirrored(a, False) if hermitian else a)
    x = problem.results[0]
    u, s, vh = reference_svd(a)
    atol = torch.zeros(()) if atol is None else atol
    # As in torch, `rtol` defaults to zero if `atol` is positive.
    rtol = problem.eps * max(a.shape[-2:]) * (atol <= 0).double() if rtol is None else rtol
    lowest, highest = _ranks(problem, s, torch.maximum(atol[..., None], rtol[..., None] * s[..., :1]))
    kept, dropped, smallest = _split(s, lowest)
    expected = vh.mH * (1 / s).where(kept, 0)[..., None, :] @ u.mH
    rotation = problem.orthogonal_factor * s[..., :1] / (smallest - dropped)
    product_error = problem.products * math.sqrt(s.shape[-1]) / problem.limit  # torch ends with a matrix product.
    norm = (rotation + product_error) / smallest
    # A kernel may keep a singular value near the cutoff. Its reciprocal then dominates X, which is left unverified.
    reciprocal = 1 / (dropped + _noise(problem, s))[..., 0]
    kept_more = (highest > lowest) & (torch.linalg.matrix_norm(x - expected) > reciprocal / 2)
    # The middling singular values are inverted far more exactly than `norm` allows, so they show a wrong factor sooner.
    gaps = ((vh.mT * (x @ u)).sum(-2) * s - 1).abs().where(kept, 0)
    scale = problem.orthogonal_factor * s[..., :1] / (s - dropped)
    scale = scale + (problem.orthogonal_factor + product_error) * s / smallest
    inverted = Condition(0, "X inverts each singular value of A", gaps[..., None, :], scale.abs()[..., None, :])
    for condition in (*normwise(0, "X = V @ diag(1 / S) @ U.mH", x, expected, norm[..., 0]), inverted):
        yield condition.unless(kept_more & x.isfinite().all(-1).all(-1))
