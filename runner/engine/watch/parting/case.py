"""What `--record` and `--against` do once a watched job has ended, as one case."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner import __version__
from runner.core.results import CaseResult, Outcome
from runner.core.stored.trace import DEFAULT_STEPS, SUFFIX, Role
from runner.engine.watch.cases import SUITE
from runner.engine.watch.parting import stored
from runner.engine.watch.parting.causes import code_of, describe
from runner.engine.watch.parting.findings import Parting, Verdict
from runner.engine.watch.parting.limits import SLACK
from runner.engine.watch.parting.run import Trace
from runner.engine.watch.parting.stored import UnusableRecord
from runner.engine.watch.parting.verdict import MAX_NAMED, judge
from runner.report.outputs import DestinationError, Output, why
from runner.report.records import JOB

CHECK = "record"
ONLY_PROCESS = "the job"


class _Incomplete(Exception):
    """The job's own traces are not whole."""


@dataclass(frozen=True)
class Recording:
    record: str | None  # the JSON file to write
    against: str | None  # the JSON file to compare with
    overwrite: bool = False
    steps: int | None = None

    def problem(self) -> str:
        """Says why the job need not be started, or returns "". A long job must not be run for nothing."""
        try:
            if self.record:
                Output(self.record, JOB).claim(self.overwrite)
        except DestinationError as error:
            return f"--record: {error}"
        return ""

    def traced_steps(self) -> int:
        """Returns how many steps to trace in detail: as many as were asked for, or else as the record has."""
        try:
            return self.steps or (stored.read_index(self.against)["steps"] if self.against else DEFAULT_STEPS)
        except UnusableRecord:
            return DEFAULT_STEPS

    def case(self, folder: Path, steps: int, facts: dict[str, Any], healthy: bool) -> CaseResult:
        """Compares and then records. `folder` has the job's traces. A job that has failed is compared, but not kept."""
        case = CaseResult("against" if self.against else CHECK, SUITE, CHECK, Outcome.PASSED)
        versions = {"python": facts.get("python", ""), "runner": __version__, **facts.get("packages", {})}
        versions |= {name: str(facts[name]) for name in ("system", "torch_build") if name in facts}
        versions |= {"NVIDIA driver": str(driver)} if (driver := facts.get("nvidia", {}).get("driver")) else {}
        try:
            traces, full_at = _traces(folder)
            if self.against:
                case = _compared(case, self.against, traces, steps, versions)
            if self.record and healthy and case.outcome is Outcome.PASSED:
                stored.write(self.record, steps, versions, traces, self.overwrite)
                case = replace(case, values=case.values | {"recorded": self.record})
                warning = f"the record reached its size limit in step {full_at}, so --against needs fewer --steps"
                warnings = (*case.warnings, *[warning] * bool(full_at))
                return replace(case, message=case.message or f"recorded in {self.record}", warnings=warnings)
        except UnusableRecord as reason:
            fix = "make it with --record, where you trust the job"
            return replace(case, outcome=Outcome.FAILED, message=f"the record {self.against} {reason}\n{fix}")
        except (_Incomplete, DestinationError) as reason:
            return replace(case, outcome=Outcome.ERROR if healthy else Outcome.SKIPPED, message=str(reason))
        except OSError as error:
            return replace(case, outcome=Outcome.ERROR, message=f"cannot write {self.record}: {why(error)}")
        if self.record and not self.against:
            return replace(case, outcome=Outcome.SKIPPED, message="not recorded, as the job has failed")
        return case


def _traces(folder: Path) -> tuple[dict[str, Path], int]:
    """Names the processes that count: those that train, or else those that call a module, or else all.

    It also returns the first step in which a trace reached its size limit, or 0.
    """
    found = []
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        try:
            trace = Trace.parse(path.read_bytes())
        except (ValueError, TypeError):  # The disk was full.
            raise _Incomplete(
                f"a trace of the job in {folder} was cut short; set TMPDIR to a folder with room"
            ) from None
        trains = any(result.role in (Role.LOSS, Role.ALL_WEIGHTS) for result in trace.results)
        merit = trains, any(result.module for result in trace.results) or trains
        found.append((merit, trace.rank, trace.complete, trace.full_at, path))
    if not found:
        raise _Incomplete("there is nothing to record or to compare: no op of the job could be traced")
    best = max(merit for merit, *_ in found)
    named: dict[str, Path] = {}
    seen: Counter[str] = Counter()
    for merit, rank, complete, _, path in found:
        if merit == best:
            seen[name := ONLY_PROCESS if rank is None else f"rank {rank}"] += 1
            name = name if seen[name] == 1 else f"process {seen[name]} of {name}"
            if not complete:
                raise _Incomplete(f"the trace of {name} is not whole: it was killed, or could not be traced to its end")
            named[name] = path
    return named, min((full_at for merit, _, _, full_at, _ in found if merit == best and full_at), default=0)


def _compared(case: CaseResult, path: str, traces: dict[str, Path], steps: int, versions: dict[str, str]) -> CaseResult:
    index = stored.read_index(path)
    if index["processes"].keys() != traces.keys():
        theirs, ours = (", ".join(sorted(names)[:MAX_NAMED]) for names in (index["processes"], traces))
        raise UnusableRecord(f"does not fit: it is of {theirs}, and this run has {ours}")
    steps = min(steps, index["steps"])
    verdicts: dict[str, Verdict] = {}
    settings: dict[str, list[str | None]] = {}
    for name, file in traces.items():
        record, trace = stored.read_trace(path, index["processes"][name]), Trace.parse(file.read_bytes())
        try:
            verdicts[name] = judge(record, trace, steps)
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            raise UnusableRecord(f"is damaged: {type(error).__name__}: {error}") from None
        settings |= _changes(record.settings, trace.settings)
    changed = _changes(index["versions"], versions)
    listed = ", ".join(
        f"{name} {was or 'none'} -> {now or 'none'}" for name, (was, now) in (changed | settings).items()
    )
    changes = f"changed since the record: {listed or 'no version and no setting'}"
    values: dict[str, Any] = {"changed_versions": changed, "changed_settings": settings}

    name, parting = _first_parting(verdicts)
    differing = [(one.first_bits.step, name) for name, one in verdicts.items() if one.first_bits]
    name = name or min(differing, default=(0, next(iter(verdicts))))[1]
    verdict, of_whom = verdicts[name], "" if name == ONLY_PROCESS else f" of {name}"
    values["distance_over_steps"] = verdict.series
    if bits := verdict.first_bits:
        values["first_differs"] = {"step": bits.step, "op": bits.op, "module": bits.module, "line": _line(bits)}
    if verdict.losses and verdict.losses[0] != verdict.losses[1]:
        changes = f"the last loss is {verdict.losses[1]:.7g}, and was {verdict.losses[0]:.7g}\n{changes}"
    if parting:
        origin, result = parting.origin, parting.origin.result
        values["parted"] = {"step": parting.step, "op": result.op, "module": result.module, "line": _line(result)}
        values["parted"] |= {"cause": origin.cause.name.lower(), "process": name}
        lines = [f"the runs part in step {parting.step}{of_whom}, at {describe(result)}", *code_of(result)]
        lines += [
            f"cause: {origin.cause.value}" + f": {origin.detail}" * bool(origin.detail),
            parting.evidence,
            changes,
        ]
        return replace(
            case, outcome=Outcome.FAILED, message="\n".join(filter(None, lines)), values=_with(values, "parted")
        )

    alone = sum((one.not_lined_up for one in verdicts.values()), Counter[str]())
    values |= {
        "lined_up": min(one.lined_up for one in verdicts.values()),
        "not_lined_up": dict(alone.most_common(MAX_NAMED)),
    }
    warnings = tuple(dict.fromkeys(warning for one in verdicts.values() for warning in one.warnings))
    if doubt := next(filter(None, (one.doubt for one in verdicts.values())), ""):
        message = f"inconclusive: {doubt}\n{changes}"
        return replace(case, outcome=Outcome.SKIPPED, message=message, values=values, warnings=warnings)
    lines = ["the same bits as the record"]
    if bits:
        lines = [f"the same within rounding; the bits first differ in step {bits.step}{of_whom}, at {describe(bits)}"]
        lines += code_of(bits)
    if alone:
        places = ", ".join(place for place, _ in alone.most_common(3)) + " and others" * (len(alone) > 3)
        lines.append(f"{alone.total():,} calls have no counterpart, and count through later results: in {places}")
    lines += verdict.notes
    values = _with(values, "rounding" if bits else "same_bits")
    return replace(case, message="\n".join([*lines, changes]), values=values, warnings=warnings)


def _first_parting(verdicts: dict[str, Verdict]) -> tuple[str, Parting | None]:
    """What a rank has received counts only if no rank has sent anything that differs enough to explain it."""
    found = [(name, verdict.parting) for name, verdict in verdicts.items() if verdict.parting]
    for name, verdict in verdicts.items():
        for parting in verdict.received:
            sent = (apart for other in verdicts.values() for step, apart in other.sent.items() if step <= parting.step)
            if parting.distance > SLACK * max(sent, default=0):
                found.append((name, parting))
    return min(found, key=lambda item: (item[1].step, item[1].order), default=("", None))


def _changes(old: dict[str, str], new: dict[str, str]) -> dict[str, list[str | None]]:
    return {name: [old.get(name), new.get(name)] for name in old | new if old.get(name) != new.get(name)}


def _with(values: dict[str, Any], verdict: str) -> dict[str, Any]:
    return {"against": verdict} | values


def _line(result: Any) -> str:
    return f"{result.file}:{result.line}" if result.file else ""
