"""Counts the calls that were checked, and keeps the wrong ones."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from runner.core.reasons.excuses import Finding, WhyNot
from runner.worker.verify.compare import Excused, Measure, within, worst
from runner.worker.verify.explain import Attribution, CallSite, find_blame
from runner.worker.verify.op import CallCheck, describe_call

MAX_FAULTS = 8


@dataclass(frozen=True)
class OpFault:
    op: str
    call: str  # with its dtypes, shapes and strides
    measures: tuple[Measure, ...]  # of the results that are wrong
    source: CallSite
    verdict: Attribution | None = None
    findings: tuple[Finding | None, ...] = ()  # the same as `measures`, for the table of known faults

    @classmethod
    def of(cls, check: CallCheck, source: CallSite) -> "OpFault":
        """This runs the op again, to find whose fault it is."""
        call = describe_call(check.traits, check.args, check.kwargs)
        return cls(check.traits.packet, call, check.wrong, source, find_blame(check), tuple(check.findings))

    def lines(self) -> list[str]:
        return [self.call, *(f"  {measure}" for measure in self.measures[:3]), *filter(None, [self.source.code()])]


class OpTally:
    """What the checks of many calls have found, by op."""

    def __init__(self) -> None:
        super().__init__()
        self.compared: Counter[str] = Counter()  # how many calls of each op were compared
        self.why_not: dict[str, WhyNot] = {}  # for each op of which some call could not be compared
        self.excused: dict[tuple[str, WhyNot], Excused] = {}  # the first excused mismatch of each op and reason
        self.faults: list[OpFault] = []  # the first wrong call of each op
        self.closest = within("nothing", 0, 0)  # the measure that came closest to its limit

    @property
    def unchecked(self) -> dict[str, str]:
        """Why each op in `why_not` was not compared, in words."""
        return {op: str(why) for op, why in self.why_not.items()}

    def has_enough_faults(self, op: str) -> bool:
        """Whether another wrong call of this op would add nothing to the report."""
        return len(self.faults) >= MAX_FAULTS or any(fault.op == op for fault in self.faults)

    def add(self, check: CallCheck, call_site: Callable[[], CallSite] = CallSite) -> None:
        """Count a call that has been judged. `call_site` is asked only if the call is wrong."""
        name = check.traits.packet
        for excused in check.excused:
            self.excused.setdefault((name, excused.why), excused)
        if check.why_not:
            self.why_not.setdefault(name, check.why_not)
            return
        if check.wrong:
            self.faults.append(OpFault.of(check, call_site()))
        if check.measures:
            self.compared[name] += 1
            self.closest = worst(self.closest, *check.measures)
