"""Gives the cases of `runner run` reproducers of their wrong calls. It is imported only once a case has saved one."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from runner.core.reasons.origin import origin_lines
from runner.core.results import CaseResult
from runner.core.secrets.redaction import Redactor
from runner.engine.watch.findings import Fault
from runner.engine.watch.reproducers import FOLDER, Reproducers
from runner.report.outputs import why, write_new

POLL = 0.02


class CaseReproducers:
    """Makes the reproducers after the last case, so that they cost no case its verdict, its time or its device."""

    def __init__(self, key: str, redact: Redactor) -> None:
        self._queue = Reproducers(key)
        self._queue.redact = redact
        self._redact = redact
        self._faults: dict[int, Fault] = {}  # by the position of their case among the results

    def add(
        self, position: int, result: CaseResult, path: str, error: float | None, dtype: str = "", graph: str = ""
    ) -> None:
        """Queues the call that a case has saved at `path`. The file is deleted if no script will be made from it."""
        op, blame = result.values.get("op", ""), result.values["blame"]
        fault = Fault(None, result.device or "", op, result.message, error, blame=blame, saved_call=path, dtype=dtype)
        fault.graph = graph
        self._faults[position] = fault
        if path.endswith(".py"):
            self._keep_script(fault, Path(path))
        elif not self._queue.add(fault):
            Path(path).unlink(missing_ok=True)

    def _keep_script(self, fault: Fault, script: Path) -> None:
        """Copies a script that the case has written itself to the results."""
        try:
            text = script.read_text(encoding="utf-8")
            if any(self._redact.finds(line) for line in text.splitlines() if "'" in line):
                fault.why_no_reproducer = "its arguments hold a secret"
            else:
                fault.reproducer = write_new(f"{FOLDER}/repro-{script.stem}.py", text.encode())
        except OSError as error:
            fault.why_no_reproducer = f"cannot write in {FOLDER}: {why(error)}"

    def make(self, results: Sequence[CaseResult], stopped: Callable[[], object]) -> Iterator[tuple[int, CaseResult]]:
        """Makes the scripts. Yields the position of each case, and its result with the script or why it has none."""
        try:
            while self._queue.busy and not stopped():
                self._queue.tick(job_ended=True)
                time.sleep(POLL)
        finally:
            self._queue.stop()
        for position, fault in self._faults.items():
            result = results[position]
            message = "\n".join([result.message, *origin_lines(fault.origin)])
            result = replace(result, message=message, values=result.values | fault.origin)
            if fault.reproducer:
                yield position, replace(result, values=result.values | {"reproducer": fault.reproducer})
            else:
                warning = f"no reproducer was made: {fault.why_no_reproducer or 'the run was stopped first'}"
                yield position, replace(result, warnings=(*result.warnings, warning))
