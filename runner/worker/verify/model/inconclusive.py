"""When a model's pass matches its reference, and still proves too little to be called verified."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from runner.core.contract import Skip
from runner.core.reasons.excuses import Cause
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.models.model import Model
from runner.worker.models.quantised import has_packed_weights, is_quantised
from runner.worker.verify.compare import (
    MAX_LIMIT,
    Comparison,
    Measure,
    as_real,
    same_bits,
    same_tensors,
    size_of,
    worst,
)
from runner.worker.verify.float64 import INPUT_OF, Pass, PassOptions
from runner.worker.verify.model.lost_digits import where_digits_are_lost
from runner.worker.verify.model.observer import PassObserver
from runner.worker.verify.model.on_target import run_pass
from runner.worker.verify.whole_pass import GRADIENT


def measure_to_report(comparison: Comparison, actual: Pass) -> Measure:
    """The measure whose error a case reports. An output that is far off is never passed over for a better tensor."""
    loose = [m for m in comparison.measures if m.inconclusive and m.elements and m.name in actual.outputs]
    if loose and not comparison.mismatches:
        return max(loose, key=lambda measure: measure.error)
    return worst(*(m for m in comparison.measures if (m.elements and not m.inconclusive) or not m.ok))


def why_pass_is_inconclusive(comparison: Comparison, actual: Pass) -> str:
    """Why the whole pass proves too little, if it does: an output, or most of the gradients, cannot be held tight."""
    if loose := _loose_in(comparison, actual):
        return f"{loose[0].name} is {loose[0].error:.2g} off, which its limit allows, but so it would a wrong result"
    return "" if _elements(m for m in comparison.measures if not m.inconclusive) else "no output can be compared"


def _loose_in(comparison: Comparison, actual: Pass) -> list[Measure]:
    loose = [m for m in comparison.measures if m.inconclusive]
    if outputs := [m for m in loose if m.name in actual.outputs or m.name.startswith(INPUT_OF)]:
        return outputs
    gradients = [m for m in loose if m.name.startswith(GRADIENT)]
    every_gradient = (m for m in comparison.measures if m.name.startswith(GRADIENT))
    return gradients if 2 * _elements(gradients) > _elements(every_gradient) else []


def _elements(measures: Iterable[Measure]) -> int:
    return sum(measure.elements for measure in measures)


def why_ops_are_inconclusive(observer: PassObserver) -> str:
    """Why the ops do not make up for that, if they do not."""
    if not observer.compared:
        return "no op was checked; try `ops: distinct`, or a higher precision"
    gaps = ((op, why) for op, why in observer.why_not.items() if why.cause is not Cause.RANDOM)
    return next((f"{op} could not be checked: {why}" for op, why in gaps), "")


def skip_if_digits_are_lost(model: Model, options: PassOptions, actual: Pass, comparison: Comparison) -> None:
    """Skip a case whose results are far off in float32, even if each op is right.

    In half precision that is the price of the dtype. In float32 it is a formula that loses its digits.
    """
    loose = [measure for measure in _loose_in(comparison, actual) if max(measure.l2, measure.peak) > MAX_LIMIT]
    if comparison.precision != "fp32" or not loose:
        return
    if has_packed_weights(model.held) or any(map(is_quantised, model.held.parameters())):
        return
    if not (place := where_digits_are_lost(model, options, actual)):
        raise Skip(f"inconclusive: {why_pass_is_inconclusive(comparison, actual)}")
    name, error = loose[0].name, max(loose[0].l2, loose[0].peak)
    raise Skip(
        f"inconclusive: {name} is {error:.2g} off, as float32 loses the digits in {place}\n"
        "rewrite that so that no close numbers are subtracted, or do it in float64"
    )


def skip_if_trivial(backend: Backend, model: Model, options: PassOptions, actual: Pass) -> None:
    """Skip a case whose model gives the device nothing that it could get wrong."""
    if model.builtin or actual.discrete is None:
        return
    if _is_constant(backend, model, options, actual):
        raise Skip(
            f"inconclusive: the outputs of model {model.name!r} are constant, which proves nothing of the device"
        )
    if _computes_nothing(model, actual):
        raise Skip(f"inconclusive: model {model.name!r} computes nothing on {backend.device}; it only copies values")


@trusted()
def _computes_nothing(model: Model, actual: Pass) -> bool:
    """Whether no op computed on the device, and the outputs came from the host or are values that it was given.

    The second part is for kernels that torch's dispatcher does not see, such as Triton's.
    """
    if actual.work.computed:
        return False
    if actual.work.downloaded:
        return True
    given = [*model.inputs().tensors(), *model.held.parameters(), *model.held.buffers(), torch.tensor([0, 1])]
    for output in map(as_real, [*actual.outputs.values(), *(actual.discrete or {}).values()]):
        values = torch.cat([as_real(tensor).flatten().to(output.dtype).double() for tensor in given])
        if not torch.isin(output.double(), values).all():
            return False
    return True


@trusted()
def _is_constant(backend: Backend, model: Model, options: PassOptions, actual: Pass) -> bool:
    """Whether other inputs give the same results or, where the suite spells them out, each output is one value."""
    first, others = model.inputs().tensors(), model.inputs(1)
    if actual.outputs and not all(map(same_bits, first, others.tensors())):
        varied = replace(model, given=others)
        if not same_tensors(actual.outputs, run_pass(backend, varied, options, 0, fetch_gradients=False).outputs):
            return False
        return same_tensors(actual.gradients, run_pass(backend, varied, options, actual.loss_scale).gradients)
    outputs = [*actual.outputs.values(), *(actual.discrete or {}).values()]
    return all(map(_is_uniform, outputs)) and not any(size_of(g).peak for g in actual.gradients.values())


def _is_uniform(tensor: Tensor) -> bool:
    values = as_real(tensor).flatten()
    return not values.any() or (len(values) > 1 and bool((values == values[0]).all()))
