"""Having reproducers made, one at a time, each in a new process like the one that met the fault.

Shrinking tries shapes that a kernel may crash on, which must not happen inside the job.
"""

import json
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import IO

from runner.core.secrets.redaction import Redactor
from runner.core.watching import DECLINED, SESSION, cipher, in_any_python
from runner.engine.watch.findings import Fault
from runner.report.outputs import why, write_new

FOLDER = "runner-results"
MOST = 4
PATIENCE = 300  # seconds for one


class Reproducers:
    def __init__(self, key: str) -> None:
        """`key` decrypts what a process of the job has saved about itself."""
        self._key = key
        self.redact = Redactor()
        self._alike: dict[tuple[str, ...], list[Fault]] = {}  # the faults that one script serves
        self._waiting: list[list[Fault]] = []
        self._postponed: list[list[Fault]] = []
        self._running: tuple[list[Fault], subprocess.Popen[bytes], float, IO[bytes]] | None = None
        self._output = ""  # what the last process printed
        self.troubles: dict[str, str] = {}

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting or self._postponed)

    def add(self, fault: Fault) -> None:
        key = fault.op, fault.blame, f"{fault.rank} {fault.device}" * (fault.blame == "device")
        if key in self._alike:
            fault.reproducer = self._alike[key][0].reproducer
            self._alike[key].append(fault)
        elif fault.example and len(self._alike) < MOST:
            self._alike[key] = [fault]
            self._waiting.append(self._alike[key])

    def tick(self, job_ended: bool) -> str:
        """Returns the path of one that has just been written. One that fails beside the job, which may hold the
        device or its memory, is tried again after it."""
        written = ""
        if self._running and (self._running[1].poll() is not None or time.monotonic() > self._running[2]):
            faults = self._running[0]
            self.stop()
            written = self._keep(faults, job_ended)
        if job_ended:
            self._waiting, self._postponed = [*self._waiting, *self._postponed], []
        if not self._running and self._waiting:
            self._start(self._waiting.pop(0))
        return written

    def stop(self) -> None:
        if self._running:
            _, process, _, log = self._running
            process.kill()
            process.wait()
            with log:
                log.seek(0)
                self._output = log.read().decode(errors="replace").strip()
            self._running = None

    def _start(self, faults: list[Fault]) -> None:
        example = Path(faults[0].example)
        try:
            encrypted = example.with_suffix(".process")
            like = json.loads(cipher(encrypted.read_bytes(), self._key, encrypted))
            command = in_any_python(
                like["python"], "worker.verify.explain.reproducer", str(example), str(faults[0].error)
            )
            env = {name: value for name, value in like["env"].items() if name != SESSION}
            log = tempfile.TemporaryFile()  # noqa: SIM115  # it has no name, so a kill leaves nothing of it
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, env=env, cwd=like["folder"], start_new_session=True, **streams)  # type: ignore[call-overload]
            self._running = faults, process, time.monotonic() + PATIENCE, log
        except (OSError, ValueError) as error:
            self.troubles[f"making a reproducer for {faults[0].op}"] = str(error)

    def _keep(self, faults: list[Fault], last_try: bool) -> str:
        """The best script so far stands, even if a later try has crashed."""
        example, doing = Path(faults[0].example), f"making a reproducer for {faults[0].op}"
        try:
            text = example.with_suffix(".py").read_text(encoding="utf-8")
        except OSError:
            if example.with_suffix(DECLINED).exists():
                return ""
            if last_try:
                self.troubles[doing] = self._output or "it crashed"
            else:
                self._postponed.append(faults)
            return ""
        # Its docstring quotes the environment, where a secret of the job's command line may stand too.
        docstring, end, code = text.partition('"""\n')
        text = self.redact(docstring) + end + code
        stem = re.sub(r"\W+", "", faults[0].op.removeprefix("aten.")).strip("_")
        try:
            path = write_new(f"{FOLDER}/repro-{stem}.py", text.encode())
        except OSError as error:
            self.troubles[doing] = f"cannot write in {FOLDER}: {why(error)}"
            return ""
        for fault in faults:
            fault.reproducer = path
        return path
