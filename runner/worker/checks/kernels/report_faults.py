"""Reports the wrong ops of a tally."""

from runner.core.contract import Context
from runner.worker.verify.checker import OpTally, known_fault_in


def report_faults(ctx: Context, tally: OpTally) -> list[str]:
    """Reports `op`, `blame` and `known_fault`, and returns the lines that follow the first wrong call in a message."""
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
    return notes
