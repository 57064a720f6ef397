"""Runs a plan's cases in order, and has a result for every one of them whatever happens."""

import socket
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from runner.accelerators.targets import answers_for_machine
from runner.core.contract import SAVED_CALL
from runner.core.process.protocol import Ending, Reply
from runner.core.reasons.trouble import Trouble
from runner.core.results import CaseResult, Host, Outcome, Results
from runner.core.results.listener import Listener
from runner.engine import troubles
from runner.engine.applicability import why_not_applicable
from runner.engine.checkpoint import RunClock
from runner.engine.interrupts import Stop
from runner.engine.order import in_order
from runner.engine.pool import Env, Pool, Target, new_handover
from runner.engine.references import uncalled_kernels
from runner.engine.rerun import rerun_command
from runner.engine.verdict import OUTCOMES, judge, soften
from runner.engine.world import Meeting, World
from runner.machine import doubts, inventory
from runner.machine.diagnose import Symptoms, diagnose
from runner.suite.plan import Case, Plan, each_of
from runner.suite.registry import Process, Scope

if TYPE_CHECKING:
    from runner.engine.case_reproducers import CaseReproducers

MAX_SIDE_BY_SIDE = 64


class Supervisor:
    def __init__(self, plan: Plan, listener: Listener, stop: Stop, world: World | None = None) -> None:
        self._plan = plan
        self._listener = listener
        self._stop = stop
        self._world = world or World()
        self._position = 0
        self._side_by_side = False
        # Workers are tied to the thread that starts them, so these threads last as long as the run.
        self._threads = ThreadPoolExecutor(MAX_SIDE_BY_SIDE)
        self._machine = self._threads.submit(inventory).result  # gathered while the first worker imports torch
        self._pool = Pool(self._machine, stop, self._world, new_handover())
        self._reproducers: CaseReproducers | None = None
        self._redact = plan.redact
        self._results: list[CaseResult] = []
        self._by_entry: dict[str, list[CaseResult]] = defaultdict(list)
        self._devices: dict[str, str] = {}
        self._broken: set[str | None] = set()
        self._sibling_troubles: dict[str, str] = {}  # by device
        self._targets = {case.target for case in plan.cases}
        self._surveyed = any(case.entry.check.all_devices and answers_for_machine(case.target) for case in plan.cases)
        self._lock = threading.Lock()
        self._any_bad = False

    def run(self) -> Results:
        clock = RunClock()
        self._listener.planned(len(self._plan.cases))
        try:
            self._pool.start_early(self._plan.cases)
            for position, case in enumerate(in_order(self._plan.cases, hurried=bool(self._stop.deadline))):
                self._position = position
                cases = self._expanded(case)
                self._side_by_side = (
                    len(cases) > 1
                    and case.entry.check.process is not Process.EXCLUSIVE
                    and not self._target(cases[0]).single_process
                )
                outcomes = (self._threads.map if self._side_by_side else map)(self._results_of, cases)
                for results in outcomes:
                    for result in results:
                        self._record(case, self._without_saved_call(result))
            self._finish()
            self._warn_of_uncalled_kernels()
            self._make_reproducers()
        finally:
            self._pool.close()
            self._threads.shutdown()
            self._pool.remove_handover()
        host = Host(
            socket.gethostname(), facts=self._redact(self._machine()), devices=dict(sorted(self._devices.items()))
        )
        return Results(
            cases=tuple(self._results),
            hosts=(self._world.host(host),),
            started=clock.started,
            seconds=clock.seconds,
            strict=self._plan.request.strict,
            stopped=self._stop.code,
        )

    def _finish(self) -> None:
        """A device that the command line names must be there, even if no selected case applies to it."""
        used = {result.target for result in self._results if result.applicable}
        used |= set(map(each_of, used))
        for name in (name for name in self._plan.required_targets if name not in used and self._plan.cases):
            first = next((case for case in self._plan.cases if case.target == name), self._plan.cases[0])
            case = replace(first, target=name)
            if not self._halted() and not (target := self._target(case)).usable and not self._stop():
                for result in self._target_failure(case, target):
                    rerun = rerun_command(self._plan, first, target=name)
                    self._record(case, replace(result, hint="", rerun=rerun))

    def _without_saved_call(self, result: CaseResult) -> CaseResult:
        """Takes the wrong call that the case has saved, if any, out of its values, and queues it for a reproducer."""
        if SAVED_CALL not in result.values or not self._pool.handover:
            return result
        from runner.engine.case_reproducers import CaseReproducers

        values = dict(result.values)
        self._reproducers = self._reproducers or CaseReproducers(self._pool.handover.key, self._redact)
        self._reproducers.add(len(self._results), result, **values.pop(SAVED_CALL))
        return replace(result, values=values)

    def _warn_of_uncalled_kernels(self) -> None:
        for position, warning in uncalled_kernels([result.values for result in self._results]):
            result = self._results[position]
            self._results[position] = replace(result, warnings=(*result.warnings, warning))
            self._listener.amended(position, self._results[position])

    def _make_reproducers(self) -> None:
        if self._reproducers:
            self._pool.close()  # Some devices allow only one process.
            self._listener.progress("reproducers", "shrinking the wrong calls")
            for position, result in self._reproducers.make(self._results, self._stop):
                self._results[position] = self._redact(result)
                self._listener.amended(position, self._results[position])

    def _record(self, case: Case, result: CaseResult) -> None:
        if not self._results:  # every report shows a case's warnings, so the first case carries the plan's
            result = replace(result, warnings=(*result.warnings, *self._plan.warnings))
        result = self._world.stamp(self._redact(result))
        self._results.append(result)
        self._by_entry[case.entry.name].append(result)
        self._any_bad |= result.outcome.bad
        self._listener.finished(result)

    def _halted(self) -> bool:
        return self._stop() or (self._plan.request.fail_fast and (self._any_bad or self._world.failed_elsewhere))

    def _expanded(self, case: Case) -> list[Case]:
        """A case for each device under `cuda:*`. A group's check takes all the devices in one case."""
        if not case.each_device or case.entry.check.scope is Scope.GROUP or self._halted():
            return [case]
        return [case.on_device(index) for index in self._pool.indices(case)] or [case]

    def _target(self, case: Case) -> Target:
        return self._pool.target(case.target or "cpu", case.entry.env, case.entry.timeout)

    def _results_of(self, case: Case) -> list[CaseResult]:
        """The case's result, after its target's own failure if this is the case that finds it."""
        if self._halted():
            # A report in which the rest is only skipped would look green, so an interruption costs one error.
            outcome = Outcome.ERROR if self._stop() and not self._any_bad else Outcome.SKIPPED
            why, trouble = self._stop.reason if self._stop() else ("--fail-fast", "")
            return [result_of(case, outcome, f"not run: {why}", trouble=trouble)]
        self._listener.started(self._redact(case.name))
        reason = why_not_applicable(case, self._machine, partial(self._target, case))
        if reason and not self._stop():
            return [result_of(case, Outcome.SKIPPED, reason, applicable=False)]
        if blocker := self._unmet_need(case):
            verb = "was skipped" if blocker.outcome is Outcome.SKIPPED else "did not pass"
            return [
                result_of(case, Outcome.SKIPPED, f"needs {blocker.name}, which {verb}", applicable=blocker.applicable)
            ]
        target = self._pool.prepare(case, case.entry.env)
        if self._stop():
            return self._results_of(case)
        if target is None or target.usable:
            return [*(self._unused_hardware(case, target) if target else ()), self._attempts(case, target)]
        failure = self._target_failure(case, target)
        if case.entry.check.without_target:
            return [*failure, self._attempts(case, target)]
        how = "is busy" if "busy" in target.facts else "failed"
        return [*failure, result_of(case, Outcome.SKIPPED, f"not run: target[{case.target}] {how}")]

    def _unmet_need(self, case: Case) -> CaseResult | None:
        """A needed entry counts with its cases on this target or, if it has none there, with all."""
        for results in (self._by_entry[name] for name in case.entry.needs):
            here = [r for r in results if r.target in (case.target, each_of(case.target)) and not case.each_device]
            if blocker := next((result for result in here or results if result.outcome is not Outcome.PASSED), None):
                return blocker
        return None

    def _target_failure(self, case: Case, target: Target) -> list[CaseResult]:
        with self._lock:
            if case.target in self._broken:
                return []
            self._broken.add(case.target)
        result = _from_reply(case, target, target.reply, OUTCOMES[target.reply.ending], target.reply.message)
        trouble = troubles.of_target(target, self._machine(), case.entry.env)
        return [self._of_target(case, target, replace(result, trouble=trouble, subject="first kernels"))]

    def _unused_hardware(self, case: Case, target: Target) -> list[CaseResult]:
        """`auto` answers for the whole machine, also in a run that has no `detect` to say so."""
        with self._lock:
            if self._surveyed or not answers_for_machine(case.target):
                return []
            self._surveyed = True
        unusable, device = self._unusable(case, target, case.entry.env)
        failure = result_of(
            case, Outcome.FAILED, unusable, device=device, trouble=Trouble.WRONG, subject="first kernels"
        )
        return [self._of_target(case, target, failure)] if unusable else []

    def _unusable(self, case: Case, target: Target, env: Env) -> tuple[str, str | None]:
        """What the machine has that the target cannot use, if anything, and those devices where torch lists them."""
        unseen = troubles.unseen(target, self._machine(), env)
        if unseen or "accelerator" not in target.families or each_of(case.target) in self._targets:
            return unseen, None
        broken = self._broken_siblings(case, env, target)
        self._pool.prepare(case, env)  # where one process holds them all, a sibling may have crashed it
        return "\n".join(f"{device} does not work: {why}" for device, why in broken.items()), ", ".join(broken) or None

    def _of_target(self, case: Case, target: Target, result: CaseResult) -> CaseResult:
        result = replace(result, name=f"target[{case.target}]", check="target", values={})
        result = self._explained(case, target, result, opening=True) if result.outcome.bad else result
        return result if case.entry.check.without_target else replace(result, hint="")

    def _broken_siblings(self, case: Case, env: Env, target: Target) -> dict[str, str]:
        """Each of the family's other devices is opened in a process of its own, which it may hang or crash."""

        def opened(name: str) -> Target:
            sibling = self._pool.target(name, env, case.entry.timeout)
            if env is not case.entry.env or self._targets.isdisjoint((name, each_of(name))):
                self._pool.rest(name, env)
            return sibling

        in_turn = self._side_by_side or target.single_process
        siblings = (map if in_turn else self._threads.map)(opened, self._pool.siblings(target))
        broken = {other.device or other.opened_as: other for other in siblings if not other.usable}
        self._devices.update({device: other.facts.get("name", "") for device, other in broken.items()})
        self._sibling_troubles |= {name: troubles.of_target(one, self._machine(), env) for name, one in broken.items()}
        return {device: other.reply.message for device, other in broken.items()}

    def _attempts(self, case: Case, target: Target | None) -> CaseResult:
        entry = case.entry
        result = first = self._attempt(case, entry.env, target)
        for attempt in range(2, entry.retries + 2):
            if not result.outcome.bad or self._stop() or (target and not target.usable):
                break
            spent = result.seconds
            result = self._attempt(case, entry.env, self._pool.prepare(case, entry.env), attempt)
            result = replace(result, seconds=result.seconds + spent)
            if result.outcome is Outcome.PASSED:
                flaky = f"flaky: passed on attempt {attempt}, after: {first.message}"
                result = replace(result, warnings=(*result.warnings, flaky))
            elif result.outcome is Outcome.SKIPPED or self._stop():  # neither undoes a failure
                result = first
        if target and target.device:
            self._devices[target.device] = target.facts.get("name", "")
        if result.trouble == Trouble.INTERRUPTED and not self._stop.code:
            result = replace(result, message=f"not finished by {self._stop.deadline}", trouble=Trouble.DEADLINE)
        elif result.outcome.bad and result.trouble != Trouble.INTERRUPTED:
            result = self._explained(case, target, result, opening=False)
        notes = (*entry.notes, *(doubts(self._machine()) if entry.check.name == "detect" else ()))
        return soften(entry, replace(result, warnings=(*result.warnings, *notes)))

    def _attempt(self, case: Case, env: Env, target: Target | None, attempt: int = 1) -> CaseResult:
        meeting = Meeting()
        if case.entry.check.scope is Scope.GROUP:
            meeting = self._world.meet((self._position, attempt), case.name, target.family if target else "")
        if meeting.refusal:
            trouble, device = Trouble.SETUP if meeting.outcome.bad else "", target.device if target else None
            return result_of(case, meeting.outcome, meeting.refusal, device=device, trouble=trouble)
        reply = self._reply(case, env, target, meeting)
        # A worker that starts the other ranks is rank 0 itself. It names any of them that dies, but cannot name itself.
        started_ranks = case.entry.check.scope is Scope.GROUP and not meeting.env and "ranks" in reply.values
        crashed = reply.ending is Ending.DIED and reply.trouble in (Trouble.CRASH, Trouble.KILLED, Trouble.ERROR)
        if started_ranks and crashed and not reply.devices:
            reply.message = f"rank 0: {reply.message}"
        return _from_reply(case, target, reply, *judge(case.entry, reply))

    def _reply(self, case: Case, env: Env, target: Target | None, meeting: Meeting) -> Reply:
        with_siblings = case.entry.check.all_devices and target and target.usable and "accelerator" in target.families
        broken = self._broken_siblings(case, env, target) if target and with_siblings else {}
        if with_siblings:
            self._pool.prepare(case, env)  # where one process holds them all, a sibling may have crashed it
        run = partial(self._pool.run, case, env, partial(self._progress, case), meeting.env, broken)
        if (reply := run()).ending is Ending.DECLINED:  # that worker has ended, and a new one declines nothing
            self._pool.prepare(case, env)
            reply = run()
        return reply

    def _progress(self, case: Case, text: str) -> None:
        self._listener.progress(*self._redact((case.name, text)))

    def _explained(self, case: Case, target: Target | None, result: CaseResult, opening: bool) -> CaseResult:
        def passes_with(changes: Env) -> bool:
            env = {**case.entry.env, **changes}
            try:
                other = self._pool.prepare(case, env)
                if target and other and target.family not in ("", "cpu") and other.family == "cpu":
                    return False  # `auto` has only fallen back to the CPU
                if opening and target and target.usable and other:  # it opened, but not on all the hardware
                    return other.usable and not self._unusable(case, other, env)[0]
                if other and (opening or not other.usable):
                    return other.usable
                return self._attempt(case, env, other).outcome is Outcome.PASSED
            finally:
                self._pool.forget(case.target, env)

        in_group = case.entry.check.scope is Scope.GROUP and not opening
        pinning = (
            self._world.pinning(result.device) if result.device and not in_group and ":" not in str(case.target) else {}
        )
        result = replace(result, hint=case.entry.hint, rerun=rerun_command(self._plan, case, pinning))
        if target and not target.usable and not opening:
            return replace(result, trouble=Trouble.ERROR)  # the target's own case has the diagnosis
        if target and target.usable:
            result = replace(
                result, trouble=troubles.on_target(case, result, target, self._machine(), self._sibling_troubles)
            )
        symptoms = Symptoms(
            result=result,
            machine=self._machine(),
            env=case.entry.env,
            target=target.facts if target else {},
            startup=target.reply.stderr if target and not opening else "",
            options=case.options,
        )
        needs_others = in_group and self._world.rank is not None  # one rank cannot try a collective again by itself
        trials: list[bool] = []

        def tried(changes: Env) -> bool:
            trials.append(passes_with(changes))
            return trials[-1]

        result = replace(result, diagnoses=diagnose(symptoms, None if needs_others or self._stop() else tried))
        return replace(result, trouble=troubles.after_diagnosis(result, refuted=trials == [False] and not self._stop()))


def result_of(case: Case, outcome: Outcome, message: str, **rest: Any) -> CaseResult:
    return CaseResult(case.name, case.entry.suite, case.entry.check.name, outcome, case.target, message=message, **rest)


def _from_reply(case: Case, target: Target | None, reply: Reply, outcome: Outcome, message: str) -> CaseResult:
    trouble = Trouble.SLOW.value if reply.trouble == Trouble.SLOW else ""
    if outcome.bad:
        trouble = troubles.of_reply(case, reply)
    return result_of(
        case,
        outcome,
        message,
        device=", ".join(reply.devices) or (target.device if target else None),
        seconds=reply.seconds,
        details="" if outcome is Outcome.PASSED else reply.details,
        values=reply.values,
        warnings=tuple(reply.warnings),
        stdout=reply.stdout,
        stderr=reply.stderr,
        applicable=reply.applicable,
        trouble=trouble,
        subject=troubles.subject(case, reply.values) if trouble else "",
    )
