"""The life of a run's reports: red from the start, saved again as cases finish, and final at the end.

A run calls `begin`, does its work inside `Checkpoint.active`, and calls `end`. Until `end`, the reports on disk hold
the error `unfinished`, so a run that is killed leaves a red report of the cases that it had finished.
"""

import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timezone

from runner.core.documents.problems import SuiteError
from runner.core.results import UNFINISHED, CaseResult, Diagnosis, ExitCode, Host, Outcome, Results
from runner.core.results.listener import Forwarder, Listener
from runner.engine.interrupts import Stop
from runner.engine.world import World
from runner.report.destinations import Destinations
from runner.report.outputs import DestinationError

# Each save writes every case again, so after this many saves a run saves only as often as it can afford.
FREE_SAVES = 16
# While cases keep finishing, saving may take this share of the run's time.
TIME_SHARE = 0.02
# If no case has finished for this many times the duration of a save, the run is waiting anyway, and saves.
IDLE_FACTOR = 5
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


class RunClock:
    """When a run started, and how long it has taken so far."""

    def __init__(self) -> None:
        self.started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began


class Checkpoint:
    """Decides when to save the results so far."""

    def __init__(self, count: Callable[[], int], save: Callable[[], None]) -> None:
        """`count` says how many cases have finished."""
        self._count, self._save = count, save
        self._seen = self._saved = self._saves = 0
        self._started = self._changed = time.monotonic()
        self._spent = self._cost = 0.0
        self._lock = threading.Lock()

    @contextmanager
    def active(self, stop: Stop) -> Iterator[None]:
        """Calls `tick` whenever the run polls `stop` within it."""
        stop.watchers.append(self.tick)
        try:
            yield
        finally:
            stop.watchers.remove(self.tick)

    def tick(self) -> None:
        """Saves if there are new cases and time for it. It is called after each case, and often during one."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            now, count = time.monotonic(), self._count()
            if count != self._seen:
                self._seen, self._changed = count, now
            cost = self._cost * count / max(1, self._saved)
            affordable = self._saves < FREE_SAVES or self._spent + cost < TIME_SHARE * (now - self._started)
            if count != self._saved and (affordable or now - self._changed > IDLE_FACTOR * cost):
                with suppress(DestinationError):  # the last write reports it, if the trouble lasts
                    self._save()
                self._cost = time.monotonic() - now
                self._saved, self._saves, self._spent = count, self._saves + 1, self._spent + self._cost
        finally:
            self._lock.release()


class Recorder(Forwarder):
    """Collects this process's cases for a checkpoint, and passes everything on."""

    def __init__(self, audience: Listener, world: World, strict: bool, save: Callable[[Results], None]) -> None:
        super().__init__(audience)
        self.world, self._strict = world, strict
        self._cases: list[CaseResult] = []
        self._clock = RunClock()
        self.checkpoint = Checkpoint(self._cases.__len__, lambda: save(self.so_far()))

    def so_far(self) -> Results:
        hosts = (self.world.host(Host(socket.gethostname())),)
        results = Results(tuple(self._cases), hosts, self._clock.started, self._clock.seconds, self._strict)
        return unfinished(results, self.world)

    def finished(self, result: CaseResult) -> None:
        self._cases.append(result)
        self.checkpoint.tick()
        super().finished(result)

    def amended(self, position: int, result: CaseResult) -> None:
        self._cases[position] = result
        super().amended(position, result)


def begin(destinations: Destinations, inputs: Iterable[str], results: Results) -> None:
    """Puts this run's red report in the place of the last run's."""
    destinations.reserve()
    destinations.claim(inputs)
    try:
        destinations.write_so_far(results)
    except DestinationError:
        destinations.discard()
        raise


def end(
    destinations: Destinations, results: Results, refusal: SuiteError | None, listener: Listener, stop: Stop
) -> Results:
    """Writes the final reports, and returns the results as reported. Raises `refusal` if that decided the run."""
    results = destinations.write(results, stop)
    if refusal and results.stopped is ExitCode.BAD_INPUT:
        raise refusal
    listener.ended(results)
    return results


def unfinished(results: Results, world: World) -> Results:
    return replace(results, cases=(*results.cases, world.stamp(STILL_RUNNING)), stopped=None)
