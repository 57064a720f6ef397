import time
from dataclasses import replace
from typing import Any

from torch import Tensor

from runner.core.contract import Context, Failure, Skip, Values, check
from runner.core.process import progress
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.checks.generate.decoding import CHOSEN_TOKENS, MASK, TOKENS, Batch, Decoding, Way, unpadded
from runner.worker.checks.generate.positions import DecodingOptions, SparingTables
from runner.worker.checks.generate.verdict import EXACT, Trial
from runner.worker.models import Model
from runner.worker.models.pretrained_inputs import is_causal, is_transformers, pad_token
from runner.worker.models.prompts import context_of, padded
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.compare import Comparison, Measure, size_of
from runner.worker.verify.float64 import Pass, PassOptions
from runner.worker.verify.model import (
    MAX_NAMED,
    CheckOptions,
    PassObserver,
    measure_to_report,
    require_supported,
    run_pass,
    same_outputs,
    skip_if_digits_are_lost,
    why_ops_are_inconclusive,
)
from runner.worker.verify.whole_pass import Limits

NEW_TOKENS = 16


@check("generate")
def generate(
    ctx: Context, *, model: Model, dtype: str, new_tokens: int | None, padding: bool, ops: str | None
) -> Values:
    """Decode greedily on the target, and hold each step against float64 on the CPU, given the same tokens."""
    backend, options = ctx.backend, DecodingOptions(PRECISIONS[dtype])
    if dtype == "tf32":
        backend.require_tf32()
    decoding = decoding_of(model, new_tokens)
    require_supported(backend, model, options)
    if unused := _unused(model, decoding):
        ctx.warn(f"`generate` does not use the input {', '.join(unused)}, so what reads it is not checked")
    ways = tuple(way for way in Way if way is not Way.BATCH or (padding and _rows(decoding) > 1))
    # Without that, a lazy device would compile ever longer graphs, and other ones than those that are timed.
    decoding = decoding.but(way=ways[0], at_each_step=backend.synchronize)

    progress.stage("decoding, with each op checked")
    observer = CheckOptions(ops).observer(ctx, options)
    watched = run_pass(backend, decoding, options, whole=lambda: observer)
    first, speed = _timed(backend, decoding, options)
    observer.same_bits = same_outputs(first, watched)
    del watched
    tokens = CHOSEN_TOKENS[model] = (first.discrete or {})[TOKENS]
    ctx.report(**speed, **_texts(model, decoding, tokens))
    if model.spread:
        ctx.report(devices=sorted(str(device) for device in observer.devices if device.type == backend.device.type))
    if faults := observer.report(ctx, model):
        raise Failure(faults)

    progress.stage("decoding each prompt alone, and without the cache")
    forced, logits = decoding.forced_to(tokens), dict(first.outputs)
    for way in ways[1:]:
        logits |= run_pass(backend, forced.but(way=way), options, whole=lambda: observer).outputs
    if faults := observer.report(ctx, model):
        raise Failure(faults)

    actual = replace(first, outputs=logits, discrete=None, buffers=None, repeats=observer.same_bits)
    comparison = _require_right(
        ctx, Trial(backend, options, forced, forced.as_reference(*ways), ways, actual), observer
    )
    if (loose := [found for found in comparison.measures if found.inconclusive]) and (
        gap := why_ops_are_inconclusive(observer)
    ):
        if ops is None and not observer.compared:  # slow on this device, but nothing else can tell
            return generate(ctx, model=model, dtype=dtype, new_tokens=new_tokens, padding=padding, ops="distinct")
        raise Skip(f"inconclusive: {loose[0].name} is {loose[0].error:.2g} off, which rounding explains, and {gap}")
    if not any(size_of(step).peak for step in logits.values()):
        raise Skip(f"inconclusive: model {model.name!r} gives every token one logit, which proves nothing")
    return {}


def decoding_of(model: Model, new_tokens: int | None) -> Decoding:
    module: Any = model.held
    if not is_transformers(module):
        raise ValueError(f"`generate` needs a model of transformers, and {model.name!r} is a {type(module).__name__}")
    if not module.can_generate():
        raise Skip(f"not applicable: a {type(module).__name__} does not generate", applicable=False)
    context = context_of(module.config, decoder=True)
    steps = new_tokens or min(NEW_TOKENS, max((context or 2 * NEW_TOKENS) // 2, 1))
    with trusted():
        batch = model.feed.to_continue(steps) if model.feed else _from_inputs(model)
    if is_causal(module) and "input_ids" not in batch:
        raise Skip(f"not applicable: a {type(module).__name__} goes on from more than tokens", applicable=False)
    before = batch["input_ids"].shape[1] if is_causal(module) else 0
    if context and before + steps > context:
        raise ValueError(f"model {model.name!r} has room for {context - before} `new_tokens`, not for {steps}")
    return Decoding.of(model, batch, steps)


def _from_inputs(model: Model) -> Batch:
    """The main input and its mask, padded as for generation."""
    module: Any = model.held
    inputs, main = model.inputs(), module.main_input_name
    given = dict(zip([main], inputs.args, strict=False)) | inputs.kwargs
    if not isinstance(given.get(main), Tensor):
        raise ValueError(f"`generate` starts from {main}, which the `inputs` of model {model.name!r} do not have")
    batch = {name: given[name] for name in (main, MASK) if isinstance(given.get(name), Tensor)}
    return padded(unpadded(batch), pad_token(module), left=is_causal(module)) if main == "input_ids" else batch


def _unused(model: Model, decoding: Decoding) -> list[str]:
    """Pictures or sounds among the suite's own inputs."""
    given = {} if model.feed else model.inputs().kwargs
    floats = (name for name, value in given.items() if isinstance(value, Tensor) and value.is_floating_point())
    return [name for name in floats if name not in decoding.given.kwargs]


def _rows(decoding: Decoding) -> int:
    return len(decoding.given.tensors()[0])


def _timed(backend: Backend, decoding: Decoding, options: PassOptions) -> tuple[Pass, Values]:
    """With nothing watching. The rate leaves out the first token, whose time is that of reading the prompt."""
    times: list[float] = []

    def note() -> None:
        backend.synchronize()
        times.append(time.perf_counter())

    result = run_pass(backend, decoding.but(at_each_step=note), options)
    runs = [times[start : start + decoding.steps] for start in range(0, len(times), decoding.steps)]
    seconds = sum(run[-1] - run[0] for run in runs)
    return result, {"tokens_per_second": _rows(decoding) * (decoding.steps - 1) / seconds if seconds else None}


def _texts(model: Model, decoding: Decoding, tokens: Tensor) -> Values:
    batch, tokenizer = decoding.given.kwargs, model.feed.tokenizer if model.feed else None
    values: Values = {"new_tokens": decoding.steps, "tokens": tokens.tolist()}
    if "input_ids" in batch:
        values["prompt_tokens"] = list(map(len, unpadded(batch)))
    if tokenizer is not None and 0 <= tokens.min() <= tokens.max() < len(tokenizer):
        values["texts"] = [tokenizer.decode(row) for row in tokens.tolist()]
    return values


def _require_right(ctx: Context, trial: Trial, observer: PassObserver) -> Comparison:
    def fail(wrong: list[Measure], why: str) -> Failure:
        ctx.report(first_divergence=trial.first_step(wrong), error=wrong[0].error, limit=wrong[0].limit)
        return Failure(f"first diverges at {wrong[0]}\n{why}")

    def require_right_code(failing: list[Way]) -> None:
        wrong, why = trial.wrong_code(failing)
        if wrong:
            raise fail(wrong, f"{why}\nthis is in float64 on the CPU, so the model's code is at fault, not the device")

    precision = trial.options.precision
    given = ctx.tolerance(precision.name)
    limits = replace(Limits.for_model(trial.plain, trial.options, given), rounding=SparingTables)
    limits = replace(limits, in_advance=not observer.compared and precision.name != "fp32")
    ctx.report(**trial.figures(), first_divergence=None)
    if precision.limit > EXACT or given is not None:
        require_right_code([])
    comparison = trial.compared(limits)
    if failing := trial.failing(comparison):
        require_right_code(failing)
        comparison = trial.with_its_decisions(comparison, limits)
    if failing := trial.failing(comparison):
        raise fail(comparison.mismatches, trial.where(failing))
    if wrong := trial.wrong_token():
        raise Failure(wrong)
    closest = measure_to_report(comparison, trial.actual)
    closest = closest if closest.elements or not observer.compared else observer.closest
    loose = [found.name for found in comparison.measures if found.inconclusive]
    ctx.report(error=closest.error, limit=closest.limit, too_loose=loose[: 4 * MAX_NAMED])
    skip_if_digits_are_lost(trial.plain, trial.options, trial.actual, comparison)
    return comparison
