"""Recognises a pass that matches its reference, and still proves too little to be called verified."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from runner.core.contract import Skip
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.models.model import Model
from runner.worker.models.quantised import has_packed_weights, is_quantised
from runner.worker.pytorch.tensors import as_real
from runner.worker.verify.compare import MAX_LIMIT, Comparison, Measure, same_bits, same_tensors, size_of, worst
from runner.worker.verify.float64 import INPUT_OF, Pass, PassOptions
from runner.worker.verify.model.lost_digits import where_digits_are_lost
from runner.worker.verify.model.on_target import run_pass
from runner.worker.verify.whole_pass import GRADIENT


def measure_to_report(comparison: Comparison, actual: Pass) -> Measure:
    """Returns the measure whose error a case reports: an inconclusive output, or else the one nearest its limit."""
    loose_outputs = [m for m in comparison.measures if m.inconclusive and m.elements and m.name in actual.outputs]
    if loose_outputs and not comparison.mismatches:
        return max(loose_outputs, key=lambda measure: measure.error)
    return worst(*(m for m in comparison.measures if (m.elements and not m.inconclusive) or not m.ok))


def why_pass_is_inconclusive(comparison: Comparison, actual: Pass) -> str:
    """Returns why the comparison of the whole pass proves too little, or an empty string if it proves enough."""
    if loose := _important_and_inconclusive(comparison, actual):
        return f"{loose[0].name} is {loose[0].error:.2g} off, which its limit allows, but so it would a wrong result"
    if not _elements_in(measure for measure in comparison.measures if not measure.inconclusive):
        return "no output can be compared"
    return ""


def far_off_gradients(comparison: Comparison) -> list[Measure]:
    """Returns the gradients that are far off and pass only because their limits are too loose, the worst first."""
    loose = (m for m in comparison.measures if m.ok and m.inconclusive and m.name.startswith(GRADIENT))
    return sorted((m for m in loose if max(m.l2, m.peak) > MAX_LIMIT), key=lambda m: -max(m.l2, m.peak))


def skip_if_digits_are_lost(model: Model, options: PassOptions, actual: Pass, comparison: Comparison) -> None:
    """Skips a case whose results are far off in float32, even if each op is right.

    In half precision, or with quantised weights, such an error is the price of the dtype. In float32 it comes from a
    formula that loses its digits.
    """
    far_off = [m for m in _important_and_inconclusive(comparison, actual) if max(m.l2, m.peak) > MAX_LIMIT]
    if comparison.precision != "fp32" or not far_off or has_quantised_weights(model):
        return
    place = where_digits_are_lost(model.reference or model, options, actual)
    if not place:
        raise Skip(f"inconclusive: {why_pass_is_inconclusive(comparison, actual)}")
    first = far_off[0]
    raise Skip(
        f"inconclusive: {first.name} is {max(first.l2, first.peak):.2g} off, as float32 loses the digits in {place}\n"
        "rewrite that so that no close numbers are subtracted, or do it in float64"
    )


def skip_if_trivial(backend: Backend, model: Model, options: PassOptions, actual: Pass) -> None:
    """Skips a case whose model gives the device nothing that it could get wrong."""
    if model.builtin or actual.discrete is None:
        return
    if _is_constant(backend, model, options, actual):
        raise Skip(
            f"inconclusive: the outputs of model {model.name!r} are constant, which proves nothing of the device"
        )
    if _computes_nothing(model, actual):
        raise Skip(f"inconclusive: model {model.name!r} computes nothing on {backend.device}; it only copies values")


def has_quantised_weights(model: Model) -> bool:
    """Returns whether the model was quantised, by torch itself or by torchao."""
    return has_packed_weights(model.held) or any(map(is_quantised, model.held.parameters()))


def _important_and_inconclusive(comparison: Comparison, actual: Pass) -> list[Measure]:
    """Returns the inconclusive outputs. If there are none, it returns the gradients, if most are inconclusive."""
    loose = [measure for measure in comparison.measures if measure.inconclusive]
    if outputs := [m for m in loose if m.name in actual.outputs or m.name.startswith(INPUT_OF)]:
        return outputs
    loose_gradients = [measure for measure in loose if measure.name.startswith(GRADIENT)]
    all_gradients = (measure for measure in comparison.measures if measure.name.startswith(GRADIENT))
    return loose_gradients if 2 * _elements_in(loose_gradients) > _elements_in(all_gradients) else []


def _elements_in(measures: Iterable[Measure]) -> int:
    return sum(measure.elements for measure in measures)


@trusted()
def _computes_nothing(model: Model, actual: Pass) -> bool:
    """Returns whether no op computed on the device, and the outputs came from the host or are copies of its inputs.

    The outputs are looked at because torch's dispatcher does not see every kernel, such as those of Triton.
    """
    if actual.device_use.computed:
        return False
    if actual.device_use.downloaded:
        return True
    given = [*model.inputs().tensors(), *model.held.parameters(), *model.held.buffers(), torch.tensor([0, 1])]
    for output in map(as_real, actual.all_outputs.values()):
        values = torch.cat([as_real(tensor).flatten().to(output.dtype).double() for tensor in given])
        if not torch.isin(output.double(), values).all():
            return False
    return True


@trusted()
def _is_constant(backend: Backend, model: Model, options: PassOptions, actual: Pass) -> bool:
    """Returns whether other inputs give the same outputs and gradients.

    If the suite spells out the inputs, there are no others. Then the model is constant if each output holds one value.
    """
    inputs, other_inputs = model.inputs(), model.inputs(1)
    if actual.outputs and not all(map(same_bits, inputs.tensors(), other_inputs.tensors())):
        varied = replace(model, given=other_inputs)
        if not same_tensors(actual.outputs, run_pass(backend, varied, options, 0, fetch_gradients=False).outputs):
            return False
        return same_tensors(actual.gradients, run_pass(backend, varied, options, actual.loss_scale).gradients)
    outputs = actual.all_outputs.values()
    return all(map(_holds_one_value, outputs)) and not any(size_of(g).peak for g in actual.gradients.values())


def _holds_one_value(tensor: Tensor) -> bool:
    """A tensor of a single element counts only if that is zero."""
    values = as_real(tensor).flatten()
    return not values.any() or (len(values) > 1 and bool((values == values[0]).all()))
