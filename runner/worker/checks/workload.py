from collections import Counter, defaultdict
from typing import Any

from runner.core.contract import CannotCheck, Context, Failure, Skip, Values, check
from runner.core.reasons.origin import ORIGIN
from runner.core.results import CaseResult, Outcome
from runner.core.watching import Settings
from runner.engine.watch.cases import refusal_warning
from runner.engine.watch.coverage import ENOUGH
from runner.engine.watch.parting import Recording
from runner.engine.watch.session import Session
from runner.report.outputs import why

# The watch gives a case for each device. These of their values are added up, merged, or taken from the first fault.
SUMMED_VALUES = ("ops", "distinct", "repeated", "graphs", "functions", "calls")
MERGED_VALUES = ("unchecked_ops", "not_verified", "excused", "not_finite", "not_compared")
FAULT_VALUES = ("op", "blame", "known_fault", "error", "limit", "reproducers", *ORIGIN)


@check("workload")
def workload(
    ctx: Context,
    *,
    command: list[str],
    folder: str,
    ops: str,
    overhead: float,
    fail_fast: bool,
    references: dict[str, str] | None,
    steps: int | None = None,
    recording: dict[str, Any] | None = None,
) -> Values:
    """Runs a job of the user's, unchanged, and checks its ops as `runner watch` does."""
    asked = Recording(recording["record"], recording["against"], recording["overwrite"], steps) if recording else None
    settings = Settings(ops == "all", overhead, fail_fast, references=references or {})
    cases = _watch(ctx, settings, command, folder, asked)
    record = cases.pop() if asked else None
    *devices, job = cases
    passed = [case for case in devices if case.outcome is Outcome.PASSED]
    _report_totals(ctx, devices, passed, job)
    parted = record.message if record and record.outcome.bad else ""
    if record:
        ctx.report(**record.values)
        for warning in record.warnings:
            ctx.warn(warning)
    if failed := [case for case in devices if case.outcome.bad]:
        first = next((case for case in failed if "blame" in case.values), failed[0])
        ctx.report(**{key: first.values[key] for key in FAULT_VALUES if key in first.values})
        rerun = f"\nto see it again: {first.rerun}" if first.rerun else ""
        raise Failure(f"{first.message}{rerun}\n{parted}".strip(), devices=[case.device for case in failed])
    if job.outcome.bad:
        raise RuntimeError(f"{job.message}\n{parted}".strip())
    if record and record.outcome is not Outcome.PASSED:
        raise {Outcome.FAILED: Failure, Outcome.SKIPPED: Skip}.get(record.outcome, CannotCheck)(record.message)
    if not passed or job.values["coverage"] < ENOUGH:  # A pass on one rank says nothing about another rank's work.
        raise Skip(min(devices, key=lambda case: case.values.get("coverage", 0)).message)
    closest = max(passed, key=_share_of_limit)
    return {"error": closest.values["error"], "limit": closest.values["limit"]}


def _watch(
    ctx: Context, settings: Settings, command: list[str], folder: str, recording: Recording | None
) -> list[CaseResult]:
    """Runs the job to its end. Returns a case for each device, one for the job itself, and one for any record."""
    with Session(settings, lambda: ctx.machine, recording) as session:
        # A fault is a warning at once, so that it is in the report even if the job then runs out of time.
        session.on_fault = lambda fault: ctx.warn(f"on {fault.device}, {fault.message}")
        session.on_refusal = lambda reason: ctx.warn(refusal_warning(reason))
        try:
            session.start(command, folder)
        except OSError as error:
            raise ValueError(f"cannot start {command[0]}: {why(error)}") from None
        session.wait()
        session.finish(lambda: False)
        cases = session.with_record(session.cases())
        ctx.report(**{name: fact for name, fact in session.facts().items() if name in ("python", "packages")})
    return cases


def _report_totals(ctx: Context, devices: list[CaseResult], passed: list[CaseResult], job: CaseResult) -> None:
    ctx.report(**{name: sum(case.values.get(name, 0) for case in devices) for name in SUMMED_VALUES}, **job.values)
    ctx.report(devices=sorted({str(case.device) for case in passed}))
    if with_products := [case.values for case in devices if "sampled" in case.values]:
        ctx.report(sampled_over_time=min(with_products, key=lambda values: values["sampled"])["sampled_over_time"])
    for name in MERGED_VALUES:
        merged: Values = {}
        for case in reversed(devices):  # In this order, an accelerator's entry replaces the CPU's.
            merged |= case.values.get(name, {})
        ctx.report(**{name: merged})
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for case in devices:
        for topic, counted in case.values.get("between_ranks", {}).items():
            counts[topic].update(counted)
    ctx.report(between_ranks={topic: dict(counted) for topic, counted in counts.items()})
    for warning in dict.fromkeys(warning for case in (*devices, job) for warning in case.warnings):
        ctx.warn(warning)


def _share_of_limit(case: CaseResult) -> float:
    return case.values["error"] / case.values["limit"] if case.values["limit"] else 0.0
