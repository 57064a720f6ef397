"""Adds up the time that one process spends in tensor work, from which `coverage` is computed.

Time is the only measure that fits ATen ops, custom ops and compiled code alike. Only the time inside calls counts, so
Python, data loading and sleep do not.

Some calls are seen whenever they run: compiled regions, and ops that were not verified before. Their time is simply
added. The others are seen only during a look, so the gap between two looks is taken to hold the same mix of them as
the last look did.
"""

import sys
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any, NamedTuple

import torch

from runner.core.reasons.excuses import Cause, WhyNot
from runner.worker.watch.schedule import REMEMBERED, Seen

LAZY = ("xla", "tpu", "lazy")  # reading a result would end their graph there, and change what is compiled
WAIT_EVERY = 64  # one call in this many waits for the accelerator, to learn how long it takes there
SHORTEST_SAMPLE = 0.002  # seconds; a shorter look says too little about the gap that follows it
LONGEST_CALL = 1.0  # seconds that are counted, at most, for one stretch in which Python never got control
OUR_FAILURE = WhyNot(Cause.NO_REFERENCE, "runner's own code failed while it checked this op")

# The CPU time of a thread does not grow when the machine is loaded. On some systems it is too coarse to time an op.
cpu_time = time.thread_time if time.thread_time() != time.thread_time() else time.perf_counter


class Account(NamedTuple):
    """A group of calls whose time is added up, and which are all verified or all not."""

    device: torch.device
    name: str  # of the op or the region
    why_not: WhyNot | None  # set if these calls cannot be checked
    kind: Seen | None = None  # otherwise they are verified once one call of this kind is

    @property
    def unverified(self) -> WhyNot | None:
        return self.why_not or (self.kind.unverified if self.kind else None)


@dataclass(slots=True)
class History:
    """The earlier timings of one distinct call."""

    calls: int = 0
    latest: deque[float] = field(default_factory=lambda: deque(maxlen=5))


class Clocks(NamedTuple):
    cpu: float
    wall: float
    sleeps: int


class Stopwatch:
    """Times one call. An `opaque` call runs code that we cannot look into, which may wait for other threads."""

    def __init__(self, work: "Work", device: torch.device, call: Any, opaque: bool) -> None:
        self._work, self.device, self._opaque = work, device, opaque
        self._history = work.history_of(call)
        self._history.calls = calls = self._history.calls + 1
        self._queued = device.type != "cpu" and device.type not in LAZY
        due = calls % WAIT_EVERY == 0 or calls.bit_count() == 1
        self._waits = self._queued and due and readable(device)
        if self._waits:
            _wait(device)
        self._started = _clocks(opaque)
        self.seconds = 0.0
        self.warm_up = 0.0  # known at the second call: how much longer the first one took

    def stop(self) -> None:
        if self._waits and readable(self.device):
            _wait(self.device)
        now, latest = _clocks(self._opaque), self._history.latest
        started = max(self._started, self._work.thread.warmed_up, key=lambda clocks: clocks.wall)
        waited = self._waits or (self._opaque and now.sleeps != started.sleeps)
        self.seconds = now.wall - started.wall if waited else now.cpu - started.cpu
        if self._history.calls == 2 and latest:
            self.warm_up = max(latest[0] - self.seconds, 0)
        if self._waits or not self._queued:
            latest.append(self.seconds)
        elif latest:  # the host's time is only that of the launch, or of waiting for earlier work
            self.seconds = max(median_low(latest), self.seconds if self._opaque else 0)


class _Thread(threading.local):
    since: float | None = None  # the CPU time at which the job's own code last got control; None within a call
    look: int | None = None  # the number of the look that was on at that time
    warmed_up = Clocks(0, 0, 0)  # when torch last finished compiling, or importing its compiler


class Work:
    def __init__(self) -> None:
        self.thread = _Thread()
        self.failed: set[str] = set()  # the ops on which our own code has failed
        self.wrong: set[tuple[torch.device, str]] = set()
        self._histories: dict[Any, History] = {}
        self._totals: dict[Account, float] = defaultdict(float)
        self._sample: dict[Account, float] = defaultdict(float)  # the calls of the latest looks
        self._rates: dict[Account, float] = {}  # their seconds for each second of the job's CPU time
        self._look = 0
        self._looked = self._missed = 0.0  # the job's CPU time in those looks, and in the gaps since the last report
        self._counted: dict[torch.device, float] = defaultdict(float)  # the work that was seen since that report
        self._reported = time.perf_counter()

    def history_of(self, call: Any) -> History:
        if len(self._histories) >= REMEMBERED:
            self._histories.clear()
        return self._histories.get(call) or self._histories.setdefault(call, History())

    def warmed_up(self) -> None:
        """Leave what this thread has done so far out of the call that is being timed."""
        self.thread.warmed_up = _clocks(True)

    def pause(self) -> None:
        """Note that the job's own code stops here, as a call begins."""
        thread = self.thread
        if thread.since is not None:
            seconds, thread.since = min(cpu_time() - thread.since, LONGEST_CALL), None
            if thread.look == self._look:
                self._looked += seconds
            else:
                self._missed += seconds

    def resume(self, looking: bool) -> None:
        """Note that the job's own code goes on, and whether all of its calls will be seen."""
        thread = self.thread
        if not looking and thread.look is not None:
            self._look += 1
        thread.since, thread.look = cpu_time(), self._look if looking else None

    def add(self, account: Account, seconds: float) -> None:
        """Count a call that is seen whenever it runs."""
        self._totals[account] += seconds
        self._counted[account.device] += seconds

    def add_sampled(self, account: Account, seconds: float, looking: bool) -> None:
        """Count a call that stands for others which were not seen."""
        self.add(account, seconds if looking else 0)
        on_the_host = seconds if account.device.type == "cpu" else 0
        if looking:
            self._sample[account] += seconds
            self._looked += on_the_host
        else:
            self._missed += on_the_host

    def refund(self, account: Account, seconds: float) -> None:
        self._totals[account] = max(self._totals[account] - seconds, 0)

    def report(self) -> dict[torch.device, dict[str, Any]]:
        """For each device, all the seconds so far: those that are verified, wrong, and not verified by name."""
        self._fill_gaps()
        devices: dict[torch.device, dict[str, Any]] = defaultdict(lambda: {"verified": 0, "wrong": 0, "unverified": {}})
        for account, seconds in list(self._totals.items()):
            own = devices[account.device]
            if (account.device, account.name) in self.wrong:
                own["wrong"] += seconds
            elif why := OUR_FAILURE if account.name in self.failed else account.unverified:
                entry = {"why": str(why), "cause": why.cause.name, "seconds": 0}
                own["unverified"].setdefault(account.name, entry)["seconds"] += seconds
            else:
                own["verified"] += seconds
        return devices

    def _fill_gaps(self) -> None:
        """Add the work that was not seen. A device cannot have done more of it than it had time for."""
        if self._looked >= SHORTEST_SAMPLE:
            sample, self._sample = self._sample, defaultdict(float)
            self._rates = {account: seconds / self._looked for account, seconds in list(sample.items())}
            self._looked = 0.0
        now, estimated = time.perf_counter(), defaultdict[torch.device, float](float)
        for account, rate in self._rates.items():
            estimated[account.device] += rate * self._missed
        for account, rate in self._rates.items():
            free = max(now - self._reported - self._counted[account.device], 0)
            if estimated[account.device]:
                self._totals[account] += rate * self._missed * min(free / estimated[account.device], 1)
        self._missed, self._reported = 0.0, now
        self._counted.clear()


def readable(device: torch.device) -> bool:
    """Whether a result can be read back now without disturbing the job."""
    if device.type == "cpu":
        return True
    capturing = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", bool)
    return device.type not in LAZY and not capturing()


def _clocks(with_sleeps: bool) -> Clocks:
    sleeps = 0
    if with_sleeps and sys.platform == "linux":
        import resource

        sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return Clocks(cpu_time(), time.perf_counter(), sleeps)


def _wait(device: torch.device) -> None:
    """For this stream alone: another may be waiting for a rank that is waiting for this one."""
    with torch.inference_mode(False), suppress(RuntimeError):  # the job will meet that error itself
        torch.empty(1, device=device).cpu()
