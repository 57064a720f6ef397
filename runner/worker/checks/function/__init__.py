"""The `function` check: holds a user's function against its reference, with the trials and the limits of the sweep.

inputs.py, shapes.py    the arguments, and the sizes that their named axes take
subject.py              the function with its reference, and the description of one call, which is a trial
first_call.py           finds what has a gradient, and whether the reference is independent of the function
trials.py               runs and judges a trial, with reference.py, rounding.py and allocations.py
failure.py, script.py   shrink a mismatch, and write its reproducer
speed.py                times the two
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch

from runner.core.contract import Context, Skip, Values, check
from runner.core.process.known_failure import doing
from runner.worker.checks.function import first_call
from runner.worker.checks.function.allocations import GuardedAllocations
from runner.worker.checks.function.failure import raise_unless_known
from runner.worker.checks.function.inputs import Inputs, Sizes
from runner.worker.checks.function.script import Origin
from runner.worker.checks.function.shapes import Shapes, describe
from runner.worker.checks.function.speed import speedup
from runner.worker.checks.function.subject import Named, Subject, Trial, resolve
from runner.worker.checks.function.trials import Trials
from runner.worker.checks.kernels.layouts import EXPANDED
from runner.worker.checks.kernels.table import STRIDED
from runner.worker.pytorch.compat import compiler_config
from runner.worker.pytorch.dtypes import PRECISIONS

MOVED_AXES = {"channels-last": 3, "heads-inside": 4}  # These layouts need a tensor with so many axes.
MAX_COMPILATIONS = 256
MAX_LISTED = 3  # A warning describes this many calls, and the values have them all.


@check("function")
def function(
    ctx: Context,
    *,
    function: Named,
    reference: Named,
    inputs: list[Any] | dict[str, Any],
    sizes: dict[str, list[int]] | None,
    layouts: str,
    mutates: list[str],
    imports: list[str],
    path: list[str],
    dtype: str,
) -> Values:
    """Compares a function, forward and backward, over shapes, layouts and values, with its reference in float64."""
    backend = ctx.backend
    if dtype == "tf32":
        backend.require_tf32()
    plain, _ = resolve(reference, path, imports)
    tested, name = resolve(function, path, imports)
    arguments = Inputs(inputs, plain, ctx.seed)
    subject = Subject(tested, plain, name, arguments, arguments.positions_of(mutates), PRECISIONS[dtype])
    shapes, trials = Shapes(arguments, sizes or {}), Trials(ctx, subject)
    origin = None
    if isinstance(function, dict) and isinstance(reference, dict):
        origin = Origin(name, reference["import"], [*path, *function["path"]], imports)

    with backend.float32(fast=dtype == "tf32"), warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", category=RuntimeWarning)  # numpy computes for Triton's interpreter
        base = _find_base(ctx, subject, shapes, trials)
        if subject.compiled:  # Past its limit on recompiling, dynamo would run the function uncompiled.
            stack.enter_context(compiler_config("dynamo").patch(cache_size_limit=MAX_COMPILATIONS))
        for trial in _plan(subject, shapes, trials, base, strided=layouts == "all"):
            if mismatch := trials.attempt(trial):
                _report(ctx, trials)
                raise_unless_known(ctx, subject, trials, shapes, mismatch, origin)
        _report(ctx, trials)
        _require_verified(subject, shapes, trials, base)
        _warn(ctx, trials)
        if not subject.interpreted:
            _report_speed(ctx, subject, trials)
    doing("")
    return {}


def _find_base(ctx: Context, subject: Subject, shapes: Shapes, trials: Trials) -> Sizes:
    """Returns the first candidate for the base that the function accepts, and completes `subject` from that call."""
    device, calls, refusals = ctx.backend.device, first_call.Calls(), []
    for sizes in shapes.bases():
        for grad in (True, False):  # A function that uses `out=` cannot be called on inputs that require a gradient.
            trial = Trial(sizes, backward=grad)
            trials.announce(trial)
            operands = first_call.operands_on(device, subject, sizes, ctx.seed, grad)
            try:
                with GuardedAllocations().active(), calls.noting():
                    subject.differentiable = first_call.differentiable_outputs(subject, operands, sizes)
                ctx.backend.synchronize()
            except Exception as error:
                refusals.append(f"with {trial}, {trials.refusal(trial, error)}")
                continue
            finally:
                _require_sound_interpreter(subject, calls)
            first_call.require_independent(subject, calls, sizes, ctx.seed)
            subject.dtypes = first_call.native_dtypes(subject, device, sizes, ctx.seed)
            wanted = any(tensor.spec.get("grad") for tensor in subject.inputs.tensors)  # Many kernels are forward only.
            if wanted and not subject.differentiable:
                why = "its result has none" if grad else refusals[-1]
                ctx.warn(f"no gradient is verified, though an input has `grad: true`: {why}")
            return sizes
    raise Skip(f"inconclusive: {subject.name} refuses every shape that was tried; {refusals[0]}")


def _require_sound_interpreter(subject: Subject, calls: first_call.Calls) -> None:
    subject.interpreted, subject.compiled = calls.interpreted, calls.compiled
    dtypes = {tensor.dtype or subject.precision.dtype for tensor in subject.inputs.tensors}
    if subject.interpreted and torch.bfloat16 in dtypes:
        raise Skip(
            "inconclusive: Triton's interpreter computes wrongly in bf16, which says nothing of the kernel "
            f"{calls.triton}; use fp16 or fp32 here, or run it on a GPU without TRITON_INTERPRET"
        )


def _plan(subject: Subject, shapes: Shapes, trials: Trials, base: Sizes, strided: bool) -> Iterator[Trial]:
    """Yields the trials. The later ones depend on which of the earlier ones have passed."""
    tensors, is_half = subject.inputs.tensors, subject.precision.dtype.itemsize == 2
    yield Trial(base, again=True)
    if subject.differentiable:  # A kernel may take another path if no input requires a gradient.
        yield Trial(base, backward=False, again=True)
    yield from map(Trial, shapes.around(base))

    if strided:
        # The function may refuse a layout for only some of its inputs.
        suffixes = ("", " first", " rest") if len(tensors) > 1 or subject.differentiable else ("",)
        yield from (Trial(base, layout + suffix) for layout in STRIDED for suffix in suffixes)
        most_axes = max(len(tensor.shape) for tensor in tensors)
        yield from (Trial(base, layout) for layout, axes in MOVED_AXES.items() if most_axes >= axes)
    if subject.differentiable:
        yield from (Trial(base, layout) for layout in EXPANDED)

    # One input at a time is large or tiny, as products of several such would leave the range of fp16.
    free = [tensor.name for tensor in tensors if tensor.is_free]
    yield from (Trial(base, values=values, only=name) for name in free for values in ("hundreds", "faint"))
    # The gradient at zero is often a matter of convention.
    yield from (Trial(base, values="zeros", only=name, backward=False) for name in free)
    if free:
        yield Trial(base, values="negative")
    if free and is_half:
        passed = [trial.sizes for trial in trials.passed]
        longest = [max(passed, key=lambda sizes: sizes[name], default=base) for name in base] or [base]
        yield from (Trial(sizes, values="level") for sizes in {describe(sizes): sizes for sizes in longest}.values())


def _report(ctx: Context, trials: Trials) -> None:
    gradients = sum(name.startswith("gradient") and verified for name, verified in trials.verified.items())
    ctx.report(shapes=len({describe(trial.sizes) for trial in trials.passed}), samples=len(trials.passed))
    ctx.report(gradients=gradients, refused=trials.refused, excused=trials.ties | trials.excused)
    ctx.report(error=trials.closest.error, limit=trials.closest.limit)


def _require_verified(subject: Subject, shapes: Shapes, trials: Trials, base: Sizes) -> None:
    """Raises Skip if too little was compared for a pass to mean anything."""
    if reason := _refusal(trials, Trial(base)):
        raise Skip(f"inconclusive: with {describe(base)}, {reason}")
    for name, sizes in shapes.listed.items():
        for size in sizes:
            tried = [Trial(other) for other in shapes.around(base) if other[name] == size]
            reasons = [_refusal(trials, trial) for trial in tried]
            if all(reasons):
                raise Skip(f"inconclusive: `sizes` asks for {name}={size}, but with {tried[0]}, {reasons[0]}")
    for name in sorted(base.keys() - shapes.listed.keys()):
        tried = [Trial(other) for other in shapes.around(base) if other | {name: base[name]} == base]
        refused = [trial for trial in tried if _refusal(trials, trial)]
        if 2 * len(refused) > len(tried):
            raise Skip(
                f"inconclusive: {len(refused)} of {len(tried)} sizes of {name} were not compared; with {refused[0]}, "
                f"{_refusal(trials, refused[0])}; if that is meant, list the sizes that it takes under `sizes`"
            )
    if loose := [subject.label(name) for name, verified in trials.verified.items() if not verified]:
        raise Skip(
            f"inconclusive: rounding in {subject.precision.name} moves {', '.join(loose)} so far that a wrong result "
            "would pass too; give the inputs a `range`, or `grad: false` if a gradient is zero by design"
        )
    if all(name.startswith("gradient") for name in trials.verified):
        raise Skip("inconclusive: the reference gives no tensor, or only zeros; give the inputs a `range`")


def _refusal(trials: Trials, trial: Trial) -> str | None:
    return trials.refused.get(str(trial)) or trials.refused.get(f"{trial}, backward")


def _warn(ctx: Context, trials: Trials) -> None:
    headings = {
        "calls were not compared": trials.refused,
        "results are off by what rounding or one of torch's own ops explains": trials.excused,
    }
    for heading, calls in headings.items():
        if calls:
            lines = [f"  {call}: {text}" for call, text in list(calls.items())[:MAX_LISTED]]
            ctx.warn("\n".join([f"{len(calls)} {heading}:", *lines]))


def _report_speed(ctx: Context, subject: Subject, trials: Trials) -> None:
    sizes = max((trial.sizes for trial in trials.passed), key=subject.inputs.elements)
    doing(f"{subject.name} with {describe(sizes)}, to time it")
    # A reference need not run on the target, or in the dtype of the case.
    with ctx.optional("the speed"), suppress(Exception):
        ctx.report(speedup=speedup(ctx, subject, sizes, backward=False), timed_sizes=sizes)
        if subject.differentiable:
            ctx.report(training_speedup=speedup(ctx, subject, sizes, backward=True))
