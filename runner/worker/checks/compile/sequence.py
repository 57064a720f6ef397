"""Makes the calls of one way of calling a compiled model, and compares each with float64 on the CPU."""

from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial

from torch import Tensor

from runner.core.contract import Context, Failure, Skip, Tolerance
from runner.worker.checks.compile.call_log import CallResult, NotTried
from runner.worker.checks.compile.calls import ModelAtCall, Variation, between_calls, rehearse
from runner.worker.checks.compile.compiler import GraphCounter, compiled, run_compiled
from runner.worker.checks.compile.eager_errors import skip_if_unsupported
from runner.worker.checks.compile.settings import CompileSettings
from runner.worker.models.model import Model
from runner.worker.verify.compare import Comparison
from runner.worker.verify.float64 import Decisions, Pass, PassOptions
from runner.worker.verify.model import (
    GraphChecks,
    Miscompiled,
    PassObserver,
    fp16_overflow,
    judge_compiled,
    judge_with_decisions,
    measure_to_report,
    record_decisions,
    run_observed,
    why_pass_is_inconclusive,
)
from runner.worker.verify.whole_pass import Limits


class CallSequence(ExitStack):
    """One compiled copy of a model and the calls made to it so far. The copy lives until the `with` block ends.

    `description` names the way of calling in messages. In the `first` sequence of a case, the first call is essential:
    it gives the case's values, and an error in it ends the case.
    """

    def __init__(
        self, ctx: Context, model: Model, options: PassOptions, settings: CompileSettings, description: str, first: bool
    ) -> None:
        super().__init__()
        self._ctx, self._model, self.options, self._settings = ctx, model, options, settings
        self._description, self._first = description, first
        # The suite's tolerance is meant for the case's own dtype, and not for autocast's.
        self._tolerance: Tolerance | None = None if options.autocast else ctx.tolerance(options.precision.name)
        self._history: list[tuple[ModelAtCall, float]] = []  # each call with its loss scale
        self._compile_again()

    def judge(self, variation: Variation) -> CallResult:
        """Makes the next call in eager mode and compiled, and judges the latter. Raises `Failure` or `NotTried`."""
        essential = self._first and not self._history
        call = rehearse(self._model, variation, tuple(earlier.variation for earlier, _ in self._history))
        eager = self._run_eager(call, essential)
        where = f"seen {self._description}, at {call.describe()}"
        self._history.append((call, eager.loss_scale))
        run = partial(self._run, call, eager.loss_scale)
        actual = run_compiled(self._ctx, call, self._counter, run, essential, where)
        comparison = self._compare(call, actual, eager, where)
        reported = measure_to_report(comparison, actual)
        if essential or comparison.mismatches:
            self._ctx.report(error=reported.error, limit=reported.limit)
        if comparison.mismatches:
            raise Miscompiled(str(comparison), where, self._find_wrong_graph())
        return CallResult(reported.error, reported.limit, why_pass_is_inconclusive(comparison, actual))

    def _run_eager(self, call: ModelAtCall, essential: bool) -> Pass:
        backend, options = self._ctx.backend, self.options
        try:
            if options.autocast:
                backend.require_autocast(options.precision)
            with nullcontext() if essential else skip_if_unsupported(backend, options):
                eager = run_observed(backend, call, options)
        except Skip as unsupported:
            raise NotTried(str(unsupported)) from None
        return record_decisions(backend, call, options, eager) if eager.decisions is None else eager

    def _compile_again(self, decisions: Decisions | None = None) -> None:
        """Replaces the compiled copy by a new one that has had no calls."""
        self.close()
        self._counter = GraphCounter(decisions)
        self._placed = self.enter_context(
            compiled(self._ctx.backend, self._model, self.options, self._settings, self._counter)
        )
        self._changed_buffers: dict[str, Tensor] | None = None  # None until the first call

    def _run(self, call: ModelAtCall, scale: float) -> Pass:
        """Calls the compiled copy. Like the reference's, the result has every buffer changed since the first call."""
        if self._changed_buffers is not None:
            between_calls(self._placed.module, call.variation.update_weights)
        result = self._placed.run(replace(call, earlier=()), scale)
        self._changed_buffers = (self._changed_buffers or {}) | (result.buffers or {})
        return replace(result, buffers=self._changed_buffers)

    def _compare(self, call: ModelAtCall, actual: Pass, eager: Pass, where: str) -> Comparison:
        options = self.options
        limits = Limits.for_model(call, options, self._tolerance)
        recorded = self._counter.decisions
        comparison = judge_compiled(
            call, options, actual, eager, limits, recorded.on_cpu() if recorded else eager.decisions
        )
        if comparison.mismatches:
            self._require_eager_right(call, eager, limits, where)
            if eager.decisions and recorded is None:
                # Close to zero, compiled code may put a ReLU's input on the other side than eager mode does. So the
                # same results are judged again, by a reference that follows the compiled code's own decisions.
                comparison = judge_compiled(call, options, actual, eager, limits, self._record_decisions())
        return comparison

    def _record_decisions(self) -> Decisions:
        """Compiles the model again so that its graphs record their decisions, and repeats all the calls so far."""
        decisions = self.options.decisions()
        self._compile_again(decisions)
        for call, scale in self._history:
            self._run(call, scale)
        return decisions.on_cpu()

    def _find_wrong_graph(self) -> str:
        """Repeats all the calls so far, and judges each graph in them. Describes the wrong one, if it is found."""
        self.close()
        graphs = GraphChecks.of_case(self._ctx, self.options)
        with suppress(Exception), graphs, self:  # The failure stands even if its graph cannot be found.
            self._compile_again()
            for call, scale in self._history:
                with graphs.checking():
                    self._run(call, scale)
        return graphs.wrong

    def _require_eager_right(self, call: ModelAtCall, eager: Pass, limits: Limits, where: str) -> None:
        """Fails the case if the eager model is wrong too, with two exceptions that raise `NotTried`.

        The suite did not ask for this call, so the call may miss the suite's own tolerance, or overflow fp16.
        """
        backend, options = self._ctx.backend, self.options
        comparison = judge_with_decisions(backend, call, options, eager, limits)
        if not comparison.mismatches:
            return
        unsuitable = NotTried(f"eager does not match float64 either: {comparison.worst}")
        if limits.from_suite:
            comparison = judge_with_decisions(backend, call, options, eager, Limits.for_model(call, options))
            if not comparison.mismatches:
                raise unsuitable
        if options.precision.name == "fp16" and (
            comparison.worst.defect or fp16_overflow(backend, call, options, comparison)
        ):
            observer = PassObserver(backend, options, "distinct")
            run_observed(backend, call, options, observer)
            if not observer.faults:  # Every op is right, so the values are just too large for fp16.
                raise unsuitable
        raise Failure(f"the model is wrong without the compiler too\n{comparison}\n{where}")
