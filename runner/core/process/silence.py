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

INTERVAL = 0.1
CHILDREN_INTERVAL = 1.0  # listing a process's children is slow
LONGEST_GAP = 0.5  # between two looks; more means that this process was held up too
FEW_FAULTS = 16  # page faults that the worker's own pulse may cause
FEW_BYTES = 4096
AT_WORK = 0.1  # the share of a core from which a process counts as computing


class SilenceTimer:
    def __init__(self, pid: int) -> None:
        self.seconds = 0.0  # for which it could have run, and showed no sign of life
        self.stopped = 0.0  # seconds since a signal or a debugger stopped it
        self._pid = pid
        self._looked = self._looked_at_children = time.monotonic()
        self._faults = self._bytes = 0
        self._used = self._used_before = self._used_by_children = 0.0  # seconds of processor time
        self._waited = self._queueing()

    @property
    def computing(self) -> bool:
        """Whether the worker has been using the processor since its last sign of life."""
        return self._used - self._used_before > AT_WORK * self.seconds

    def moved(self) -> None:
        self.seconds, self._used_before = 0.0, self._used

    def look(self) -> None:
        now = time.monotonic()
        if now - self._looked < INTERVAL:
            return
        passed, self._looked = min(now - self._looked, LONGEST_GAP), now
        stat, io = self._read("stat").rpartition(")")[2].split(), self._read("io").split()
        faults, read = (int(stat[7]) + int(stat[9]) if stat else 0), (int(io[1]) + int(io[9]) if io[9:] else 0)
        self._used = (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK") if stat else 0.0
        waited_before, self._waited = self._waited, self._queueing()
        if stat[:1] in (["T"], ["t"]):
            self.stopped += passed
            self.moved()
            return
        self.stopped = 0.0
        if faults - self._faults > FEW_FAULTS or read - self._bytes > FEW_BYTES or self._children_worked(now):
            self._faults, self._bytes = faults, read
            self.moved()
        else:
            self.seconds = max(0.0, self.seconds + passed - (self._waited - waited_before))

    def _children_worked(self, now: float) -> bool:
        """Idle children do not count, as Inductor keeps a pool of them for as long as the worker lives."""
        if self.seconds < CHILDREN_INTERVAL or now - self._looked_at_children < CHILDREN_INTERVAL:
            return False
        import psutil

        used = 0.0
        with suppress(psutil.Error):
            for child in psutil.Process(self._pid).children(recursive=True):
                with suppress(psutil.Error):  # it has just ended
                    used += sum(child.cpu_times()[:4])
        before, self._used_by_children, self._looked_at_children = self._used_by_children, used, now
        return abs(used - before) > AT_WORK * CHILDREN_INTERVAL

    def _queueing(self) -> float:
        """The seconds for which its main thread has waited for a processor."""
        fields = self._read("schedstat").split()
        return int(fields[1]) / 1e9 if fields else 0.0

    def _read(self, name: str) -> str:
        """Only Linux has these files. Elsewhere its messages and its children are the only signs of life."""
        return read_or_empty(Path(f"/proc/{self._pid}/{name}"))
