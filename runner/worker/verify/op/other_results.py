"""The other results of a call that are as right as its reference, as kernels may round a number before they use it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import Arithmetic
from runner.worker.pytorch import compat
from runner.worker.verify.op.arguments import inputs_of, tensors_among
from runner.worker.verify.op.call_reference import CallReference
from runner.worker.verify.op.limits.sensitivity import Kind, Results
from runner.worker.verify.op.ties import bin_bounds
from runner.worker.verify.op.traits import STEPPED
from runner.worker.verify.references import NoReference, definition_of

if TYPE_CHECKING:
    from runner.worker.verify.op.call import OpCall

STEP_REACH = 2  # roundings of its dtype, by which a kernel's quotient may miss the true one


def other_right_results(call: "OpCall", arithmetic: Arithmetic, actual: Results) -> Iterator[Results]:
    """A kernel may round a Python number to the tensor's dtype or to float32 before it uses it."""
    if call.device_type != "cpu" and definition_of(call.traits.op):  # such as the true GELU for its approximation
        on_a_cpu = copy.copy(call)
        on_a_cpu.device_type = "cpu"
        with suppress(NoReference):
            yield CallReference(on_a_cpu, arithmetic, actual).results
    given = compat.tree_leaves((call.args, call.kwargs))
    has_number = any(type(v) in (int, float) or (isinstance(v, Tensor) and not v.ndim) for v in given)
    rounds = has_number and call.traits.kind is not Kind.SUMMING
    for dtype in dict.fromkeys([call.dtype, torch.float32]) if rounds or call.traits.name in STEPPED else ():

        def rounded(value: Any, dtype: torch.dtype = dtype) -> Any:
            if type(value) is float or (type(value) is int and abs(value) > 256):
                return type(value)(
                    torch.tensor(value, dtype=torch.float64).to(dtype).double().nan_to_num(value, value, value)
                )
            scalar = isinstance(value, Tensor) and not value.is_nested and not value.ndim and value.is_floating_point()
            return value.to(dtype).double() if scalar else value

        with suppress(NoReference):
            yield CallReference(call, arithmetic, actual, rounded).results
        if call.traits.name in STEPPED and (call.traits.name != "div" or call.kwargs.get("rounding_mode")):
            with suppress(NoReference):
                yield _across_steps(call, arithmetic, actual, dtype)


def _across_steps(call: "OpCall", arithmetic: Arithmetic, actual: Results, dtype: torch.dtype) -> Results:
    """The CPU's results in this dtype, as far as a step that lies within rounding of the inputs explains them.

    They cannot be taken whole, as on a CPU they come from the very kernel under test.
    """

    def results_with(change: Callable[[Tensor], Tensor]) -> Results:
        def changed(value: Any) -> Any:
            return change(value) if isinstance(value, Tensor) and value.is_floating_point() else value

        return CallReference(call, arithmetic, actual, changed).results

    def scaled(factor: float) -> Results:
        return results_with(lambda tensor: tensor * factor if tensor is first else tensor)

    first, reach = next(tensors_among(call.args)), STEP_REACH * torch.finfo(dtype).eps
    narrow, below, own, above = results_with(lambda t: t.to(dtype)), scaled(1 - reach), scaled(1), scaled(1 + reach)
    for name, result in narrow.items():
        if call.traits.name.startswith("hist"):  # a value may fall into the next bin, but none is lost
            kept = (result.sum() - own[name].sum()).abs() <= torch.finfo(dtype).eps * own[name].abs().sum()
            narrow[name] = result if kept else own[name]
            if call.traits.name == "histc":
                values, bins, low, high = inputs_of(call.traits, call.args, call.kwargs)
                narrow[name] = narrow[name].clamp(*bin_bounds(values, bins, low, high, reach))
        elif result.is_floating_point():
            sides = torch.stack([below[name], own[name], above[name]])
            stepped = (above[name] + below[name] - 2 * own[name]).abs() > reach * own[name].abs()
            far = (above[name] - below[name]).abs() >= 1  # a quotient so large that it crosses a step both ways
            narrow[name] = result.clamp(sides.amin(0), sides.amax(0)).where(stepped | far, own[name])
    return narrow
