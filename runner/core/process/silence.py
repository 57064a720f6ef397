"""Measures, from the outside, for how long a worker has shown no sign of life.

A worker shows life by sending a message, touching new memory or reading a file, and through the work of processes that
it has started, such as a compiler. Its own processor time is measured apart, because a process that waits for a hung
GPU spins. Time that it waits for a processor, or is stopped, is not held against it.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from runner.core.process.cgroups import read_or_empty

# The worker is sampled once in this many seconds. Its children are sampled less often, as listing them is slow.
INTERVAL = 0.1
CHILDREN_INTERVAL = 1.0
# A longer gap between two samples, in seconds, means that this process was held up too, so only this much counts.
LONGEST_GAP = 0.5
# The worker's own heartbeat causes a few page faults and reads, so only more than these show life.
IDLE_PAGE_FAULTS = 16
IDLE_BYTES_READ = 4096
# A process counts as computing if it uses more than this share of a core.
COMPUTING_SHARE = 0.1


class SilenceTimer:
    def __init__(self, pid: int) -> None:
        self.seconds = 0.0  # how long the worker has been free to run, and has shown no sign of life
        self.stopped = 0.0  # the seconds since a signal or a debugger stopped the worker
        self._pid = pid
        self._looked = self._looked_at_children = time.monotonic()
        self._faults = self._bytes = 0
        self._used = self._used_before = self._used_by_children = 0.0  # seconds of processor time
        self._waited = self._seconds_kept_waiting()

    @property
    def computing(self) -> bool:
        """Whether the worker has been using the processor since its last sign of life."""
        return self._used - self._used_before > COMPUTING_SHARE * self.seconds

    def moved(self) -> None:
        """Notes a sign of life."""
        self.seconds, self._used_before = 0.0, self._used

    def look(self) -> None:
        """Samples the worker's counters, and updates `seconds` and `stopped`."""
        now = time.monotonic()
        if now - self._looked < INTERVAL:
            return
        passed = min(now - self._looked, LONGEST_GAP)
        self._looked = now
        stat = self._read("stat").rpartition(")")[2].split()  # the fields after the program's name
        io = self._read("io").split()
        faults = int(stat[7]) + int(stat[9]) if stat else 0  # minflt and majflt
        read = int(io[1]) + int(io[9]) if io[9:] else 0  # rchar and read_bytes
        self._used = (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK") if stat else 0.0  # utime and stime
        waited_before, self._waited = self._waited, self._seconds_kept_waiting()
        if stat[:1] in (["T"], ["t"]):
            self.stopped += passed
            self.moved()
            return
        self.stopped = 0.0
        if (
            faults - self._faults > IDLE_PAGE_FAULTS
            or read - self._bytes > IDLE_BYTES_READ
            or self._children_worked(now)
        ):
            self._faults, self._bytes = faults, read
            self.moved()
        else:
            self.seconds = max(0.0, self.seconds + passed - (self._waited - waited_before))

    def _children_worked(self, now: float) -> bool:
        """Returns whether the children used the processor. Idle ones do not count, as Inductor keeps a pool."""
        if self.seconds < CHILDREN_INTERVAL or now - self._looked_at_children < CHILDREN_INTERVAL:
            return False
        import psutil

        used = 0.0
        with suppress(psutil.Error):
            for child in psutil.Process(self._pid).children(recursive=True):
                with suppress(psutil.Error):  # the child has just ended
                    used += sum(child.cpu_times()[:4])
        before, self._used_by_children = self._used_by_children, used
        self._looked_at_children = now
        return abs(used - before) > COMPUTING_SHARE * CHILDREN_INTERVAL

    def _seconds_kept_waiting(self) -> float:
        """Returns how long the worker's main thread has waited for a free core."""
        fields = self._read("schedstat").split()
        return int(fields[1]) / 1e9 if fields else 0.0

    def _read(self, name: str) -> str:
        """Reads a file that only Linux has. Elsewhere, messages and children are the only signs of life."""
        return read_or_empty(Path(f"/proc/{self._pid}/{name}"))
