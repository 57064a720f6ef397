"""Measures how much of the processor a worker really gets, in a container or beside other work."""

import math
import os
from contextlib import suppress
from pathlib import Path

from runner.core.process.cgroups import control_groups, read_or_empty

# For each version of cgroups, these files hold a CPU quota and its period.
QUOTA_FILES = {2: ("cpu.max",), 1: ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
# A worker that was free to run for less than this share of its timeout gets another round, up to MAX_ROUNDS in all.
FAIR_SHARE = 0.8
MAX_ROUNDS = 10


class Allowance:
    """A worker's timeout, which starts again if a busy host has kept the worker waiting for a core.

    It goes by whole rounds because the worker prints its stack at the end of each.
    """

    def __init__(self, pid: int, timeout: float) -> None:
        self._pid, self._timeout, self._rounds = pid, timeout, 1
        self._before: dict[str, float] | None = None

    def is_spent(self, elapsed: float) -> bool:
        """Returns whether the time is up. Most requests end before the first call, so no thread is read until then."""
        if self._before is None:
            self._before = seconds_kept_waiting(self._pid)
        if elapsed <= self._rounds * self._timeout:
            return False
        waits = seconds_kept_waiting(self._pid)
        waited = max((seconds - self._before.get(thread, 0) for thread, seconds in waits.items()), default=0)
        if self._rounds == MAX_ROUNDS or elapsed - waited > FAIR_SHARE * self._timeout:
            return True
        self._rounds += 1
        return False

    def __str__(self) -> str:
        if self._rounds == 1:
            return f"{self._timeout:g} s"
        return f"{self._timeout:g} s ({self._rounds * self._timeout:g} s in all, as the host is busy)"


def thread_settings(root: Path = Path("/")) -> dict[str, str]:
    """Returns defaults for a worker's environment, which OpenMP reads as torch loads.

    Idle threads would otherwise spin, and take the processor from the very thread that they wait for. And torch starts
    one for each core of the machine, however few of those a container may use.
    """
    settings = {"OMP_WAIT_POLICY": "PASSIVE"}
    cores = _quota(root)
    if cores < math.inf and cores < len(os.sched_getaffinity(0)):
        settings["OMP_NUM_THREADS"] = str(math.ceil(cores))
    return settings


def seconds_kept_waiting(pid: int) -> dict[str, float]:
    """Returns how long each thread of a process has been ready to run while no core was free. Only Linux says."""
    waits = {}
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):  # the thread has ended
                waits[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return waits


def _quota(root: Path) -> float:
    """Returns the number of cores that the tightest control group around this process allows."""
    cores = math.inf
    for version, folder in control_groups("cpu", root):
        numbers = " ".join(read_or_empty(folder / name) for name in QUOTA_FILES[version]).split()
        if len(numbers) == 2 and numbers[0].isdigit():  # a group without a quota says `max` or -1
            cores = min(cores, int(numbers[0]) / int(numbers[1]))
    return cores
