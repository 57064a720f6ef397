"""The parent's handle on one worker process: it starts it, sends it requests under a timeout, and cleans up."""

import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from runner.core.process.capture import Capture, unlink_while_open
from runner.core.process.command import python_command
from runner.core.process.cpu import thread_settings
from runner.core.process.protocol import MARK, Ending, Reply
from runner.core.process.signals import SHOW_STACK
from runner.core.process.watchdog import STACK_GRACE, Patience, Watchdog
from runner.core.reasons.trouble import Trouble

POLL = 0.05
# A killed worker is waited for this many seconds. A health check has a deadline to keep, and waits less.
EXIT_WAIT = 10.0
HEALTH_EXIT_WAIT = 1.0
# A process brings these signals on itself. Any other comes from outside.
CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP")
# Every process that a worker starts inherits this variable, by which it is found and killed with the worker.
FAMILY_VARIABLE = "RUNNER_WORKER"
# torch reads this as it loads. Without it, the warning of a fallback to the CPU does not name the op.
DEFAULTS = {"PYTORCH_DEBUG_XPU_FALLBACK": "1"}
NO_FOLDER = "there is no writable temporary folder; set TMPDIR to one"


class Worker:
    def __init__(self, env: Mapping[str, str | None], stopped: Callable[[], object] = lambda: False) -> None:
        """Starts the process. `env` changes the environment, where None removes a variable. `stopped` ends a call."""
        self._stopped = stopped
        self._start_error = ""
        self._patience: Patience | None = None
        self._killed = False
        self.alive = False
        try:
            self._folder = Path(tempfile.mkdtemp(prefix="runner-"))
        except OSError:
            self._start_error = NO_FOLDER
            return
        try:
            self._start(env)
        except OSError as error:
            self._start_error = error.strerror or str(error)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, env: Mapping[str, str | None]) -> None:
        self._stdout, self._stderr = Capture(self._folder / "stdout"), Capture(self._folder / "stderr")
        unlink_while_open(self._stderr.path)  # the worker does the same for its standard output
        self._start_time = time.time()
        merged = {**DEFAULTS, **thread_settings(), **os.environ, **env, FAMILY_VARIABLE: str(self._folder)}
        merged["PYTHONIOENCODING"] = "utf-8:backslashreplace"
        self._process = subprocess.Popen(
            python_command("from runner.worker.main import main; main()", os.getpid(), self._stdout.path, flags=["-u"]),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr.file,
            env={name: value for name, value in merged.items() if value is not None},
            cwd=None if _has_working_folder() else self._folder,  # torch cannot be imported without one
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        # Not a SimpleQueue: in Python 3.10 and 3.11 its `get` waits for ever if a signal takes it past its timeout.
        self._messages: queue.Queue[dict[str, Any]] = queue.Queue()
        self._listener = threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True)
        self._listener.start()
        self.alive = True

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, request: dict[str, Any], timeout: float, progress: Callable[[str], None] | None = None) -> Reply:
        """Sends a request and waits for the answer. If none comes, the reply says how the worker ended.

        A health check adds `patience` to the request, with the fields of `Patience`.
        """
        if self._start_error:
            return Reply(message=f"no worker could be started: {self._start_error}", trouble=Trouble.SETUP)
        self._patience = Patience(**request["patience"]) if "patience" in request else None
        started = time.monotonic()
        reply = Reply()
        assert self._process.stdin
        with suppress(OSError):  # the worker has died already, which the wait below reports
            self._process.stdin.write(json.dumps(request | {"timeout": timeout}).encode() + b"\n")
            self._process.stdin.flush()
        must_end = self._collect(reply, timeout, progress)
        reply.seconds = time.monotonic() - started
        if reply.failure and reply.ending is Ending.DIED:
            reply.message = f"{reply.failure['message']}\nthe search for its cause ended early: {reply.message}"
            reply.values |= reply.failure["values"]
            reply.ending, reply.trouble = Ending.FAILED, ""
        elif reply.doing and reply.ending is Ending.DIED:
            reply.message += f"\nit was running {reply.doing}"
        if must_end:
            self._kill()
        reply.stdout, reply.stderr = self._stdout.take(), self._stderr.take()
        if must_end:
            self.close()
        return reply

    def close(self) -> None:
        if self.alive:
            self.alive = False
            self._kill()
            self._kill_descendants()
            for stream in (self._process.stdin, self._stdout, self._stderr):
                with suppress(OSError):
                    stream.close()  # type: ignore[union-attr]
            shutil.rmtree(self._folder, ignore_errors=True)

    def _listen(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                with suppress(ValueError):
                    self._messages.put(json.loads(line.partition(MARK)[2]))

    def _collect(self, reply: Reply, timeout: float, progress: Callable[[str], None] | None) -> bool:
        """Fills in the reply from the worker's messages. Returns whether the worker cannot be used again."""
        exited = False
        watchdog = Watchdog(self._process.pid, timeout, self._patience)
        while True:
            try:
                message = self._messages.get(timeout=POLL)
            except queue.Empty:
                if exited:  # the worker's last messages have now had time to arrive
                    reply.message, reply.trouble = _describe_exit(self._process.returncode, reply.begun)
                    return True
                message = {}
                exited = self._process.poll() is not None
            reply.values |= message.get("values", {})
            reply.failure = message.get("failure", reply.failure)
            reply.doing = message.get("doing", reply.doing)
            reply.begun |= "begun" in message
            if message:
                watchdog.hear(message)
            if "warning" in message:
                reply.warnings.append(message["warning"])
            if "progress" in message and progress:
                progress(message["progress"])
            if "ending" in message and not watchdog.overdue:
                reply.ending = Ending(message["ending"])
                reply.message, reply.details = message.get("message", ""), message.get("details", "")
                reply.applicable, reply.devices = message.get("applicable", True), message.get("devices", [])
                reply.trouble = message.get("trouble", "")
                return bool(message.get("spent"))
            if self._stopped():
                reply.message, reply.trouble = "interrupted before it finished", Trouble.INTERRUPTED
                return True
            if watchdog.gives_up(reply):
                if reply.trouble == Trouble.HANG and SHOW_STACK:
                    self._process.send_signal(SHOW_STACK)
                    time.sleep(STACK_GRACE)
                return True
            self._stdout.absorb()
            self._stderr.absorb()

    def _kill(self) -> None:
        if self._killed:
            return
        self._killed = True
        with suppress(OSError):
            if sys.platform != "win32":
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        # A process that is stuck in a driver cannot die, and must not hold the run.
        given_up = time.monotonic() + (HEALTH_EXIT_WAIT if self._patience else EXIT_WAIT)
        self._listener.join(2 * POLL)  # this thread ends as soon as the worker does, while `wait` backs off
        while self._process.returncode is None and time.monotonic() < given_up:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(4 * POLL)
            if self._stopped():
                return

    def _kill_descendants(self) -> None:
        """Kills the descendants that left the worker's process group."""
        import psutil

        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                # Reading the environment of a worker that cannot die may block for as long as it does.
                recent = process.pid != self._process.pid and process.create_time() > self._start_time - 5
                if recent and process.environ().get(FAMILY_VARIABLE) == str(self._folder):
                    process.kill()


def _has_working_folder() -> bool:
    with suppress(FileNotFoundError):
        return bool(Path.cwd())
    return False


def _describe_exit(code: int, begun: bool) -> tuple[str, Trouble]:
    if code >= 0:
        return f"the worker exited with code {code} without giving a result", Trouble.ERROR
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    message = f"the worker was killed by {name}"
    if name in CRASHES:
        return message, Trouble.CRASH if begun else Trouble.SETUP
    if name == "SIGKILL":
        message += ", perhaps for want of host memory"
    return message, Trouble.KILLED
