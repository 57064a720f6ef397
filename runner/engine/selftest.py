"""Running a suite's cases healthy, then under each fault, and what that shows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum

from runner.core.process.faults import EXERCISED, EXERCISED_OPS, FAULTS, ONE_OP, SURVEY, SURVEY_OPS
from runner.core.results import CaseResult, ExitCode, Outcome, Results
from runner.core.results.listener import Listener
from runner.engine.interrupts import Stop
from runner.engine.supervisor import Supervisor
from runner.suite.plan import Case, Plan
from runner.suite.registry import Scope

# A soak is cut to this many seconds, as a planted fault does not wait for the device to warm up.
MAX_SECONDS = 2.0


class FaultOutcome(str, Enum):
    CAUGHT = "caught"
    ESCAPED = "escaped"  # the fault was triggered, and no case failed
    NOT_EXERCISED = "not exercised"  # no case does the work that it would spoil


@dataclass(frozen=True)
class FaultResult:
    """One fault on one target. Only cases that passed when healthy, and in which the fault struck, are counted."""

    fault: str
    target: str
    caught_by: dict[str, str]  # case -> its message
    missed_by: dict[str, str]  # case -> its outcome: passed, or an error or a softened failure, which prove nothing

    @property
    def outcome(self) -> FaultOutcome:
        if self.fault == ONE_OP and self.missed_by:  # each op must be caught
            return FaultOutcome.ESCAPED
        if self.caught_by:
            return FaultOutcome.CAUGHT
        return FaultOutcome.ESCAPED if self.missed_by else FaultOutcome.NOT_EXERCISED


@dataclass(frozen=True)
class Trial:
    healthy: Results
    findings: tuple[FaultResult, ...] = ()
    stopped: ExitCode | None = None

    @property
    def exit_code(self) -> ExitCode:
        if self.stopped is not None:
            return self.stopped
        if self.healthy.exit_code is not ExitCode.OK:
            return self.healthy.exit_code
        if not self.findings:
            return ExitCode.NOTHING_VERIFIED
        return ExitCode.OK if all(f.outcome is FaultOutcome.CAUGHT for f in self.findings) else ExitCode.FAILED


def run_trial(plan: Plan, listener: Listener, stop: Stop) -> Trial:
    """Runs the cases healthy, to learn which faults each can trigger, and then again under each of those faults."""

    def run(cases: Iterable[Case]) -> Results:
        return Supervisor(replace(plan, cases=tuple(cases)), listener, stop).run()

    # The faults spoil one device's arithmetic, so they are nothing to a check of the links between devices.
    cases = [shortened(case, MAX_SECONDS) for case in plan.cases if case.entry.check.scope is not Scope.GROUP]
    healthy = run(map(_surveyed, cases))
    passed = [result for result in healthy.cases if result.outcome is Outcome.PASSED and result.target]
    indices = {str(result.target).partition(":")[2] for result in passed}
    by_name = {plan.redact(one.name): one for case in cases for one in (case, *map(case.on_device, indices))}
    pairs = [(fault, result) for fault in FAULTS for result in passed if fault in result.values.get(EXERCISED, ())]
    one_each = _one_case_for_each_op(passed)
    pairs += [(f"{ONE_OP}:{op}", result) for (_, op), result in one_each.items()]
    tried = [_with_fault(by_name[result.name], fault) for fault, result in pairs]
    faulty = {result.name: result for result in run(tried).cases} if tried and not stop() else {}
    if stop():
        return Trial(healthy, stopped=stop.code)
    findings = {(r.target, fault): FaultResult(fault, str(r.target), {}, {}) for r in passed for fault in FAULTS}
    findings |= {(target, ONE_OP): FaultResult(ONE_OP, str(target), {}, {}) for target, _ in one_each}
    for (planted, before), case in zip(pairs, tried, strict=True):
        fault, _, op = planted.partition(":")
        after, finding = faulty[plan.redact(case.name)], findings[before.target, fault]
        if op and after.outcome is Outcome.FAILED and after.values.get("op") == op:
            finding.caught_by[f"{op} in {before.name}"] = after.message
        elif op:
            outcome = "failed without naming it" if after.outcome is Outcome.FAILED else after.outcome.value
            finding.missed_by[f"{op} in {before.name}"] = outcome
        elif after.outcome is not Outcome.FAILED:
            finding.missed_by[before.name] = after.outcome.value
        elif fault in after.values.get(EXERCISED, ()):
            finding.caught_by[before.name] = after.message
    return Trial(healthy, tuple(findings.values()))


def _surveyed(case: Case) -> Case:
    half = "layers" in case.options and case.options.get("dtype") not in ("fp32", "tf32")
    return replace(case, entry=replace(case.entry, fault=SURVEY_OPS if half else SURVEY)) if case.target else case


def _one_case_for_each_op(passed: list[CaseResult]) -> dict[tuple[str | None, str], CaseResult]:
    """Returns the first case that runs each op on each target. A lazy device checks no op by default, and gets none."""
    found: dict[tuple[str | None, str], CaseResult] = {}
    for result in passed:
        for op in result.values.get(EXERCISED_OPS, ()) if result.values.get("ops") else ():
            found.setdefault((result.target, op), result)
    return found


def shortened(case: Case, seconds: float) -> Case:
    """Returns the case with its duration, if it has one, cut to that many seconds."""
    option = case.entry.check.duration_option
    if option and case.entry.check.lasts(case.options) > seconds:
        return replace(case, options=case.options | {option: seconds})
    return case


def _with_fault(case: Case, fault: str) -> Case:
    """Returns the case with a fault planted. Its `needs` have passed already, and a retry would meet the same fault."""
    return replace(
        case, entry=replace(case.entry, name=f"{fault}: {case.entry.name}", fault=fault, needs=(), retries=0)
    )
