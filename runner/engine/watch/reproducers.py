"""Makes reproducers from saved calls, one at a time, for `runner watch` and for `runner run`.

Each is made by a new process with the Python, folder and environment of the one that met the fault. Shrinking tries
shapes on which a kernel may crash, and that must not happen inside a job or a worker.
"""

import json
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from runner.core.reasons.blame import Blame
from runner.core.secrets.redaction import Redactor
from runner.core.watching import DECLINED, PROCESS, SESSION, cipher, in_any_python
from runner.engine.children import dying_with_parent
from runner.engine.watch.findings import Fault
from runner.report.outputs import why, write_new

FOLDER = "runner-results"
# One command makes this many reproducers at most.
MAX_REPRODUCERS = 4
# The process that makes a reproducer is killed after this many seconds. Its best script so far is kept.
TIMEOUT = 300

Alike = list[Fault]  # One script serves all these faults. It is made from the first.


@dataclass(frozen=True)
class _Running:
    faults: Alike
    process: subprocess.Popen[bytes]
    deadline: float
    output: IO[bytes]

    @property
    def over(self) -> bool:
        return self.process.poll() is not None or time.monotonic() > self.deadline


class Reproducers:
    """A queue of faults. `add` each, and call `tick` while it is `busy`. Each fault then has its `reproducer`."""

    def __init__(self, key: str) -> None:
        """`key` decrypts the environment that was saved beside each call."""
        self._key = key
        self.redact = Redactor()
        self.troubles: dict[str, str] = {}  # For each reproducer that could not be made, this says why.
        self._alike: dict[tuple[str, ...], Alike] = {}
        self._waiting: list[Alike] = []
        self._postponed: list[Alike] = []
        self._running: _Running | None = None
        self._last_output = ""

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting or self._postponed)

    def add(self, fault: Fault) -> bool:
        """Queues a fault, and returns whether a script will be made from its saved call.

        None is if an earlier fault has the same op, dtype and blame, and the same type of device.
        """
        where = f"{fault.rank} {fault.device}" if fault.blame == Blame.DEVICE else fault.device.partition(":")[0]
        key = fault.op, fault.dtype, fault.blame, where
        if key in self._alike:
            fault.reproducer = self._alike[key][0].reproducer
            self._alike[key].append(fault)
        elif len(self._alike) >= MAX_REPRODUCERS:
            fault.why_no_reproducer = f"one command makes {MAX_REPRODUCERS} at most; rerun this case alone"
        elif fault.saved_call:
            self._alike[key] = [fault]
            self._waiting.append(self._alike[key])
            return True
        return False

    def tick(self, job_ended: bool) -> str:
        """Moves the queue on without waiting. Returns the path of a reproducer that has just been written, or "".

        A job may hold the device or all its memory, so a try that fails beside the job is repeated after it.
        """
        written = ""
        if self._running and self._running.over:
            faults = self._running.faults
            self.stop()
            written = self._keep(faults, last_try=job_ended)
        if job_ended:
            self._waiting += self._postponed
            self._postponed = []
        if not self._running and self._waiting:
            self._start(self._waiting.pop(0))
        return written

    def stop(self) -> None:
        """Kills the process that is making a reproducer, if there is one."""
        if self._running:
            self._running.process.kill()
            self._running.process.wait()
            with self._running.output as output:
                output.seek(0)
                self._last_output = output.read().decode(errors="replace").strip()
            self._running = None

    def _start(self, faults: Alike) -> None:
        saved_call = Path(faults[0].saved_call)
        try:
            encrypted = saved_call.with_suffix(PROCESS)
            original = json.loads(cipher(encrypted.read_bytes(), self._key, encrypted))
            env = {name: value for name, value in original["env"].items() if name != SESSION}
            # The script quotes some variables. Only this process knows the secrets of the command line and the suite.
            secret = [name for name, value in env.items() if self.redact.finds(value)]
            arguments = [str(saved_call), str(faults[0].error), *secret]
            output = tempfile.TemporaryFile()  # noqa: SIM115  # It has no name, so a kill leaves nothing behind.
            process = subprocess.Popen(
                in_any_python(original["python"], "worker.verify.explain.reproducer", *arguments),
                env=env,
                cwd=original["folder"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for this process to handle.
                preexec_fn=dying_with_parent(),
            )
            self._running = _Running(faults, process, time.monotonic() + TIMEOUT, output)
        except (OSError, ValueError) as error:
            self._note_trouble(faults, str(error))

    def _keep(self, faults: Alike, last_try: bool) -> str:
        """Copies the best script to the results, even if the process crashed after writing it. Returns its path."""
        saved_call = Path(faults[0].saved_call)
        try:
            script = saved_call.with_suffix(".py").read_text(encoding="utf-8")
        except OSError:
            if (declined := saved_call.with_suffix(DECLINED)).exists():
                for fault in faults:
                    fault.why_no_reproducer = declined.read_text(encoding="utf-8")
            elif last_try:
                self._note_trouble(faults, self._last_output or "it crashed")
            else:
                self._postponed.append(faults)
            return ""
        stem = re.sub(r"\W+", "", faults[0].op.removeprefix("aten.")).strip("_")
        try:
            path = write_new(f"{FOLDER}/repro-{stem}.py", script.encode())
        except OSError as error:
            self._note_trouble(faults, f"cannot write in {FOLDER}: {why(error)}")
            return ""
        for fault in faults:
            fault.reproducer = path
        return path

    def _note_trouble(self, faults: Alike, text: str) -> None:
        self.troubles[f"making a reproducer for {faults[0].op}"] = text
        for fault in faults:
            fault.why_no_reproducer = text.splitlines()[-1]


def trouble_warnings(troubles: dict[str, str]) -> tuple[str, ...]:
    """Returns a warning for each thing that runner itself failed at, with the last line of its error."""
    return tuple(
        f"runner failed at {doing}, and left that out: {text.splitlines()[-1]}" for doing, text in troubles.items()
    )
