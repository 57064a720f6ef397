"""Chooses which result of a wrong call a reproducer compares, and in which norm."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from runner.worker.pytorch.tensors import as_real, is_sparse
from runner.worker.verify.compare import differing, worst
from runner.worker.verify.explain.saved_call import SavedCall
from runner.worker.verify.references import NoReference

# A script's limit is at most this many times the op's own limit.
MAX_LIMIT_FACTOR = 10
# A solver in float32 does not have a relative error this large, unless its matrix is ill-conditioned.
CLEAR_SOLVER_ERROR = 1e-3
# Rounding alone is about this many times as large in the maximum norm as in the 2-norm.
PEAK_RATIO = 3


@dataclass(frozen=True)
class WrongResult:
    """The result of a call that is furthest off, and what it should be. Both are flattened, real and in float64."""

    name: str  # The op checker names results `output`, `output 1[2]` or `self[2]`.
    part: tuple[slice, ...]  # If only a piece of a large result was judged, this is its index.
    got: Tensor
    right: Tensor
    limit: float
    is_complex: bool
    is_sparse: bool


def wrong_result(call: SavedCall) -> WrongResult:
    """Runs the call and returns its worst result. Raises NoReference if no script could show that it is wrong."""
    check, returned = call.run_checked()
    if not check.measures:
        raise ValueError(f"the call cannot be judged in a new process: {check.why_not}")
    results = check.traits.results(check.args, check.kwargs, returned)
    piece = check.piece
    measure = worst(*check.measures)
    if not measure.name or (piece.stored and piece.place("", results)):
        raise NoReference("its result is sparse, and is malformed or too large to be made dense")
    parts = piece.results(results)
    expected = check.right_results(parts)

    if check.traits.is_solver:
        # Solvers and factorisations are judged by residuals, whose limit says nothing of the result's own error.
        name = _furthest_unique_result(parts, expected, measure.limit)
        limit = 1.0
    else:
        name = max((name for name in parts if measure.name.startswith(name)), key=len)
        limit = measure.limit
        if not limit and parts[name].is_floating_point():
            limit = torch.finfo(parts[name].dtype).eps

    got = as_real(parts[name]).double().flatten()
    right = as_real(expected[name]).double().flatten()
    if got.shape != right.shape:
        raise ValueError("its result has the wrong shape, which the fault's own message shows")
    whole_name = name if piece.item is None else name.replace("[0]", f"[{piece.item}]")
    whole = results[whole_name]
    part = piece.part(name, whole) if piece.cuts else None
    return WrongResult(whole_name, part or (), got, right, limit, parts[name].is_complex(), is_sparse(whole))


def _furthest_unique_result(results: dict[str, Tensor], expected: dict[str, Tensor], limit: float) -> str:
    """Returns the name of the worst among those results of a solver or a factorisation that have one right value."""
    errors = {
        name: clearest_error(as_real(results[name]).double(), as_real(right).double())[1]
        for name, right in expected.items()
        if right.numel() and right.shape == results[name].shape
    }
    if not errors or not max(errors.values()) > max(MAX_LIMIT_FACTOR * limit, CLEAR_SOLVER_ERROR):
        raise NoReference("the wrong result has several right values, or is too close to float64's to show plainly")
    return max(errors, key=errors.__getitem__)


def clearest_error(got: Tensor, right: Tensor) -> tuple[str, float]:
    """Returns the norm in which the relative error stands out more, as a method of Tensor, and the error in it."""
    errors = absolute_errors(got, right)
    sizes = right.nan_to_num(0, 0, 0).abs()
    overall = float(errors.norm() / sizes.norm().clamp_min(1e-300))
    peak = float(errors.max() / sizes.max().clamp_min(1e-300))
    return ("abs().max", peak) if peak > PEAK_RATIO * overall else ("norm", overall)


def absolute_errors(got: Tensor, right: Tensor) -> Tensor:
    """Returns each element's error. A NaN is no error where it is expected, and an infinite one elsewhere."""
    return (got - right).abs().nan_to_num(math.inf, math.inf).where(differing(got, right), 0)
