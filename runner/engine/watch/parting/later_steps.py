"""Judges the steps after the detailed ones, of which a trace has only the loss, the weights and the optimizer."""

from typing import Any

from runner.core.stored.trace import MATRICES, Growth, Result, Role
from runner.engine.watch.parting.causes import Cause, Origin, origin_of_options
from runner.engine.watch.parting.compare import Comparison, changed_options
from runner.engine.watch.parting.findings import PHASES, Parting, Verdict
from runner.engine.watch.parting.limits import FLIPS, FLOAT32_KERNELS, SLACK
from runner.engine.watch.parting.run import FLOAT32, Trace, distance, elements, projections

# After the detailed steps, the runs part where the loss is this many times further apart than anything was before.
JUMP = 300
# They also part where one step takes the weights this many times further apart, and apart by this share of that step.
# A smaller share is inconclusive, unless rounding explains it by taking a ReLU or the like the other way.
WEIGHTS_JUMP, SHARE_OF_STEP = 30, 0.25
# A schedule may follow the loss. Once the runs are this far apart, rounding may have changed one of its decisions.
MAY_DECIDE = 1e-4


def follow_later_steps(comparison: Comparison, detailed: int, verdict: Verdict) -> None:
    """Adds the distance in each step to the verdict, and any cause after the first `detailed` steps."""
    record, trace = comparison.record.trace, comparison.run.trace
    _follow_steps(record, trace, detailed, comparison.precision.coarsest, verdict)
    flips = FLIPS if _may_flip(comparison) else 0.0
    for name in (MATRICES, ""):
        _follow_updates(comparison, name, flips, detailed, verdict)
    _follow_options(record, trace, detailed, verdict)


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
                evidence = f"the loss is {point['loss']:.1e} apart, and until then the runs were {before:.1e} apart"
                verdict.parting = _jump(loss, evidence)
            before = max(before, apart)
        before, last = max(before, point.get("weights", 0)), step


def _follow_updates(comparison: Comparison, name: str, flips: float, detailed: int, verdict: Verdict) -> None:
    """Finds a later step whose update differs suddenly, as after a change in the backward pass or the optimizer.

    `flips` is the share of an update by which rounding alone may change it.
    """
    theirs, ours = (
        {one.step: one for one in run.results if (one.role, one.name) == (Role.ALL_WEIGHTS, name)}
        for run in (comparison.record, comparison.run)
    )
    before = 0.0
    for step in sorted(ours.keys() & theirs.keys()):
        if verdict.parting and verdict.parting.step <= step:
            return
        apart = distance(ours[step], theirs[step]) or 0
        if step > detailed and step - 1 in theirs and apart > max(WEIGHTS_JUMP * before, FLOAT32_KERNELS):
            moved = distance(theirs[step], theirs[step - 1]) or 0
            evidence = f"the weights are {apart:.1e} apart, and until then they were {before:.1e} apart"
            if apart > SHARE_OF_STEP * moved:
                verdict.parting = _jump(ours[step], evidence)
            elif apart > flips * moved:
                fix = f"to see whether rounding explains that, record and compare with --steps {step}"
                verdict.doubt = verdict.doubt or f"in step {step} {evidence}; {fix}"
        before = max(before, apart)


def _may_flip(comparison: Comparison) -> bool:
    """Returns whether rounding can change an update suddenly: at a ReLU, a cast to half precision or the like."""
    results = (run.results[number] for run in (comparison.record, comparison.run) for number in run.matters)
    jumps = any(one.growth == Growth.JUMPS or one.role in (Role.GRAPH, Role.UNSEEN) for one in results)
    return jumps or comparison.precision.coarsest > FLOAT32


def _jump(result: Result, evidence: str) -> Parting:
    fix = f"to find the op, record and compare with --steps {result.step}"
    return Parting(Origin(Cause.UNKNOWN, result, fix), result.step, PHASES.index(result.phase), evidence)


def _by_step(trace: Trace) -> dict[tuple[int, str], Result]:
    kept = (result for result in reversed(trace.results) if result.role in (Role.LOSS, Role.ALL_WEIGHTS))
    return {(result.step, result.role): result for result in kept if result.name != MATRICES}
