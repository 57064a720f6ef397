"""Holds a model against another model of the suite, as the option `reference` asks."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from runner.core.contract import Context, Skip
from runner.core.trusted import trusted
from runner.worker.models.computation import Computation
from runner.worker.models.lending import Lender
from runner.worker.models.model import Model
from runner.worker.models.patches import shared_patch
from runner.worker.models.weights import differing_weights, paired_names, unrelated_weights, weights_of
from runner.worker.verify.compare import MAX_LIMIT, Measure, compare
from runner.worker.verify.float64 import Pass, PassOptions, in_float64
from runner.worker.verify.model.inconclusive import has_quantised_weights
from runner.worker.verify.model.on_target import run_pass

# A message names at most this many weights.
MAX_NAMED = 3


def with_weights_of_reference(ctx: Context, model: Model, options: PassOptions) -> Model:
    """Returns the model with the weights of its reference, where those can be paired. `model` itself is not changed.

    A model may have changed weights on purpose and kept their names, as when a batch norm is folded into a
    convolution. So it keeps its own if they bring its outputs closer to the reference's.
    """
    if not (reference := model.reference):
        return model
    with reference.surroundings():
        if patch := shared_patch(model.held, reference.held):
            raise Skip(
                f"inconclusive: {patch} in the reference {reference.name!r} too, so that would run the very code "
                f"under test; patch the class in the function that builds model {model.name!r}"
            )
    with trusted(), torch.no_grad():
        own, theirs = weights_of(model.held), weights_of(reference.held)
        names = paired_names(own, theirs)
        ctx.report(reference=reference.name, copied_weights=0, unpaired_weights=[n for n in own if n not in names])
        model = replace(model, weight_names=names)
        if not (differing := differing_weights(own, theirs, names)):
            return model
        copied = replace(model, held=model.converted(Tensor.clone), lender=Lender())
        for name, weight in weights_of(copied.held).items():
            if name in differing:
                weight.copy_(theirs[names[name]])
    forward = replace(options, gradients=False)
    passes = [run_pass(ctx.backend, one, forward) for one in (model, copied)]
    expected = in_float64(reference_for(model, passes[0]), forward).outputs
    if _distance(passes[0], expected) < min(_distance(passes[1], expected), MAX_LIMIT):
        return model
    ctx.report(copied_weights=len(differing))
    return copied


def reference_for(model: Model, actual: Pass) -> Computation:
    """Returns the model's reference, with its outputs named as in this pass, and with gradients for paired weights."""
    assert model.reference
    parameters = dict(model.held.named_parameters())
    wanted = {
        theirs for own, theirs in model.weight_names.items() if own in parameters and parameters[own].requires_grad
    }
    weights = weights_of(model.reference.held)
    trained = {id(weights[name]) for name in wanted}
    for parameter in model.reference.held.parameters():
        parameter.requires_grad_(id(parameter) in trained)
    return replace(model.reference, output_names=(tuple(actual.outputs), tuple(actual.discrete or ())))


def explain_difference(ctx: Context, model: Model, mismatch: Measure, precision: str) -> str:
    """Returns what to add to a mismatch with the reference. Raises Skip if that need not be the model's fault."""
    assert model.reference
    differs = f"model {model.name!r} differs from its reference {model.reference.name!r}"
    with trusted():
        own, theirs = weights_of(model.held), weights_of(model.reference.held)
        unrelated = unrelated_weights(own, theirs, model.weight_names)
    if unrelated:
        raise Skip(
            f"inconclusive: {differs}, but so may its weights: {_listed(unrelated)} could not be copied from there; "
            f"build the model from the reference's weights, or give both their `weights`\n{mismatch}"
        )
    if has_quantised_weights(model) and ctx.tolerance(precision) is None:
        advice = "say how much quantisation may cost, as in `tolerance: 0.05`"
        if not mismatch.defect and mismatch.l2 <= MAX_LIMIT:
            raise Skip(f"inconclusive: {differs} by {mismatch.l2:.1%}; {advice}\n{mismatch}")
        return f"{differs}; {advice}"
    if unused := [name for name in theirs if name not in model.weight_names.values()]:
        return f"{differs}, whose {_listed(unused)} had no place to be copied to; it must have been built from those"
    return f"{differs}, with the same weights"


def skip_if_gradients_are_unpaired(model: Model, actual: Pass) -> None:
    if model.reference and (unpaired := [name for name in actual.gradients if name not in model.weight_names]):
        raise Skip(
            f"inconclusive: all else matches, but the reference {model.reference.name!r} has no weight like "
            f"{_listed(unpaired)}, so that gradient was not compared"
        )


def _distance(actual: Pass, expected: dict[str, Tensor]) -> float:
    with trusted():
        measures = compare(actual.outputs, expected, MAX_LIMIT).measures
    return max((math.inf if measure.defect else measure.l2 for measure in measures), default=math.inf)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:MAX_NAMED]) + (f" and {len(names) - MAX_NAMED} more" if names[MAX_NAMED:] else "")
