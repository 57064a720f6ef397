"""Counts the calls that were checked, describes the wrong ones, and reports both as a case's values and warnings."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from runner.core.contract import SAVED_CALL, Context
from runner.core.process.known_failure import explaining
from runner.core.reasons.blame import Blame
from runner.core.reasons.excuses import Finding, WhyNot
from runner.core.reasons.trouble import Trouble
from runner.worker.pytorch.tensors import HOST
from runner.worker.verify.checker.known_faults import known_fault_in
from runner.worker.verify.compare import Excused, Measure, within, worst
from runner.worker.verify.explain import Attribution, CallSite, find_blame, save_call_for_case
from runner.worker.verify.op import CallCheck

# Once this many ops are wrong, no more are checked.
MAX_FAULTS = 8
# A fault's message shows this many of its wrong results.
MAX_MEASURES_SHOWN = 3


@dataclass(frozen=True)
class OpFault:
    """Describes one wrong call of an op. It holds no tensor."""

    op: str
    call: str  # This is the call in words, with its dtypes, shapes and strides.
    measures: tuple[Measure, ...]  # There is one measure for each wrong result.
    source: CallSite
    verdict: Attribution | None = None
    findings: tuple[Finding | None, ...] = ()  # These describe the same results, for the table of known faults.
    saved_call: Path | None = None  # The engine can make a reproducer from this file.
    device: torch.device = HOST
    custom: bool = False  # It is a user's kernel.

    @classmethod
    def of(cls, check: CallCheck, source: CallSite, save: bool = True) -> "OpFault":
        """Runs the op again to find whose fault it is. With `save`, a fault that repeats is saved for a reproducer."""
        op, call = check.traits.packet, check.traits.describe(check.args, check.kwargs)
        findings = tuple(check.findings)
        fault = cls(op, call, check.wrong, source, findings=findings, device=check.device, custom=check.traits.custom)
        with explaining("\n".join(["an op is wrong on its own inputs:", *fault.lines()]), op=op):
            verdict = find_blame(check)
            saved_call = None
            if save and verdict and verdict.blame is not Blame.TRANSIENT:
                saved_call = save_call_for_case(check)
        return replace(fault, verdict=verdict, saved_call=saved_call)

    @property
    def blame(self) -> Blame | None:
        return self.verdict.blame if self.verdict else None

    def lines(self) -> list[str]:
        """Returns the lines of a message that give the call, its errors and the code that made it."""
        lines = [self.call, *(f"  {measure}" for measure in self.measures[:MAX_MEASURES_SHOWN])]
        if code := self.source.code():
            lines.append(code)
        return lines


class OpTally:
    """Adds up, by op, what the checks of many calls have found."""

    def __init__(self) -> None:
        super().__init__()
        self.compared: Counter[str] = Counter()  # This counts the calls of each op that were compared.
        self.why_not: dict[str, WhyNot] = {}  # An op is here if one of its calls could not be compared.
        self.excused: dict[tuple[str, WhyNot], Excused] = {}  # This has the first mismatch for each op and excuse.
        self.faults: list[OpFault] = []  # This has the first wrong call of each op.
        self.closest = within("nothing", 0, 0)  # This is the measure that came closest to its limit.

    @property
    def unchecked(self) -> dict[str, str]:
        """Returns `why_not` with its reasons in words."""
        return {op: str(why) for op, why in self.why_not.items()}

    @property
    def trouble(self) -> str:
        """Clears the machine if only users' kernels are to blame. It is otherwise empty."""
        return Trouble.MODEL if all(fault.custom and fault.blame is Blame.KERNEL for fault in self.faults) else ""

    def has_enough_faults(self, op: str) -> bool:
        """Returns whether another wrong call of this op would add nothing to the report."""
        return len(self.faults) >= MAX_FAULTS or any(fault.op == op for fault in self.faults)

    def add(self, check: CallCheck, call_site: Callable[[], CallSite] = CallSite) -> None:
        """Counts a call that has been judged. `call_site` is called only if the op was wrong."""
        op = check.traits.packet
        if check.wrong and not check.why_not:
            # A case gets a reproducer for its first wrong op only.
            fault = OpFault.of(check, call_site(), save=not self.faults)
            if check.wrong:  # Repeating the call may have found an excuse.
                self.faults.append(fault)
        for excused in check.excused:
            self.excused.setdefault((op, excused.why), excused)
        if check.why_not:
            self.why_not.setdefault(op, check.why_not)
            return
        if check.measures:
            self.compared[op] += 1
            self.closest = worst(self.closest, *check.measures)

    def report_faults(self, ctx: Context) -> list[str]:
        """Reports `op`, `blame` and `known_fault` for the first wrong op, and asks the engine for a reproducer of it.

        Returns the lines that follow that op's own in the text of the failure. There are none if no op was wrong.
        """
        if not self.faults:
            return []
        first, *others = self.faults
        notes = []
        ctx.report(op=first.op)
        if others:
            notes.append(f"also wrong: {', '.join(fault.op for fault in others)}")
        if first.verdict:
            ctx.report(blame=first.verdict.blame.value)
            notes.append(str(first.verdict))
        if known := known_fault_in(ctx, self.faults):
            notes.append(str(known))
        if first.saved_call:
            dtype = next((finding.dtype for finding in first.findings if finding), "")
            saved = {"path": str(first.saved_call), "error": worst(*first.measures).error, "dtype": dtype}
            ctx.report(**{SAVED_CALL: saved})
        return notes

    def report_excused(self, ctx: Context) -> None:
        """Reports the first excused mismatch of each op, and warns of those whose cause deserves a warning."""
        if self.excused:
            ctx.report(excused={op: str(first) for (op, _), first in reversed(list(self.excused.items()))})
        for (op, why), first in self.excused.items():
            if why.cause.warns:
                ctx.warn(f"{why}\n  {op}: {first.mismatch}")
