"""Finds other results of a call that are as right as its float64 reference.

A healthy kernel may round a scalar argument to the tensor's dtype or to float32 before it uses it. And an op such as
`floor_divide` or `histc` jumps at a boundary, so an input within rounding of that boundary may land on either side.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import Arithmetic
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import tensors_among
from runner.worker.verify.op.call_reference import CallReference
from runner.worker.verify.op.limits.sensitivity import Kind, Results
from runner.worker.verify.op.row import Steps
from runner.worker.verify.references import NoReference, Source, reference_of

if TYPE_CHECKING:
    from runner.worker.verify.op.call import OpCall

# A kernel's quotient may miss the true one by this many times the dtype's epsilon (empirical).
QUOTIENT_ERROR = 2
# A value next to a boundary crosses it in a third of the draws, so this many miss one such value in 400,000.
BOUNDARY_DRAWS = 32
# bf16 holds every integer up to this exactly.
MAX_EXACT_INTEGER = 256


def other_right_results(call: "OpCall", arithmetic: Arithmetic, actual: Results) -> Iterator[Results]:
    traits = call.traits
    if call.device_type != "cpu" and reference_of(traits.op).source is Source.DEFINITION:
        # A device may compute what the CPU does, such as the true GELU where it is allowed an approximation.
        on_cpu = copy.copy(call)
        on_cpu.device_type = "cpu"
        with suppress(NoReference):
            yield CallReference(on_cpu, arithmetic, actual).results
    if traits.custom and not all(result.is_floating_point() for result in actual.values()):
        with suppress(NoReference):
            yield from _integers_across_boundaries(call, arithmetic, actual)
    leaves = compat.tree_leaves((call.args, call.kwargs))
    has_scalar = any(type(leaf) in (int, float) or (isinstance(leaf, Tensor) and not leaf.ndim) for leaf in leaves)
    if not (traits.steps or (has_scalar and traits.kind is not Kind.SUMMING)):
        return
    # A fused optimizer never keeps its scalars in half precision, where a beta of 0.999 could become 1.
    for dtype in dict.fromkeys([torch.float32 if traits.fused_optimizer else call.dtype, torch.float32]):
        with suppress(NoReference):
            yield CallReference(call, arithmetic, actual, partial(_round_scalar, dtype)).results
        if traits.steps and (traits.steps is not Steps.ROUNDING_MODE or call.kwargs.get("rounding_mode")):
            with suppress(NoReference):
                yield _across_steps(call, arithmetic, actual, dtype)


def _integers_across_boundaries(call: "OpCall", arithmetic: Arithmetic, actual: Results) -> Iterator[Results]:
    """A user's kernel may round or compare, as one that quantises does. Its inputs are moved by a few roundings."""
    exact, generator = CallReference(call, arithmetic, actual).results, torch.Generator().manual_seed(0)
    reach = QUOTIENT_ERROR * torch.finfo(call.dtype).eps

    def moved(value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        return value * torch.empty_like(value).uniform_(1 - reach, 1 + reach, generator=generator)

    for _ in range(BOUNDARY_DRAWS):
        results = CallReference(call, arithmetic, actual, moved).results
        yield {name: own if own.is_floating_point() else results[name] for name, own in exact.items()}


def _round_scalar(dtype: torch.dtype, value: Any) -> Any:
    if type(value) is float or (type(value) is int and abs(value) > MAX_EXACT_INTEGER):
        rounded = torch.tensor(value, dtype=torch.float64).to(dtype).double()
        return type(value)(rounded.nan_to_num(value, value, value))
    if isinstance(value, Tensor) and not value.is_nested and not value.ndim and value.is_floating_point():
        return value.to(dtype).double()
    return value


def _across_steps(call: "OpCall", arithmetic: Arithmetic, actual: Results, dtype: torch.dtype) -> Results:
    """Returns the CPU's results in this dtype, but only where a boundary within rounding of the inputs explains them.

    They cannot be accepted everywhere, because if the target is the CPU they come from the kernel under test.
    """
    first = next(tensors_among(call.args))
    slack = QUOTIENT_ERROR * torch.finfo(dtype).eps

    def results_with(change: Callable[[Tensor], Tensor]) -> Results:
        def changed(value: Any) -> Any:
            return change(value) if isinstance(value, Tensor) and value.is_floating_point() else value

        return CallReference(call, arithmetic, actual, changed).results

    def scaled(factor: float) -> Results:
        return results_with(lambda tensor: tensor * factor if tensor is first else tensor)

    results = results_with(lambda tensor: tensor.to(dtype))
    below, exact, above = scaled(1 - slack), scaled(1), scaled(1 + slack)
    for name, result in results.items():
        if call.traits.steps in (Steps.BINS, Steps.EQUAL_BINS):  # A value may fall into the next bin, but none is lost.
            same_total = (result.sum() - exact[name].sum()).abs() <= torch.finfo(dtype).eps * exact[name].abs().sum()
            results[name] = result if same_total else exact[name]
            if call.traits.steps is Steps.EQUAL_BINS:
                values, bins, low, high = call.traits.inputs(call.args, call.kwargs)
                results[name] = results[name].clamp(*_bin_bounds(values, bins, low, high, slack))
        elif result.is_floating_point() and name in actual and actual[name].shape == result.shape:
            sides = torch.stack([below[name], exact[name], above[name]])
            near_a_step = (above[name] + below[name] - 2 * exact[name]).abs() > slack * exact[name].abs()
            # A very large quotient crosses a step in both directions, so the second difference above misses it.
            near_a_step |= (above[name] - below[name]).abs() >= 1
            choices = torch.cat([result.clamp(sides.amin(0), sides.amax(0))[None], sides])
            # Another device may take the other side than the CPU, as CUDA's `round` scales in half precision.
            nearest = (choices - actual[name]).abs().nan_to_num(math.inf).argmin(0, keepdim=True)
            results[name] = choices.gather(0, nearest)[0].where(near_a_step, exact[name])
    return results


def _bin_bounds(values: Tensor, bins: int, low: float, high: float, relative_slack: float) -> tuple[Tensor, Tensor]:
    """Returns the fewest and the most values that each bin of `histc` may hold, if its edges are slightly off."""
    values = values[values.isfinite()].double().sort().values
    if low == high and len(values):
        low, high = float(values[0]), float(values[-1])
    if low == high:
        low, high = low - 1, high + 1
    edges = torch.linspace(low, high, bins + 1, dtype=torch.float64)
    slack = relative_slack * (abs(low) + abs(high))
    before, after = torch.searchsorted(values, edges - slack), torch.searchsorted(values, edges + slack, right=True)
    return (before[1:] - after[:-1]).clamp_min(0).double(), (after[1:] - before[:-1]).double()
