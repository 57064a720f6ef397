"""One health check at a time. The kernel holds the lock, and drops it when the process ends in any way."""

import errno
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# A name in Linux's abstract namespace, which nothing listens on. It needs no file, so every user and folder will do.
NAME = "\0accelerator-runner-health"
POLL = 0.1


class Locked(Exception):
    pass


@contextmanager
def alone(path: str | None, give_up: Callable[[], object]) -> Iterator[None]:
    """Wait for the node's lock, or for that of the file at `path`. Raises Locked once `give_up()` holds, or OSError."""
    if not path and sys.platform != "linux":
        path = str(Path(tempfile.gettempdir(), "runner-health.lock"))
    with ExitStack() as stack:
        take = _of_file(path, stack) if path else _of_name(stack)
        while True:
            try:
                take()
                break
            except OSError as error:
                if error.errno not in (errno.EADDRINUSE, errno.EWOULDBLOCK, errno.EACCES):
                    raise
            if give_up():
                raise Locked
            time.sleep(POLL)
        yield


def _of_name(stack: ExitStack) -> Callable[[], None]:
    holder = stack.enter_context(socket.socket(socket.AF_UNIX))
    return lambda: holder.bind(NAME)


def _of_file(path: str, stack: ExitStack) -> Callable[[], None]:
    """Returns a function that locks the file. It is only read, so any user's will do; removing it would race."""
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        Path(path).chmod(0o644)
    file = stack.enter_context(Path(path).open("rb"))  # noqa: SIM115  # the stack closes it
    if sys.platform == "win32":
        import msvcrt

        return lambda: msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    import fcntl

    return lambda: fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
