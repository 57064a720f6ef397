"""What the sweep and the replay share: counting the ops that a device refuses, and reporting."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from runner.core.contract import Context
from runner.core.reasons.excuses import Cause, WhyNot, short_reason
from runner.worker.backends import Backend
from runner.worker.verify.checker import OpTally


class HostFallback(NotImplementedError):
    """The device handed an op to the host. That counts as a refusal, since no kernel of the device was tested."""


@contextmanager
def refusing_host_fallbacks(backend: Backend) -> Iterator[None]:
    """Raises HostFallback at the end of the block if the host ran any op in place of the device."""
    with backend.host_fallbacks(watch=True) as on_host:
        yield
    if on_host:
        raise HostFallback(f"it falls back to the host's processor, in {', '.join(sorted(on_host))}")


class KernelTally(OpTally):
    """An OpTally that also counts how many calls of each op were tried, and how many of those were refused."""

    def __init__(self, unit: str) -> None:
        """`unit` is what the messages count: `samples` or `calls`."""
        super().__init__()
        self._unit = unit
        self.tried: Counter[str] = Counter()
        self.refused: Counter[str] = Counter()
        self.lacking: set[str] = set()  # the refused ops for which a model has no other kernel

    def add_refusal(self, op: str, error: Exception, optional: bool = False) -> None:
        """Counts a call that could not be verified. An `optional` op is listed in the values, but gives no warning."""
        self.refused[op] += 1
        self.why_not.setdefault(op, WhyNot(Cause.NO_REFERENCE, str(error) or type(error).__name__))
        if not optional:
            self.lacking.add(op)

    @property
    def unsupported(self) -> dict[str, str]:
        """For each refused op, the number of its refused calls and the reason for the first."""
        described = {}
        for op, count in self.refused.items():
            reason = short_reason(str(self.why_not[op]))
            described[op] = f"{count} of {self.tried[op]} {self._unit}: {reason}"
        return described

    def report(self, ctx: Context) -> None:
        """Reports the values that a case has whether it passes or fails."""
        known_faults = {why.name for _, why in self.excused if why.cause is Cause.KNOWN_FAULT}
        ctx.report(ops=len(self.compared), samples=self.compared.total(), unsupported=self.unsupported)
        ctx.report(error=self.closest.error, limit=self.closest.limit, known_faults=sorted(known_faults))

    def report_wrong_ops(self, ctx: Context) -> list[str]:
        """Reports the first wrong ATen op, if there is one, and returns the lines that describe it."""
        if not self.faults:
            return []
        return ["an op is wrong on its own inputs:", *self.faults[0].lines(), *self.report_faults(ctx)]

    def warn_of_lacking_ops(self, ctx: Context, heading: str) -> None:
        lines = [f"  {op}: {reason}" for op, reason in self.unsupported.items() if op in self.lacking]
        if lines:
            ctx.warn("\n".join([heading, *lines]))
