"""Finds the mismatches that rounding explains, though the limits do not allow for them.

The limits assume that a result moves smoothly with its inputs. That is not so at a tie, such as that of two equal
maxima, at a kink such as ReLU's, or where a step leaves the range of fp16. So the reference is run again with each step
rounded to the dtype, and with its ties broken in other ways. One such run that is about as far off explains it.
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
NEAR_ZERO = 1e-30  # Zeros are moved by a share of this.
MARGIN = 2  # A run explains an error of up to this many times its own.


def explained_by_rounding(reference: FunctionReference, results: Results, wrong: dict[str, Measure]) -> set[str]:
    """Returns the names of those `wrong` results that the reference gets as wrong under rounding."""
    right = reference.results
    names = {name for name in wrong if name in results and name in right and results[name].shape == right[name].shape}
    names = {name for name in names if not wrong[name].flaw}
    names -= {name for name in names if name.startswith("operand") and name not in reference.written}
    # Each wrong integer must be one that some run changes.
    integers = {name: results[name] != right[name] for name in names if not right[name].is_floating_point()}
    explained: set[str] = set()
    for run in _runs(reference, 3 * TIE_BREAKS if integers else TIE_BREAKS):
        if explained == names:
            break
        with suppress(Exception):  # An overflow may make the reference raise.
            others = run()
            for name in (names - explained) & others.keys():
                other = others[name].to(results[name].dtype)
                if name in integers:
                    integers[name] &= other == right[name]
                    is_explained = not integers[name].any()
                else:
                    # On ordinary values the run must fail too. On extreme ones it must come near that.
                    needed = 1 if reference.values == "unit" else min(1, wrong[name].severity / MARGIN)
                    is_as_far = _distance(results[name], right[name]) <= MARGIN * _distance(other, right[name])
                    is_explained = is_as_far and reference.judge(name, other).severity > needed
                if is_explained:
                    explained.add(name)
    return explained


def _runs(reference: FunctionReference, tie_breaks: int) -> Iterator[Callable[[], Results]]:
    if reference.coarsest is torch.float16:
        yield partial(_run_in_fp16, reference)
    for grid in range(GRIDS):
        yield partial(_run_on_grid, reference, 2 ** (-grid / GRIDS))
    for seed in range(tie_breaks):
        yield from (partial(_run_without_ties, reference, seed, sign) for sign in (1, -1))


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


def _distance(actual: Tensor, expected: Tensor) -> float:
    """Returns the L2 norm of the errors, which is infinite if an element is wrongly NaN or infinite."""
    errors = (actual.double() - expected).masked_fill((actual == expected) | expected.isnan(), 0)
    return float(errors.nan_to_num(torch.inf, torch.inf, torch.inf).norm())
