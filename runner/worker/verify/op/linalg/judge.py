"""Turns the conditions of a linear algebra op into measures."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from runner.core.reasons.excuses import Cause, ErrorSize, WhyNot
from runner.worker.pytorch.tensors import position
from runner.worker.verify.compare import Excuse, Measure, defect, within
from runner.worker.verify.op.limits.formula import MAX_SQUARABLE
from runner.worker.verify.op.linalg.conditions import CONDITIONS, Condition, Problem

# A result counts as verified only if its measure would look different with a relative error of this size.
SMALLEST_FAULT = 0.02


def residuals_of(name: str, problem: Problem, arguments: Sequence[Any]) -> list["Residual"]:
    """Returns one residual for each condition of the op `name`."""
    conditions = CONDITIONS[name].conditions(problem, *arguments)
    return [Residual(problem, condition) for condition in conditions if condition.errors.numel()]


@dataclass(frozen=True)
class Residual:
    """How far a result misses one of its conditions."""

    problem: Problem
    condition: Condition

    def measure(self, left_out: Tensor | None = None) -> Measure:
        """Measures the worst element, apart from those that `left_out` marks. `elements` counts matrices."""
        condition, limit = self.condition, self.problem.limit
        errors = condition.errors if left_out is None else condition.errors.masked_fill(left_out, 0)
        relative = errors if condition.scale is None else (errors / condition.scale).masked_fill(errors == 0, 0)
        relative = relative.nan_to_num(math.inf, math.inf)
        at = position(int(relative.argmax()), relative)
        largest = float(relative[tuple(at)])
        words = f"it does not hold that {condition.claim}"
        if at[:-2]:
            words += f", in matrix {at[:-2]} of the batch"

        if condition.scale is None:
            return replace(defect(words) if largest else within("exact", 0, 0), elements=0)
        if largest == math.inf:
            return defect(f"{words}, by an error that is not finite")
        measure = replace(within(words, largest, limit), elements=0)
        if condition.sizes is None:
            return measure
        sizes, scale = condition.sizes.expand_as(relative), condition.scale.expand_as(relative)
        if not measure.ok:
            error = float((errors / sizes.amax(-2, keepdim=True))[relative > limit].max())
            return replace(measure, elements=1, size=ErrorSize(0, error, error))
        matrices, verified = _count_verified(errors, sizes, scale, limit)
        return replace(measure, elements=matrices, inconclusive=2 * verified < matrices)

    def excuses(self) -> Iterator[Excuse]:
        """Yields the excuses that follow from the inputs. Each covers whole matrices, or columns of a solution."""
        matrix, errors, right_side = self.problem.matrix, self.condition.errors, self.condition.right_side
        bad_input = ~matrix.isfinite().all(-1, keepdim=True).all(-2, keepdim=True)
        peaks = torch.cat([matrix.abs().amax(-1), matrix.abs().amax(-2)], -1)[..., None, :]  # One per row and column.
        extreme = ((peaks > MAX_SQUARABLE) | ((peaks > 0) & (peaks < 1 / MAX_SQUARABLE))).any(-1, keepdim=True)
        if right_side is not None:
            bad_input = bad_input | ~right_side.isfinite().all(-2, keepdim=True)
            extreme = extreme | (right_side.abs() > MAX_SQUARABLE).any(-2, keepdim=True)
        not_finite = ~errors.isfinite()
        yield Excuse(WhyNot(Cause.NOT_FINITE_INPUT), bad_input.expand_as(errors))
        yield Excuse(WhyNot(Cause.OUT_OF_RANGE), extreme & not_finite)
        if self.problem.divides:
            yield Excuse(WhyNot(Cause.UNDEFINED), self.problem.singular()[..., None, None] & not_finite)
            for side in (matrix, matrix.mT):  # Gaussian elimination may double the elements in each of its steps.
                grown = torch.linalg.lu_factor_ex(side.where(side.isfinite(), 0)).LU.abs().amax((-2, -1), keepdim=True)
                yield Excuse(WhyNot(Cause.OUT_OF_RANGE), (grown > MAX_SQUARABLE) & not_finite)


def _count_verified(errors: Tensor, sizes: Tensor, scale: Tensor, limit: float) -> tuple[int, int]:
    """Returns the number of matrices that are not all zero, and how many of those are verified.

    A column is verified by a tight limit, or by an error that is small whatever its limit. A matrix is verified if half
    of its nonzero columns are.
    """
    tight = (SMALLEST_FAULT / 2 * sizes > limit * scale).any(-2)
    small = (errors.amax(-2) < SMALLEST_FAULT / 4 * sizes.amax(-2)) & scale.isfinite().all(-2)
    columns = (sizes != 0).any(-2).sum(-1)
    verified_columns = (tight | small).sum(-1)
    return int(columns.count_nonzero()), int(((columns > 0) & (2 * verified_columns >= columns)).sum())
