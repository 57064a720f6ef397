"""Runs the float64 reference of one call, and tells the limits in `limits/` what to allow for in this op."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import Arithmetic
from runner.core.reasons.excuses import Cause, short_reason
from runner.worker.pytorch.arguments import (
    Args,
    Change,
    Kwargs,
    clone_tensors,
    map_arguments,
    tensors_among,
    tensors_of_call,
)
from runner.worker.pytorch.compat import OpOverload
from runner.worker.pytorch.tensors import as_real, is_sparse
from runner.worker.verify.op.custom import half_dtypes_inside
from runner.worker.verify.op.limits.allowances import Allowance, Shortcuts
from runner.worker.verify.op.limits.sensitivity import Kind, OpReference, Results, error_of_squaring
from runner.worker.verify.op.table import approximation_error
from runner.worker.verify.op.traits import DROPOUT_RATES
from runner.worker.verify.references import Context, NoReference, Source, reference_of

if TYPE_CHECKING:
    from runner.worker.verify.op.call import OpCall

# To save memory, an op that only moves values is redone in its own dtype if a tensor has more elements than this.
MAX_UPCAST_ELEMENTS = 2**22
# At most this many elements of a sparse call are made dense, which bounds the memory that its check takes.
MAX_DENSE_ELEMENTS = 2**22


@contextmanager
def as_no_reference(words: str) -> Iterator[None]:
    """Turns an error of the reference into NoReference, since it says nothing about the target."""
    try:
        yield
    except (RuntimeError, TypeError, IndexError, ValueError) as error:
        raise NoReference(short_reason(f"{words}: {error}")) from error


class CallReference(OpReference):
    """The right results of a call. `actual` holds the device's results, and `change` is applied to each argument."""

    is_single_op = True

    def __init__(self, call: "OpCall", arithmetic: Arithmetic, actual: Results, change: Change | None = None) -> None:
        traits = call.traits
        self._call, self._actual = call, actual
        self._args, self._kwargs = call.args, call.kwargs
        if change:
            self._args, self._kwargs = map_arguments(change, (call.args, call.kwargs))
        self._offsets: Results = {}  # `accept` has moved the results by these, so every later run must do so too.
        operands = [dense(tensor) for tensor in tensors_of_call(self._args, self._kwargs)]
        kind = traits.kind
        if kind is Kind.POINTWISE and any(operand.is_complex() for operand in operands):
            kind = Kind.SUMMING  # Each part of a complex product is a sum.
        self._with_errors: Callable[..., Any] | None = None  # This is set during `run_with_errors`.
        if "attention" in traits.name and arithmetic.flushes_fp16 and not traits.fused_layer:
            arithmetic = replace(arithmetic, fp16_as_bf16=())  # An MI200's attention uses neither rocBLAS nor MIOpen.
        super().__init__(kind, operands, arithmetic, call.dtype)

        arguments = traits.bind(call.args, call.kwargs)
        self.fast_accumulation = bool(arguments.get("use_fast_accum"))
        self.accumulates = traits.accumulates or (arithmetic.narrow_sums and kind is Kind.SUMMING)
        if call.stored and (kind is Kind.SUMMING or traits.cancels):
            self.accumulates = True
        self.is_fused_layer = traits.fused_layer
        self.normalises = traits.normalises
        self.proportional = traits.proportional
        self.absolute, self.absolute_roundings = traits.absolute, traits.absolute_roundings
        self.rounds_each_step = traits.is_loss
        self.rounds_once = not (traits.fused_layer or self.accumulates or traits.cancels or traits.is_backward)
        # The rounded terms of a loss cancel only if its weights have both signs.
        weights = tensors_among([arguments.get("weight")] if traits.is_loss else [])
        if traits.name in arithmetic.half_statistics or any((weight < 0).any() for weight in weights):
            self.rounds_once = False
        eps = torch.finfo(call.dtype).eps
        self.float32_roundoff_ratio = min(1, torch.finfo(torch.float32).eps / eps)
        if traits.fused_layer or traits.accumulates:
            self.inner_roundoff = eps / 2
        for dtype in half_dtypes_inside(traits) if traits.custom else ():
            self.inner_roundoff = max(self.inner_roundoff, torch.finfo(dtype).eps / 2)
        self.approximation = max(self.approximation, approximation_error(arithmetic, traits.name))
        if traits.repeated_squaring:
            self.approximation += error_of_squaring(operands[0])

    def run(self) -> Results:
        traits, args, kwargs = self._call.traits, self._args, self._kwargs
        if traits.written or self.perturbing:
            args, kwargs = clone_tensors(args, kwargs)
        with as_no_reference("the CPU cannot redo it"):
            returned = (self._with_errors or self._compute)(traits.op, tuple(args), kwargs)
        results = traits.results(args, kwargs, returned)
        results = {name: self._comparable(tensor) for name, tensor in results.items()}
        return results | {name: results[name] + offset for name, offset in self._offsets.items()}

    def allowance(self, name: str, dtype: torch.dtype) -> Allowance | None:
        traits = self._call.traits
        if isinstance(traits.op, OpOverload) or traits.name not in self._arithmetic.running_sums or dtype.itemsize > 2:
            return super().allowance(name, dtype)
        # This running sum is so long that its reference reads it in chunks. Half precision may lose all of it.
        return Allowance(torch.full_like(self.results[name], torch.finfo(dtype).max), self.results[name] * self.length)

    def run_with_errors(self, shortcuts: Shortcuts, error_of: Callable[[Allowance], Tensor]) -> Results:
        """A running sum is a shortcut of the op itself, and not of the ops in its definition, as a product is."""
        op = self._call.traits.op
        if not (isinstance(op, OpOverload) and shortcuts.rule_for(op)):
            only_products = replace(shortcuts, arithmetic=replace(shortcuts.arithmetic, running_sums={}))
            return super().run_with_errors(only_products, error_of)
        self._with_errors = partial(shortcuts.run, error_of, run=self._compute)
        try:
            return self.run()
        finally:
            self._with_errors = None

    def accept(self, others: Results, actual: Results) -> None:
        """Takes each element from `others`, which are also right, where that is closer to the device's result."""
        for name, own in self.results.items():
            if name in actual and (found := as_real(actual[name])).shape == own.shape == others[name].shape:
                found, other = found.double(), others[name].double()
                # A NaN is close to nothing, while an infinity matches itself.
                is_closer = (found - other).abs() < (found - own.double()).abs()
                is_closer |= (found == other) & ~own.isnan()
                self.results[name] = others[name].to(own.dtype).where(is_closer, own)
                if own.is_floating_point():
                    moved = (self.results[name] - own).nan_to_num(0, 0, 0)
                    self._offsets[name] = self._offsets.get(name, 0) + moved
        self.forget_perturbations()

    def _compute(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        traits, stored = self._call.traits, self._call.stored
        if stored and self.perturbing:  # `run` has cloned the arguments, so they may be changed.
            stored.add_rounding(args, kwargs)
        reference = reference_of(op, on_sparse=bool(stored))
        if reference.source is Source.KERNEL and any(map(traits.bind(args, kwargs).get, DROPOUT_RATES)):
            raise NoReference("its dropout is random")
        counts = stored.counts if stored else ()
        context = Context(self._call.device_type, self._actual, counts, on_float32=self._refuse_kernel_under_test)
        return reference.compute(op, args, kwargs, context)

    def _refuse_kernel_under_test(self, op: OpOverload) -> None:
        if self._call.device_type == "cpu" and self._call.dtype.itemsize >= 4:
            raise NoReference("it has no float64, so its only reference is the very kernel under test")

    def _comparable(self, tensor: Tensor) -> Tensor:
        traits = self._call.traits
        tensor = as_real(dense(tensor))
        if not tensor.is_floating_point():
            return tensor
        if traits.kind is not Kind.EXACT or tensor.numel() <= MAX_UPCAST_ELEMENTS:
            tensor = tensor.double()
        if traits.saturates:
            largest = torch.finfo(self._call.dtype).max
            tensor = tensor.where(~tensor.isfinite(), tensor.clamp(-largest, largest))
        return tensor


def dense(tensor: Tensor) -> Tensor:
    """Returns a tensor's values as an ordinary strided tensor. A nested tensor is flattened."""
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        raise NoReference("it gives a quantized tensor")
    if is_sparse(tensor) and tensor.numel() > MAX_DENSE_ELEMENTS:
        raise NoReference(cause=Cause.TOO_LARGE)
    return tensor if tensor.layout is torch.strided else tensor.to_dense()
