"""Judges the results of one call of an op, using a copy of its inputs on the host.

The results are first compared with the float64 reference. Only if that fails are the costlier explanations tried: other
results that are equally right (`other_results.py`), ties (`ties.py`), and last the excuses that the caller offers.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import Arithmetic
from runner.core.reasons.excuses import ErrorSize, Finding
from runner.worker.pytorch.arguments import (
    Args,
    Change,
    Kwargs,
    clone_tensors,
    map_arguments,
    tensors_among,
    tensors_of_call,
)
from runner.worker.pytorch.dtypes import dtype_name
from runner.worker.pytorch.tensors import HOST, as_real
from runner.worker.verify.compare import Excuse, Measure, apply_excuses, defect, error_size, measure_exactly
from runner.worker.verify.op.call_reference import MAX_UPCAST_ELEMENTS, CallReference, as_no_reference, dense
from runner.worker.verify.op.limits.formula import any_ordinary, measure_op
from runner.worker.verify.op.limits.sensitivity import Kind, Results
from runner.worker.verify.op.linalg import CONDITIONS, Problem, Residual, residuals_of
from runner.worker.verify.op.logsumexp import comparable_logsumexp
from runner.worker.verify.op.other_results import other_right_results
from runner.worker.verify.op.short_floats import comparable_fp8, fp4_as_bytes
from runner.worker.verify.op.ties import with_ties_settled
from runner.worker.verify.op.traits import LOGSUMEXP, OpTraits
from runner.worker.verify.references import NoReference, Source, reference_of


@dataclass(frozen=True)
class Mismatch:
    """One result of a call that is outside its limit, with what is needed to look for an excuse."""

    call: "OpCall"
    name: str
    found: Tensor
    expected: Tensor
    size: ErrorSize
    arithmetic: Arithmetic
    # This returns the right result after a function has been applied to each argument.
    expected_if: Callable[[Change], Tensor]
    # This marks the elements that move far when the inputs are perturbed in their ninth digit.
    discontinuous: Callable[[], Tensor]

    @property
    def finding(self) -> Finding:
        """The mismatch as plain data, which can be matched against the known faults."""
        call = self.call
        arguments = call.traits.bind(call.args, call.kwargs)
        operands = [tensor for tensor in tensors_among(call.args) if not tensor.is_nested and tensor.ndim]
        # `terms` estimates how many values go into one element. All indices of an integer operand may be equal.
        terms = [tensor.numel() // self.expected.numel() for tensor in operands]
        terms += [tensor.numel() for tensor in operands if not tensor.is_floating_point()]
        if call.traits.samples_grid:
            terms = list(arguments["input"].shape[2:])
        flags = [name for name, value in arguments.items() if value is True]
        return Finding(
            call.traits.packet, dtype_name(call.dtype), self.name, self.size, terms=max(terms, default=1), flags=flags
        )


Excuses = Callable[[Mismatch], Iterable[Excuse]]


@dataclass(frozen=True)
class StoredValues:
    """What the dense copies of a sparse call's arguments do not show. Each sequence has an item for each tensor."""

    traits: OpTraits  # These have the row and the kind of the dense op whose limits apply.
    counts: Sequence[Tensor]  # These count the values that are stored at each position.
    spreads: Sequence[Tensor | None]  # Where a position repeats, the rounding error of its sum is relative to this.

    def add_rounding(self, args: Args, kwargs: Kwargs) -> None:
        """Adds `spread - spread` to each tensor. That is zero, but a perturbation of it acts as rounding would."""
        for tensor, spread in zip(tensors_of_call(args, kwargs), self.spreads, strict=True):
            if spread is not None:
                tensor.add_((spread.clone() - spread).nan_to_num(0))


class OpCall:
    """A call with its arguments upcast and on the host. Give it the arguments as they were before the op ran."""

    def __init__(
        self, traits: OpTraits, args: Args, kwargs: Kwargs, device_type: str, stored: StoredValues | None = None
    ) -> None:
        self.traits = stored.traits if stored else traits
        self.device_type, self.stored = device_type, stored
        if traits.reads_storage:
            args = _with_storage(**traits.bind(args, kwargs))
        if not stored and reference_of(traits.op).source is not Source.KERNEL:  # A kernel needs its private arguments.
            args, kwargs = traits.public(args, kwargs)
        args, kwargs = map_arguments(fp4_as_bytes, (args, kwargs))
        floats = [tensor for tensor in tensors_of_call(args, kwargs) if tensor.is_floating_point()]
        self.dtype = min((t.dtype for t in floats), key=lambda dtype: dtype.itemsize, default=torch.float32)
        self._upcasts = self.traits.kind is not Kind.EXACT or all(t.numel() <= MAX_UPCAST_ELEMENTS for t in floats)
        self.args, self.kwargs = map_arguments(self._on_host, (args, kwargs))

    def judge(self, results: Results, arithmetic: Arithmetic, excuses: Excuses) -> list[Measure]:
        """Returns a measure for each of the device's results. Raises NoReference if they cannot be checked."""
        actual = _dense_on_host(results)
        if self.traits.is_solver:
            return self._judge_by_residuals(actual, arithmetic, excuses)
        reference = CallReference(self, arithmetic, actual)
        measures = self._measures(reference, actual)
        if all(measure.ok and not measure.inconclusive for measure in measures):
            return measures
        for other in other_right_results(self, arithmetic, actual):
            reference.accept(other, actual)
        arguments = self.traits.bind(self.args, self.kwargs)
        reference.results |= with_ties_settled(self.traits, arguments, actual, reference.results)

        def with_excuses(wrong: Measure) -> Measure:
            name, expected = wrong.name, reference.results[wrong.name]
            found = self._comparable(name, actual, expected)
            if found is None or found.shape != expected.shape:
                return wrong

            def expected_if(change: Change) -> Tensor:
                return CallReference(self, arithmetic, actual, change).results[name]

            size = error_size(found, expected)
            discontinuous = partial(reference.discontinuous, name)
            offered = excuses(Mismatch(self, name, found, expected, size, arithmetic, expected_if, discontinuous))
            return apply_excuses(replace(wrong, size=size), offered, partial(self._measure, reference, name, found))

        return [measure if measure.ok else with_excuses(measure) for measure in self._measures(reference, actual)]

    def expected(self, results: Results, arithmetic: Arithmetic) -> Results:
        """Returns the right results. A solver's results that are not unique, such as eigenvectors, are left out."""
        actual = _dense_on_host(results)
        if not self.traits.is_solver:
            return CallReference(self, arithmetic, actual).results
        args, kwargs = clone_tensors(self.args, self.kwargs)
        if self.traits.least_squares:  # Solve it by an SVD, with the cutoff that the device's dtype implies.
            rcond = self.traits.bind(args, kwargs)["rcond"]
            eps = torch.finfo(next(iter(actual.values())).dtype).eps
            args = [*args[:2], eps * max(args[0].shape[-2:]) if rcond is None else rcond]
            kwargs = {name: value for name, value in kwargs.items() if name != "rcond"} | {"driver": "gelsd"}
        right = self.traits.results(args, kwargs, self.traits.op(*args, **kwargs))
        rounded = {name: tensor.to(actual[name].dtype) for name, tensor in right.items()}
        if not all(measure.ok for measure in self._judge_by_residuals(rounded, arithmetic, lambda _: ())):
            return {}  # The float64 kernel has the same fault.
        return dict(list(right.items())[at] for at in CONDITIONS[self.traits.name].unique)

    def _judge_by_residuals(self, actual: Results, arithmetic: Arithmetic, excuses: Excuses) -> list[Measure]:
        """Judges a solver or a factorisation by how well its results satisfy the equations that define it."""
        names = list(actual)
        inputs = self.traits.inputs(self.args, self.kwargs)
        if not all(tensor.numel() for tensor in tensors_among(inputs)):
            return [Measure(names[0], 0)]
        dtype = next(tensor.dtype for tensor in actual.values() if tensor.is_floating_point() or tensor.is_complex())
        results = [tensor.detach().to(_upcast(tensor.dtype)) for tensor in actual.values()]
        problem = Problem(results, dtype, self.device_type == "cpu", arithmetic.products)

        def judged(residual: Residual) -> Measure:
            name = names[residual.condition.result]
            measure = residual.measure().named(name)
            if measure.ok:
                return measure
            found, size = actual[name], measure.size or ErrorSize(1, math.inf)
            mismatch = Mismatch(self, name, found, found, size, arithmetic, lambda _: found, found.isnan)
            return apply_excuses(measure, chain(residual.excuses(), excuses(mismatch)), residual.measure)

        with as_no_reference("the CPU cannot check it"):
            measures = [judged(residual) for residual in residuals_of(self.traits.name, problem, inputs)]
        # If the check of a solution is inconclusive, right factors do not make up for that.
        inconclusive = any(measure.inconclusive for measure in measures)
        return [replace(measure, inconclusive=inconclusive) for measure in measures]

    def _on_host(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            dtype = _upcast(value.dtype) if self._upcasts else value.dtype
            if value.is_nested:
                return torch.nested.nested_tensor([part.cpu().to(dtype) for part in value.unbind()])
            if value.layout is not torch.strided or value.is_quantized:
                raise NoReference("it takes a quantized or packed tensor")
            return value.detach().cpu().to(dtype, memory_format=torch.contiguous_format).contiguous()
        if isinstance(value, torch.dtype):
            return _upcast(value) if self._upcasts else value
        if isinstance(value, torch.layout) and self.stored:
            return torch.strided
        return HOST if isinstance(value, torch.device) else value

    def _measures(self, reference: CallReference, actual: Results) -> list[Measure]:
        measures = []
        is_from_user = reference_of(self.traits.op).source is Source.USER and not self.traits.is_backward
        if is_from_user:
            _require_every_output(actual, reference.results)
        for name, expected in reference.results.items():
            is_required = is_from_user or (name in ("output", "output 0") and not self.traits.is_backward)
            if (found := self._comparable(name, actual, expected)) is not None:
                measures.append(self._measure(reference, name, found))
            elif expected.numel() and is_required:
                measures.append(defect("it is missing").named(name))
        return measures

    def _comparable(self, name: str, actual: Results, expected: Tensor) -> Tensor | None:
        """Returns the device's result of this name, ready to be compared, or None if there is nothing to compare."""
        if name not in actual:
            return None
        found = as_real(actual[name])
        is_secondary = name.startswith("output ") and name != "output 0"
        if is_secondary and not (found.numel() and expected.numel()):
            return None  # One device saves this statistic, and another does not.
        if is_secondary and found.numel() == expected.numel():
            found = found.reshape(expected.shape)
        if found.is_floating_point() and found.itemsize == 1 and found.shape == expected.shape:
            found = comparable_fp8(found, expected, only_cast=self.traits.kind is Kind.EXACT)
        if self.traits.fused_layer and found.is_floating_point():
            found = found.to(self.dtype)  # oneDNN returns float32 gradients of values that it has rounded to bf16.
        if name == LOGSUMEXP and not self.traits.is_backward and found.shape == expected.shape:
            found = comparable_logsumexp(self.traits, found, expected, self.dtype)
        return found

    def _measure(self, reference: CallReference, name: str, found: Tensor, left_out: Tensor | None = None) -> Measure:
        expected = reference.results[name]
        if self.traits.kind is Kind.EXACT or not found.is_floating_point():
            measure = measure_exactly(found, expected, left_out=left_out)
        else:
            measure = measure_op(reference, name, found, left_out)
        # A result of only zeros, infinities and NaN would hide a wrong factor, so its elements do not count as checked.
        informative = not expected.is_floating_point() or any_ordinary(expected)
        return replace(measure, name=name, elements=expected.numel() if informative else 0)


def _require_every_output(actual: Results, expected: Results) -> None:
    """Raises NoReference if a user's reference has left out a tensor that the kernel returns."""
    for name, tensor in actual.items():
        if re.fullmatch(r"output( \d+)?(\[\d+\])?", name) and tensor.numel() and name not in expected:
            raise NoReference(f"its reference returns no tensor for the kernel's {name}")


def _dense_on_host(results: Results) -> Results:
    return {name: fp4_as_bytes(dense(tensor)).cpu() for name, tensor in results.items()}


def _with_storage(self: Tensor, size: list[int], stride: list[int], storage_offset: int | None, **_: Any) -> Args:
    """Returns the arguments of `as_strided_copy`, with the tensor replaced by the span of memory that the op reads."""
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True)) if all(size) else 0
    return [self.as_strided([span], [1], storage_offset), size, stride]


def _upcast(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_floating_point:
        return torch.float64
    return torch.complex128 if dtype.is_complex else dtype
