"""Holds the logits of a generation on the target, and finds out whose fault a mismatch with the reference is."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from runner.core.contract import Values
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.checks.generate.decoding import TOKENS, Decoding, DecodingMode, logits_name
from runner.worker.models.pretrained_inputs import is_causal
from runner.worker.models.prompts import context_of
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.compare import Comparison, Measure, measure
from runner.worker.verify.float64 import Pass, PassOptions, float64_reference
from runner.worker.verify.model import record_decisions
from runner.worker.verify.whole_pass import Limits, judge_pass

# Two float64 results are compared under this limit. A smaller difference would not show in any dtype.
FLOAT64_LIMIT = PRECISIONS["fp32"].limit
# Each step of a float64 decoding upcasts every weight again. So it takes only as many steps as upcast
# `MAX_UPCAST_WEIGHTS` in all, but at least `MIN_FLOAT64_STEPS`.
MAX_UPCAST_WEIGHTS = 2**30
MIN_FLOAT64_STEPS = 8
EXTRA_PADS = 3  # That decoding tests the padding by giving each prompt this many pad tokens.
PADDING_HINT = "; if this model cannot take a padded batch, set `padding: false`"


@dataclass(frozen=True)
class Generation:
    """What the target generated, in each mode of decoding."""

    backend: Backend
    options: PassOptions
    forced: Decoding  # It continues with the tokens that the target chose.
    reference: Decoding  # One reference serves all the modes.
    modes: tuple[DecodingMode, ...]  # The tokens were chosen in the first.
    actual: Pass  # It has the logits of all the modes.

    def first_step(self, mismatches: list[Measure]) -> int:
        """Returns the first step, counted from 1, that has one of these mismatches."""
        names = {mismatch.name for mismatch in mismatches}
        places = ((step, prompt, mode) for step, prompt in self._places() for mode in DecodingMode)
        return 1 + next(step for step, prompt, mode in places if logits_name(step, prompt, mode) in names)

    def failing_modes(self, comparison: Comparison) -> list[DecodingMode]:
        names = {mismatch.name for mismatch in comparison.mismatches}
        return [mode for mode in self.modes if not names.isdisjoint(self.logits(mode))]

    def rejudged_with_decisions(self, comparison: Comparison, limits: Limits, by: Decoding) -> Comparison:
        """Judges each failing mode again, against that mode of `by` in float64 with the target's discrete decisions.

        A near tie between two experts may rightly fall either way. The caller must first have seen, by
        `mismatches_in_float64`, that this decoding agrees with the reference.
        """
        uncached = replace(self.forced, mode=DecodingMode.UNCACHED)
        if not record_decisions(self.backend, uncached, self.options, self.actual).decisions:
            return comparison
        measures = {each.name: each for each in comparison.measures}
        for mode in self.failing_modes(comparison):
            decoding = replace(self.forced, mode=mode)
            actual = replace(self.actual, outputs=self.logits(mode))
            actual = record_decisions(self.backend, decoding, self.options, actual)
            again = judge_pass(replace(by, mode=mode, reference_for=()), self.options, actual, limits)
            if by is self.reference and not again.ok:  # Another model need not take the same decisions.
                return comparison
            measures |= {each.name: each for each in again.measures}
            if not again.ok:
                break
        return replace(comparison, measures=tuple(measures.values()))

    def mismatches_in_float64(self, failing: list[DecodingMode]) -> tuple[list[Measure], str]:
        """Decodes in float64, where no rounding hides a bug of the model's code. Returns the mismatches and the cause.

        It uses the first `failing` mode. If there is none, it decodes the first steps of each prompt alone behind a few
        pad tokens, which tests the cache, the padding and the positions in little memory.
        """
        if failing:
            probe = replace(self.forced, mode=failing[0])
        else:
            weights = sum(parameter.numel() for parameter in self.forced.held.parameters())
            steps = min(self.forced.steps, max(MIN_FLOAT64_STEPS, MAX_UPCAST_WEIGHTS // (weights or 1)))
            probe = replace(self.forced, mode=DecodingMode.ALONE, steps=steps, extra_pads=self._room_for_pads(steps))
        mismatches = self._against_reference(probe)
        return mismatches, self._cause_in_code(probe) if mismatches else ""

    @trusted()
    def wrong_token(self) -> str:
        """Returns a message if the target chose a token that is not the best by its own logits.

        If it is, and the logits are within their limit, the token is the reference's best too, up to rounding.
        """
        for step, prompt in self._places():
            logits = self.actual.outputs[logits_name(step, prompt, self.modes[0])]
            token = int(self._tokens[prompt, step])
            if not 0 <= token < len(logits) or logits[token] < logits.max():
                return f"step {step + 1} of prompt {prompt + 1} chose token {token}, but {int(logits.argmax())} is best"
        return ""

    @trusted()
    def statistics(self) -> Values:
        """Returns values for the report, none of which decides the verdict."""
        divergences, disagreeing_steps = [], []
        for step, prompt in self._places():
            name = logits_name(step, prompt, self.modes[0])
            actual = self.actual.outputs[name].double().log_softmax(0)
            expected = self._expected[name].log_softmax(0)
            divergences.append((expected.exp() * (expected - actual)).where(expected.exp() > 0, 0).sum())
            if expected[self._tokens[prompt, step]] < expected.max():
                disagreeing_steps.append(step + 1)
        batched = DecodingMode.BATCH in self.modes
        return {
            "agreement": 1 - len(disagreeing_steps) / len(divergences),
            "first_other_token": min(disagreeing_steps, default=None),
            "kl_divergence": float(torch.stack(divergences).mean().clamp(min=0)),
            "cache_error": self._distance(DecodingMode.ALONE, DecodingMode.UNCACHED),
            "padding_error": self._distance(DecodingMode.BATCH, DecodingMode.ALONE) if batched else None,
        }

    @property
    def _expected(self) -> dict[str, Tensor]:
        return float64_reference(self.reference, self.options).outputs

    @property
    def _tokens(self) -> Tensor:
        return self.forced.batch[TOKENS]

    def _places(self) -> list[tuple[int, int]]:
        return [(step, prompt) for step in range(self.forced.steps) for prompt in range(len(self._tokens))]

    def logits(self, mode: DecodingMode) -> dict[str, Tensor]:
        names = (logits_name(step, prompt, mode) for step, prompt in self._places())
        return {name: self.actual.outputs[name] for name in names}

    def _distance(self, one: DecodingMode, other: DecodingMode) -> float:
        pairs = zip(self.logits(one).values(), self.logits(other).values(), strict=True)
        return max(measure("", *pair, 1.0).l2 for pair in pairs)

    def _against_reference(self, probe: Decoding) -> list[Measure]:
        """Runs `probe` in float64, and returns its mismatches with the reference."""
        outputs = float64_reference(probe, self.options).outputs
        measures = (measure(name, logits, self._expected[name], FLOAT64_LIMIT) for name, logits in outputs.items())
        return [each for each in measures if not each.ok]

    def _cause_in_code(self, probe: Decoding) -> str:
        """Explains why `probe` is wrong in float64, by trying it without the cache and without padding."""
        if self._against_reference(replace(probe, mode=DecodingMode.UNCACHED, extra_pads=0)):
            attention = getattr(probe.held.config, "_attn_implementation", None)
            return f"attention by `{attention}` differs from the model's own `eager` attention"
        is_padded = probe.extra_pads or probe.mode is DecodingMode.BATCH
        if is_padded and not self._against_reference(replace(probe, mode=DecodingMode.ALONE, extra_pads=0)):
            return f"padding changes the result, through the mask or the positions{PADDING_HINT}"
        return "decoding with the cache differs from one pass without it: the cache or the positions are wrong"

    def _room_for_pads(self, steps: int) -> int:
        batch, module = self.forced.batch, self.forced.held
        if DecodingMode.BATCH not in self.modes or "input_ids" not in batch:
            return 0
        used = batch["input_ids"].shape[1] + (steps if is_causal(module) else 0)
        context = context_of(module.config)
        return max(0, min(EXTRA_PADS, context - used)) if context else EXTRA_PADS


def likely_cause(failing: list[DecodingMode]) -> str:
    """Says where to look for a fault of the device, given which modes are wrong."""
    if DecodingMode.UNCACHED in failing:
        return "it is wrong without the cache too, so look at attention and at the positions"
    if DecodingMode.ALONE in failing:
        return "it is right without the cache: the cache, the positions or attention for one token are wrong"
    return f"each prompt is right alone, so padding or the batch changes the result{PADDING_HINT}"
