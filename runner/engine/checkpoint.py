"""Keeping a red report of the run so far on disk, which is what remains if the run is killed."""

import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone

from runner.core.results import UNFINISHED, CaseResult, Diagnosis, Host, Outcome, Results
from runner.core.results.listener import Listener
from runner.engine.world import World
from runner.report.destinations import Destinations
from runner.report.outputs import DestinationError

# Each save writes every case again, so a long run saves only as often as it can afford.
FREE_SAVES = 16
SHARE = 0.02  # of the run's time, while cases keep finishing
LULL = 5  # times a save's duration: so long after the last case, the run is waiting anyway
STILL_RUNNING = CaseResult(
    UNFINISHED,
    "runner",
    UNFINISHED,
    Outcome.ERROR,
    message="the run has not finished; this report holds the cases that have",
    diagnoses=(
        Diagnosis(
            UNFINISHED,
            "it is still going, or it was killed, as by a time limit, the out-of-memory killer or a reboot",
            "wait for it, or read the scheduler's log and `dmesg`",
        ),
    ),
)


class Checkpoint:
    def __init__(self, count: Callable[[], int], save: Callable[[], None]) -> None:
        """`count` says how many cases have finished."""
        self._count, self._save = count, save
        self._seen = self._saved = self._saves = 0
        self._started = self._changed = time.monotonic()
        self._spent = self._cost = 0.0
        self._lock = threading.Lock()

    def tick(self) -> None:
        """Save, if there is news and time for it. Called after each case, and many times a second during one."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            now, count = time.monotonic(), self._count()
            if count != self._seen:
                self._seen, self._changed = count, now
            cost = self._cost * count / max(1, self._saved)
            affordable = self._saves < FREE_SAVES or self._spent + cost < SHARE * (now - self._started)
            if count != self._saved and (affordable or now - self._changed > LULL * cost):
                with suppress(DestinationError):  # the last write reports it, if the trouble lasts
                    self._save()
                self._cost = time.monotonic() - now
                self._saved, self._saves, self._spent = count, self._saves + 1, self._spent + self._cost
        finally:
            self._lock.release()


class Recorder(Listener):
    """Collects this process's cases for a checkpoint, and passes everything on."""

    def __init__(self, audience: Listener, world: World, strict: bool, save: Callable[[Results], None]) -> None:
        self._audience, self._world, self._strict = audience, world, strict
        self._cases: list[CaseResult] = []
        self._started, self._clock = datetime.now(timezone.utc).isoformat(timespec="seconds"), time.monotonic()
        self.checkpoint = Checkpoint(self._cases.__len__, lambda: save(self.so_far()))

    def so_far(self) -> Results:
        hosts = (self._world.host(Host(socket.gethostname())),)
        results = Results(tuple(self._cases), hosts, self._started, time.monotonic() - self._clock, self._strict)
        return unfinished(results, self._world)

    def planned(self, cases: int) -> None:
        self._audience.planned(cases)

    def started(self, name: str) -> None:
        self._audience.started(name)

    def progress(self, name: str, text: str) -> None:
        self._audience.progress(name, text)

    def finished(self, result: CaseResult) -> None:
        self._cases.append(result)
        self.checkpoint.tick()
        self._audience.finished(result)


def begin(destinations: Destinations, inputs: Iterable[str], results: Results) -> None:
    """Put this run's red report in the place of the last run's."""
    destinations.reserve()
    destinations.claim(inputs)
    try:
        destinations.write_so_far(results)
    except DestinationError:
        destinations.discard()
        raise


def unfinished(results: Results, world: World) -> Results:
    return replace(results, cases=(*results.cases, world.stamp(STILL_RUNNING)), stopped=None)
