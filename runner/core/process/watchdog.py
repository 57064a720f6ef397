"""Decides when a worker's request has taken too long, and whether the worker is slow or hangs.

Nothing outside an op can tell one that is slow from one that will never return. Only waiting can. So a worker counts
as hung only after a long time without any sign of life, and one that moves again was merely slow.
"""

import time
from dataclasses import dataclass
from typing import Any

from runner.core.process.cpu import Allowance
from runner.core.process.protocol import Ending, Reply
from runner.core.process.silence import SilenceTimer
from runner.core.reasons.trouble import Trouble

# Most requests are over within this many seconds, so the worker's threads are not read before then.
FIRST_LOOK = 0.05
# The worker prints its stack at the timeout, and gets this many seconds to finish that.
STACK_GRACE = 0.3
# This many seconds without a sign of life may be the start of a hang.
SHORTEST_STALL = 0.5


@dataclass(frozen=True)
class Patience:
    """What a health check counts as a hang."""

    seconds: float  # how long the worker may show no sign of life
    on_cpu: bool = False  # the target is the CPU, where a worker that uses the processor is at work


class Watchdog:
    """Watches one request. Without `patience`, only its timeout ends it."""

    def __init__(self, pid: int, timeout: float, patience: Patience | None) -> None:
        self._pid, self._timeout, self._patience = pid, timeout, patience
        self._started, self._allowance = time.monotonic(), Allowance(pid, timeout)
        self._silence = SilenceTimer(pid) if patience else None
        self._optional = ""  # the work that the verdict can do without, if the check is in it
        self._step = ""  # the work for which the check last restarted its timeout
        self.overdue = False

    def hear(self, message: dict[str, Any]) -> None:
        """Takes note of a message from the worker."""
        self._optional = message.get("optional", self._optional)
        if "step" in message and not self.overdue:
            self._step = message["step"]
            self._started, self._allowance = time.monotonic(), Allowance(self._pid, self._timeout)
            self._silence = self._silence or SilenceTimer(self._pid)
        if self._silence:
            self._silence.moved()

    def gives_up(self, reply: Reply) -> bool:
        """Returns whether to stop waiting, and if so writes the reason into the reply."""
        stalled = self._stalled(reply)
        if self._patience and self._silence and self._silence.stopped > self._patience.seconds:
            reply.message, reply.trouble = "the worker was stopped from outside", Trouble.KILLED
            return True
        if self._patience and stalled >= self._patience.seconds:
            advice = "if it is only slow, give it a longer `timeout`"
            reply.message = f"timed out: no sign of life for {self._patience.seconds:g} s; {advice}"
            reply.trouble = Trouble.HANG
            return True

        elapsed = time.monotonic() - self._started
        self.overdue = self.overdue or (elapsed > FIRST_LOOK and self._allowance.is_spent(elapsed - STACK_GRACE))
        if not self.overdue:
            return False
        late = f"timed out after {self._allowance}; if it is only slow, raise `timeout`"
        if self._optional:
            reply.ending = Ending.RETURNED
            reply.warnings.append(f"{self._optional} is not verified: it {late}")
        elif self._patience and stalled >= SHORTEST_STALL:
            return False  # the case has timed out either way, but only more waiting shows whether it hangs
        elif self._step and stalled < self._timeout / 2:
            reply.ending, reply.message = Ending.SKIPPED, f"inconclusive: {self._step} {late}"
        elif self._step:
            reply.message = f"{self._step} showed no sign of life for {stalled:.0f} s, and {late}"
            reply.trouble = Trouble.TIMEOUT
        else:
            reply.message, reply.trouble = late, Trouble.TIMEOUT
        return True

    def _stalled(self, reply: Reply) -> float:
        """Returns the seconds since the worker's last sign of life that count towards a hang."""
        if not self._silence:
            return 0.0
        self._silence.look()
        if self._patience and not reply.begun:  # it is still importing, which says nothing of the device
            return 0.0
        reply.longest_stall = max(reply.longest_stall, self._silence.seconds)
        if self._patience and self._patience.on_cpu and self._silence.computing:
            return 0.0
        return self._silence.seconds
