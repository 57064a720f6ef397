"""The job's own process. It has the terminal, the standard streams and its signals, as if it had started alone."""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from runner.core.process.signals import STOPPING, held_back, let_through
from runner.engine.children import dying_with_parent

RELAYED = (*STOPPING, *(getattr(signal, name) for name in ("SIGQUIT", "SIGALRM") if hasattr(signal, name)))
ECHO = 0.1  # seconds within which a signal that was sent to the whole group has reached the witness too
GRACE = 3  # seconds between SIGTERM and SIGKILL
WITNESS = """
import os, signal, sys
numbers = list(map(int, sys.argv[1:]))
for number in numbers:
    signal.signal(number, lambda number, _: os.write(1, bytes([number])))
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
os.read(0, 1)
"""


class Job:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], folder: str | None) -> None:
        """Raises OSError if it cannot be started."""
        self.process = subprocess.Popen(
            command,
            env=env,
            cwd=folder,
            close_fds=False,  # those that we were given are the job's
            # SIGKILL cannot be passed on, and whoever sends it to us means the job.
            preexec_fn=dying_with_parent(),
        )

    def end(self) -> None:
        """With all that it has started, also where a launcher has given those a session of their own."""
        import psutil

        family = []
        with suppress(psutil.Error):
            family = [first := psutil.Process(self.process.pid), *first.children(recursive=True)]
        for stop in (psutil.Process.terminate, psutil.Process.kill):
            for member in family:
                with suppress(psutil.Error):
                    stop(member)
            deadline = time.monotonic() + GRACE
            while (family := [member for member in family if _alive(member)]) and time.monotonic() < deadline:
                time.sleep(0.02)


class Relay:
    """Passes on the signals that were sent to this process alone.

    A terminal or a scheduler signals a whole group, and a job that got a second SIGINT from us would drop its cleanup.
    So an idle process in the same group bears witness: what it has heard, the job has too.
    """

    def __init__(self, witness: subprocess.Popen[bytes] | None) -> None:
        self._witness = witness
        self._waiting: list[tuple[int, float]] = []
        self._heard: dict[int, float] = {}
        self.received: list[int] = []

    def note(self, number: int, _: object) -> None:
        self._waiting.append((number, time.monotonic()))
        self.received.append(number)

    def pass_on(self, job: Job) -> None:
        pipe = self._witness and self._witness.stdout
        if pipe and select.select([pipe], [], [], 0)[0]:
            self._heard |= dict.fromkeys(os.read(pipe.fileno(), 256), time.monotonic())
        while self._waiting and time.monotonic() - self._waiting[0][1] > ECHO:
            number, when = self._waiting.pop(0)
            if self._witness and self._heard.get(number, -ECHO) < when - ECHO:
                job.process.send_signal(number)


@contextmanager
def relaying() -> Iterator[Relay]:
    """A signal that is ignored, as under nohup, stays so, and the job inherits that."""
    numbers = [number for number in RELAYED if signal.getsignal(number) is not signal.SIG_IGN]
    witness = None
    if sys.platform != "win32":  # there, a console signals all its processes
        command = [sys.executable, "-I", "-S", "-c", WITNESS, *map(str, map(int, numbers))]
        with held_back():  # it inherits that, so it misses none while it starts
            witness = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
    relay = Relay(witness)
    previous = {number: signal.signal(number, relay.note) for number in numbers}
    let_through()
    try:
        yield relay
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if witness:
            witness.kill()
            witness.communicate()


def _alive(process: "object") -> bool:
    import psutil

    with suppress(psutil.Error):
        return isinstance(process, psutil.Process) and process.status() != psutil.STATUS_ZOMBIE
    return False
