"""Where a run's reports go, and writing them so that a reader never finds a stale or half-written one."""

import os
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import combinations
from pathlib import Path

from runner.core.reasons.trouble import Trouble
from runner.core.results import Difference, Results
from runner.core.secrets.redaction import Redactor
from runner.report import kinds
from runner.report.outputs import STDOUT, DestinationError, Output
from runner.report.streams import Stopped

DEFAULT_JUNIT = "runner-results/junit.xml"
RESTORE_EVERY = 0.2  # seconds
# For each flag and keyword that names a report: the module that renders it, and its kind of file.
FORMATS = {
    "junit": ("junit", kinds.JUNIT),
    "json": ("saved", kinds.RESULTS),
    "html": ("html", kinds.PAGE),
    "markdown": ("markdown", kinds.SUMMARY),
    "prometheus": ("prometheus", kinds.METRICS),
}

StrPath = str | os.PathLike[str]


@dataclass
class Destinations:
    outputs: dict[str, Output]  # by format
    overwrite: bool = False
    baseline: Results | Difference | None = None  # a Difference says why it could not be read
    baseline_at: Output | None = None  # the JSON report, if it is the baseline's own file
    step_summary: str | None = None  # GitHub Actions' file for this step
    merged_from: tuple[str, ...] = ()  # the saved results that these were made from, as the JSON then says
    _next_restore: float = 0.0

    @classmethod
    def of(cls, baseline: StrPath | None = None, overwrite: bool = False, **paths: StrPath | None) -> "Destinations":
        """Makes the destinations, and reads the baseline before anything is written: `json` may replace it."""
        outputs = {name: Output(os.fspath(path), FORMATS[name][1]) for name, path in paths.items() if path is not None}
        if any(one.is_at(other.path) for one, other in combinations(outputs.values(), 2)):
            raise DestinationError("two reports would go to the same place; give each its own")
        old, shared = None if baseline is None else _read_baseline(os.fspath(baseline)), None
        if baseline and isinstance(old, Results):
            shared = next((output for output in outputs.values() if output.is_at(os.fspath(baseline))), None)
        if shared and shared is not outputs.get("json"):
            raise DestinationError(f"a report would overwrite the baseline {shared.path}; give it a name of its own")
        if shared:
            shared.kind = kinds.ANY_RESULTS  # the user has asked for this very file to be replaced
        return cls(outputs, overwrite, old, shared, os.environ.get("GITHUB_STEP_SUMMARY"))

    @property
    def use_stdout(self) -> bool:
        return any(output.descriptor == 1 for output in self.outputs.values())

    @property
    def renewable(self) -> dict[str, Output]:
        """The reports that can follow a run as it goes: not a stream, and not the baseline.

        Nor the metrics, until there is a fault: each run would raise an alert as it began. Their time shows their age.
        """
        kept = (self.baseline_at, self.outputs.get("prometheus"))
        return {name: out for name, out in self.outputs.items() if not out.is_stream and out not in kept}

    def files(self, results: Results) -> list[str]:
        """Returns where these results are written."""
        return [output.path for output in self._for(results).values() if output.path != STDOUT]

    def claim(self, inputs: Iterable[str] = ()) -> None:
        """Raises DestinationError, with nothing touched, if a report cannot be written or would cost a file."""
        for output in self.outputs.values():
            output.claim(self.overwrite, inputs)

    def reserve(self) -> None:
        """Keeps these reports from replacing those of a command that runs beside this one."""
        for output in self.outputs.values():
            output.reserve()

    def restore(self) -> None:
        """Saves again each report that a command which started later has replaced. Call this often during a run."""
        if time.monotonic() > self._next_restore:
            self._next_restore = time.monotonic() + RESTORE_EVERY
            for output in self.outputs.values():
                output.restore()

    def discard(self, but: Output | None = None) -> None:
        """Takes away the last run's reports, where there will be no new ones."""
        for output in self.renewable.values():
            if output is not but:
                output.discard()

    def write_so_far(self, results: Results) -> None:
        outputs, metrics = self.renewable, self.outputs.get("prometheus")
        if metrics and not metrics.is_stream:
            from runner.report.states import State, verdict

            if verdict(results.cases).state is State.CRITICAL:  # a watched job may go on for days
                outputs["prometheus"] = metrics
        self._write(outputs, results, bool)

    def write(self, results: Results, stopped: Stopped = bool) -> Results:
        """Writes every report. Returns the results as reported: with the changes since the baseline."""
        if isinstance(self.baseline, Results):
            from runner.report.baseline import changes

            results = replace(results, changes=changes(self.baseline, results))
        elif self.baseline:
            results = replace(results, changes=(self.baseline,))
        if self.step_summary:
            _append_summary(Path(self.step_summary), results)
        self._write(self._for(results), results, stopped)
        return results

    def _for(self, results: Results) -> dict[str, Output]:
        """Returns the outputs to write. A run that was refused, stopped or lost a rank leaves the baseline alone."""
        cut_short = any(case.trouble in (Trouble.DEADLINE, Trouble.USAGE) for case in results.cases)
        whole = not self.baseline_at or not (results.stopped or results.lost_places or cut_short)
        return {name: output for name, output in self.outputs.items() if whole or output is not self.baseline_at}

    def _write(self, outputs: dict[str, Output], results: Results, stopped: Stopped) -> None:
        refusals = []
        for name, output in sorted(outputs.items(), key=lambda item: item[1].is_stream):  # a stream's reader may stall
            render = import_module(f"runner.report.{FORMATS[name][0]}").render
            try:
                output.write(render(results, self.merged_from) if name == "json" else render(results), stopped)
            except DestinationError as error:  # one full disk must not cost the other reports
                refusals.append(str(error))
        if refusals:
            raise DestinationError("\n".join(refusals))


def _read_baseline(path: str) -> Results | Difference:
    from runner.report.saved import NotResults, load

    redact = Redactor()
    try:
        return load(path, redact)
    except NotResults as error:
        return Difference("unknown", redact(f"there is no baseline to compare with: {error}"))


def _append_summary(path: Path, results: Results) -> None:
    """Adds to GitHub's job summary. Nobody asked for this report, so failing to write it fails nothing."""
    from runner.report.markdown import LIMIT, render

    try:
        with path.open("ab") as file:
            text = render(results, LIMIT - file.tell() - 1)
            file.write(f"\n{text}".encode() if text else b"")
    except OSError as error:
        print(f"cannot add to the job summary {path}: {error.strerror}", file=sys.stderr)
