"""Turns the conditions of a linear algebra op into measures."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from runner.core.reasons.excuses import Cause, ErrorSize, WhyNot
from runner.worker.verify.compare import Excuse, Measure, defect, position, within
from runner.worker.verify.op.linalg.conditions import CONDITIONS, Condition, Problem

SQUARABLE = 1e15  # beyond this, or under its reciprocal, float32 cannot hold a long sum of squares

SMALLEST_FAULT = 0.02  # a result is not verified unless it would fare differently if it were this far off


def residuals_of(name: str, problem: Problem, arguments: Sequence[Any]) -> list["Residual"]:
    conditions = CONDITIONS[name].conditions(problem, *arguments)
    return [Residual(problem, condition) for condition in conditions if condition.errors.numel()]


@dataclass(frozen=True)
class Residual:
    """How far a result misses one of its conditions."""

    problem: Problem
    condition: Condition

    def measure(self, left_out: Tensor | None = None) -> Measure:
        condition, limit = self.condition, self.problem.limit
        errors = condition.errors if left_out is None else condition.errors.masked_fill(left_out, 0)
        shares = errors if condition.scale is None else (errors / condition.scale).masked_fill(errors == 0, 0)
        shares = shares.nan_to_num(math.inf, math.inf)
        at = position(int(shares.argmax()), shares)
        share, words = float(shares[tuple(at)]), f"it does not hold that {condition.claim}"
        words += f", in matrix {at[:-2]} of the batch" if at[:-2] else ""
        if condition.scale is None:
            return replace(defect(words) if share else within("exact", 0, 0), elements=0)
        if share == math.inf:
            return defect(f"{words}, by an error that is not finite")
        measure = replace(within(words, share, limit), elements=0)
        if condition.sizes is None:
            return measure
        sizes, scale = (tensor.expand_as(shares) for tensor in (condition.sizes, condition.scale))
        if not measure.ok:
            error = float((errors / sizes.amax(-2, keepdim=True))[shares > limit].max())
            return replace(measure, elements=1, size=ErrorSize(0, error, error))
        # A column is proved right by a tight limit, or by an error that is small whatever its limit. A matrix needs
        # half of its columns, and a batch half of its matrices.
        tight = (SMALLEST_FAULT / 2 * sizes > limit * scale).any(-2)
        small = (errors.amax(-2) < SMALLEST_FAULT / 4 * sizes.amax(-2)) & scale.isfinite().all(-2)
        columns, proving = (sizes != 0).any(-2).sum(-1), (tight | small).sum(-1)
        matrices, proved = int(columns.count_nonzero()), int(((columns > 0) & (2 * proving >= columns)).sum())
        return replace(measure, elements=matrices, inconclusive=2 * proved < matrices)

    def excuses(self) -> Iterator[Excuse]:
        """Those that follow from the inputs. Each covers one matrix of the batch, or one column of a solution."""
        matrix, errors, given = self.problem.matrix, self.condition.errors, self.condition.right_side
        lost = ~errors.isfinite()
        not_finite = ~matrix.isfinite().all(-1, keepdim=True).all(-2, keepdim=True)
        peaks = torch.cat([matrix.abs().amax(-1), matrix.abs().amax(-2)], -1)[..., None, :]  # of rows and columns
        extreme = ((peaks > SQUARABLE) | ((peaks > 0) & (peaks < 1 / SQUARABLE))).any(-1, keepdim=True)
        if given is not None:
            not_finite = not_finite | ~given.isfinite().all(-2, keepdim=True)
            extreme = extreme | (given.abs() > SQUARABLE).any(-2, keepdim=True)
        yield Excuse(WhyNot(Cause.NOT_FINITE_INPUT), not_finite.expand_as(errors))
        yield Excuse(WhyNot(Cause.OUT_OF_RANGE), extreme & lost)
        if self.problem.divides:
            yield Excuse(WhyNot(Cause.UNDEFINED), self.problem.singular()[..., None, None] & lost)
            for side in (matrix, matrix.mT):  # elimination may double the elements in each of its steps
                grown = torch.linalg.lu_factor_ex(side.where(side.isfinite(), 0)).LU.abs().amax((-2, -1), keepdim=True)
                yield Excuse(WhyNot(Cause.OUT_OF_RANGE), (grown > SQUARABLE) & lost)
