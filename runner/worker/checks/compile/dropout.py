"""Checks a compiled model that draws random numbers, such as one in training mode with dropout.

A compiler may draw other random numbers than eager mode does. Where those can be drawn again, as Inductor's can on the
CPU, each graph is compared with the eager graph, forward and backward. On any device, two more things must hold:

- Over many calls, the outputs are distributed like those of the eager model.
- Under a fixed seed the model is an ordinary function, so its gradients agree with finite differences. They do not if,
  say, the backward pass uses another dropout mask than the forward pass did.
"""

import math
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import fmean, median, variance

import torch
from torch import Tensor, nn

from runner.core.contract import Context
from runner.core.trusted import trusted
from runner.worker.checks.compile.call_log import CallResult, NotTried
from runner.worker.checks.compile.calls import FP32_WITH_GRADIENTS, error_summary
from runner.worker.checks.compile.compiler import GraphCounter, PlacedModel, compiled, run_compiled
from runner.worker.checks.compile.eager_errors import skip_if_unsupported
from runner.worker.checks.compile.seeded import SLOPE_LIMIT, SeededModel
from runner.worker.checks.compile.settings import CompileSettings
from runner.worker.models.lending import Lender
from runner.worker.models.model import Model
from runner.worker.pytorch import compat
from runner.worker.verify.compare import compare, same_tensors
from runner.worker.verify.model import GraphChecks, Miscompiled
from runner.worker.verify.whole_pass import is_random

OPTIONS = FP32_WITH_GRADIENTS  # In a lower precision, rounding would be larger than the finite differences.
WHERE = "seen in training mode, with dropout on"

# The parameters are perturbed in up to this many groups, so that one wrong branch is not lost in the whole gradient.
GROUPS = 8
# A group is tested in a few random directions, and in more if one of those is over the limit.
DIRECTIONS, MAX_DIRECTIONS = 3, 7
# The eager model is tried under this many seeds. The compiled model's error may be `EAGER_MARGIN` times as large.
EAGER_SEEDS, EAGER_MARGIN = 3, 5
# The two distributions are compared over this many calls each. Their means may be this many standard errors apart.
DRAWS, STANDARD_ERRORS = 16, 8


def in_training(model: Model) -> Model:
    """Returns the model in training mode, with the dropout rates that it was built with."""
    module = model.converted(Tensor.detach)
    module.train()
    for (path, name), rate in model.dropout.items():
        setattr(module.get_submodule(path), name, rate)
    return replace(model, held=module, lender=Lender())  # It shares no weights, as finite differences write to them.


def without_dropout(model: Model) -> Model:
    """Returns the model in eval mode, but for its RNNs and batch norms. That stops a dropout with a hard-coded rate."""
    module = model.converted(Tensor.detach)
    for submodule in module.modules():
        if not isinstance(submodule, (nn.RNNBase, compat.BatchNorm)):
            submodule.training = False
    return replace(model, held=module)


def judge_dropout(ctx: Context, model: Model, settings: CompileSettings, first: bool) -> CallResult:
    """Judges the way of calling `dropout`, which may be the `first` of its case. Raises `Failure` or `NotTried`."""
    try:
        model = in_training(model)
        has_dropout = is_random(model)
    except Exception as error:  # This ran in float64 on the CPU, so the error says nothing about the target.
        raise NotTried(f"in training mode, the model raises {error_summary(error)}") from None
    if not has_dropout:
        raise NotTried("the model's outputs depend on no random numbers in training mode")
    with skip_if_unsupported(ctx.backend, OPTIONS):
        eager = SeededModel(PlacedModel.eager(ctx.backend, model, OPTIONS), model)
        eager_repeats = eager.repeats()
    if not eager_repeats:
        raise NotTried("the model does not repeat its outputs under one seed, even in eager")

    counter = GraphCounter()
    with (
        GraphChecks.of_case(ctx, OPTIONS) as graphs,
        compiled(ctx.backend, model, OPTIONS, settings, counter) as placed,
    ):
        seeded = SeededModel(placed, model)
        with graphs.checking():
            run_compiled(ctx, model, counter, partial(seeded.run, 0, backward=True), first, WHERE)
        if graphs.wrong:
            raise Miscompiled(graphs.wrong, WHERE)
        if difference := _distribution_difference(seeded, eager):
            raise Miscompiled(difference, WHERE)
        if not seeded.repeats():
            raise NotTried("the compiled model does not repeat its outputs under one seed")
        result = _judge_gradients(ctx, seeded, eager)
    if not graphs.why_unverified:
        result = replace(result, why_inconclusive="")
    if not first:
        return result
    ctx.report(error=result.error, limit=result.limit)
    return replace(result, why_inconclusive=result.why_inconclusive or _why_unverified(ctx, model, settings, eager))


def _why_unverified(ctx: Context, model: Model, settings: CompileSettings, eager: SeededModel) -> str:
    """Compiles the model again to use eager mode's random numbers, and returns how its outputs differ, if they do.

    This is for a case in which no other way has verified the outputs. A difference is only inconclusive, since no
    compiler promises to draw the numbers in the same order.
    """
    if settings.compiler == "inductor":
        inductor = settings.changes["inductor"] | {"fallback_random": True}
        settings = replace(settings, changes=settings.changes | {"inductor": inductor})
    with compiled(ctx.backend, model, OPTIONS, settings, GraphCounter()) as placed:
        seeded = SeededModel(placed, model)
        for seed in range(EAGER_SEEDS):
            comparison = compare(seeded.run(seed).outputs, eager.run(seed).outputs, OPTIONS.precision.limit)
            if not comparison.ok:
                return f"its outputs are random, and under one seed they are not eager's: {comparison.worst}"
    return ""


def _judge_gradients(ctx: Context, seeded: SeededModel, eager: SeededModel) -> CallResult:
    """Compares the gradient of each group of parameters with finite differences, by the median over directions."""
    names = list(seeded.weights)
    if not names:
        why = "the model has no trainable parameter, so only the spread of its outputs was compared"
        return CallResult(0, SLOPE_LIMIT, why)
    group_size = math.ceil(len(names) / GROUPS)
    errors, unsettled = [], []
    for seed, start in enumerate(range(0, len(names), group_size)):
        group = names[start : start + group_size]
        label = f"gradient of {group[0]} to {group[-1]}" if len(group) > 1 else f"gradient of {group[0]}"
        directions = seeded.slope_errors(group, seed)
        slopes = list(islice(directions, DIRECTIONS))
        if max(slope.error for slope in slopes) > SLOPE_LIMIT:
            slopes += islice(directions, MAX_DIRECTIONS - DIRECTIONS)
        error = median(slope.error for slope in slopes)
        if error <= SLOPE_LIMIT:
            errors.append(error)
            continue
        limit = _limit_from_eager(eager, group, seed)
        if median(slope.error if slope.certain else 0 for slope in slopes) > limit:
            ctx.report(error=error, limit=limit)
            off = "NaN or infinite" if error == math.inf else f"relative error {error:.1e}, limit {limit:.1e}"
            raise Miscompiled(
                f"{label}: {off}, against finite differences under the same seed; "
                f"the gradient does not belong to the forward pass that ran",
                WHERE,
            )
        unsettled.append(label)
    why = f"finite differences cannot settle the {unsettled[0]}" if len(unsettled) > len(errors) else ""
    return CallResult(max(errors, default=0), SLOPE_LIMIT, why)


def _limit_from_eager(eager: SeededModel, group: list[str], seed: int) -> float:
    """Returns a wider limit if the eager gradient is not the slope either, as in a model that uses `detach`."""
    limit = SLOPE_LIMIT
    for attempt in range(EAGER_SEEDS):
        slopes = islice(eager.slope_errors(group, seed + GROUPS * attempt), DIRECTIONS)
        limit = max(limit, EAGER_MARGIN * median(slope.error for slope in slopes))
    return limit


def _distribution_difference(seeded: SeededModel, eager: SeededModel) -> str:
    """Returns how the compiled model's outputs are distributed differently from the eager model's, if they are."""
    expected, actual = eager.sample_outputs(DRAWS), seeded.sample_outputs(DRAWS)
    if any(same_tensors(draw, other) for index, draw in enumerate(expected) for other in expected[:index]):
        return ""  # The model has so few possible outputs that any sample of them could come about by chance.
    if all(same_tensors(draw, actual[0]) for draw in actual[1:]):
        return f"{DRAWS} calls gave the same outputs, where eager draws new random numbers for each"
    for name in expected[0]:
        if difference := _output_difference([draw.get(name, torch.empty(0)) for draw in (*actual, *expected)]):
            return f"{name}: {difference}"
    return ""


@trusted()
def _output_difference(samples: list[Tensor]) -> str:
    """Compares two statistics of one output. The first `DRAWS` samples are compiled, and the others are eager."""
    shape_varies = len({sample.shape for sample in samples}) > 1
    if shape_varies or len({float(sample.sum()) for sample in samples[DRAWS:]}) < DRAWS:
        return ""  # The statistics need an output that has a fixed shape, and new values in every eager call.
    stacked = torch.stack(samples)
    norms = stacked.norm(dim=1)
    distances = (stacked - stacked.mean(0)).norm(dim=1)
    rounding = OPTIONS.precision.limit * float(norms.mean())
    for statistic, values in (("its norm", norms.tolist()), ("its distance from the mean", distances.tolist())):
        actual, expected = values[:DRAWS], values[DRAWS:]
        standard_error = math.sqrt((variance(actual) + variance(expected)) / DRAWS)
        if abs(fmean(actual) - fmean(expected)) > STANDARD_ERRORS * standard_error + rounding:
            return f"over {DRAWS} calls {statistic} averages {fmean(actual):.4g}, and {fmean(expected):.4g} in eager"
    return ""
