"""Writing to a stream whose reader may stall or go away, without the run waiting for it or failing with it."""

import errno
import io
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

POLL = 0.05
PATIENCE = 2.0  # seconds for a reader to catch up, once the run has been told to stop
READER_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)  # after `| head`, a terminal's hang-up or a dropped socket

Stopped = Callable[[], object]


class Outlet(io.TextIOBase):
    """A text stream that never blocks and never raises: a thread of its own hands the text to `send`."""

    def __init__(self, send: Callable[[str], object], like: TextIO | None = None) -> None:
        self._send, self._like = send, like
        self._texts: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._given_up = False
        self.error: OSError | None = None  # why text was lost, unless that is because the reader left

    @classmethod
    def of(cls, stream: Any) -> "Outlet":
        """Wraps `sys.stdout` or `sys.stderr`, which is None in a process that was started without it."""
        return stream if isinstance(stream, Outlet) else cls(_sender(stream), stream)

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self._like, "encoding", None) or "utf-8"

    def isatty(self) -> bool:
        return self._like is not None and self._like.isatty()

    def fileno(self) -> int:
        return self._like.fileno() if self._like else super().fileno()

    def write(self, text: str) -> int:
        with self._lock:
            if not self._given_up:
                self._texts.put(text)
                if self._thread is None:
                    self._thread = threading.Thread(target=self._deliver, daemon=True)
                    self._thread.start()
        return len(text)

    def drain(self, stopped: Stopped = bool) -> None:
        """Waits until the reader has everything or, once `stopped()` holds, only briefly."""
        with self._lock:
            thread, self._thread = self._thread, None
            if thread is None:
                return
            self._texts.put(None)
            deadline = time.monotonic() + PATIENCE
            while thread.is_alive():
                if not stopped():
                    deadline = time.monotonic() + PATIENCE
                elif time.monotonic() > deadline:
                    self._given_up = True
                    return
                thread.join(POLL)

    def _deliver(self) -> None:
        while (text := self._texts.get()) is not None:
            try:
                if not self._given_up:
                    self._send(text)
            except OSError as error:
                self._given_up = True
                self.error = None if error.errno in READER_GONE else error


def _sender(stream: TextIO | None) -> Callable[[str], object]:
    if stream is None:
        return len
    encoding = getattr(stream, "encoding", None) or "utf-8"
    if isinstance(stream, io.TextIOWrapper) and sys.platform != "win32":
        with suppress(OSError):
            # Past Python's buffer: a thread that is stuck in there holds a lock that the interpreter needs to exit.
            descriptor = stream.fileno()
            stream.flush()
            return lambda text: write_all(descriptor, text.encode(encoding, "backslashreplace"))

    def send(text: str) -> None:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()

    return send


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # some CI agents hand over a pipe that does not block
            time.sleep(POLL)


@contextmanager
def standard_outlets() -> Iterator[tuple[Outlet, Outlet]]:
    """Within it, `sys.stdout` and `sys.stderr` are outlets. The caller drains them."""
    # A standard descriptor that is closed would be given to the next file or pipe, which would then get the console.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    stdout, stderr = Outlet.of(sys.stdout), Outlet.of(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield stdout, stderr
