"""Judges a whole pass: is each of its tensors as close to the float64 reference as its precision allows?

The judge needs only a `Computation`, which is any callable with its inputs, and the results that the target gave for
it.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

from torch import Tensor

from runner.core.contract import ModelError
from runner.core.trusted import trusted
from runner.worker.models.computation import Computation
from runner.worker.pytorch.dtypes import PRECISIONS, coarsest
from runner.worker.verify.compare import (
    MAX_LIMIT,
    Comparison,
    Measure,
    compare,
    measure_each,
    measure_exactly,
    same_values,
    worst,
)
from runner.worker.verify.float64 import INPUT, Float64Pass, Pass, PassOptions, float64_reference, in_float64
from runner.worker.verify.whole_pass.limits import Limits, Simulation, draws_of_model
from runner.worker.verify.whole_pass.pairs import Part, TensorPairs, named_tensors, pair_results, pair_tensors

# A model that draws random numbers is run with this many seeds, to see whether its results depend on them.
SEEDS_TO_TRY = 8
# Two float64 runs of a model that is not random agree within this relative error.
SAME_IN_FLOAT64 = 1e-7


@trusted()
def judge_pass(
    model: Computation, options: PassOptions, actual: Pass, limits: Limits, other: Pass | None = None
) -> Comparison:
    """Compares the target's pass, `actual`, with the reference, and returns one measure for each tensor.

    `other` is a pass in the other grad mode, whose outputs must match the same reference. A measure is `inconclusive`
    if rounding explains its error, but a limit so wide would also accept a wrong result.
    """
    if model.reference:
        return _judge_against(model, model.reference, options, actual, limits, other)
    reference = float64_reference(model, options, actual)

    # A model whose own code asks for a half precision gets the limits of that precision.
    requested = set(reference.requested_dtypes)
    if actual.decisions is not None:
        requested |= actual.decisions.requested.dtypes
    precision = coarsest(options.precision, requested)
    if precision is not options.precision:
        options = replace(options, precision=precision)
        if limits.default:
            limits = replace(limits, tolerance=limits.default(precision))
        if actual.decisions:
            actual = replace(actual, decisions=actual.decisions.with_slack(options.slack))
            reference = float64_reference(model, options, actual)

    pairs = pair_tensors(model, options, actual, reference, other)
    measures = _measure_all(pairs, limits)
    if not all(measure.ok for measure in measures.values()):
        for name in _random_results(model, options, actual, reference):
            measures = {part: measure for part, measure in measures.items() if part[0] != name}
            measures[name, 0] = Measure(name, 0, inconclusive=True)

    widenable = {}
    for (name, number), measure in measures.items():
        is_whole_tensor = number == 0
        if limits.margin and not (limits.from_suite and is_whole_tensor):
            widenable[name, number] = measure
        else:
            measures[name, number] = _inconclusive_if_far_off(measure, pairs)
    if widenable:
        if pairs.diverged and actual.decisions:
            actual = replace(actual, decisions=actual.decisions.always_reporting(pairs.diverged))
        measures |= Simulation(draws_of_model(model, options, actual, limits), pairs, limits).widen(widenable)
    return Comparison(_one_for_each_tensor(measures, pairs), precision.name)


def _judge_against(
    model: Computation, reference: Computation, options: PassOptions, actual: Pass, limits: Limits, other: Pass | None
) -> Comparison:
    """Judges a pass as if another model had made it. That one may not take the same discrete decisions at all."""
    weights = reference.held.state_dict(keep_vars=True)
    first_names = {id(weight): name for name, weight in reference.held.named_parameters()}  # A tied weight has several.
    names = {own: first_names.get(id(weights[theirs])) for own, theirs in model.weight_names.items()} | {INPUT: INPUT}
    gradients = {name: gradient for own, gradient in actual.gradients.items() if (name := names.get(own))}
    same_buffers = dict(model.held.named_buffers()).keys() == dict(reference.held.named_buffers()).keys()
    actual = replace(actual, gradients=gradients, buffers=actual.buffers if same_buffers else None)
    comparison = judge_pass(reference, options, replace(actual, decisions=None), limits, other)
    if comparison.mismatches and actual.decisions:
        following = judge_pass(reference, options, actual, limits, other)
        return comparison if following.mismatches else following
    return comparison


def judge_results(
    found: dict[str, Tensor],
    expected: dict[str, Tensor],
    limits: Limits,
    draw: Callable[[int], dict[str, Tensor]] | None = None,
    unseen_decisions: bool = False,
) -> Comparison:
    """Like `judge_pass`, for a caller that has the reference already. Only the tensors in `found` are measured.

    `draw` returns the reference as it is under a draw of simulated rounding. Without it no limit is widened.
    """
    pairs = pair_results(found, expected)
    measures = _measure_all(pairs, limits)

    def run_draw(number: int, wanted: Collection[str], note: Callable[[str, Tensor], None]) -> None:
        for name, tensor in draw(number).items() if draw else ():
            note(name, tensor)

    if draw:
        sound = {part: measure for part, measure in measures.items() if not measure.defect}
        measures |= Simulation(run_draw, pairs, limits, unseen_decisions).widen(sound)
    return Comparison(_one_for_each_tensor(measures, pairs))


def is_random(model: Computation, first: Float64Pass | None = None) -> bool:
    """Returns whether the float outputs depend on torch's seed. `first` is a float64 pass, if one was made already."""
    options = PassOptions(PRECISIONS["fp32"], gradients=True)
    first = first or in_float64(model, options)
    if not first.drew_random_numbers or not first.outputs or first.gives_nan:
        return False
    others = (in_float64(model, options, seed=seed) for seed in range(SEEDS_TO_TRY))
    return any(not compare(other.outputs, first.outputs, SAME_IN_FLOAT64).ok for other in others)


def _measure_all(pairs: TensorPairs, limits: Limits) -> dict[Part, Measure]:
    """Measures each float tensor against the plain tolerance, whole and without its outliers. Others must be equal."""
    measures = {}
    for name, source in pairs.sources.items():
        found, expected = pairs.found.get(name), pairs.expected.get(source)
        if found is not None and expected is not None and not (expected.is_floating_point() or expected.is_complex()):
            measures[name, 0] = replace(measure_exactly(found, expected), name=name, elements=expected.numel())
            continue
        tolerance = limits.tolerance
        if name in pairs.diverged and (limits.from_suite or not limits.margin):
            tolerance = math.inf  # a tolerance that cannot be widened was not meant for values inside the model
        for number, measure in enumerate(measure_each(name, found, expected, tolerance, pairs.sizes.get(source, []))):
            measures[name, number] = measure
    return measures


def _random_results(model: Computation, options: PassOptions, actual: Pass, reference: Float64Pass) -> set[str]:
    """Returns the names of the integer outputs and buffers that the model draws at random.

    Raises an error if its float outputs are random or NaN. A model that disagrees with itself says nothing of the
    machine, and simulated rounding would widen its limits without end.
    """
    if reference.gives_nan:
        raise ModelError(f"model {model.name!r} gives NaN even in float64 on the CPU; check its inputs and weights")
    random: set[str] = set()
    if actual.repeats and not reference.drew_random_numbers and not (reference.discrete or reference.buffers):
        return random
    first = named_tensors(reference, actual, gradients=False)
    for seed in range(SEEDS_TO_TRY):
        again = in_float64(model, options, actual, seed=seed)
        outputs = compare(again.outputs, reference.outputs, SAME_IN_FLOAT64)
        if reference.outputs and not outputs.ok:
            raise ValueError(
                f"model {model.name!r} is random: two float64 runs on the CPU differ in {outputs.worst.name}. "
                "Turn off its sampling, its dropout or what it carries from call to call, "
                "or select an `output` that does not depend on it"
            )
        second = named_tensors(again, actual, gradients=False)
        for name in first.keys() - reference.outputs.keys():
            if name not in second or not same_values(first[name], second[name]):
                random.add(name)
        if not again.drew_random_numbers:
            break
    return random


def _inconclusive_if_far_off(measure: Measure, pairs: TensorPairs) -> Measure:
    """A suite's own tolerance may be so wide that being within it proves nothing."""
    if not measure.ok or not measure.elements or measure.l2_limit is None:
        return measure
    error = measure.l2
    if measure.l2_limit == math.inf:  # a comparison by `rtol` and `atol` has measured no relative error
        source = pairs.sources[measure.name]
        error = measure_each("", pairs.found[measure.name], pairs.expected[source], 0, pairs.sizes[source][:1])[0].l2
    return replace(measure, inconclusive=error > MAX_LIMIT)


def _one_for_each_tensor(measures: dict[Part, Measure], pairs: TensorPairs) -> tuple[Measure, ...]:
    """Picks among each tensor's parts: the first mismatch, else the first that is inconclusive, else the worst."""
    by_tensor: dict[str, list[Measure]] = {}
    for (name, number), measure in measures.items():
        # The elements under the outliers can always fail a tensor. Otherwise they count only if they are most of it.
        if number == 0 or not measure.ok or pairs.sizes[pairs.sources[name]][number].bulk:
            by_tensor.setdefault(name, []).append(measure)
    chosen = []
    for parts in by_tensor.values():
        candidates = [m for m in parts if not m.ok] or [m for m in parts if m.inconclusive] or [worst(*parts)]
        chosen.append(candidates[0])
    return tuple(chosen)
