"""One call of an op on the target: a copy of its inputs on the host, and the judgement of its results."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import Arithmetic
from runner.core.excuses import Cause, ErrorSize, Finding
from runner.worker import compat
from runner.worker.dtypes import dtype_name
from runner.worker.verify import quantised
from runner.worker.verify.compare import Measure, defect, error_size
from runner.worker.verify.definitions import NoReference, definition_of
from runner.worker.verify.exact import as_real
from runner.worker.verify.excuses import Excuse, apply_excuses
from runner.worker.verify.linalg import CONDITIONS, Problem, Residual, residuals_of
from runner.worker.verify.no_float64 import run_wide
from runner.worker.verify.op_info import (
    ABSOLUTE,
    ABSOLUTE_ROUNDINGS,
    ACCUMULATING,
    ADDING,
    DROPOUT_RATES,
    FUSED_LAYERS,
    PROPORTIONAL,
    SATURATING,
    STEPPED,
    OpInfo,
)
from runner.worker.verify.op_limits import any_ordinary, measure_exactly, measure_op
from runner.worker.verify.op_reference import Kind, OpReference, Results
from runner.worker.verify.ties import bin_bounds, with_ties_settled

HOST = torch.device("cpu")
LARGE = 2**22  # elements; an op that only moves so many is redone in their own dtype, to spare memory
MOST_DENSE = 2**22  # elements of a sparse call that are made dense
SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
MAX_LISTED = 3  # tensors of a list
MAX_REASON = 160
QUICK_EXP = 2.0**-12  # half a rounding of fp16; with AVX-512, torch is off by a fifth of that
STEP_REACH = 2  # roundings of its dtype, by which a kernel's quotient may miss the true one
WRITE_ONLY = ("copy", "fill", "zero")  # what their first argument held does not matter


def map_arguments(change: Callable[[Any], Any], value: Any) -> Any:
    """An op's arguments are single values and flat lists, so this is many times faster than a pytree."""
    if isinstance(value, dict):
        return {key: map_arguments(change, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [map_arguments(change, item) for item in value]
    return change(value)


def tensors_among(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_among(value)


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout in SPARSE


def described(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Such as `aten.mm(bf16[8, 4] strides [4, 1], bf16[4, 2] strides [1, 4])`."""

    def text(value: Any) -> str:
        if isinstance(value, Tensor):
            if value.is_nested:
                return f"nested {dtype_name(value.dtype)}"
            if value.layout is not torch.strided:
                return f"{str(value.layout).removeprefix('torch.')} {dtype_name(value.dtype)}{list(value.shape)}"
            return f"{dtype_name(value.dtype)}{list(value.shape)}" + f" strides {list(value.stride())}" * bool(
                value.ndim
            )
        if isinstance(value, (list, tuple)):
            many = len(value) > MAX_LISTED and isinstance(value[0], Tensor)
            return f"[{', '.join(map(text, value[: MAX_LISTED if many else None]))}{', ...' * many}]"
        return (
            dtype_name(value)
            if isinstance(value, torch.dtype)
            else f"{value:g}"
            if type(value) is float
            else str(value)
        )

    parts = [*map(text, args), *(f"{key}={text(value)}" for key, value in kwargs.items())]
    return f"{str(info.op).removesuffix('.default')}({', '.join(parts)})"


def named_results(info: OpInfo, args: Any, kwargs: dict[str, Any], returned: Any) -> Results:
    """What it returned and what it wrote, by name."""
    several = len(info.fresh) > 1
    values = zip(returned, info.fresh, strict=False) if several else [(returned, any(info.fresh))]
    found = {f"output {number}" if several else "output": value for number, (value, new) in enumerate(values) if new}
    if info.written:
        bound = info.bind(args, kwargs)
        found |= {name: bound.get(name) for name in info.written}
    results = {}
    for name, value in found.items():
        if isinstance(value, (list, tuple)):
            results.update({f"{name}[{at}]": item for at, item in enumerate(value) if isinstance(item, Tensor)})
        elif isinstance(value, Tensor):
            results[name] = value
    return results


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
    jumping: Callable[[], Tensor]  # the elements that a change of the inputs in their ninth digit throws far off

    @property
    def finding(self) -> Finding:
        call = self.call
        operands = [tensor for tensor in tensors_among(call.args) if not tensor.is_nested and tensor.ndim]
        terms = [tensor.numel() // self.expected.numel() for tensor in operands]
        terms += [tensor.numel() for tensor in operands if not tensor.is_floating_point()]  # indices may all be equal
        if call.info.name.startswith("grid_sampler"):
            terms = list(call.info.bind(call.args, call.kwargs)["input"].shape[2:])
        flags = [name for name, value in call.info.bind(call.args, call.kwargs).items() if value is True]
        return Finding(
            call.info.packet, dtype_name(call.dtype), self.name, self.size, terms=max(terms, default=1), flags=flags
        )


Excuses = Callable[[Mismatch], Iterable[Excuse]]


@dataclass(frozen=True)
class Stored:
    """What the dense copies of a sparse call's arguments do not show. Each list has an item for each tensor."""

    info: OpInfo  # with the name and the kind of the dense op whose limits apply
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
        self, info: OpInfo, args: Any, kwargs: dict[str, Any], device_type: str, stored: Stored | None = None
    ) -> None:
        self.info, self.device_type, self.stored = stored.info if stored else info, device_type, stored
        if info.name == "as_strided_copy":
            args = _with_its_memory(**info.bind(args, kwargs))
        floats = [tensor for tensor in tensors_among((*args, *kwargs.values())) if tensor.is_floating_point()]
        self.dtype = min((t.dtype for t in floats), key=lambda dtype: dtype.itemsize, default=torch.float32)
        self._wide = self.info.kind is not Kind.EXACT or all(tensor.numel() <= LARGE for tensor in floats)
        self.args, self.kwargs = map_arguments(self._on_host, args), map_arguments(self._on_host, kwargs)

    def judge(self, results: Results, arithmetic: Arithmetic, excuses: Excuses) -> list[Measure]:
        """Raises NoReference where there is nothing to hold the device's results against."""
        actual = {name: _dense(tensor).cpu() for name, tensor in results.items()}
        if self.info.name in CONDITIONS:
            return self._by_residuals(actual, arithmetic, excuses)
        reference = _Reference(self, arithmetic, actual)
        measures = self._measures(reference, actual)
        if all(measure.ok and not measure.inconclusive for measure in measures):
            return measures
        for other in self._also_right(arithmetic, actual):
            reference.accept(other, actual)
        arguments = self.info.bind(self.args, self.kwargs)
        reference.results |= with_ties_settled(self.info.name, arguments, actual, reference.results)

        def excused(wrong: Measure) -> Measure:
            name, expected = wrong.name, reference.results[wrong.name]
            if (found := self._found(name, actual, expected)) is None or found.shape != expected.shape:
                return wrong

            def expected_if(change: Callable[[Any], Any]) -> Tensor:
                return _Reference(self, arithmetic, actual, change).results[name]

            size = error_size(found, expected)
            offered = excuses(
                Mismatch(self, name, found, expected, size, arithmetic, expected_if, partial(reference.jumping, name))
            )
            return apply_excuses(replace(wrong, size=size), offered, partial(self._measure, reference, name, found))

        return [measure if measure.ok else excused(measure) for measure in self._measures(reference, actual)]

    def expected(self, results: Results, arithmetic: Arithmetic) -> Results:
        """The right results. Those that have several right values are left out."""
        actual = {name: _dense(tensor).cpu() for name, tensor in results.items()}
        if self.info.name not in CONDITIONS:
            return _Reference(self, arithmetic, actual).results
        args, kwargs = map_arguments(lambda v: v.clone() if isinstance(v, Tensor) else v, (self.args, self.kwargs))
        if self.info.name == "linalg_lstsq":  # by an SVD, and with the cutoff of the device's dtype
            rcond, eps = self.info.bind(args, kwargs)["rcond"], torch.finfo(next(iter(actual.values())).dtype).eps
            args = [*args[:2], eps * max(args[0].shape[-2:]) if rcond is None else rcond]
            kwargs = {name: value for name, value in kwargs.items() if name != "rcond"} | {"driver": "gelsd"}
        right = named_results(self.info, args, kwargs, self.info.op(*args, **kwargs))
        rounded = {name: tensor.to(actual[name].dtype) for name, tensor in right.items()}
        if not all(measure.ok for measure in self._by_residuals(rounded, arithmetic, lambda _: ())):
            return {}  # float64 shares the fault
        return dict(list(right.items())[at] for at in CONDITIONS[self.info.name].unique)

    def _by_residuals(self, actual: Results, arithmetic: Arithmetic, excuses: Excuses) -> list[Measure]:
        names, given = list(actual), _inputs_of(self.info, self.args, self.kwargs)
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
            measures = [judged(residual) for residual in residuals_of(self.info.name, problem, given)]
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

    def _measures(self, reference: "_Reference", actual: Results) -> list[Measure]:
        measures = []
        for name, expected in reference.results.items():
            if (found := self._found(name, actual, expected)) is not None:
                measures.append(self._measure(reference, name, found))
            elif expected.numel() and name in ("output", "output 0") and "backward" not in self.info.name:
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
        if self.info.name in FUSED_LAYERS and found.is_floating_point():
            found = found.to(self.dtype)  # oneDNN returns float32 gradients of what it has rounded to bf16
        if side and self.info.name.endswith("attention_for_cpu") and self.dtype.itemsize < 4:
            # Its logsumexp is float32, but sums an exponential that is only good enough for half precision.
            found = found - (found - expected).nan_to_num(0, 0, 0).clamp(-QUICK_EXP, QUICK_EXP).to(found.dtype)
        return found

    def _measure(self, reference: "_Reference", name: str, found: Tensor, left_out: Tensor | None = None) -> Measure:
        expected = reference.results[name]
        if self.info.kind is Kind.EXACT or not found.is_floating_point():
            measure = measure_exactly(found, expected, left_out=left_out)
        else:
            measure = measure_op(reference, name, found, left_out)
        # Zeros, infinities and NaN would hide a wrong factor.
        telling = not expected.is_floating_point() or any_ordinary(expected)
        return replace(measure, name=name, elements=expected.numel() * telling)

    def _also_right(self, arithmetic: Arithmetic, actual: Results) -> Iterator[Results]:
        """A kernel may round a Python number to the tensor's dtype or to float32 before it uses it."""
        if self.device_type != "cpu" and definition_of(self.info.op):  # such as the true GELU for its approximation
            on_a_cpu = copy.copy(self)
            on_a_cpu.device_type = "cpu"
            with suppress(NoReference):
                yield _Reference(on_a_cpu, arithmetic, actual).results
        given = compat.tree_leaves((self.args, self.kwargs))
        has_number = any(type(v) in (int, float) or (isinstance(v, Tensor) and not v.ndim) for v in given)
        rounds = has_number and self.info.kind is not Kind.SUMMING
        for dtype in dict.fromkeys([self.dtype, torch.float32]) if rounds or self.info.name in STEPPED else ():

            def rounded(value: Any, dtype: torch.dtype = dtype) -> Any:
                if type(value) is float or (type(value) is int and abs(value) > 256):
                    return type(value)(
                        torch.tensor(value, dtype=torch.float64).to(dtype).double().nan_to_num(value, value, value)
                    )
                scalar = (
                    isinstance(value, Tensor) and not value.is_nested and not value.ndim and value.is_floating_point()
                )
                return value.to(dtype).double() if scalar else value

            with suppress(NoReference):
                yield _Reference(self, arithmetic, actual, rounded).results
            if self.info.name in STEPPED and (self.info.name != "div" or self.kwargs.get("rounding_mode")):
                with suppress(NoReference):
                    yield self._across_steps(arithmetic, actual, dtype)

    def _across_steps(self, arithmetic: Arithmetic, actual: Results, dtype: torch.dtype) -> Results:
        """The CPU's results in this dtype, as far as a step that lies within rounding of the inputs explains them.

        They cannot be taken whole, as on a CPU they come from the very kernel under test.
        """

        def results_with(change: Callable[[Tensor], Tensor]) -> Results:
            def changed(value: Any) -> Any:
                return change(value) if isinstance(value, Tensor) and value.is_floating_point() else value

            return _Reference(self, arithmetic, actual, changed).results

        def scaled(factor: float) -> Results:
            return results_with(lambda tensor: tensor * factor if tensor is first else tensor)

        first, reach = next(tensors_among(self.args)), STEP_REACH * torch.finfo(dtype).eps
        narrow, below, own, above = results_with(lambda t: t.to(dtype)), scaled(1 - reach), scaled(1), scaled(1 + reach)
        for name, result in narrow.items():
            if self.info.name.startswith("hist"):  # a value may fall into the next bin, but none is lost
                kept = (result.sum() - own[name].sum()).abs() <= torch.finfo(dtype).eps * own[name].abs().sum()
                narrow[name] = result if kept else own[name]
                if self.info.name == "histc":
                    values, bins, low, high = _inputs_of(self.info, self.args, self.kwargs)
                    narrow[name] = narrow[name].clamp(*bin_bounds(values, bins, low, high, reach))
            elif result.is_floating_point():
                sides = torch.stack([below[name], own[name], above[name]])
                stepped = (above[name] + below[name] - 2 * own[name]).abs() > reach * own[name].abs()
                far = (above[name] - below[name]).abs() >= 1  # a quotient so large that it crosses a step both ways
                narrow[name] = result.clamp(sides.amin(0), sides.amax(0)).where(stepped | far, own[name])
        return narrow


class _Reference(OpReference):
    single = True

    def __init__(
        self, call: OpCall, arithmetic: Arithmetic, actual: Results, change: Callable[[Any], Any] | None = None
    ) -> None:
        self._call, self._actual, info = call, actual, call.info
        self._args, self._kwargs = (
            map_arguments(change, (call.args, call.kwargs)) if change else (call.args, call.kwargs)
        )
        self._offsets: Results = {}
        operands = [_dense(tensor) for tensor in tensors_among((*self._args, *self._kwargs.values()))]
        kind = Kind.SUMMING if info.kind is Kind.POINTWISE and any(t.is_complex() for t in operands) else info.kind
        super().__init__(kind, operands, arithmetic)
        self.accumulates = info.name in ACCUMULATING or (arithmetic.narrow_sums and kind is Kind.SUMMING)
        self.accumulates |= bool(call.stored) and (kind is Kind.SUMMING or info.name in ADDING)
        self.chained = info.name in FUSED_LAYERS
        self.normalises = info.name.endswith(("layer_norm", "group_norm", "batch_norm", "batch_norm_legit"))
        self.proportional = info.name in PROPORTIONAL
        self.absolute, self.absolute_roundings = ABSOLUTE.get(info.name, 0), ABSOLUTE_ROUNDINGS.get(info.name, 0)
        eps = torch.finfo(call.dtype).eps
        self.float32_share = min(1, torch.finfo(torch.float32).eps / eps)
        if self.chained or info.name in ACCUMULATING:
            self.inner_roundoff = eps / 2
        self.rounds_once = not (self.chained or self.accumulates or info.name in ADDING or "backward" in info.name)
        self.approximation = max(self.approximation, arithmetic.error_of(info.name))

    def run(self) -> Results:
        info, args, kwargs = self._call.info, self._args, self._kwargs
        if info.written or self.nudging:
            args, kwargs = map_arguments(lambda v: v.clone() if isinstance(v, Tensor) else v, (args, kwargs))
        try:
            returned = self._compute(tuple(args), kwargs)
        except (RuntimeError, TypeError, IndexError, ValueError) as error:  # of the reference, not of the target
            raise NoReference(f"the CPU cannot redo it: {error}".partition("\n")[0][:MAX_REASON]) from error
        rounds = info.kind is not Kind.EXACT
        results = {name: _comparable(t, rounds) for name, t in named_results(info, args, kwargs, returned).items()}
        if info.name in SATURATING:
            top = torch.finfo(self._call.dtype).max
            results = {
                name: t.where(~t.isfinite(), t.clamp(-top, top)) if t.is_floating_point() else t
                for name, t in results.items()
            }
        return results | {name: results[name] + offset for name, offset in self._offsets.items()}

    def accept(self, others: Results, actual: Results) -> None:
        """Take each element from another right result, where that is closer to the device's."""
        for name, own in self.results.items():
            if name in actual and (found := as_real(actual[name])).shape == own.shape == others[name].shape:
                gaps = [(found.double() - result.double()).abs().nan_to_num(0) for result in (own, others[name])]
                self.results[name] = own.where(gaps[0] <= gaps[1], others[name].to(own.dtype))
                if own.is_floating_point():
                    moved = (self.results[name] - own).nan_to_num(0, 0, 0)
                    self._offsets[name] = self._offsets.get(name, 0) + moved
        self.forget_nudges()

    def _compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        info, stored = self._call.info, self._call.stored
        if stored and self.nudging:  # the arguments are copies then
            stored.add_rounding(args, kwargs)
        if stored and stored.meaning:
            result = stored.meaning(stored.counts, *_inputs_of(info, args, kwargs))
            for tensor in tensors_among(map(info.bind(args, kwargs).get, info.written)):
                tensor.resize_(result.shape).copy_(result)
            return result
        if info.name == "native_dropout":  # held to its own mask
            tensor, rate, training = args
            return tensor * self._actual["output 1"] * (
                1 / (1 - rate) if training is not False and rate < 1 else 1
            ), None
        if quantised.is_defined(info.op):
            return quantised.nearest(info.op, args, kwargs, list(self._actual.values()))
        definition = definition_of(info.op)
        if not definition and any(map(info.bind(args, kwargs).get, DROPOUT_RATES)):
            raise NoReference("its dropout is random")
        if definition:
            return definition(args, kwargs, self._call.device_type)
        return run_wide(info.op, args, kwargs, self._narrowed)

    def _narrowed(self, op: Any) -> None:
        if self._call.device_type == "cpu" and self._call.dtype.itemsize >= 4:
            raise NoReference("it has no float64, so its only reference is the very kernel under test")


def _inputs_of(info: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """All of its arguments in their order, but for those that only receive a result."""
    bound = info.bind(args, kwargs)
    return [bound[name] for name in info.arguments if name not in info.written or name not in kwargs]


def _with_its_memory(self: Tensor, size: list[int], stride: list[int], storage_offset: int | None, **_: Any) -> Any:
    """The arguments of `as_strided_copy`, with the stretch of memory that it reads in the place of the tensor."""
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True)) if all(size) else 0
    return [self.as_strided([span], [1], storage_offset), size, stride]


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else torch.complex128 if dtype.is_complex else dtype


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        raise NoReference("it gives a quantized tensor")
    if is_sparse(tensor) and tensor.numel() > MOST_DENSE:
        raise NoReference(cause=Cause.TOO_LARGE)
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def _comparable(tensor: Tensor, rounds: bool) -> Tensor:
    tensor = as_real(_dense(tensor))
    return tensor.double() if tensor.is_floating_point() and (rounds or tensor.numel() <= LARGE) else tensor
