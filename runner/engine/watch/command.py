"""`runner watch`: a job's faults as they come, and its reports, which are on disk and red until it has ended."""

import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, TextIO, cast

from runner.core.results import CaseResult, ExitCode, Host, Outcome, Results
from runner.core.secrets.redaction import Redactor
from runner.core.watching import Settings
from runner.engine.checkpoint import STILL_RUNNING, RunClock, begin
from runner.engine.interrupts import Stop, catching_interrupts
from runner.engine.watch.cases import SUITE, diagnoses, lowest_rank, ranked, refusal_warning
from runner.engine.watch.findings import Fault
from runner.engine.watch.relay import Relay
from runner.engine.watch.session import Session
from runner.machine import inventory
from runner.report.console import Log
from runner.report.destinations import Destinations
from runner.report.outputs import DestinationError, Output, why
from runner.report.streams import Outlet

if TYPE_CHECKING:
    from runner.engine.watch.parting import Recording

REFRESH = 30  # seconds between two saves, where nothing but counts has changed


class Watching:
    def __init__(
        self,
        settings: Settings,
        destinations: Destinations,
        workload: Output | None,
        strict: bool,
        recording: "Recording | None" = None,
    ) -> None:
        self._recording = recording
        self._settings, self._destinations, self._workload, self._strict = settings, destinations, workload, strict
        self._log = Log(cast(TextIO, Outlet.of(sys.stderr)), destinations)  # standard output is the job's
        self._redact, self._machine = Redactor(), cache(partial(inventory, with_software=False))
        self._clock = RunClock()
        self._saved = 0, time.monotonic()

    def run(self, command: Sequence[str], advice: Callable[[], str] = str) -> ExitCode:
        """Watches the job. If it cannot be started, `advice` says what to type instead, or returns ""."""
        self._redact.learn_words(command)
        if self._workload:
            self._workload.claim(self._destinations.overwrite, [*command, *self._destinations.files(Results(()))])
            self._workload.reserve()
        begin(self._destinations, command, Results((STILL_RUNNING,), started=self._clock.started))
        relaying = nullcontext() if sys.platform == "win32" else Relay()  # there, a console signals all its processes
        with (
            catching_interrupts() as stop,
            relaying as relay,
            Session(self._settings, self._machine, self._recording) as session,
        ):
            self._session, session.on_fault = session, self._tell
            session.on_reproducer = lambda news: self._log.line("runner: ", self._redact(news))
            session.on_refusal = lambda reason: self._log.line("runner: ", self._redact(refusal_warning(reason)))
            try:
                session.start(command, prepare=relay.restore if relay else bool)
            except OSError as error:
                return self._refuse(f"cannot start {command[0]}: {why(error)}\n{advice()}".strip())
            self._wait(relay, stop)
            stop.watchers.append(self._save_so_far)
            session.finish(stop)
            if relay and (number := relay.interruption(session.job.process.returncode)):
                stop.code = ExitCode.INTERRUPTED if number == signal.SIGINT else ExitCode.TERMINATED
            cases = session.with_record(session.cases(), interrupted=stop.code is not None)
            stop.watchers.clear()
            results = self._destinations.write(replace(self._results(cases), stopped=stop.code), stop)
            self._save_workload()
            self._log.line("", "")
            for case in results.cases:
                self._log.finished(case)
            self._log.ended(results)
            if self._workload:
                empty = "" if session.findings.workload else "  (the job made no call to keep)"
                self._log.line(f"{'workload':<10}", self._workload.path + empty)
            self._log.delivered(stop)
        return results.exit_code

    def _wait(self, relay: Relay | None, stop: Stop) -> None:
        job = self._session.job.process
        self._session.wait(self._save_so_far, pause=partial(relay.wait, job) if relay else time.sleep)
        if relay:
            relay.release(job)
        elif not job.returncode:  # it has taken any Ctrl-C, and ended well
            stop.code = None

    def _results(self, cases: Sequence[CaseResult]) -> Results:
        names = {device: tally.name for (_, device), tally in self._session.findings.devices.items() if tally.name}
        hosts = []
        for rank in dict.fromkeys(case.rank for case in cases):
            devices = {case.device: names.get(case.device, "") for case in cases if case.rank == rank and case.device}
            hosts.append(Host(socket.gethostname(), rank, self._session.facts(rank), devices))
        seconds = self._clock.seconds
        return self._redact(Results(tuple(cases), tuple(hosts), self._clock.started, seconds, self._strict))

    def _save_so_far(self) -> None:
        self._destinations.restore()
        findings, now = self._session.findings, time.monotonic()
        if findings.news != self._saved[0] or now > self._saved[1] + REFRESH:
            self._saved = findings.news, now
            with suppress(DestinationError):  # the last write reports it, if the trouble lasts
                unfinished = ranked(STILL_RUNNING, lowest_rank(findings))
                self._destinations.write_so_far(self._results([*self._session.cases(), unfinished]))
                if self._workload and not self._workload.is_stream:
                    self._save_workload()

    def _save_workload(self) -> None:
        """A job that has made no call, as one that fails at its start, leaves an earlier workload in place."""
        findings = self._session.findings
        if self._workload and (findings.workload or not self._workload.head()):
            self._workload.write(findings.workload.text(findings.torch))

    def _tell(self, fault: Fault) -> None:
        of_rank = "" if fault.rank is None else f" of rank {fault.rank}"
        self._log.line("runner: ", f"FAULT on {fault.device}{of_rank}")
        self._log.line("", self._redact(fault.message), 2)
        facts = self._session.facts(fault.rank)
        for found in diagnoses(fault.message, fault.device, self._session.findings.torch, facts):
            self._log.line(f"{'fix':<7}", self._redact(found.fix), 2)

    def _refuse(self, message: str) -> ExitCode:
        case = CaseResult("job", SUITE, "job", Outcome.ERROR, message=self._redact(message))
        self._destinations.write(Results((case,), started=self._clock.started, stopped=ExitCode.BAD_INPUT))
        self._log.line("", case.message)
        return ExitCode.BAD_INPUT
