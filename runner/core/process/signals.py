"""The signals that ask a run to stop."""

import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

# A dropped ssh session, and the warnings that a scheduler gives before its time limit. Windows has none of them.
WARNINGS = tuple(getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name))
STOPPING = (signal.SIGINT, signal.SIGTERM, *WARNINGS)
SHOW_STACK = getattr(signal, "SIGURG", None)  # asks a stuck worker where it is; a process ignores it by default


@contextmanager
def held_back() -> Iterator[None]:
    """Within it these signals wait, until `let_through` is called by what can answer them."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def from_a_handler(error: BaseException) -> bool:
    """Whether a signal's handler raised it, in the middle of code that has nothing to do with it."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def let_through() -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
