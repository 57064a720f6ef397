"""Says where a difference that rounding does not explain has come from, and what kind of cause it has."""

import linecache
import os
from dataclasses import dataclass
from enum import Enum
from typing import Any

from runner.core.stored.trace import WITH_STATE, Growth, Phase, Result, Role, checksum
from runner.engine.watch.parting.compare import Comparison, Difference
from runner.engine.watch.parting.limits import asked_for
from runner.engine.watch.parting.lineup import is_data
from runner.engine.watch.parting.run import CHECKPOINTS, COMPUTED, Run, distance, elements

MADE = (*COMPUTED, Role.UNSEEN)
WITHIN = "its ops and their options are not seen; if it is compiled, set TORCH_COMPILE_DISABLE=1 in both runs"
MASKED_ROWS = (
    "the attention before it has another kernel, which differs in rows that are wholly masked. That hides any other"
    " cause; to compare the rest, use the same kernel in both runs"
)


class Cause(Enum):
    DATA = "other data, or another order of it"
    RANDOM = "other random numbers"
    WEIGHTS = "other initial weights"
    OPTION = "another number or option"
    PATH = "another path through the code"
    RESULT = "another result from the same inputs"
    UNKNOWN = "not known"


@dataclass(frozen=True)
class Origin:
    cause: Cause
    result: Result
    detail: str = ""


def find_origin(comparison: Comparison, found: Difference) -> Origin:
    run, record = comparison.run, comparison.record
    if found.ours is None:
        assert found.theirs is not None
        missing = record.results[found.theirs]
        return Origin(Cause.PATH, missing, "only the record has it, and the line is the record's")
    ours = run.results[found.ours]
    if found.theirs is None:
        return Origin(Cause.PATH, ours, "the record has none, or one of another shape")
    theirs = record.results[found.theirs]
    own, other = _unpaired(comparison, run, found.ours), _unpaired(comparison, record, found.theirs)
    origin = Origin(Cause.DATA, ours) if is_data(ours) else None
    origin = origin or _other_option(comparison, ours, theirs) or after_masked_rows(comparison, found.ours)
    origin = origin or _among_unpaired(comparison, ours, own, other)
    if not origin and ours.role == Role.RANDOM:
        origin = Origin(Cause.RANDOM, ours)
    if not origin and _takes_other_tensors(comparison, ours, theirs):
        origin = Origin(Cause.DATA, ours, "it takes other tensors than in the record, or takes them in another order")
    if not origin and ours.phase == Phase.OPTIMIZER and any(one.role == Role.INPUT for one in (*own, *other)):
        origin = Origin(Cause.WEIGHTS, ours, "in one of the runs, a state of the optimizer was replaced")
    if origin and not origin.result.file and ours.file:  # No line of the job adds a gradient to an earlier one.
        origin = Origin(origin.cause, ours, f"it follows {origin.result.op} in the {origin.result.phase} pass")
    origin = origin or Origin(Cause.RESULT, ours, WITHIN if ours.role in (Role.GRAPH, Role.UNSEEN) else "")
    if any(run.results[number] is origin.result for number in run.initial):
        return Origin(Cause.WEIGHTS, origin.result, origin.detail)
    return origin


def after_masked_rows(comparison: Comparison, number: int) -> Origin | None:
    """Returns where a result's difference began, if that was behind a masked attention that has no counterpart."""
    earlier = [number, *(at for at, _ in comparison.unpaired_before(comparison.run, number))]
    first = min(comparison.after_masked_rows.intersection(earlier), default=None)
    return None if first is None else Origin(Cause.PATH, comparison.run.results[first], MASKED_ROWS)


def describe(result: Result) -> str:
    """Returns a text such as `aten.addmm in blocks.0.fc (Linear)`."""
    what = f"{result.op} of {result.name}" if result.role in CHECKPOINTS and result.name else result.op
    return f"{what} in {result.module}" if result.module else what


def code_of(result: Result) -> list[str]:
    """Returns a line for a message, with the file, the line number and the source code, if those are known."""
    where = "in the backward pass of" if result.phase == Phase.BACKWARD else "at"
    text = linecache.getline(result.file, result.line).strip() if os.path.isfile(result.file) else ""  # noqa: PTH113
    text = text if checksum(text) == result.code else ""  # The file may have changed, or be another machine's.
    return [f"{where} {result.file}:{result.line}: {text}".removesuffix(": ")] if result.file else []


def _unpaired(comparison: Comparison, run: Run, number: int) -> list[Result]:
    """Returns the results that lie between a result and the last ones that agreed, the earliest first."""
    return [result for _, result in sorted(comparison.unpaired_before(run, number))]


def origin_of_options(ours: Result, changed: dict[str, tuple[Any, Any]], *more: str) -> Origin | None:
    if ours.role == Role.OPTIMIZER and (states := changed.get(WITH_STATE)):
        detail = f"the optimizer has a state for {states[1]} parameters, and in the record for {states[0]}"
        return Origin(Cause.WEIGHTS, ours, detail)
    details = [*(f"{name} is {now!r}, and was {was!r}" for name, (was, now) in changed.items()), *more]
    return Origin(Cause.OPTION, ours, "; ".join(details)) if details else None


def _other_option(comparison: Comparison, ours: Result, theirs: Result) -> Origin | None:
    details = []
    if max(asked_for(ours), asked_for(theirs)) > comparison.precision.allowed(ours, theirs):
        details.append(f"it computes in {_precision(ours)}, and did in {_precision(theirs)}")
    return origin_of_options(ours, comparison.changed_options(ours, theirs), *details)


def _among_unpaired(comparison: Comparison, seen: Result, own: list[Result], other: list[Result]) -> Origin | None:
    """Looks for the cause among the results before `seen` that could not be paired, in the run and in the record."""
    unpaired = set(map(id, own))
    fused = [next((one for one in results if "attention" in one.op), None) for results in (own, other)]
    only_one_is_fused = fused.count(None) == 1
    # Plain attention makes other views of the same tensors than a fused one does.
    data = (Role.INPUT,) if only_one_is_fused else (Role.INPUT, Role.PART)
    for result in own:
        if result.role in data and elements(result) > 1:
            twins = [one for one in other if one.role == result.role and bool(one.roundoff) == bool(result.roundoff)]
            is_first = not any(id(comparison.run.results[at]) in unpaired for at in result.inputs)
            if is_first and twins and all(distance(result, twin) != 0 for twin in twins):
                shapes = [twin.shape for twin in twins]
                detail = "" if result.shape in shapes else f"its shape is {result.shape}, and was {shapes[0]}"
                return Origin(Cause.DATA, result, detail)
    drawn = next((result for result in own if result.role == Role.RANDOM), None)
    if drawn and (twin := next((one for one in other if one.role in (Role.RANDOM, Role.GRAPH)), None)):
        same_kernel = (twin.op, twin.device) == (drawn.op, drawn.device)
        detail = "" if same_kernel else "each kind of device, and compiled code, draws its own"
        return (same_kernel and _other_option(comparison, drawn, twin)) or Origin(Cause.RANDOM, drawn, detail)
    for results, whose in ((own, "this run"), (other, "the record")):
        if lower := next((one for one in results if asked_for(one) > comparison.precision.allowed(one)), None):
            where = lower if results is own else seen
            return Origin(Cause.OPTION, where, f"only {whose} computes in {_precision(lower)}")
    if only_one_is_fused and not any(one.role in (Role.GRAPH, Role.UNSEEN) for one in (*own, *other)):
        where = fused[0] or next((one for one in own if one.growth == Growth.PRODUCT), seen)
        whose = "this run" if fused[0] else "the record"
        return Origin(Cause.PATH, where, f"only {whose} has a fused attention; compare the scales and the masks")
    ours, theirs = (next((one for one in results if one.role in MADE), None) for results in (own, other))
    if ours and theirs and (ours.op, ours.shape) == (theirs.op, theirs.shape):
        return _other_option(comparison, ours, theirs) or Origin(Cause.RESULT, ours)
    hidden = [one for one in (*own, *other) if one.role in (Role.GRAPH, Role.UNSEEN) and one.fingerprint]
    if hidden and any(result.role == Role.RANDOM for result in other):
        return Origin(Cause.RANDOM, hidden[0], "compiled code draws other numbers than eager code")
    if hidden:
        return Origin(Cause.RESULT, hidden[0], WITHIN)
    if theirs:
        return Origin(Cause.PATH, ours or seen, " ".join([f"the record has {describe(theirs)}", *_place(theirs)]))
    return Origin(Cause.PATH, ours, "the record has no such op") if ours else None


def _takes_other_tensors(comparison: Comparison, ours: Result, theirs: Result) -> bool:
    counterparts = (comparison.lineup.pairs.get(number) for number in ours.inputs)
    results = comparison.record.results
    pairs = zip(counterparts, theirs.inputs, strict=False)
    return any(at is not None and at != was and distance(results[at], results[was]) for at, was in pairs)


def _precision(result: Result) -> str:
    if result.shortened <= result.roundoff:
        return result.dtype
    return "TF32" if result.shortened == 2.0**-10 else f"{result.dtype} with operands of lower precision"


def _place(result: Result) -> list[str]:
    return [f"at {result.file}:{result.line}"] if result.file else []
