"""Gives a case of `runner run` a reproducer of its wrong op. It is imported only when a case has saved a call."""

import time
from collections.abc import Callable
from dataclasses import replace

from runner.core.contract import SAVED_CALL
from runner.core.results import CaseResult
from runner.core.secrets.redaction import Redactor
from runner.engine.watch.findings import Fault
from runner.engine.watch.reproducers import Reproducers, trouble_warnings

POLL = 0.02


class CaseReproducers:
    """Makes each reproducer after its case has ended, so that the case's clock and verdict know nothing of it."""

    def __init__(self, key: str, redact: Redactor, stopped: Callable[[], object]) -> None:
        self._queue = Reproducers(key)
        self._queue.redact = redact
        self._stopped = stopped

    def add_to(self, result: CaseResult, before_start: Callable[[], None]) -> CaseResult:
        """Returns the result with the value `reproducer`, if one can be made, in the place of its saved call.

        `before_start` is called if a process must be started, and not if the script of an earlier case serves.
        """
        values = dict(result.values)
        saved = values.pop(SAVED_CALL)
        fault = Fault(
            rank=None,
            device=result.device or "",
            op=values["op"],
            message=result.message,
            error=saved["error"],
            blame=values["blame"],
            saved_call=saved["path"],
        )
        self._queue.add(fault)
        if self._queue.busy and not self._stopped():
            before_start()
            self._wait()
        if fault.reproducer:
            values["reproducer"] = fault.reproducer
        warnings = trouble_warnings(self._queue.troubles)
        self._queue.troubles.clear()
        return replace(result, values=values, warnings=(*result.warnings, *warnings))

    def _wait(self) -> None:
        try:
            while self._queue.busy and not self._stopped():
                self._queue.tick(job_ended=True)
                time.sleep(POLL)
        finally:
            self._queue.stop()
