"""The verdict on one process of a job, in words and values. It also judges the steps after the detailed ones."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from runner.core.stored.trace import Result, Role
from runner.engine.watch.parting.causes import Cause, Origin, code_of, describe, find_origin, origin_of_options
from runner.engine.watch.parting.compare import Comparison, Difference, changed_options
from runner.engine.watch.parting.limits import FLOAT32_KERNELS, SLACK
from runner.engine.watch.parting.run import COMPUTED, Run, Trace, distance, elements, projections

# After the detailed steps, the runs part where the loss is this many times further apart than anything was before.
JUMP = 300
# A schedule may follow the loss. Once the runs are this far apart, rounding may have changed one of its decisions.
MAY_DECIDE = 1e-4
ENOUGH = 0.5  # At least this share of each run's calls must be compared, by themselves or through later results.
MAX_NAMED = 20
# In a step, a cause on one rank comes before its effect on the others, and the forward pass before the rest.
PHASES = ("forward", "backward", "optimizer", "received")


@dataclass(frozen=True)
class Parting:
    origin: Origin
    step: int
    order: int
    evidence: str = ""
    distance: float = 0.0


@dataclass
class Verdict:
    parting: Parting | None = None
    first_bits: Result | None = None
    doubt: str = ""  # This says why too little was compared for a pass.
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    received: list[Parting] = field(default_factory=list)
    sent: dict[int, float] = field(default_factory=dict)
    lined_up: float = 0.0
    not_lined_up: Counter[str] = field(default_factory=Counter)
    series: list[dict[str, Any]] = field(default_factory=list)
    losses: tuple[float, float] | None = None  # These are the last that both have, the record's first.


def judge(record: Trace, trace: Trace, steps: int) -> Verdict:
    """Compares the first `steps` steps in detail, and the others by their loss and weights."""
    verdict = Verdict()
    full_at = min(filter(None, (record.full_at, trace.full_at)), default=steps + 1)
    detailed = min(steps, max(full_at - 1, 1))
    if record.steps != trace.steps:
        detailed = min(detailed, max(min(record.steps, trace.steps), 1))
    comparison = Comparison(Run(record, detailed), Run(trace, detailed))
    verdict.sent = comparison.sent
    verdict.received = [_parting(comparison, found, "received") for found in comparison.received[:MAX_NAMED]]
    if comparison.first_bits and comparison.first_bits.ours is not None:
        verdict.first_bits = trace.results[comparison.first_bits.ours]
    if (found := comparison.parting) and (full_at > 1 or None not in (found.ours, found.theirs)):
        verdict.parting = _parting(comparison, found)
    elif full_at > 1:
        _judge_lineup(comparison, verdict)
    _follow_steps(record, trace, detailed, comparison.precision.coarsest, verdict)
    _follow_options(record, trace, detailed, verdict)
    if full_at <= steps:
        fix = f"give --steps {full_at - 1}" if full_at > 1 else "give the job less work before its first step ends"
        verdict.doubt = f"a trace reached its size limit in step {full_at}, and the rest was not compared; {fix}"
    elif trace.steps < min(steps, record.steps):
        verdict.doubt = f"the job has made {trace.steps} steps, and the record has {record.steps}"
    elif verdict.first_bits and (step := verdict.first_bits.step) > detailed:
        verdict.doubt = f"the bits first differ in step {step}; to see why, record and compare with --steps {step}"
    elif trace.steps != record.steps:
        verdict.warnings.append(f"the job has made {trace.steps} steps, and the record has {record.steps}")
    return verdict


def _parting(comparison: Comparison, found: Difference, phase: str = "") -> Parting:
    origin = find_origin(comparison, found)
    seen = origin.result if found.ours is None else comparison.run.results[found.ours]
    evidence = ""
    if found.distance and found.distance > found.limit:
        what = "its result" if seen is origin.result else f"it shows in {describe(seen)}, which"
        how = f"is {found.distance:.1e} apart, and rounding explains {found.limit:.1e}"
        if math.isinf(found.distance):
            how = "has a NaN or an infinity in only one of the runs"
        evidence = f"{what} {how if seen.roundoff else 'has other integers'}"
    step = min(origin.result.step, found.step)
    return Parting(origin, step, PHASES.index(phase or origin.result.phase), evidence, found.distance or 0)


def _judge_lineup(comparison: Comparison, verdict: Verdict) -> None:
    shares, unverified = [], []
    for run in (comparison.run, comparison.record):
        paired = {run.results[number].call for number in comparison.paired(run)}
        results = (run.results[number] for number in sorted(run.matters))
        calls = {result.call: result for result in results if result.role in COMPUTED}
        alone = Counter(
            result.module or f"the {result.phase} pass" for call, result in calls.items() if call not in paired
        )
        verdict.not_lined_up |= alone
        shares.append(1 - alone.total() / len(calls) if calls else 0.0)
        unverified.append(own := comparison.unverified(run))
        if len({result.call for result in own}) >= (1 - ENOUGH) * len(calls):
            verdict.doubt = "too little of the two runs could be lined up"
    verdict.lined_up = round(min(shares), 4)
    ours, theirs = (
        _uncompared(comparison.run, comparison.record, unverified[0]),
        _uncompared(comparison.record, comparison.run, unverified[1]),
    )
    if first := next(iter(ours or theirs), None):
        whose = "this run" if ours else "the record"
        text = f"{describe(first)} at {first.file}:{first.line}, in step {first.step} of {whose}"
        if comparison.run.trains:
            verdict.notes.append(f"not compared: nothing in the other run lines up with {text}")
        elif ours and theirs and Role.GRAPH not in (ours[0].role, theirs[0].role):
            origin = Origin(Cause.PATH, first, f"the record has {describe(theirs[0])}")
            verdict.parting = Parting(origin, first.step, 0)
        else:
            verdict.doubt = f"nothing in the other run lines up with {text}"
    dry_run = (comparison.run.results[number] for number in sorted(comparison.run.dry_run))
    if dry := next((result for result in dry_run if result.module), None):
        verdict.notes.append(f"not compared: a dry run before the first loss, at {dry.file}:{dry.line}")
    if comparison.aside and comparison.aside.ours is not None:
        result = comparison.run.results[comparison.aside.ours]
        text = f"{describe(result)} differs in step {result.step}, but no op takes it to a module, a loss or a weight"
        verdict.notes.append(" ".join([f"{text},", *code_of(result)]).rstrip(","))


def _uncompared(run: Run, other: Run, unverified: list[Result]) -> list[Result]:
    """Leaves out the integers with which kernels keep their books, but not a choice that the job makes from values."""
    known = {(elements(result), result.fingerprint) for result in other.results if result.role == Role.GRAPH}

    def is_choice(result: Result) -> bool:
        from_values = not result.module and any(run.results[at].roundoff for at in result.inputs)
        return from_values and result.role == Role.OP and (elements(result), result.fingerprint) not in known

    return [result for result in unverified if result.roundoff or is_choice(result)]


def _follow_options(record: Trace, trace: Trace, detailed: int, verdict: Verdict) -> None:
    """Finds the first option of an optimizer that differs after the detailed steps, such as a learning rate."""
    theirs = {(one.step, one.name): one for one in record.results if one.role == Role.OPTIMIZER and one.step > detailed}
    for ours in trace.results:
        if ours.role != Role.OPTIMIZER or not (was := theirs.get((ours.step, ours.name))):
            continue
        if verdict.parting and verdict.parting.step < ours.step:
            return
        apart = max((point.get("loss", 0) for point in verdict.series if point["step"] < ours.step), default=0)
        if origin := origin_of_options(ours, changed_options(ours, was, JUMP * apart)):
            if apart < MAY_DECIDE:
                verdict.parting = Parting(origin, ours.step, PHASES.index("optimizer"))
            verdict.doubt = f"in step {ours.step}, {origin.detail}; rounding explains that only if it follows the loss"
            return


def _follow_steps(record: Trace, trace: Trace, detailed: int, roundoff: float, verdict: Verdict) -> None:
    """Measures the loss and the weights of each step that both runs have kept."""
    theirs, ours = _by_step(record), _by_step(trace)
    before, largest_loss, last = 0.0, 0.0, 0
    for step in sorted({step for step, _ in ours.keys() & theirs.keys()}):
        point: dict[str, Any] = {"step": step}
        for name, role in (("loss", Role.LOSS), ("weights", Role.ALL_WEIGHTS)):
            if (one := ours.get((step, role))) and (other := theirs.get((step, role))):
                if (apart := distance(one, other)) is not None:
                    point[name] = float(f"{min(apart, 2):.3g}")
                if apart and not verdict.first_bits:
                    verdict.first_bits = one
        verdict.series.append(point)
        if (loss := ours.get((step, Role.LOSS))) and (was := theirs.get((step, Role.LOSS))):
            if elements(loss) == elements(was) == 1 and loss.sketch and was.sketch:
                verdict.losses = projections(was)[0], projections(loss)[0]
            largest_loss = max(largest_loss, size := max(loss.norm or 0, was.norm or 0))
            apart = point.get("loss", 0) * (size / largest_loss if size else 1)  # A loss may be near 0 by chance.
            earlier = max(before, point.get("weights", 0) if step > last + 1 else 0)  # Steps may have been left out.
            limit = max(JUMP * earlier, SLACK * max(roundoff, FLOAT32_KERNELS))
            if step > detailed and apart > limit and not verdict.parting:
                fix = f"to find the op, record and compare with --steps {step}"
                evidence = f"the loss is {point['loss']:.1e} apart, and until then the runs were {before:.1e} apart"
                verdict.parting = Parting(Origin(Cause.UNKNOWN, loss, fix), step, 0, evidence)
            before = max(before, apart)
        before, last = max(before, point.get("weights", 0)), step


def _by_step(trace: Trace) -> dict[tuple[int, str], Result]:
    kept = (result for result in reversed(trace.results) if result.role in (Role.LOSS, Role.ALL_WEIGHTS))
    return {(result.step, result.role): result for result in kept}
