"""Gives the verdict on one process of a job."""

import math
from collections import Counter

from runner.core.stored.trace import Result, Role
from runner.engine.watch.parting.causes import Cause, Origin, after_masked_rows, code_of, describe, find_origin
from runner.engine.watch.parting.compare import Comparison, Difference
from runner.engine.watch.parting.constants import other_constant
from runner.engine.watch.parting.findings import PHASES, Parting, Verdict
from runner.engine.watch.parting.later_steps import follow_later_steps
from runner.engine.watch.parting.run import COMPUTED, Run, Trace, elements

ENOUGH = 0.5  # At least this share of each run's calls must be compared, by themselves or through later results.
MAX_NAMED = 20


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
    _compare_constants(comparison, detailed, verdict)
    follow_later_steps(comparison, detailed, verdict)
    if full_at <= steps:
        fix = f"give --steps {full_at - 1}" if full_at > 1 else "give the job less work before its first step ends"
        verdict.doubt = f"a trace reached its size limit in step {full_at}, and the rest was not compared; {fix}"
    elif trace.steps < record.steps:
        verdict.doubt = f"the job has made {trace.steps} steps, and the record has {record.steps}"
    elif verdict.first_bits and (step := verdict.first_bits.step) > detailed:
        verdict.doubt = f"the bits first differ in step {step}; to see why, record and compare with --steps {step}"
    elif trace.steps != record.steps:
        verdict.warnings.append(f"the job has made {trace.steps} steps, and the record has {record.steps}")
    if verdict.first_bits and (last := min(record.steps, trace.steps)) > detailed:
        verdict.notes.append(f"steps {detailed + 1} to {last} were compared only by their loss, weights and optimizer")
    return verdict


def _compare_constants(comparison: Comparison, detailed: int, verdict: Verdict) -> None:
    """Names a changed float in a compiled graph as the cause, unless the runs have parted before its first call."""
    if not (verdict.first_bits or verdict.parting):
        return
    last = verdict.parting.step if verdict.parting else detailed
    if verdict.parting and verdict.parting.origin.cause not in (Cause.RESULT, Cause.PATH):
        last -= 1
    record, run = ([one for one in run.results if one.step <= last] for run in (comparison.record, comparison.run))
    if origin := other_constant(record, run, comparison.number_tolerance):
        verdict.parting = Parting(origin, origin.result.step, PHASES.index("forward"))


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
    _judge_masked_rows(comparison, verdict)
    dry_run = (comparison.run.results[number] for number in sorted(comparison.run.dry_run))
    if dry := next((result for result in dry_run if result.module), None):
        verdict.notes.append(f"not compared: a dry run before the first loss, at {dry.file}:{dry.line}")
    if comparison.aside and comparison.aside.ours is not None:
        result = comparison.run.results[comparison.aside.ours]
        text = f"{describe(result)} differs in step {result.step}, but no op takes it to a module, a loss or a weight"
        verdict.notes.append(" ".join([f"{text},", *code_of(result)]).rstrip(","))


def _judge_masked_rows(comparison: Comparison, verdict: Verdict) -> None:
    """Makes the verdict inconclusive if results differ after wholly masked rows, and never agree again."""
    results, differing = comparison.run.results, comparison.after_masked_rows
    last = comparison.lasting_difference()
    if last is not None and (origin := after_masked_rows(comparison, last)):
        if verdict.parting:  # The job's own results differ.
            verdict.parting = Parting(origin, origin.result.step, PHASES.index(origin.result.phase))
        verdict.doubt = f"the results differ from {describe(origin.result)} on: {origin.detail}"
    elif differing:
        text = f"{len(differing):,} results differ, from {describe(results[min(differing)])} on, as two kernels of"
        verdict.notes.append(f"{text} attention do in rows that are wholly masked; the rows that are used agree")


def _uncompared(run: Run, other: Run, unverified: list[Result]) -> list[Result]:
    """Leaves out the integers with which kernels keep their books, but not a choice that the job makes from values."""
    known = {(elements(result), result.fingerprint) for result in other.results if result.role == Role.GRAPH}

    def is_choice(result: Result) -> bool:
        from_values = not result.module and any(run.results[at].roundoff for at in result.inputs)
        return from_values and result.role == Role.OP and (elements(result), result.fingerprint) not in known

    return [result for result in unverified if result.roundoff or is_choice(result)]
