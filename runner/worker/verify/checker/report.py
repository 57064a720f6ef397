"""Reports what the op checker found, as a case's values, warnings and failure text."""

from collections.abc import Mapping

from runner.core.contract import SAVED_CALL, Context
from runner.core.reasons.excuses import WhyNot
from runner.worker.verify.checker.known_faults import known_fault_in
from runner.worker.verify.checker.tally import OpFault, OpTally
from runner.worker.verify.compare import Excused, worst

DIVERGES = "first diverges in"


def report_ops(ctx: Context, model_name: str, tally: OpTally) -> str:
    """Reports the ops of a model that were checked. Returns the text of the failure, or "" if no op was wrong."""
    ctx.report(ops=tally.compared.total(), unchecked_ops=tally.unchecked)
    report_excused(ctx, tally.excused)
    if not tally.faults:
        return ""
    first = tally.faults[0]
    heading = f"{DIVERGES} {_place(model_name, first)}, which is wrong on its own inputs:"
    return "\n".join([heading, *first.lines(), *report_faults(ctx, tally)])


def report_faults(ctx: Context, tally: OpTally) -> list[str]:
    """Reports `op`, `blame` and `known_fault` for the first wrong op, and asks the engine for a reproducer of it.

    Returns the lines that follow that op's own in the text of the failure. There are none if no op was wrong.
    """
    if not tally.faults:
        return []
    first, *others = tally.faults
    notes = []
    ctx.report(op=first.op)
    if others:
        notes.append(f"also wrong: {', '.join(fault.op for fault in others)}")
    if first.verdict:
        ctx.report(blame=first.verdict.blame.value)
        notes.append(str(first.verdict))
    if known := known_fault_in(ctx, tally.faults):
        notes.append(str(known))
    if first.saved_call:
        ctx.report(**{SAVED_CALL: {"path": str(first.saved_call), "error": worst(*first.measures).error}})
    return notes


def report_excused(ctx: Context, excused: Mapping[tuple[str, WhyNot], Excused]) -> None:
    """Reports the first excused mismatch of each op, and warns of those whose cause deserves a warning."""
    if excused:
        ctx.report(excused={op: str(first) for (op, _), first in reversed(list(excused.items()))})
    for (op, why), first in excused.items():
        if why.cause.warns:
            ctx.warn(f"{why}\n  {op}: {first.mismatch}")


def _place(model_name: str, fault: OpFault) -> str:
    if not fault.source.modules:
        return "an op outside the model"
    return f"{fault.source.module_name() or model_name} ({type(fault.source.modules[0]).__name__})"
