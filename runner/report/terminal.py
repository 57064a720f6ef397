"""The console on a terminal: colour, hanging indents and a live status line."""

import textwrap
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from runner.core.results import CaseResult, Results
from runner.report.console import Log
from runner.report.destinations import Destinations
from runner.report.text import printable

STYLES = {
    "passed": "green",
    "PASSED": "bold green",
    "skipped": "yellow",
    "warn": "yellow",
    "failing": "red",
    "cause": "bold",
    "fix": "bold",
    "hint": "bold",
    **dict.fromkeys(["FAILED", "ERROR", "BAD SUITE", "INTERRUPTED", "NOTHING VERIFIED"], "bold red"),
}
UNBROKEN = ("rerun", "repro", "report", "|")  # to be copied, so left to the terminal's own wrapping


class Terminal(Log):
    """Everything goes to rich as `Text`, never as a string, which it would read as markup."""

    def __init__(self, stream: TextIO, destinations: Destinations) -> None:
        super().__init__(stream, destinations)
        self._console = Console(file=stream, highlight=False, force_jupyter=False)
        self._spinner = Spinner("dots")
        self._live = Live(
            self._spinner,
            console=self._console,
            transient=True,
            refresh_per_second=8,
            redirect_stdout=False,  # or `--json -` would land on the terminal rather than in its pipe
            redirect_stderr=False,
        )
        self._total = self._done = 0

    def line(self, label: str, text: str, indent: int = 0) -> None:
        hang = indent + len(label)
        lines = printable(text).split("\n")
        if label.strip() not in UNBROKEN:
            width = max(20, self._console.width - hang)
            lines = [part for line in lines for part in textwrap.wrap(line, width, break_on_hyphens=False) or [""]]
        styled = (label, STYLES.get(label.strip(), "dim"))
        self._console.print(Text.assemble(" " * indent, styled, f"\n{' ' * hang}".join(lines)), soft_wrap=True)

    def planned(self, cases: int) -> None:
        self._total = cases

    def started(self, name: str) -> None:
        self.progress(name, "")

    def progress(self, name: str, text: str) -> None:
        status = Text(printable(f"{self._done + 1}/{max(self._total, self._done + 1)} {name} {text}").split("\n")[0])
        status.truncate(max(1, self._console.width - 3), overflow="ellipsis")
        self._spinner.update(text=status)
        self._live.start(refresh=True)  # rich would not erase a status that its thread first draws during a print

    def finished(self, result: CaseResult) -> None:
        self._done += 1
        super().finished(result)
        if self._done >= self._total:  # the reports come next, perhaps on this terminal
            self._live.stop()

    def ended(self, results: Results) -> None:
        self._live.stop()
        super().ended(results)
