"""Runs a health check's cases. What may have been chance is repeated before it is held against the node."""

import threading
from dataclasses import replace

from runner.core.process.protocol import Ending, Reply
from runner.core.reasons.trouble import PROOF, WHEN_REPEATED, Trouble
from runner.core.results import CaseResult, Outcome
from runner.core.results.listener import Listener
from runner.engine import troubles
from runner.engine.health.pool import Terms, WaryPool, computes_on_cpu, repeated
from runner.engine.interrupts import Stop
from runner.engine.pool import Env, Target
from runner.engine.supervisor import Supervisor, result_of
from runner.engine.world import Meeting
from runner.suite.plan import Case, Plan
from runner.suite.registry import Scope

# A GPU node whose cards have all vanished looks just like a node that never had any.
NO_ACCELERATOR = "in use: no accelerator was found; --target cpu accepts that"


class HealthSupervisor(Supervisor):
    _pool: WaryPool

    def __init__(self, plan: Plan, listener: Listener, stop: Stop, terms: Terms) -> None:
        super().__init__(plan, listener, stop)
        self._pool = WaryPool(self._machine, stop, terms)
        self._sharing = bool(terms.allowance)
        self._given_up: dict[str | None, str] = {}  # a target that keeps crashing or hanging -> the case that showed it
        self._told_of_cpu = False
        self._control = threading.Lock()
        self._found: list[CaseResult] = []  # at once, while a result still waits for its turn to be recorded

    def so_far(self) -> list[CaseResult]:
        """Returns the results so far. Another thread calls this when the run is stuck."""
        return list({case.name: case for case in (*self._found, *self._results)}.values())

    def _results_of(self, case: Case) -> list[CaseResult]:
        if case.target in self._given_up:
            return [result_of(case, Outcome.SKIPPED, f"not run: {self._given_up[case.target]} failed twice")]
        results = super()._results_of(case)
        for result in results:
            if result.trouble in WHEN_REPEATED.values() and result.check != "target" and case.target:
                self._given_up[case.target] = result.name
            if result.outcome.bad:
                self._found.append(self._redact(result))
        return results

    def _finish(self) -> None:
        """Also reports each failed device that no case did: one opened for another's case, or as time ran out."""
        super()._finish()
        for name, target in self._pool.opened():
            case = replace(next((case for case in self._plan.cases if case.target), self._plan.cases[0]), target=name)
            its_cases = [each for each in self._plan.cases if each.target == name]
            if its_cases and not target.device and all("available" in each.entry.when for each in its_cases):
                continue  # the suite has made it optional
            if not target.usable and target.reply.trouble != Trouble.INTERRUPTED:
                for result in self._target_failure(case, target):
                    self._record(case, replace(result, hint=""))

    def _target_failure(self, case: Case, target: Target) -> list[CaseResult]:
        """Skips a busy device, which is neither tested nor blamed."""
        results = super()._target_failure(case, target)
        return [replace(r, outcome=Outcome.SKIPPED) if r.trouble == Trouble.BUSY else r for r in results]

    def _broken_siblings(self, case: Case, env: Env, target: Target) -> dict[str, str]:
        """Returns only the devices that are proven broken. One that is merely busy counts as present."""
        broken = super()._broken_siblings(case, env, target)
        return {device: why for device, why in broken.items() if self._sibling_troubles[device] in PROOF}

    def _attempts(self, case: Case, target: Target | None) -> CaseResult:
        if target and not target.usable:
            return result_of(case, Outcome.SKIPPED, f"not run: see target[{case.target}]")
        if target and case.entry.check.scope is Scope.GROUP and (busy := self._busy_among(case, target)):
            return result_of(case, Outcome.SKIPPED, f"not run: {busy} is busy", trouble=Trouble.BUSY.value)
        result = super()._attempts(case, target)
        if not target:
            return result
        # What happened as the target was opened is told with its next case.
        told, target.reply.warnings = target.reply.warnings, []
        if told and target.reply.trouble == Trouble.SLOW and not result.trouble:
            result = replace(result, trouble=Trouble.SLOW.value, subject="first kernels")
        if result.applicable and computes_on_cpu(target) and case.target != "cpu" and not self._told_of_cpu:
            self._told_of_cpu = True
            told = [NO_ACCELERATOR, *told]
        return replace(result, warnings=(*told, *result.warnings))

    def _busy_among(self, case: Case, target: Target) -> str | None:
        """Returns a busy device, if there is one. A check of the group needs every device."""
        if self._sharing or "accelerator" not in target.families:
            return None
        broken = super()._broken_siblings(case, case.entry.env, target)
        return next((device for device in broken if self._sibling_troubles[device] == Trouble.BUSY), None)

    def _reply(self, case: Case, env: Env, target: Target | None, meeting: Meeting) -> Reply:
        first = super()._reply(case, env, target, meeting)
        if first.trouble not in WHEN_REPEATED or not target or self._stop():
            return first
        if first.trouble == Trouble.HANG and "busy" in target.facts:
            return replace(first, trouble=Trouble.BUSY)
        self._pool.rest(case.target, env)
        with self._pool.repeating(case.target, first.trouble):
            again = self._pool.prepare(case, env)
            assert again
            if not again.usable:
                return repeated(first, again.reply) if again.reply.trouble in WHEN_REPEATED.values() else first
            reply = repeated(first, super()._reply(case, env, again, meeting))
        may_be_the_model = troubles.has_own_model(case) and target.family != "cpu"
        if reply.trouble in WHEN_REPEATED.values() and may_be_the_model and not self._runs_on_the_cpu(case, env):
            return first if self._stop() else replace(reply, trouble=Trouble.MODEL)
        return reply

    def _runs_on_the_cpu(self, case: Case, env: Env) -> bool:
        """Returns whether the case passes on the CPU. A model that fails there too would drain every node."""
        with self._control:
            target = self._pool.prepare(control := replace(case, target="cpu"), env)
            usable = target and target.usable
            return bool(usable) and super()._reply(control, env, target, Meeting()).ending is Ending.RETURNED
