"""Judges a pass that ran compiled code, once the same pass has been found right without the compiler.

The check `compile` compiles a whole model. In the other checks, a model may compile parts of itself. Those are first
run uncompiled, as the op checker and the float64 reference need, and then `verify_compiled_parts` runs them as a job
would. What is wrong only then is the compiler's fault.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch

from runner.core.contract import Blaming, Context, Failure, Skip, Values
from runner.core.process import progress
from runner.core.reasons.blame import Blame
from runner.core.reasons.trouble import Trouble
from runner.worker.backends import Backend
from runner.worker.backends.refusal import is_out_of_memory
from runner.worker.models.dynamo import around_compiled_calls, intercepting_graphs
from runner.worker.models.model import Model
from runner.worker.pytorch import compat
from runner.worker.pytorch.dtypes import dtype_name
from runner.worker.pytorch.modes import Calls
from runner.worker.verify.compare import Comparison, Measure, defect, size_of
from runner.worker.verify.explain import Attribution
from runner.worker.verify.float64 import Decisions, Pass, PassOptions, recording_decisions
from runner.worker.verify.model.graph_checks import GraphChecks
from runner.worker.verify.model.inconclusive import measure_to_report, why_pass_is_inconclusive
from runner.worker.verify.model.observer import record_decisions
from runner.worker.verify.model.on_target import run_pass
from runner.worker.verify.whole_pass import Limits, judge_pass

IN_OWN_PARTS = "seen in the parts that the model compiles itself"


class Miscompiled(Failure):
    """The compiled model is wrong where the eager one is right, so the compiler is at fault and not the machine."""

    def __init__(self, *lines: str) -> None:
        blame = Attribution(Blame.COMPILER, f"the same call is right in eager mode, with torch {torch.__version__}")
        message = "\n".join(["the compiled model is wrong, but eager is right", *filter(None, lines), str(blame)])
        super().__init__(message, blame=Blame.COMPILER, trouble=Trouble.SETUP)


class CompilerError(Blaming, RuntimeError):
    """The compiled model raises where the eager one does not, so the machine is not at fault."""

    def __init__(self, where: str, error: Exception) -> None:
        message = f"the compiled model raises, but eager does not\n{where}\n{type(error).__name__}: {error}"
        super().__init__(message, blame=Blame.COMPILER, trouble=Trouble.SETUP)


def verify_compiled_parts(ctx: Context, model: Model, options: PassOptions, eager: Pass, limits: Limits) -> Values:
    """Repeats the `eager` pass with the model's own parts compiled, and returns its `error` and `limit`.

    Raises `Miscompiled` if it does not match float64, and `Skip` if the match proves too little. It returns no values
    if only its graphs could be verified.
    """
    backend = ctx.backend
    if eager.decisions is None:
        eager = record_decisions(backend, model, options, eager)
    progress.stage("running the compiled parts")
    try:
        with compat.fresh_compiler():
            actual = run_pass(backend, model, options, eager.loss_scale, compiled=True)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise CompilerError(IN_OWN_PARTS, error) from error
    comparison = judge_compiled(model, options, actual, eager, limits, eager.decisions)
    if comparison.mismatches and eager.decisions:
        decisions = _decisions_when_compiled(backend, model, options)
        comparison = judge_compiled(model, options, actual, eager, limits, decisions)
    reported = measure_to_report(comparison, actual)
    values = {"error": reported.error, "limit": reported.limit}
    doubt = why_pass_is_inconclusive(comparison, actual)
    if not (comparison.mismatches or doubt):
        return values

    # Each graph is now judged on its own inputs. That finds the wrong one, or makes up for an inconclusive pass.
    graphs = GraphChecks.of_case(ctx, options)
    if comparison.mismatches or not limits.from_suite:
        with suppress(Exception), compat.fresh_compiler(), graphs, graphs.checking():
            run_pass(backend, model, options, eager.loss_scale, compiled=True)
    if comparison.mismatches:
        ctx.report(**values)
        raise Miscompiled(str(comparison), IN_OWN_PARTS, graphs.wrong)
    if graphs.wrong:
        raise Miscompiled(IN_OWN_PARTS, graphs.wrong)
    if graphs.why_unverified:
        raise Skip(f"inconclusive: with its parts compiled, {doubt}, and {graphs.why_unverified}")
    return {}


def judge_compiled(
    model: Model, options: PassOptions, actual: Pass, eager: Pass, limits: Limits, decisions: Decisions | None
) -> Comparison:
    """Compares a compiled pass with a float64 reference that follows `decisions`, and its dtypes with eager's."""
    # If a parameter feeds only unused outputs, its gradient is None in eager mode and zero when compiled.
    gradients = {name: g for name, g in actual.gradients.items() if name in eager.gradients or size_of(g).peak}
    actual = replace(
        actual, gradients=gradients, padding=eager.padding, arithmetic=eager.arithmetic, decisions=decisions
    )
    comparison = judge_pass(model, options, actual, limits)
    return replace(comparison, measures=(*comparison.measures, *_wrong_dtypes(actual, eager, options)))


def _decisions_when_compiled(backend: Backend, model: Model, options: PassOptions) -> Decisions:
    """Records a forward call's decisions, since compiled code may put a value near zero on a ReLU's other side.

    Each graph is compiled again to report its own. A mode records those between the compiled parts.
    """
    decisions = options.decisions()
    between_parts = Calls(decisions.record)
    depth = 0

    @contextmanager
    def hiding_the_mode() -> Iterator[None]:
        nonlocal depth
        depth += 1
        if depth == 1:
            between_parts.__exit__(None, None, None)
        try:
            yield
        finally:
            depth -= 1
            if depth == 0:
                between_parts.__enter__()

    with (
        compat.fresh_compiler(),
        intercepting_graphs(partial(recording_decisions, decisions=decisions)),
        around_compiled_calls(hiding_the_mode),
    ):
        run_pass(backend, model, options, 0, around_forward=lambda: between_parts, compiled=True)
    return decisions.on_cpu()


def _wrong_dtypes(actual: Pass, eager: Pass, options: PassOptions) -> Iterator[Measure]:
    """Yields a mismatch for each output whose dtype is not the one that it has in eager mode."""
    if eager.discrete is None:  # `eager` is not a plain call of the model
        return
    outputs = actual.all_outputs
    for name, expected in eager.all_outputs.items():
        dtype = outputs.get(name, expected).dtype
        # A fused eager layer may return autocast's dtype where the same layer, compiled op by op, returns float32.
        unfused = options.autocast and dtype is torch.float32 and expected.dtype is options.precision.dtype
        if dtype != expected.dtype and not unfused:
            yield defect(f"its dtype is {dtype_name(dtype)}, and {dtype_name(expected.dtype)} in eager").named(name)
