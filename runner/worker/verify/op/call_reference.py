"""The float64 reference of one call of an op, and what its limits must allow for."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import Arithmetic
from runner.worker.verify.compare import as_real
from runner.worker.verify.op.arguments import dense, inputs_of, map_arguments, named_results, tensors_among
from runner.worker.verify.op.limits.sensitivity import Kind, OpReference, Results, error_of_squaring
from runner.worker.verify.op.traits import (
    ABSOLUTE,
    ABSOLUTE_ROUNDINGS,
    ACCUMULATING,
    ADDING,
    DROPOUT_RATES,
    FUSED_LAYERS,
    PROPORTIONAL,
    SATURATING,
)
from runner.worker.verify.references import (
    NoReference,
    definition_of,
    is_quantised_op,
    nearest_quantised,
    run_in_float64,
)

if TYPE_CHECKING:
    from runner.worker.verify.op.call import OpCall

LARGE = 2**22  # elements; an op that only moves so many is redone in their own dtype, to spare memory
MAX_REASON = 160


class CallReference(OpReference):
    is_single_op = True

    def __init__(
        self, call: "OpCall", arithmetic: Arithmetic, actual: Results, change: Callable[[Any], Any] | None = None
    ) -> None:
        self._call, self._actual, traits = call, actual, call.traits
        self._args, self._kwargs = (
            map_arguments(change, (call.args, call.kwargs)) if change else (call.args, call.kwargs)
        )
        self._offsets: Results = {}
        operands = [dense(tensor) for tensor in tensors_among((*self._args, *self._kwargs.values()))]
        kind = Kind.SUMMING if traits.kind is Kind.POINTWISE and any(t.is_complex() for t in operands) else traits.kind
        super().__init__(kind, operands, arithmetic)
        self.accumulates = traits.name in ACCUMULATING or (arithmetic.narrow_sums and kind is Kind.SUMMING)
        self.accumulates |= bool(call.stored) and (kind is Kind.SUMMING or traits.name in ADDING)
        self.is_fused_layer = traits.name in FUSED_LAYERS
        self.normalises = traits.name.endswith(("layer_norm", "group_norm", "batch_norm", "batch_norm_legit"))
        self.rounds_each_step = "loss" in traits.name or "entropy" in traits.name
        self.proportional = traits.name in PROPORTIONAL
        self.absolute, self.absolute_roundings = ABSOLUTE.get(traits.name, 0), ABSOLUTE_ROUNDINGS.get(traits.name, 0)
        eps = torch.finfo(call.dtype).eps
        self.float32_share = min(1, torch.finfo(torch.float32).eps / eps)
        if self.is_fused_layer or traits.name in ACCUMULATING:
            self.inner_roundoff = eps / 2
        self.rounds_once = not (
            self.is_fused_layer or self.accumulates or traits.name in ADDING or "backward" in traits.name
        )
        self.approximation = max(self.approximation, arithmetic.error_of(traits.name))
        if traits.name == "linalg_matrix_exp":
            self.approximation += error_of_squaring(operands[0])

    def run(self) -> Results:
        traits, args, kwargs = self._call.traits, self._args, self._kwargs
        if traits.written or self.perturbing:
            args, kwargs = map_arguments(lambda v: v.clone() if isinstance(v, Tensor) else v, (args, kwargs))
        try:
            returned = self._compute(tuple(args), kwargs)
        except (RuntimeError, TypeError, IndexError, ValueError) as error:  # of the reference, not of the target
            raise NoReference(f"the CPU cannot redo it: {error}".partition("\n")[0][:MAX_REASON]) from error
        rounds = traits.kind is not Kind.EXACT
        results = {name: _comparable(t, rounds) for name, t in named_results(traits, args, kwargs, returned).items()}
        if traits.name in SATURATING:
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
        self.forget_perturbations()

    def _compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traits, stored = self._call.traits, self._call.stored
        if stored and self.perturbing:  # the arguments are copies then
            stored.add_rounding(args, kwargs)
        if stored and stored.meaning:
            result = stored.meaning(stored.counts, *inputs_of(traits, args, kwargs))
            for tensor in tensors_among(map(traits.bind(args, kwargs).get, traits.written)):
                tensor.resize_(result.shape).copy_(result)
            return result
        if traits.name == "native_dropout":  # held to its own mask
            tensor, rate, training = args
            return tensor * self._actual["output 1"] * (
                1 / (1 - rate) if training is not False and rate < 1 else 1
            ), None
        if is_quantised_op(traits.op):
            return nearest_quantised(traits.op, args, kwargs, list(self._actual.values()))
        definition = definition_of(traits.op)
        if not definition and any(map(traits.bind(args, kwargs).get, DROPOUT_RATES)):
            raise NoReference("its dropout is random")
        if definition:
            return definition(args, kwargs, self._call.device_type)
        return run_in_float64(traits.op, args, kwargs, self._narrowed)

    def _narrowed(self, op: Any) -> None:
        if self._call.device_type == "cpu" and self._call.dtype.itemsize >= 4:
            raise NoReference("it has no float64, so its only reference is the very kernel under test")


def _comparable(tensor: Tensor, rounds: bool) -> Tensor:
    tensor = as_real(dense(tensor))
    return tensor.double() if tensor.is_floating_point() and (rounds or tensor.numel() <= LARGE) else tensor
