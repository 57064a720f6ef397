"""One call of an op on the target: a copy of its inputs on the host, and the judgement of its results."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import Arithmetic
from runner.core.reasons.excuses import ErrorSize, Finding
from runner.worker.pytorch.dtypes import dtype_name
from runner.worker.verify.compare import Excuse, Measure, apply_excuses, as_real, defect, error_size, measure_exactly
from runner.worker.verify.op.arguments import dense, inputs_of, map_arguments, named_results, tensors_among
from runner.worker.verify.op.call_reference import LARGE, MAX_REASON, CallReference
from runner.worker.verify.op.limits.formula import any_ordinary, measure_op
from runner.worker.verify.op.limits.sensitivity import Kind, Results
from runner.worker.verify.op.linalg import CONDITIONS, Problem, Residual, residuals_of
from runner.worker.verify.op.other_results import other_right_results
from runner.worker.verify.op.ties import with_ties_settled
from runner.worker.verify.op.traits import FUSED_LAYERS, OpTraits
from runner.worker.verify.references import NoReference

HOST = torch.device("cpu")
QUICK_EXP = 2.0**-12  # half a rounding of fp16; with AVX-512, torch is off by a fifth of that


@dataclass(frozen=True)
class Mismatch:
    """One wrong result of a call, as those who look for an excuse see it."""

    call: "OpCall"
    name: str
    found: Tensor
    expected: Tensor
    size: ErrorSize
    arithmetic: Arithmetic
    expected_if: Callable[[Callable[[Any], Any]], Tensor]  # the right result with each argument changed by a function
    discontinuous: Callable[[], Tensor]  # the elements that a change of the inputs in their ninth digit throws far off

    @property
    def finding(self) -> Finding:
        call = self.call
        operands = [tensor for tensor in tensors_among(call.args) if not tensor.is_nested and tensor.ndim]
        terms = [tensor.numel() // self.expected.numel() for tensor in operands]
        terms += [tensor.numel() for tensor in operands if not tensor.is_floating_point()]  # indices may all be equal
        if call.traits.name.startswith("grid_sampler"):
            terms = list(call.traits.bind(call.args, call.kwargs)["input"].shape[2:])
        flags = [name for name, value in call.traits.bind(call.args, call.kwargs).items() if value is True]
        return Finding(
            call.traits.packet, dtype_name(call.dtype), self.name, self.size, terms=max(terms, default=1), flags=flags
        )


Excuses = Callable[[Mismatch], Iterable[Excuse]]


@dataclass(frozen=True)
class Stored:
    """What the dense copies of a sparse call's arguments do not show. Each list has an item for each tensor."""

    traits: OpTraits  # with the name and the kind of the dense op whose limits apply
    meaning: Callable[..., Any] | None  # the op on dense tensors, if that is not the op itself
    counts: Sequence[Tensor]  # how many values are stored at each place
    spreads: Sequence[Tensor | None]  # where there are several, the size of which rounding their sum may lose a share

    def add_rounding(self, args: Any, kwargs: dict[str, Any]) -> None:
        """Add zero to each sum of repeated entries, in such a way that a nudge moves it as rounding would."""
        for tensor, spread in zip(tensors_among((*args, *kwargs.values())), self.spreads, strict=True):
            if spread is not None:
                tensor.add_((spread.clone() - spread).nan_to_num(0))


class OpCall:
    """Its arguments must be as they were before the op ran."""

    def __init__(
        self, traits: OpTraits, args: Any, kwargs: dict[str, Any], device_type: str, stored: Stored | None = None
    ) -> None:
        self.traits, self.device_type, self.stored = stored.traits if stored else traits, device_type, stored
        if traits.name == "as_strided_copy":
            args = _with_its_memory(**traits.bind(args, kwargs))
        floats = [tensor for tensor in tensors_among((*args, *kwargs.values())) if tensor.is_floating_point()]
        self.dtype = min((t.dtype for t in floats), key=lambda dtype: dtype.itemsize, default=torch.float32)
        self._wide = self.traits.kind is not Kind.EXACT or all(tensor.numel() <= LARGE for tensor in floats)
        self.args, self.kwargs = map_arguments(self._on_host, args), map_arguments(self._on_host, kwargs)

    def judge(self, results: Results, arithmetic: Arithmetic, excuses: Excuses) -> list[Measure]:
        """Raises NoReference where there is nothing to hold the device's results against."""
        actual = {name: dense(tensor).cpu() for name, tensor in results.items()}
        if self.traits.name in CONDITIONS:
            return self._by_residuals(actual, arithmetic, excuses)
        reference = CallReference(self, arithmetic, actual)
        measures = self._measures(reference, actual)
        if all(measure.ok and not measure.inconclusive for measure in measures):
            return measures
        for other in other_right_results(self, arithmetic, actual):
            reference.accept(other, actual)
        arguments = self.traits.bind(self.args, self.kwargs)
        reference.results |= with_ties_settled(self.traits.name, arguments, actual, reference.results)

        def excused(wrong: Measure) -> Measure:
            name, expected = wrong.name, reference.results[wrong.name]
            if (found := self._found(name, actual, expected)) is None or found.shape != expected.shape:
                return wrong

            def expected_if(change: Callable[[Any], Any]) -> Tensor:
                return CallReference(self, arithmetic, actual, change).results[name]

            size = error_size(found, expected)
            offered = excuses(
                Mismatch(
                    self, name, found, expected, size, arithmetic, expected_if, partial(reference.discontinuous, name)
                )
            )
            return apply_excuses(replace(wrong, size=size), offered, partial(self._measure, reference, name, found))

        return [measure if measure.ok else excused(measure) for measure in self._measures(reference, actual)]

    def expected(self, results: Results, arithmetic: Arithmetic) -> Results:
        """The right results. Those that have several right values are left out."""
        actual = {name: dense(tensor).cpu() for name, tensor in results.items()}
        if self.traits.name not in CONDITIONS:
            return CallReference(self, arithmetic, actual).results
        args, kwargs = map_arguments(lambda v: v.clone() if isinstance(v, Tensor) else v, (self.args, self.kwargs))
        if self.traits.name == "linalg_lstsq":  # by an SVD, and with the cutoff of the device's dtype
            rcond, eps = self.traits.bind(args, kwargs)["rcond"], torch.finfo(next(iter(actual.values())).dtype).eps
            args = [*args[:2], eps * max(args[0].shape[-2:]) if rcond is None else rcond]
            kwargs = {name: value for name, value in kwargs.items() if name != "rcond"} | {"driver": "gelsd"}
        right = named_results(self.traits, args, kwargs, self.traits.op(*args, **kwargs))
        rounded = {name: tensor.to(actual[name].dtype) for name, tensor in right.items()}
        if not all(measure.ok for measure in self._by_residuals(rounded, arithmetic, lambda _: ())):
            return {}  # float64 shares the fault
        return dict(list(right.items())[at] for at in CONDITIONS[self.traits.name].unique)

    def _by_residuals(self, actual: Results, arithmetic: Arithmetic, excuses: Excuses) -> list[Measure]:
        names, given = list(actual), inputs_of(self.traits, self.args, self.kwargs)
        if not all(tensor.numel() for tensor in tensors_among(given)):
            return [Measure(names[0], 0)]
        dtype = next(tensor.dtype for tensor in actual.values() if tensor.is_floating_point() or tensor.is_complex())
        results = [tensor.detach().to(_widened(tensor.dtype)) for tensor in actual.values()]
        problem = Problem(results, dtype, self.device_type == "cpu", arithmetic.products)

        def judged(residual: Residual) -> Measure:
            measure = residual.measure().named(name := names[residual.condition.result])
            if measure.ok:
                return measure
            found, size = actual[name], measure.size or ErrorSize(1, math.inf)
            mismatch = Mismatch(self, name, found, found, size, arithmetic, lambda _: found, found.isnan)
            return apply_excuses(measure, chain(residual.excuses(), excuses(mismatch)), residual.measure)

        try:
            measures = [judged(residual) for residual in residuals_of(self.traits.name, problem, given)]
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            raise NoReference(f"the CPU cannot check it: {error}".partition("\n")[0][:MAX_REASON]) from error
        # Right factors do not make up for a solution that proves nothing.
        inconclusive = any(measure.inconclusive for measure in measures)
        return [replace(measure, inconclusive=inconclusive) for measure in measures]

    def _on_host(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            dtype = _widened(value.dtype) if self._wide else value.dtype
            if value.is_nested:
                return torch.nested.nested_tensor([part.cpu().to(dtype) for part in value.unbind()])
            if value.layout is not torch.strided or value.is_quantized:
                raise NoReference("it takes a quantized or packed tensor")
            return value.detach().cpu().to(dtype, memory_format=torch.contiguous_format).contiguous()
        if isinstance(value, torch.dtype):
            return _widened(value) if self._wide else value
        if isinstance(value, torch.layout) and self.stored:
            return torch.strided
        return HOST if isinstance(value, torch.device) else value

    def _measures(self, reference: CallReference, actual: Results) -> list[Measure]:
        measures = []
        for name, expected in reference.results.items():
            if (found := self._found(name, actual, expected)) is not None:
                measures.append(self._measure(reference, name, found))
            elif expected.numel() and name in ("output", "output 0") and "backward" not in self.traits.name:
                measures.append(defect("it is missing").named(name))
        return measures

    def _found(self, name: str, actual: Results, expected: Tensor) -> Tensor | None:
        """The device's result of this name, ready to be compared. None if there is nothing to compare."""
        if name not in actual:
            return None
        found, side = as_real(actual[name]), name.startswith("output ") and name != "output 0"
        if side and not (found.numel() and expected.numel()):  # a statistic that one device saves and another does not
            return None
        if side and found.numel() == expected.numel():
            found = found.reshape(expected.shape)
        if self.traits.name in FUSED_LAYERS and found.is_floating_point():
            found = found.to(self.dtype)  # oneDNN returns float32 gradients of what it has rounded to bf16
        if side and self.traits.name.endswith("attention_for_cpu") and self.dtype.itemsize < 4:
            # Its logsumexp is float32, but sums an exponential that is only good enough for half precision.
            found = found - (found - expected).nan_to_num(0, 0, 0).clamp(-QUICK_EXP, QUICK_EXP).to(found.dtype)
        return found

    def _measure(self, reference: CallReference, name: str, found: Tensor, left_out: Tensor | None = None) -> Measure:
        expected = reference.results[name]
        if self.traits.kind is Kind.EXACT or not found.is_floating_point():
            measure = measure_exactly(found, expected, left_out=left_out)
        else:
            measure = measure_op(reference, name, found, left_out)
        # Zeros, infinities and NaN would hide a wrong factor.
        telling = not expected.is_floating_point() or any_ordinary(expected)
        return replace(measure, name=name, elements=expected.numel() * telling)


def _with_its_memory(self: Tensor, size: list[int], stride: list[int], storage_offset: int | None, **_: Any) -> Any:
    """The arguments of `as_strided_copy`, with the stretch of memory that it reads in the place of the tensor."""
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True)) if all(size) else 0
    return [self.as_strided([span], [1], storage_offset), size, stride]


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else torch.complex128 if dtype.is_complex else dtype
