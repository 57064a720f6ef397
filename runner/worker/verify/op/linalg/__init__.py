"""Checks solvers, inverses and factorisations by the equations that define them.

Two right results of such an op may differ in signs, pivots or order, and torch's float64 kernel shares the mistakes of
its float32 kernel. So the device's results are put back into the op's equations, such as `A @ X = B`, in float64. The
residual that a backward stable algorithm leaves is a few roundings of the terms in that product, however
ill-conditioned the matrix is. Each matrix of a batch has limits of its own.

For each op, one function yields its conditions. A condition holds if `errors <= Problem.limit * scale` in each element.
"""

from runner.worker.verify.op.linalg import factorisations, least_squares, solvers
from runner.worker.verify.op.linalg.conditions import CONDITIONS, Problem
from runner.worker.verify.op.linalg.judge import Residual, residuals_of

__all__ = ["CONDITIONS", "Problem", "Residual", "residuals_of"]
