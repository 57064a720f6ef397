"""One watched job, from its start to its cases."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.accelerators.hardware import vendors_float32_switches
from runner.core.results import CaseResult, Outcome
from runner.core.watching import JOURNAL, KEY, SESSION, SETTINGS, STARTUP, Settings
from runner.engine.watch.cases import device_cases, job_case, lowest_rank, ranked
from runner.engine.watch.findings import Fault, Findings
from runner.engine.watch.job import Job
from runner.engine.watch.processes import ProcessTree
from runner.engine.watch.reproducers import Reproducers
from runner.machine import SOFTWARE

if TYPE_CHECKING:
    from runner.engine.watch.parting import Recording

# The seconds between two looks at the job. They grow with its age, by this share of it, from the least to the most.
POLL, SLOWEST_POLL, POLL_AGE_SHARE = 0.05, 0.25, 0.05
# Where listing the machine's processes is slow, it is done less often, so that it takes this share of the time. But
# it is done at least this often, in seconds, as a process that only imports torch hardly lives longer.
SCAN_TIME_SHARE, SLOWEST_SCAN = 0.002, 1.0
# The job's other processes have this many seconds to end after its command. Python takes up to one to unload torch.
GRACE = 3.0
LOST = (
    "a fault may have gone unreported: {folder} was removed, or could not be written; "
    "set TMPDIR to a folder that has room, and that nothing clears while the job runs"
)


class Session:
    """Runs one watched job and gathers its findings. Enter it, `start` the job, then `wait` and `finish`."""

    def __init__(
        self, settings: Settings, machine: Callable[[], dict[str, Any]], recording: "Recording | None" = None
    ) -> None:
        self._recording = recording
        if recording:
            settings = replace(settings, traced_steps=recording.traced_steps())
        vendors = vendors_float32_switches()
        self._settings, self._machine = replace(settings, fast_float32=vendors), machine
        self._folder = Path(tempfile.mkdtemp(prefix="runner-watch-"))
        self._key = os.urandom(32).hex()
        self._reproducers = Reproducers(self._key)
        self._started = self._ended = time.monotonic()
        self._stopped = False
        self._next_scan = 0.0
        self._refusals_told = 0
        self._processes = ProcessTree(self._folder, self._reproducers.redact)
        self.findings = Findings(self._folder / JOURNAL)
        self.on_fault: Callable[[Fault], object] = id
        self.on_refusal: Callable[[str], object] = id
        self.on_reproducer: Callable[[str], object] = id

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self._processes.close()
        self._reproducers.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def start(self, command: Sequence[str], folder: str | None = None, prepare: Callable[[], object] = bool) -> None:
        """Starts the job, whose process calls `prepare` first. Raises OSError if it cannot be started."""
        self._reproducers.redact.learn_words(command)
        (self._folder / SETTINGS).write_text(json.dumps(asdict(self._settings)))
        path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
        ours = {"PYTHONPATH": path, SESSION: str(self._folder), KEY: self._key}
        self.job = Job(command, os.environ | ours, folder, prepare)

    def wait(self, *meanwhile: Callable[[], object], pause: Callable[[float], object] = time.sleep) -> None:
        """Waits until the job's command has ended. It calls `meanwhile` often, and `pause` for the time between."""
        while self.job.process.poll() is None:
            self._try(self._scan, self._look, *meanwhile)
            slowest = POLL if self._settings.fail_fast else SLOWEST_POLL
            pause(min(max(POLL, POLL_AGE_SHARE * (time.monotonic() - self._started)), slowest))
        self._ended = time.monotonic()

    def finish(self, stopped: Callable[[], object]) -> None:
        """Waits briefly for the job's other processes, and then for the reproducers that are still being written."""
        self._try(lambda: self._await_processes(stopped), self._look)
        while self._reproducers.busy and not stopped():
            time.sleep(POLL)
            self._look()
        self.findings.troubles |= self._reproducers.troubles

    def facts(self, rank: int | None = None) -> dict[str, Any]:
        """Returns the machine's facts, with the job's versions of Python and packages in the place of ours.

        A launcher may have another Python than the processes that it starts, so the last process to import torch
        counts: of those that ran ops for this rank, if any did. There are no versions until one has imported it.
        """
        software, devices = self.findings.software, self.findings.devices
        working = {process for (its, _), tally in devices.items() if its == rank for process in tally.processes}
        processes = [process for process in software if process in working] or list(software)
        versions = software[processes[-1]] if processes else {}
        return {name: fact for name, fact in self._machine().items() if name not in SOFTWARE} | versions

    def cases(self) -> list[CaseResult]:
        cases = self.findings.between_ranks.added_to(device_cases(self.findings, self.facts()))
        if (code := self.job.process.returncode) is None:
            return cases
        cases = self.findings.references.applied_to(cases, self._settings.references)
        job = job_case(self.findings, code, self._stopped, self._ended - self._started)
        if not (self._folder / SETTINGS).is_file():
            message = "\n".join(filter(None, [job.message, LOST.format(folder=self._folder)]))
            job = replace(job, outcome=Outcome.ERROR, message=message)
        return [*cases, job]

    def with_record(self, cases: list[CaseResult], interrupted: bool = False) -> list[CaseResult]:
        """Does what `--record` and `--against` ask, once the job has ended, and adds a case for that."""
        if not self._recording:
            return cases
        healthy = not interrupted and not any(case.outcome.bad for case in cases)
        rank = lowest_rank(self.findings)
        own = self._recording.case(self._folder, self._settings.traced_steps, self.facts(rank), healthy)
        if own.outcome is Outcome.SKIPPED:  # What was asked has not been verified, so nothing else may make it a pass.
            message = "inconclusive: its ops are right, but the job could not be compared with its record"
            passed = [case for case in cases if case.outcome is Outcome.PASSED and case.device and healthy]
            cases = [replace(case, outcome=own.outcome, message=message) if case in passed else case for case in cases]
        return [*cases, ranked(own, rank)]

    def _try(self, *steps: Callable[[], object]) -> None:
        """Runs each step. An error is only noted, so that the job goes on."""
        for step in steps:
            try:
                step()
            except Exception as error:
                self.findings.troubles.setdefault("following the job", f"{type(error).__name__}: {error}")

    def _scan(self) -> None:
        if (now := time.monotonic()) >= self._next_scan:
            began = time.thread_time()
            self._processes.scan(self.job.process.pid)
            self._next_scan = now + min((time.thread_time() - began) / SCAN_TIME_SHARE, SLOWEST_SCAN)

    def _await_processes(self, stopped: Callable[[], object]) -> None:
        deadline, quiet_scans = time.monotonic() + GRACE, 0
        while quiet_scans < 2:  # one scan can miss a process that forks and ends at that moment, as a daemon does
            self._processes.scan(self.job.process.pid, everything=True)
            if not self._processes.running():
                quiet_scans += 1
            elif time.monotonic() > deadline or stopped():
                break
            else:
                quiet_scans = 0
                self._try(self._look)
                time.sleep(POLL)
        self.findings.unwatched = self._processes.unwatched()

    def _look(self) -> None:
        faults = self.findings.read()
        for reason in list(self.findings.refusals)[self._refusals_told :]:
            self._refusals_told += 1
            self.on_refusal(reason)
        if faults and self._settings.fail_fast and self.job.process.poll() is None:
            self._stopped = True
            self.job.end()
        for fault in faults:
            self._reproducers.add(fault)
            self.on_fault(fault)
        if news := self._reproducers.tick(self.job.process.returncode is not None):
            self.findings.news += 1
            self.on_reproducer(news)
