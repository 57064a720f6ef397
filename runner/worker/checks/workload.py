from collections import Counter

from runner.core.contract import Context, Failure, Skip, Values, check
from runner.core.results import Outcome
from runner.core.watching import Settings
from runner.engine.watch.session import Session
from runner.report.outputs import why

SUMMED = ("ops", "distinct", "repeated", "calls")
OF_THE_FAULT = ("op", "blame", "known_fault", "error", "limit", "reproducers")


@check("workload")
def workload(ctx: Context, *, command: list[str], folder: str, ops: str, overhead: float, fail_fast: bool) -> Values:
    """Run a job of the user's own, unchanged, and check its ops as `runner watch` does."""
    with Session(Settings(ops == "all", overhead, fail_fast), lambda: ctx.machine) as session:
        # Told at once, so that it is in the report even if the job then runs out of time.
        session.on_fault = lambda fault: ctx.warn(f"on {fault.device}, {fault.message}")
        try:
            session.start(command, folder)
        except OSError as error:
            raise ValueError(f"cannot start {command[0]}: {why(error)}") from None
        session.wait()
        session.finish(bool)
        *devices, job = session.cases()
        ctx.report(**{name: fact for name, fact in session.facts().items() if name in ("python", "packages")})
    counts = sum((Counter({key: case.values.get(key, 0) for key in SUMMED}) for case in devices), Counter[str]())
    passed = [case for case in devices if case.outcome is Outcome.PASSED and case.target]
    ctx.report(**{key: counts[key] for key in SUMMED}, **job.values)
    ctx.report(devices=sorted({str(case.device) for case in passed}))
    for name in ("unchecked_ops", "not_verified", "excused"):  # an accelerator's entry takes the place of the CPU's
        ctx.report(**{name: {k: v for case in reversed(devices) for k, v in case.values.get(name, {}).items()}})
    for warning in dict.fromkeys(warning for case in (*devices, job) for warning in case.warnings):
        ctx.warn(warning)
    if failed := [case for case in devices if case.outcome.bad]:
        first = next((case for case in failed if "blame" in case.values), failed[0])
        ctx.report(**{key: first.values[key] for key in OF_THE_FAULT if key in first.values})
        lines = [first.message, *(f"to see it again: {first.rerun}" for _ in first.rerun[:1])]
        raise Failure("\n".join(lines), devices=[case.device for case in failed])
    if job.outcome.bad:
        raise RuntimeError(job.message)
    if not passed:
        raise Skip(devices[0].message)
    closest = max(passed, key=lambda case: case.values["limit"] and case.values["error"] / case.values["limit"])
    return {"error": closest.values["error"], "limit": closest.values["limit"]}
