"""One way of calling a compiled model: a series of calls, each held against float64 as the eager model is."""

from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

import torch

from runner.core.contract import Context, Failure, Skip
from runner.worker.checks.compile.calls import Call, Change, advance, rehearsed
from runner.worker.checks.compile.compiler import Compiler, Miscompiled, compiled, outcome
from runner.worker.checks.compile.eager_errors import sparing_refusals
from runner.worker.checks.compile.ledger import NotTried, Verdict
from runner.worker.checks.compile.settings import Settings
from runner.worker.models.model import Model
from runner.worker.pytorch.dtypes import dtype_name
from runner.worker.verify.compare import Comparison, Tolerance, defect, size_of
from runner.worker.verify.float64 import Decisions, Pass, PassOptions
from runner.worker.verify.model import (
    PassObserver,
    fp16_overflow,
    judge_with_decisions,
    measure_to_report,
    require_autocast,
    run_observed,
    why_pass_is_inconclusive,
    with_decisions,
)
from runner.worker.verify.whole_pass import Limits, judge_pass


class Series(ExitStack):
    """`how` names the way in messages. The `first` of a case gives its values, and what goes wrong there is no
    reason to go on without it.
    """

    def __init__(
        self, ctx: Context, model: Model, options: PassOptions, settings: Settings, how: str, first: bool
    ) -> None:
        super().__init__()
        self._ctx, self._model, self._options, self._settings = ctx, model, options, settings
        self._how, self._first = how, first
        # The suite's tolerance is meant for the case's own dtype.
        self._given: Tolerance | None = None if options.autocast else ctx.tolerance(options.precision.name)
        self._made: list[tuple[Call, float]] = []  # each with its loss scale
        self._start()

    def judge(self, change: Change) -> Verdict:
        """Make the next call. Raises `Failure` or `NotTried`."""
        essential = self._first and not self._made
        call, eager = self._eagerly(change, essential)
        seen = f"seen {self._how}, at {call.describe()}"
        self._made.append((call, eager.loss_scale))
        actual = outcome(self._ctx, call, self._compiler, partial(self._run, call, eager.loss_scale), essential, seen)
        comparison = self._compared(call, actual, eager, seen)
        closest = measure_to_report(comparison, actual)
        if essential or comparison.mismatches:
            self._ctx.report(error=closest.error, limit=closest.limit)
        if comparison.mismatches:
            raise Miscompiled(f"{comparison}\n{seen}")
        return Verdict(closest.error, closest.limit, why_pass_is_inconclusive(comparison, actual))

    def _eagerly(self, change: Change, essential: bool) -> tuple[Call, Pass]:
        backend, options = self._ctx.backend, self._options
        call = rehearsed(Call.of(self._model, change, tuple(made.change for made, _ in self._made)))
        if isinstance(call, str):
            raise NotTried(call)
        try:
            require_autocast(backend, options)
            with nullcontext() if essential else sparing_refusals(backend, options):
                eager = run_observed(backend, call, options)
        except Skip as lacking:
            raise NotTried(str(lacking)) from None
        return call, with_decisions(backend, call, options, eager) if eager.decisions is None else eager

    def _start(self, decisions: Decisions | None = None) -> None:
        self.close()
        self._compiler = Compiler(self._settings, decisions)
        self._live = self.enter_context(
            compiled(self._ctx.backend, self._model, self._options, self._settings, self._compiler)
        )
        self._last: Pass | None = None

    def _run(self, call: Call, scale: float) -> Pass:
        """Its buffers are all those that have changed since the first call, as the reference's are."""
        if self._last:
            advance(self._live.module, call.change)
        result = self._live.run(replace(call, earlier=()), scale)
        earlier = self._last.buffers if self._last else None
        self._last = Pass({}, buffers=(earlier or {}) | (result.buffers or {}))
        return replace(result, buffers=self._last.buffers)

    def _compared(self, call: Call, actual: Pass, eager: Pass, seen: str) -> Comparison:
        options, limits = self._options, Limits.for_model(call, self._options, self._given)
        # A compiled backward gives zeros to a parameter that feeds only unused outputs, where eager gives it nothing.
        gradients = {name: g for name, g in actual.gradients.items() if name in eager.gradients or size_of(g).peak}
        actual = replace(actual, gradients=gradients, padding=eager.padding, arithmetic=eager.arithmetic)
        asked = self._compiler.decisions
        comparison = judge_pass(
            call, options, replace(actual, decisions=asked.fetched() if asked else eager.decisions), limits
        )
        if comparison.mismatches:
            self._require_eager_right(call, eager, limits, seen)
        if comparison.mismatches and eager.decisions and asked is None:
            # Next to zero, compiled code may take a ReLU differently from eager. Ask it, and judge the same results.
            self._start(asked := options.decisions())
            for made in self._made:
                self._run(*made)
            comparison = judge_pass(call, options, replace(actual, decisions=asked.fetched()), limits)
        found, wanted = (result.outputs | (result.discrete or {}) for result in (actual, eager))
        dtypes = (
            defect(f"its dtype is {dtype_name(found[name].dtype)}, and {dtype_name(tensor.dtype)} in eager").named(name)
            for name, tensor in wanted.items()
            if name in found and found[name].dtype != tensor.dtype
            # Eager's fused layers may return autocast's dtype where the same layer in parts returns fp32.
            if not (options.autocast and (found[name].dtype, tensor.dtype) == (torch.float32, options.precision.dtype))
        )
        return Comparison((*comparison.measures, *dtypes))

    def _require_eager_right(self, call: Call, eager: Pass, limits: Limits, seen: str) -> None:
        """A call that the suite did not ask for may miss its own tolerance, or overflow fp16. Anything else fails."""
        backend, options = self._ctx.backend, self._options
        if not (comparison := judge_with_decisions(backend, call, options, eager, limits)).mismatches:
            return
        unsuitable = NotTried(f"eager does not match float64 either: {comparison.worst}")
        if limits.own:
            comparison = judge_with_decisions(backend, call, options, eager, Limits.for_model(call, options))
            if not comparison.mismatches:
                raise unsuitable
        if options.precision.name == "fp16" and (
            comparison.worst.defect or fp16_overflow(backend, call, options, comparison)
        ):
            run_observed(backend, call, options, observer := PassObserver.of(backend, options, "distinct"))
            if not observer.faults:  # each op is right, so the values are too large for the dtype
                raise unsuitable
        raise Failure(f"the model is wrong without the compiler too\n{comparison}\n{seen}")
