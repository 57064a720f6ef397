"""One health check, from taking the lock to its results. Whatever goes wrong on the way is a result too."""

import os
import socket
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING

from runner.core.documents.problems import SuiteError
from runner.core.process.collector import uncollected
from runner.core.reasons.trouble import Trouble
from runner.core.results import CaseResult, Host, Outcome, Results
from runner.core.results.listener import Listener
from runner.core.secrets.redaction import Redactor
from runner.engine.checkpoint import RunClock, unfinished
from runner.engine.deadline import Deadline
from runner.engine.health.lock import Locked, alone
from runner.engine.interrupts import Stop
from runner.engine.world import World
from runner.machine.nvidia import users
from runner.report.destinations import Destinations
from runner.report.outputs import DestinationError

if TYPE_CHECKING:
    from runner.suite.plan import Request

SHARED_BYTES = 2**28  # of each device under `--busy share`
# A worker hangs if it shows no sign of life for this share of the deadline, and for more than half a minute in any
# case. That is as long as the default deadline allows, as the hang must still be seen again in a new process.
PATIENCE_SHARE, LEAST_PATIENCE = 0.5, 31.0
SPARE_FOLDER = "/dev/shm"  # writable also in a container whose root is not


class HealthRun:
    def __init__(self, deadline: Deadline, stop: Stop) -> None:
        self.deadline, self._stop = deadline, stop
        self.destinations = Destinations({})
        self.redact = Redactor()
        self._started = RunClock().started
        self._own: list[CaseResult] = []  # our own troubles
        self._so_far: Callable[[], list[CaseResult]] = list
        self._finished: Results | None = None

    def note(self, name: str, trouble: Trouble, message: str, details: str = "") -> None:
        case = CaseResult(name, "runner", name, Outcome.ERROR, message=message, details=details, trouble=trouble.value)
        if all(other.name != name for other in self._own):
            self._own.append(self.redact(case))

    def results(self) -> Results:
        """Returns all that is known now. Another thread may call this."""
        seconds = time.monotonic() - self.deadline.began
        known = self._finished or Results(tuple(self._so_far()), (Host(socket.gethostname()),))
        return replace(known, cases=(*known.cases, *self._own), started=self._started, seconds=seconds)

    def claim(self, destinations: Destinations, inputs: tuple[str, ...]) -> None:
        """Claims the reports. One that cannot be written is left out, so that a fault can still be found."""
        outputs = {}
        for name, output in destinations.outputs.items():
            try:
                output.claim(destinations.overwrite, inputs)
                outputs[name] = output
            except DestinationError as error:
                self.note("report", Trouble.USAGE, str(error))
        self.destinations = replace(destinations, outputs=outputs)

    def run(self, request: Callable[[], "Request"], share: bool, lock: str | None) -> None:
        """Takes the lock and runs the suite. `request` is called late, as its imports are slow and may be broken."""
        with ExitStack() as stack:
            try:
                stack.enter_context(alone(lock, lambda: self._stop() or self.deadline.left < self.deadline.seconds / 2))
            except Locked:
                return self.note("lock", Trouble.BUSY, "another health check is running")
            except OSError as error:
                return self.note("lock", Trouble.USAGE, f"cannot lock: {error.strerror}: {lock}")
            try:
                self._check(request, stack.enter_context(ThreadPoolExecutor(1)).submit(users).result, share)
            except SuiteError as error:
                first = error.problems[0]
                short = replace(first, source=replace(first.source, name=PurePath(first.source.name).name))
                self.note("suite", Trouble.USAGE, str(short).partition("\n")[0], str(error))

    def _check(self, request: Callable[[], "Request"], holders: Callable[[], dict[str, str]], share: bool) -> None:
        with suppress(Exception):  # the last write reports it
            self.destinations.write_so_far(unfinished(self.results(), World()))
        _find_a_temporary_folder()
        with uncollected():
            from runner.engine.health.pool import Terms
            from runner.engine.health.supervisor import HealthSupervisor
            from runner.suite.planner import make_plan

        plan = make_plan(request())
        patience = max(LEAST_PATIENCE, PATIENCE_SHARE * self.deadline.seconds)
        terms = Terms(patience, holders, SHARED_BYTES if share else None)
        supervisor = HealthSupervisor(plan, Listener(), self._stop, terms)
        self.redact = plan.redact
        self._so_far = supervisor.so_far
        self._finished = supervisor.run()


def _find_a_temporary_folder() -> None:
    try:
        tempfile.gettempdir()
    except OSError:
        os.environ["TMPDIR"] = SPARE_FOLDER
