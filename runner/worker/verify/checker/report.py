"""Reports what the op checker found in a case."""

from collections.abc import Mapping

from runner.core.contract import Context
from runner.core.reasons.excuses import WhyNot
from runner.worker.verify.checker.tally import OpFault, OpTally
from runner.worker.verify.compare import Excused


def report_ops(ctx: Context, model_name: str, checker: OpTally) -> str:
    """Report what the op checker found. Returns the failure's text, if there is one."""
    ctx.report(ops=checker.compared.total(), unchecked_ops=checker.unchecked)
    report_excused(ctx, checker.excused)
    if not checker.faults:
        return ""
    from runner.worker.verify.checker.known_faults import (
        known_fault_in,  # a run in which nothing fails does not read that table
    )

    first, others = checker.faults[0], ", ".join(fault.op for fault in checker.faults[1:])
    ctx.report(op=first.op, **({"blame": first.verdict.blame.value} if first.verdict else {}))
    notes = others and f"also wrong: {others}", first.verdict, known_fault_in(ctx, checker.faults)
    return "\n".join([f"{DIVERGES} {_told(model_name, first)}", *map(str, filter(None, notes))])


def _told(model_name: str, fault: OpFault) -> str:
    modules = fault.source.modules
    place = (
        f"{fault.source.module_name() or model_name} ({type(modules[0]).__name__})"
        if modules
        else "an op outside the model"
    )
    return f"{place}, which is wrong on its own inputs:\n" + "\n".join(fault.lines())


def report_excused(ctx: Context, excused: Mapping[tuple[str, WhyNot], Excused]) -> None:
    """Report the excuses that were used, which are given by op and reason."""
    if excused:
        ctx.report(excused={op: str(first) for (op, _), first in reversed(list(excused.items()))})
    for (op, why), first in excused.items():
        if why.cause.warns:
            ctx.warn(f"{why}\n  {op}: {first.mismatch}")


DIVERGES = "first diverges in"
