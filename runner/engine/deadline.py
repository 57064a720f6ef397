"""A bound on a whole run: when to stop in order, and how to end if the run itself is stuck."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

POLL = 0.02
RESERVE, RESERVE_SHARE = 2.0, 0.2  # the last seconds are for ending the workers and writing the reports


class Deadline:
    def __init__(self, seconds: float, began: float) -> None:
        self.seconds, self.began = seconds, began
        self.salvage: Callable[[], object] = bool  # saves what is known, should the run be stuck when the time is up

    @property
    def reserve(self) -> float:
        return min(RESERVE, RESERVE_SHARE * self.seconds)

    @property
    def left(self) -> float:
        return self.began + self.seconds - time.monotonic()

    @property
    def near(self) -> bool:
        """Whether it is time to stop."""
        return self.left < self.reserve

    def __str__(self) -> str:
        return f"the deadline of {self.seconds:g} s"


@contextmanager
def backstop(
    deadline: Deadline, last_words: Callable[[], int], signalled: Callable[[], object] = bool
) -> Iterator[None]:
    """End the process if it is still in here at the deadline, or long after a signal. `last_words` gives the exit code.

    A read from a dead file server, or from a dead driver, cannot be broken off. The workers die with this process.
    """

    def watch() -> None:
        unsignalled = time.monotonic()
        while not done.wait(POLL):
            if not signalled():
                unsignalled = time.monotonic()
            if deadline.left < deadline.reserve / 2 or time.monotonic() - unsignalled > RESERVE:
                os._exit(last_words())

    done = threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def briefly(work: Callable[[], object], seconds: float) -> None:
    """Runs work that may block or fail, and returns after at most `seconds`, whatever became of it."""

    def quietly() -> None:
        with suppress(Exception):  # the caller is about to exit, and has no way left to report it
            work()

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    thread.join(seconds)
