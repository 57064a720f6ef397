"""Finds the mismatches that rounding explains, though the limits do not allow for them.

The limits assume that a result moves smoothly with its inputs. That is not so at a tie, such as that of two equal
maxima, at a kink such as ReLU's, or where a step leaves the range of fp16. So the reference is run again with each step
rounded to the dtype, and with its ties broken in other ways. One such run must be about as far off. So that no
fault hides behind a tie, the elements and the sums that no run moves must still be right.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.worker.checks.function.reference import FunctionReference
from runner.worker.pytorch.compat import OpOverload
from runner.worker.pytorch.modes import LocalOps, tensors_in
from runner.worker.pytorch.tensors import finite
from runner.worker.verify.compare import Measure
from runner.worker.verify.op import Results

# These numbers are empirical.
GRIDS = 6  # Each run with rounded steps has its own grid of values. The first is the dtype's own.
TIE_BREAKS = 8  # There are this many pairs of runs that break ties, and three times as many for integer results.
TIE_ROUNDINGS = 2  # Values this close count as tied, since a step that only the function has may change their order.
FLOAT32_SUM = 2.0**-22  # A sum in float32 is off by several roundings.
JUMP = 1 / 8  # A gradient that moves by this share of itself is taken to be at a tie.
NEAR_ZERO = 1e-30  # Zeros are moved by a share of this.
MARGIN = 2  # A run explains an error of up to this many times its own.
LOCAL_MARGIN = 4  # This is the same for one element, or for the sums along an axis, which vary more.


def explained_by_rounding(reference: FunctionReference, results: Results, wrong: dict[str, Measure]) -> dict[str, bool]:
    """Returns those `wrong` results that the reference gets as wrong under rounding, and whether ties alone do that."""
    right = reference.results
    names = {name for name in wrong if name in results and name in right and results[name].shape == right[name].shape}
    names = {name for name in names if not wrong[name].flaw}
    names -= {name for name in names if name.startswith("operand") and name not in reference.written}
    pending = {name: _Unexplained(reference, name, results[name], wrong[name]) for name in names}
    has_integers = any(not right[name].is_floating_point() for name in names)
    explained = {}
    for is_tie, run in _runs(reference, 3 * TIE_BREAKS if has_integers else TIE_BREAKS):
        if not pending:
            break
        with suppress(Exception):  # An overflow may make the reference raise.
            others = run()
            for name in pending.keys() & others.keys():
                if pending[name].is_explained_with(others[name].to(results[name].dtype)):
                    explained[name] = is_tie
                    del pending[name]
    return explained


class _Unexplained:
    """The part of one result's error that the runs so far have not explained."""

    def __init__(self, reference: FunctionReference, name: str, actual: Tensor, measure: Measure) -> None:
        self._reference, self._name, self._actual, self._measure = reference, name, actual, measure
        self._right = reference.results[name]
        self._elements = actual != self._right  # No run has moved these far enough.
        self._axes = set(range(actual.ndim))  # No run has moved the sums along these far enough.
        self._one_is_as_far = False

    def is_explained_with(self, other: Tensor) -> bool:
        """Takes the result of one more run, and returns whether the runs now explain all of the error."""
        reference, name, right = self._reference, self._name, self._right
        if not right.is_floating_point():
            self._elements &= other == right
            return not self._elements.any()
        errors, moves = _errors(self._actual, right), _errors(other, right)
        if not self._one_is_as_far and errors.norm() <= MARGIN * moves.norm():
            # On ordinary values the run must fail too. On extreme ones it must come near that.
            needed = 1 if reference.values == "unit" else min(1, self._measure.severity / MARGIN)
            self._one_is_as_far = reference.judge(name, other).severity > needed
        if moves.isinf().any():  # An overflow spreads in ways that differ from one formula to the next.
            return self._one_is_as_far

        moved = self._elements & (errors.abs() <= LOCAL_MARGIN * moves.abs())
        if name.startswith("gradient"):  # Among many equal values, a few runs do not choose each one.
            operand = reference.operands[int(name.split()[-1])]
            jumped = (moves != 0) & (moves.abs() >= JUMP * right.abs())
            moved |= torch.isin(operand, operand[jumped])
        self._elements &= ~moved
        # A tie hands a gradient from one element to another, and so leaves their sum as it was.
        for axis in list(self._axes):
            rounding = LOCAL_MARGIN * reference.inner_roundoff * finite(right).abs().sum(axis).norm()
            if errors.sum(axis).norm() <= LOCAL_MARGIN * moves.sum(axis).norm() + rounding:
                self._axes.remove(axis)
        if self._axes or not self._one_is_as_far:
            return False
        return reference.judge(name, self._actual.where(self._elements, right.to(self._actual.dtype))).ok


def _runs(reference: FunctionReference, tie_breaks: int) -> Iterator[tuple[bool, Callable[[], Results]]]:
    """Yields each run, with whether it only breaks ties."""
    for seed in range(tie_breaks):
        yield from ((True, partial(_run_without_ties, reference, seed, sign)) for sign in (1, -1))
    if reference.coarsest is torch.float16:
        yield False, partial(_run_in_fp16, reference)
    for grid in range(GRIDS):
        yield False, partial(_run_on_grid, reference, 2 ** (-grid / GRIDS))


def _run_in_fp16(reference: FunctionReference) -> Results:
    """Only an overflow of the reference as it is written explains one of the function.

    One that float32 has too, as in a softmax without its maximum, is a fault of the formula, and explains nothing.
    """
    in_float32 = reference.run_as_written(torch.float32)
    if any((result.isfinite() != reference.results[name].isfinite()).any() for name, result in in_float32.items()):
        return {}
    return reference.run_as_written(torch.float16)


def _run_on_grid(reference: FunctionReference, scale: float) -> Results:
    def run_and_round(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        returned = op(*args, **kwargs)
        for tensor in [] if op.is_view else tensors_in(returned):
            if tensor.dtype is torch.float64:
                rounded = (tensor * scale).to(reference.coarsest).double() / scale
                stays = (tensor.to(reference.coarsest) == tensor) | rounded.isinf()
                tensor.copy_(tensor.where(stays, rounded))
        return returned

    # In this order the steps inside the definition of a fused op are rounded too.
    with LocalOps(run_and_round), reference.around_run():
        return reference.run()


def _run_without_ties(reference: FunctionReference, seed: int, sign: int) -> Results:
    """Moves the operands that are not constants a little. With the other `sign`, each tie is broken the other way."""
    generator, operands = torch.Generator().manual_seed(seed), list(reference.operands)
    amount = TIE_ROUNDINGS * max(reference.inner_roundoff, FLOAT32_SUM)
    for at, tensor in enumerate(reference.subject.inputs.tensors):
        if tensor.is_float and not tensor.spec.keys() & {"fill", "int", "lengths", "values"}:
            noise = torch.empty_like(operands[at]).uniform_(-amount, amount, generator=generator)
            operands[at] = operands[at] + sign * noise * (finite(operands[at]).abs() + NEAR_ZERO)
    with reference.around_run():
        return reference.run_on(operands)


def _errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Returns the error of each element, which is infinite if it is wrongly NaN or infinite."""
    errors = (actual.double() - expected).masked_fill((actual == expected) | expected.isnan(), 0)
    return errors.nan_to_num(torch.inf, torch.inf, torch.inf)
