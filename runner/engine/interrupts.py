"""Ctrl-C, SIGTERM and their kin, turned into a flag so that the run can end in order and write what it knows."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from runner.core.process.signals import STOPPING, WARNINGS, let_through
from runner.core.reasons.trouble import Trouble
from runner.core.results import ExitCode
from runner.engine.deadline import Deadline


@dataclass
class Stop:
    """Everything that waits asks this many times a second, so `watchers` run for as long as the run is not stuck."""

    code: ExitCode | None = None
    watchers: list[Callable[[], None]] = field(default_factory=list)
    deadline: Deadline | None = None

    def __call__(self) -> bool:
        for watch in self.watchers:
            watch()
        return self.code is not None or bool(self.deadline and self.deadline.near)

    @property
    def reason(self) -> tuple[str, Trouble]:
        """Why it holds."""
        return ("interrupted", Trouble.INTERRUPTED) if self.code else (f"{self.deadline} came first", Trouble.DEADLINE)


@contextmanager
def catching_interrupts() -> Iterator[Stop]:
    stop = Stop()

    def note(number: int, _: object) -> None:
        stop.code = stop.code or (ExitCode.INTERRUPTED if number == signal.SIGINT else ExitCode.TERMINATED)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        # A warning is left alone where it would not end the process: under nohup, or if the caller has a use for it.
        ours = (number for number in STOPPING if number not in WARNINGS or signal.getsignal(number) is signal.SIG_DFL)
        previous = {number: signal.signal(number, note) for number in ours}
        let_through()
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
