"""Holding each step's logits against the reference, and saying whose fault a mismatch is."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from runner.core.contract import Values
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.checks.generate.decoding import TOKENS, Decoding, Way, name_of
from runner.worker.models.pretrained_inputs import is_causal
from runner.worker.models.prompts import context_of
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.compare import Comparison, Measure, measure
from runner.worker.verify.float64 import Pass, PassOptions, float64_reference
from runner.worker.verify.model import with_decisions
from runner.worker.verify.whole_pass import Limits, judge_pass

EXACT = PRECISIONS["fp32"].limit  # for two float64 results: what is under it would not show in any dtype
EXACT_STEPS = 8  # at least; each widens every weight once more
EXACT_WEIGHTS = 2**30  # a small model takes as many steps as widen this many
SPARE_PADS = 3
LEAKS = "; if this model cannot take a padded batch, set `padding: false`"


@dataclass(frozen=True)
class Trial:
    backend: Backend
    options: PassOptions
    forced: Decoding  # to the tokens that the target chose
    plain: Decoding  # the reference, for all the ways
    ways: tuple[Way, ...]
    actual: Pass  # the logits of all the ways

    @property
    def expected(self) -> dict[str, Tensor]:
        return float64_reference(self.plain, self.options).outputs

    @property
    def tokens(self) -> Tensor:
        return self.forced.given.kwargs[TOKENS]

    def places(self) -> list[tuple[int, int]]:
        return [(step, prompt) for step in range(self.forced.steps) for prompt in range(len(self.tokens))]

    def first_step(self, wrong: list[Measure]) -> int:
        names = {found.name for found in wrong}
        return 1 + next(step for step, prompt in self.places() for way in Way if name_of(step, prompt, way) in names)

    def compared(self, limits: Limits) -> Comparison:
        return judge_pass(self.plain, self.options, self.actual, limits)

    def with_its_decisions(self, comparison: Comparison, limits: Limits) -> Comparison:
        """A near-tie between experts falls either way. So a way that mismatches is judged again, by the same decoding
        in float64 with the target's decisions; `wrong_code` must then hold that decoding against the reference.
        """
        if not with_decisions(self.backend, self.forced.but(way=Way.UNCACHED), self.options, self.actual).decisions:
            return comparison
        measures = {found.name: found for found in comparison.measures}
        for way in self.failing(comparison):
            twin = self.forced.but(way=way)
            own = replace(self.actual, outputs=self._logits(way))
            again = judge_pass(twin, self.options, with_decisions(self.backend, twin, self.options, own), limits)
            measures |= {found.name: found for found in again.measures}
            if not again.ok:
                break
        return replace(comparison, measures=tuple(measures.values()))

    def failing(self, comparison: Comparison) -> list[Way]:
        names = {found.name for found in comparison.mismatches}
        return [way for way in self.ways if not names.isdisjoint(self._logits(way))]

    def wrong_code(self, failing: list[Way]) -> tuple[list[Measure], str]:
        """Decode in float64 too, where no rounding hides a slip in the cache, the padding or the positions.

        With no way `failing`, the first steps do, of each prompt alone behind a few pads: that takes little memory.
        """
        if failing:
            probe = self.forced.but(way=failing[0])
        else:
            weights = sum(parameter.numel() for parameter in self.forced.held.parameters())
            steps = min(self.forced.steps, max(EXACT_STEPS, EXACT_WEIGHTS // (weights or 1)))
            probe = self.forced.but(way=Way.ALONE, steps=steps, spare=self._room_for_pads(steps))
        if not (wrong := self._inexact(probe)):
            return [], ""
        if self._inexact(probe.but(way=Way.UNCACHED, spare=0)):
            attention = getattr(probe.held.config, "_attn_implementation", None)
            return wrong, f"attention by `{attention}` differs from the model's own `eager` attention"
        if (probe.spare or probe.way is Way.BATCH) and not self._inexact(probe.but(way=Way.ALONE, spare=0)):
            return wrong, f"padding changes the result, through the mask or the positions{LEAKS}"
        return wrong, "decoding with the cache differs from one pass without it: the cache or the positions are wrong"

    def where(self, failing: list[Way]) -> str:
        """What the ways that are right say of those that are not."""
        if Way.UNCACHED in failing:
            return "it is wrong without the cache too, so look at attention and at the positions"
        if Way.ALONE in failing:
            return "it is right without the cache: the cache, the positions or attention for one token are wrong"
        return f"each prompt is right alone, so padding or the batch changes the result{LEAKS}"

    @trusted()
    def wrong_token(self) -> str:
        """Logits within their limit make the target's own best the reference's best, or within rounding of it."""
        for step, prompt in self.places():
            logits, token = self.actual.outputs[name_of(step, prompt, self.ways[0])], int(self.tokens[prompt, step])
            if not 0 <= token < len(logits) or logits[token] < logits.max():
                return f"step {step + 1} of prompt {prompt + 1} chose token {token}, but {int(logits.argmax())} is best"
        return ""

    @trusted()
    def figures(self) -> Values:
        divergences, others = [], []
        for step, prompt in self.places():
            name = name_of(step, prompt, self.ways[0])
            found, wanted = self.actual.outputs[name].double().log_softmax(0), self.expected[name].log_softmax(0)
            divergences.append((wanted.exp() * (wanted - found)).where(wanted.exp() > 0, 0).sum())
            if wanted[self.tokens[prompt, step]] < wanted.max():
                others.append(step + 1)
        return {
            "agreement": 1 - len(others) / len(divergences),
            "first_other_token": min(others, default=None),
            "kl_divergence": float(torch.stack(divergences).mean().clamp(min=0)),
            "cache_error": self._apart(Way.ALONE, Way.UNCACHED),
            "padding_error": self._apart(Way.BATCH, Way.ALONE) if Way.BATCH in self.ways else None,
        }

    def _apart(self, one: Way, other: Way) -> float:
        pairs = zip(self._logits(one).values(), self._logits(other).values(), strict=True)
        return max(measure("", *pair, 1.0).l2 for pair in pairs)

    def _logits(self, way: Way) -> dict[str, Tensor]:
        return {name: self.actual.outputs[name] for name in (name_of(*place, way) for place in self.places())}

    def _inexact(self, probe: Decoding) -> list[Measure]:
        found = float64_reference(probe, self.options).outputs
        measures = (measure(name, logits, self.expected[name], EXACT) for name, logits in found.items())
        return [one for one in measures if not one.ok]

    def _room_for_pads(self, steps: int) -> int:
        batch, module = self.forced.given.kwargs, self.forced.held
        if Way.BATCH not in self.ways or "input_ids" not in batch:
            return 0
        used = batch["input_ids"].shape[1] + steps * is_causal(module)
        return max(0, min(SPARE_PADS, (context_of(module.config) or used + SPARE_PADS) - used))
