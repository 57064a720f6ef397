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

FIRST_LOOK = 0.05  # seconds; most requests are over by then, and are spared a look at their threads
STACK_GRACE = 0.3  # the worker prints its stack at the timeout; this lets it finish
SHORTEST_STALL = 0.5  # seconds without a sign of life that may be the start of a hang


@dataclass(frozen=True)
class Patience:
    """What a health check counts as a hang."""

    seconds: float  # without a sign of life
    on_cpu: bool = False  # the target is the CPU, where a worker that uses the processor is at work


class Watchdog:
    """Watches one request. Without `patience`, only its timeout ends it."""

    def __init__(self, pid: int, timeout: float, patience: Patience | None) -> None:
        self._pid, self._timeout, self._patience = pid, timeout, patience
        self._started, self._allowance = time.monotonic(), Allowance(pid, timeout)
        self._stillness = SilenceTimer(pid) if patience else None
        self._optional = ""  # the work that the verdict can do without, if the check is in it
        self._step = ""  # the work for which the check last restarted its timeout
        self.overdue = False

    def hear(self, message: dict[str, Any]) -> None:
        """Takes note of a message from the worker."""
        self._optional = message.get("optional", self._optional)
        if "step" in message and not self.overdue:
            self._step = message["step"]
            self._started, self._allowance = time.monotonic(), Allowance(self._pid, self._timeout)
            self._stillness = self._stillness or SilenceTimer(self._pid)
        if self._stillness:
            self._stillness.moved()

    def gives_up(self, reply: Reply) -> bool:
        """Returns whether to stop waiting, and if so writes the reason into the reply."""
        stalled = self._stalled(reply)
        if self._patience and self._stillness and self._stillness.stopped > self._patience.seconds:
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
        if not self._stillness:
            return 0.0
        self._stillness.look()
        if self._patience and not reply.begun:  # it is still importing, which says nothing of the device
            return 0.0
        reply.longest_stall = max(reply.longest_stall, self._stillness.seconds)
        if self._patience and self._patience.on_cpu and self._stillness.computing:
            return 0.0
        return self._stillness.seconds
