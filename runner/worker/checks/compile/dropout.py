"""A compiled model that draws random numbers. Its stream is rightly not eager's, so no reference can repeat it.

Under one seed it is an ordinary function, though, and its gradient must be that function's slope. Over many seeds its
outputs must be spread as eager's are.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median, variance

import torch
from torch import Tensor, nn

from runner.core.contract import Context
from runner.core.trusted import trusted
from runner.worker.checks.compile.calls import Change, advance, is_random, summary
from runner.worker.checks.compile.compiler import Compiler, Live, Miscompiled, compiled, outcome
from runner.worker.checks.compile.eager_errors import sparing_refusals
from runner.worker.checks.compile.ledger import NotTried, Verdict
from runner.worker.checks.compile.settings import Settings
from runner.worker.models.lending import Lender
from runner.worker.models.model import Model
from runner.worker.pytorch import compat
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.compare import as_real, compare, same_tensors
from runner.worker.verify.float64 import Pass, PassOptions, loss_weights

OPTIONS = PassOptions(PRECISIONS["fp32"], gradients=True)  # a lower precision drowns finite differences
SEEN = "seen in training mode, with dropout on"
GROUPS = 8  # of parameters, each moved on its own so that a wrong branch is not lost in the whole
STEPS = (1e-3, 3e-4, 1e-4, 1e-2)  # as a share of a parameter's typical value
LIMIT = 1e-2
DIRECTIONS, MORE_DIRECTIONS = 3, 7
EAGER_SEEDS, MARGIN = 3, 5
FAINT = 1e-3  # of the whole gradient: the least that a group's error is relative to
DRAWS = 16
STANDARD_ERRORS = 8  # between the means of two sets of draws


def in_training(model: Model) -> Model:
    """In training mode, with the dropout rates that it was built with."""
    module = model.converted(Tensor.detach)
    module.train()
    for (path, name), rate in model.dropout.items():
        setattr(module.get_submodule(path), name, rate)
    return replace(model, held=module, lender=Lender())  # finite differences write to the weights


def without_dropout(model: Model) -> Model:
    """For a model that passes `self.training` to a dropout whose rate stands in its code."""
    module = model.converted(Tensor.detach)
    for part in module.modules():
        part.training &= isinstance(part, (nn.RNNBase, compat.BatchNorm))
    return replace(model, held=module)


def judge_dropout(ctx: Context, model: Model, settings: Settings, first: bool) -> Verdict:
    """Raises `Failure` or `NotTried`."""
    try:
        model = in_training(model)
        draws = is_random(model)
    except Exception as refusal:  # in float64 on the CPU, so this says nothing of the target
        raise NotTried(f"in training mode, the model raises {summary(refusal)}") from None
    if not draws:
        raise NotTried("the model's outputs depend on no random numbers in training mode")
    with sparing_refusals(ctx.backend, OPTIONS):
        eager = _Seeded(Live.eager(ctx.backend, model, OPTIONS), model)
        repeats = eager.repeats()
    if not repeats:
        raise NotTried("the model does not repeat its outputs under one seed, even in eager")
    with compiled(ctx.backend, model, OPTIONS, settings, compiler := Compiler(settings)) as live:
        seeded = _Seeded(live, model)
        outcome(ctx, model, compiler, partial(seeded.run, 0, backward=True), first, SEEN)
        if unlike := _unlike(seeded, eager):
            raise Miscompiled(f"{unlike}\n{SEEN}")
        if not seeded.repeats():
            raise NotTried("the compiled model does not repeat its outputs under one seed")
        verdict = _judge_gradients(ctx, seeded, eager)
    if first:
        ctx.report(error=verdict.error, limit=verdict.limit)
    return replace(verdict, doubt=verdict.doubt or _unmatched(ctx, model, settings, eager)) if first else verdict


def _unmatched(ctx: Context, model: Model, settings: Settings, eager: "_Seeded") -> str:
    """Where no other way has verified the outputs, a second compilation tries to, on eager's random numbers.

    A mismatch is only a doubt, as no compiler promises to draw them in eager's order.
    """
    if settings.compiler == "inductor":
        inductor = settings.changes["inductor"] | {"fallback_random": True}
        settings = replace(settings, changes=settings.changes | {"inductor": inductor})
    with compiled(ctx.backend, model, OPTIONS, settings, Compiler(settings)) as live:
        seeded = _Seeded(live, model)
        for seed in range(EAGER_SEEDS):
            comparison = compare(seeded.run(seed).outputs, eager.run(seed).outputs, OPTIONS.precision.limit)
            if not comparison.ok:
                return f"its outputs are random, and under one seed they are not eager's: {comparison.worst}"
    return ""


@dataclass(frozen=True)
class _Slope:
    """A gradient against finite differences, in one direction."""

    error: float
    certain: bool  # a kink, a jump or rounding cannot explain that error


class _Seeded:
    """Each call starts from the same buffers and weights."""

    def __init__(self, live: Live, model: Model) -> None:
        self._live, self._model = live, model
        self._buffers = {name: buffer.clone() for name, buffer in live.module.named_buffers()}
        parameters = model.held.named_parameters()
        self.weights = {name: p.detach() for name, p in parameters if p.requires_grad and p.is_floating_point()}

    def run(self, seed: int | None, backward: bool = False) -> Pass:
        """With no seed, the random stream goes on."""
        advance(self._live.module, Change())
        with torch.no_grad():
            for name, buffer in self._live.module.named_buffers():
                if name in self._buffers and buffer.shape == self._buffers[name].shape:
                    buffer.copy_(self._buffers[name])
        if seed is not None:
            self._live.backend.synchronize()  # a lazy device moves its seed on as it does so
            self._live.backend.seed(self._model.seed + seed)
            random.seed(self._model.seed + seed)
        return self._live.run(self._model, float(backward))

    def repeats(self) -> bool:
        first, second = self._loss(0), self._loss(0)
        return abs(first - second) <= 1e-5 * max(abs(first), abs(second))

    def draws(self) -> list[dict[str, Tensor]]:
        seeds = [0, *[None] * (DRAWS - 1)]
        return [{name: _sample(output) for name, output in self.run(seed).outputs.items()} for seed in seeds]

    def slopes(self, names: list[str], seed: int) -> Iterator[_Slope]:
        """In one random direction of these parameters after another."""
        result = self.run(seed, backward=True)
        with trusted():
            units = {name: float(weight.float().square().mean().sqrt()) or 0.1 for name, weight in self.weights.items()}
            gradients = {name: g.to_dense().double() for name, g in result.gradients.items() if name in names}
            norms = {name: units[name] * float(g.norm()) for name, g in result.gradients.items() if name in units}
            size = max(math.hypot(*(norms.get(name, 0) for name in names)), FAINT * math.hypot(*norms.values()))
        generator, middle = torch.Generator().manual_seed(self._model.seed + seed), self._projected(result)
        while True:
            with trusted():
                moves = {n: torch.randn(self.weights[n].shape, generator=generator) * units[n] for n in names}
                claimed = sum(float((gradient * moves[name]).sum()) for name, gradient in gradients.items())
            yield self._slope(moves, seed, middle, claimed, size) if math.isfinite(claimed) else _Slope(math.inf, True)

    def _slope(self, moves: dict[str, Tensor], seed: int, middle: float, claimed: float, size: float) -> _Slope:
        errors, certain = [], 0
        for step in STEPS:
            ahead, behind = ((self._moved(moves, h, seed) - middle) / h for h in (step, -step))
            gap = abs((ahead + behind) / 2 - claimed)
            errors.append(gap and gap / (size or gap))
            if errors[-1] <= LIMIT:
                return _Slope(errors[-1], False)
            certain += gap > 3 * abs(ahead - behind)  # at a kink or a jump, the two sides differ by twice the gap
        return _Slope(min(errors), certain > 1)

    def _moved(self, moves: dict[str, Tensor], step: float, seed: int) -> float:
        def assign(step: float) -> None:
            with trusted(), torch.no_grad():
                for name, move in moves.items():
                    self._live.module.get_parameter(name).copy_(self.weights[name] + step * move)

        assign(step)
        loss = self._loss(seed)
        assign(0)
        return loss

    def _loss(self, seed: int) -> float:
        return self._projected(self.run(seed))

    @trusted()
    def _projected(self, result: Pass) -> float:
        """The loss that the backward pass starts from, summed in float64."""
        weights = loss_weights(result.outputs, self._model.seed)
        products = (output * weights[name].double() for name, output in result.outputs.items())
        return sum(float(_finite(product).sum()) for product in products)


def _judge_gradients(ctx: Context, seeded: _Seeded, eager: _Seeded) -> Verdict:
    names = list(seeded.weights)
    if not names:
        return Verdict(0, LIMIT, "the model has no trainable parameter, so only the spread of its outputs was compared")
    share = math.ceil(len(names) / GROUPS)
    errors, unjudged = [], []
    for seed, start in enumerate(range(0, len(names), share)):
        group = names[start : start + share]
        named = f"gradient of {group[0]}" + f" to {group[-1]}" * (len(group) > 1)
        stream = seeded.slopes(group, seed)
        slopes = [next(stream) for _ in range(DIRECTIONS)]
        if max(slope.error for slope in slopes) > LIMIT:
            slopes += [next(stream) for _ in range(MORE_DIRECTIONS - DIRECTIONS)]
        if (error := median(slope.error for slope in slopes)) <= LIMIT:
            errors.append(error)
            continue
        # A model may mean its gradient not to be the slope, as with `detach`. Then eager's is not either.
        streams = (eager.slopes(group, seed + GROUPS * other) for other in range(EAGER_SEEDS))
        limit = max(LIMIT, *(MARGIN * median(next(s).error for _ in range(DIRECTIONS)) for s in streams))
        if median(slope.error if slope.certain else 0 for slope in slopes) > limit:
            ctx.report(error=error, limit=limit)
            off = "NaN or infinite" if error == math.inf else f"relative error {error:.1e}, limit {limit:.1e}"
            raise Miscompiled(
                f"{named}: {off}, against finite differences under the same seed; "
                f"the gradient does not belong to the forward pass that ran\n{SEEN}"
            )
        unjudged.append(named)
    doubt = f"finite differences cannot settle the {unjudged[0]}" if len(unjudged) > len(errors) else ""
    return Verdict(max(errors, default=0), LIMIT, doubt)


def _unlike(seeded: _Seeded, eager: _Seeded) -> str:
    """How the compiled model's draws differ from eager's, if they do."""
    wanted, found = eager.draws(), seeded.draws()
    if any(same_tensors(draw, other) for place, draw in enumerate(wanted) for other in wanted[:place]):
        return ""  # it has so few outcomes that any sample of them could be luck
    if all(same_tensors(draw, found[0]) for draw in found[1:]):
        return f"{DRAWS} calls gave the same outputs, where eager draws new random numbers for each"
    with trusted():
        for name in wanted[0]:
            both = [draw.get(name, torch.empty(0)) for draw in (*found, *wanted)]
            if len({tensor.shape for tensor in both}) > 1 or len({float(t.sum()) for t in both[DRAWS:]}) < DRAWS:
                continue
            draws = torch.stack(both)
            norms, spreads = draws.norm(dim=1), (draws - draws.mean(0)).norm(dim=1)
            for what, values in (("its norm", norms.tolist()), ("its distance from the mean", spreads.tolist())):
                ours, theirs = values[:DRAWS], values[DRAWS:]
                allowed = STANDARD_ERRORS * math.sqrt((variance(ours) + variance(theirs)) / DRAWS)
                if abs(fmean(ours) - fmean(theirs)) > allowed + OPTIONS.precision.limit * float(norms.mean()):
                    means = f"{fmean(ours):.4g}, and {fmean(theirs):.4g} in eager"
                    return f"{name}: over {DRAWS} calls {what} averages {means}"
    return ""


@trusted()
def _sample(output: Tensor) -> Tensor:
    """Enough of its values to tell one draw from another."""
    values = as_real(output).flatten()
    return _finite(values[:: len(values) // 2**16 + 1].double())


def _finite(tensor: Tensor) -> Tensor:
    return as_real(tensor).nan_to_num(nan=0, posinf=0, neginf=0)
