"""The check `generate`.

Two healthy runs may choose different tokens where two logits nearly tie, and then their texts have nothing in common.
So texts are never compared. The target decodes greedily, every other run is made to continue with the target's tokens
(teacher forcing), and the logits of each step are compared.
"""

import time
from dataclasses import replace

from torch import Tensor

from runner.core.contract import Context, Failure, Skip, Values, check
from runner.core.process import progress
from runner.worker.backends import Backend
from runner.worker.checks.generate.decoding import CHOSEN_TOKENS, TOKENS, Decoding, DecodingMode, decoding_of, unpadded
from runner.worker.checks.generate.generation import FLOAT64_LIMIT, Generation, likely_cause
from runner.worker.checks.generate.positions import DecodingOptions, RoundingExceptPositions
from runner.worker.models.model import Model
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.compare import Comparison, Measure, size_of
from runner.worker.verify.float64 import Pass, PassOptions
from runner.worker.verify.model import (
    CheckOptions,
    PassObserver,
    explain_difference,
    report_error,
    require_supported,
    run_pass,
    skip_if_digits_are_lost,
    verify_compiled_parts,
    with_weights_of_reference,
)
from runner.worker.verify.whole_pass import Limits, judge_pass


@check("generate")
def generate(
    ctx: Context,
    *,
    model: Model,
    dtype: str,
    new_tokens: int | None,
    padding: bool,
    ops: str | None,
    reference: str | None = None,
) -> Values:
    """Decodes greedily on the target, and compares each step with float64 on the CPU, given the same tokens."""
    options = DecodingOptions(PRECISIONS[dtype])
    require_supported(ctx.backend, model, options)
    paired = with_weights_of_reference(ctx, model, options)
    decoding = decoding_of(replace(paired, reference=None), new_tokens)
    if unused := _unused_inputs(model, decoding):
        ctx.warn(f"`generate` does not use the input {', '.join(unused)}, so what reads it is not checked")
    modes: tuple[DecodingMode, ...] = (DecodingMode.ALONE, DecodingMode.UNCACHED)
    if padding and decoding.batch_size > 1:
        modes = (DecodingMode.BATCH, *modes)

    observer = CheckOptions(ops).observer(ctx, options)
    generation = _decode_on_target(ctx, model, decoding, modes, options, observer)
    if isinstance(other := paired.reference, Model):
        held = decoding_of(other, decoding.steps).held
        decoded = replace(generation.reference, name=other.name, held=held, surroundings=other.surroundings)
        generation = replace(generation, reference=decoded)
    comparison = _judge(ctx, generation, observer, paired)

    inconclusive = [measure for measure in comparison.measures if measure.inconclusive]
    if inconclusive and (gap := observer.why_inconclusive()):
        if ops is None and not observer.compared:  # Checking each op is slow on this device, but nothing else can tell.
            return generate(ctx, model=model, dtype=dtype, new_tokens=new_tokens, padding=padding, ops="distinct")
        first = inconclusive[0]
        raise Skip(f"inconclusive: {first.name} is {first.error:.2g} off, which rounding explains, and {gap}")
    if not any(size_of(logits).peak for logits in generation.actual.outputs.values()):
        raise Skip(f"inconclusive: model {model.name!r} gives every token one logit, which proves nothing")
    if generation.actual.has_compiled_parts:
        _verify_compiled_parts(ctx, generation, _limits(ctx, generation, observer))
    return {}


def _verify_compiled_parts(ctx: Context, generation: Generation, limits: Limits) -> None:
    """Repeats each mode of decoding with the model's own parts compiled, and reports the speed of that instead."""
    backend, options = generation.backend, generation.options
    verified = []
    for mode in generation.modes:
        eager = replace(generation.actual, outputs=generation.logits(mode))
        verified.append(verify_compiled_parts(ctx, replace(generation.forced, mode=mode), options, eager, limits))
    ctx.report(**max(filter(None, verified), key=lambda values: values["error"] / (values["limit"] or 1), default={}))
    run_pass(backend, generation.forced, options, compiled=True)  # This compiles, which is not to be timed.
    ctx.report(tokens_per_second=_run_timed(backend, generation.forced, options, compiled=True)[1])


def _unused_inputs(model: Model, decoding: Decoding) -> list[str]:
    """Returns the float inputs, such as images or sounds, that the suite gives and decoding leaves out."""
    given = {} if model.feed else model.inputs().kwargs
    floats = (name for name, value in given.items() if isinstance(value, Tensor) and value.is_floating_point())
    return [name for name in floats if name not in decoding.batch]


def _decode_on_target(
    ctx: Context,
    model: Model,
    decoding: Decoding,
    modes: tuple[DecodingMode, ...],
    options: PassOptions,
    observer: PassObserver,
) -> Generation:
    """Lets the target choose its tokens in the first mode, and forces them in the others. Fails if an op is wrong."""
    backend = ctx.backend
    # Without a wait at each step, a lazy device would compile ever longer graphs, and not those that are timed.
    decoding = replace(decoding, mode=modes[0], at_each_step=backend.synchronize)

    progress.stage("decoding, with each op checked")
    observed = run_pass(backend, decoding, options, around_pass=lambda: observer)
    plain, tokens_per_second = _run_timed(backend, decoding, options)
    observer.same_bits = plain.same_outputs(observed)
    del observed
    tokens = CHOSEN_TOKENS[model] = (plain.discrete or {})[TOKENS]
    ctx.report(tokens_per_second=tokens_per_second, **_token_values(model, decoding, tokens))
    if faults := observer.report_ops(ctx, model):
        raise Failure(faults, trouble=observer.trouble)

    progress.stage("decoding each prompt alone, and without the cache")
    forced = decoding.forced_to(tokens)
    logits = dict(plain.outputs)
    for mode in modes[1:]:
        logits |= run_pass(backend, replace(forced, mode=mode), options, around_pass=lambda: observer).outputs
    if faults := observer.report_ops(ctx, model):
        raise Failure(faults, trouble=observer.trouble)
    actual = replace(plain, outputs=logits, discrete=None, buffers=None, repeats=observer.same_bits)
    return Generation(backend, options, forced, forced.as_reference(*modes), modes, actual)


def _run_timed(
    backend: Backend, decoding: Decoding, options: PassOptions, compiled: bool = False
) -> tuple[Pass, float | None]:
    """Decodes with no op checked. The rate leaves out the first token, whose time goes to reading the prompt."""
    times: list[float] = []

    def note_time() -> None:
        backend.synchronize()
        times.append(time.perf_counter())

    result = run_pass(backend, replace(decoding, at_each_step=note_time), options, compiled=compiled)
    runs = [times[start : start + decoding.steps] for start in range(0, len(times), decoding.steps)]
    seconds = sum(run[-1] - run[0] for run in runs)
    return result, decoding.batch_size * (decoding.steps - 1) / seconds if seconds else None


def _token_values(model: Model, decoding: Decoding, tokens: Tensor) -> Values:
    values: Values = {"new_tokens": decoding.steps, "tokens": tokens.tolist()}
    if "input_ids" in decoding.batch:
        values["prompt_tokens"] = list(map(len, unpadded(decoding.batch)))
    tokenizer = model.feed.tokenizer if model.feed else None
    if tokenizer is not None and 0 <= tokens.min() <= tokens.max() < len(tokenizer):
        values["texts"] = [tokenizer.decode(row) for row in tokens.tolist()]
    return values


def _limits(ctx: Context, generation: Generation, observer: PassObserver) -> Limits:
    precision = generation.options.precision.name
    return replace(
        Limits.for_model(generation.reference, generation.options, ctx.tolerance(precision)),
        rounding=RoundingExceptPositions,
        always_simulate=not observer.compared and precision != "fp32",
    )


def _judge(ctx: Context, generation: Generation, observer: PassObserver, model: Model) -> Comparison:
    """Compares the logits with the reference. On a mismatch, says whether the model's code or the device is wrong."""

    def failure(mismatches: list[Measure], why: str) -> Failure:
        first = mismatches[0]
        ctx.report(first_divergence=generation.first_step(mismatches), error=first.error, limit=first.limit)
        return Failure(f"first diverges at {first}\n{why}")

    def require_right_in_float64(failing: list[DecodingMode]) -> None:
        mismatches, why = generation.mismatches_in_float64(failing)
        if mismatches:
            whose = "this is in float64 on the CPU, so the model's code is at fault, not the device"
            raise failure(mismatches, f"{why}\n{whose}")

    options, actual = generation.options, generation.actual
    tolerance = ctx.tolerance(options.precision.name)
    limits = _limits(ctx, generation, observer)
    ctx.report(**generation.statistics(), first_divergence=None)
    # Wide limits could hide a bug in the code. Against another model, this one's code need not run in float64.
    if not model.reference and (options.precision.limit > FLOAT64_LIMIT or tolerance is not None):
        require_right_in_float64([])
    comparison = judge_pass(generation.reference, options, actual, limits)
    if model.reference and comparison.mismatches:
        comparison = generation.rejudged_with_decisions(comparison, limits, generation.reference)
        if wrong := comparison.mismatches:
            raise failure(wrong, explain_difference(ctx, model, wrong[0], options.precision.name))
    if failing := generation.failing_modes(comparison):
        require_right_in_float64(failing)
        comparison = generation.rejudged_with_decisions(comparison, limits, generation.forced)
    if failing := generation.failing_modes(comparison):
        raise failure(comparison.mismatches, likely_cause(failing))
    if wrong_token := generation.wrong_token():
        raise Failure(wrong_token)

    report_error(ctx, comparison, actual, observer)
    skip_if_digits_are_lost(generation.reference, options, actual, comparison)
    return comparison
