"""The run as lines of text: plain in a log; coloured, wrapped and with a live status on a terminal."""

import sys
import time
from typing import TextIO, cast

from runner.core.reasons.origin import origin_lines
from runner.core.results import CaseResult, Difference, Outcome, Results
from runner.core.results.listener import Listener
from runner.report.destinations import Destinations
from runner.report.groups import failing_hosts, problems
from runner.report.peers import odd_ones
from runner.report.streams import Outlet, Stopped
from runner.report.text import VERDICTS, advice, clipped, evidence, headline, printable, reason, tally, verified

LOG_PROGRESS_EVERY = 10.0
MAX_PROBLEMS = 20
MAX_FINDINGS = 20
MAX_HOSTS = 20


class Log(Listener):
    """Shows one machine's cases, or rank 0's, as they finish. What went wrong elsewhere is told at the end, grouped."""

    def __init__(self, stream: TextIO, destinations: Destinations) -> None:
        self.stream = stream
        self.destinations = destinations
        self._last_progress: dict[str, float] = {}
        self._shown: set[tuple[str, Outcome]] = set()

    def line(self, label: str, text: str, indent: int = 0) -> None:
        """One item of output: a label, and text that hangs from it."""
        margin = " " * indent
        rest = margin + " " * len(label)
        body = printable(text).replace("\n", f"\n{rest}")
        encoding = getattr(self.stream, "encoding", None) or "utf-8"
        whole = defused(f"{margin}{label}{body}\n").encode(encoding, "backslashreplace").decode(encoding)
        self.stream.write(whole)

    def progress(self, name: str, text: str) -> None:
        now = time.monotonic()
        if now - self._last_progress.setdefault(name, now) >= LOG_PROGRESS_EVERY:
            self._last_progress[name] = now
            self.line("running ", f"{name}: {text}")

    def finished(self, result: CaseResult) -> None:
        if not result.rank:
            self._shown.add((result.name, result.outcome))
            device = f" on {result.device}" if result.device and result.outcome.bad else ""
            self._case(result, result.name + device, advice(result))

    def amended(self, position: int, result: CaseResult) -> None:
        if script := result.values.get("reproducer"):
            self.line("repro   ", f"python {script}  # {result.name}")
        else:
            self.line("", f"{result.name}: {clipped(result.warnings[-1])}")
        for line in origin_lines(result.values):
            self.line("", line, 8)

    def ended(self, results: Results) -> None:
        untold = problems(results, but=(case for case in results.cases if (case.name, case.outcome) in self._shown))
        for group in untold[:MAX_PROBLEMS]:
            self._case(group.case, group.title, group.advice)
        if len(untold) > MAX_PROBLEMS:
            self.line("", f"and {len(untold) - MAX_PROBLEMS:,} more problems; the reports have them all")
        if self._shown or untold:
            self.line("", "")
        if results.changes is not None:
            self._findings("Since the baseline", list(results.changes))
        if odd := odd_ones(results):
            self._findings("Odd ones out", odd)
        self.line(f"{VERDICTS[results.exit_code]}  ", f"{tally(results)} in {results.seconds:.1f} s")
        summary = [("why", reason(results)), ("failing", failing_hosts(results)), ("verified", verified(results))]
        for label, text in [*summary, *(("report", path) for path in self.destinations.files(results))]:
            if text:
                self.line(f"{label:<10}", text)
        if any(host.run for host in results.hosts):
            self._standings(results)

    def _standings(self, results: Results) -> None:
        from runner.report.fleet import standings

        for title, hosts in standings(results).items():
            if hosts:
                self.line("", f"\n{title}")
            for name, why in hosts[:MAX_HOSTS]:
                self.line("", f"{name}  {why}", 2)
            if len(hosts) > MAX_HOSTS:
                self.line("", f"and {len(hosts) - MAX_HOSTS:,} more; the page has them all", 2)

    def delivered(self, stopped: Stopped) -> None:
        if isinstance(self.stream, Outlet):
            self.stream.drain(stopped)

    def _case(self, case: CaseResult, title: str, notes: list[tuple[str, str]]) -> None:
        label = f"{case.outcome.value.upper() if case.outcome.bad else case.outcome.value:<8}"
        explained = case.outcome.bad or (case.outcome is Outcome.SKIPPED and case.rerun)  # as under `xfail`
        self.line(label, title if explained else f"{title}  {headline(case)}".rstrip())
        if explained and case.message:
            self.line("", clipped(case.message), 2)
        elif case.check == "record" and (rest := case.message.partition("\n")[2]):  # Its headline has the first line.
            self.line("", clipped(rest), 2)
        for line in evidence(case).splitlines():
            self.line("| ", line, 2)
        for name, text in notes:
            self.line(f"{name:<7}", text if name == "rerun" else clipped(text), 2)

    def _findings(self, title: str, findings: list[Difference]) -> None:
        self.line("", title if findings else f"{title}: nothing changed")
        for finding in findings[:MAX_FINDINGS]:
            self.line(f"{finding.kind:<9}", clipped(finding.text), 2)
        if len(findings) > MAX_FINDINGS:
            self.line("", f"and {len(findings) - MAX_FINDINGS:,} more", 2)
        self.line("", "")


def console_listener(destinations: Destinations) -> Log:
    stream = cast(TextIO, Outlet.of(sys.stderr if destinations.use_stdout else sys.stdout))
    if stream.isatty():
        from runner.report.terminal import Terminal

        return Terminal(stream, destinations)
    return Log(stream, destinations)


def defused(text: str) -> str:
    """Text in which GitHub Actions and Azure Pipelines find no logging command."""
    lines = text.replace("##[", "## [").replace("##vso[", "## vso[").split("\n")
    return "\n".join(line.replace("::", ": :", 1) if line.lstrip().startswith("::") else line for line in lines)
