import sys
from argparse import Namespace
from dataclasses import replace

from runner.cli import selftest_summary as summary
from runner.cli.shared import claim_json, request_from, show
from runner.core.results import CaseResult, ExitCode
from runner.core.results.listener import Listener
from runner.engine.interrupts import catching_interrupts
from runner.engine.selftest import run_trial
from runner.report import kinds
from runner.report.console import defused
from runner.report.text import printable
from runner.suite.planner import make_plan

DEFAULT_SUITE = "colab"


class Progress(Listener):
    """On standard error, and without the verdicts of a run: here a failure is what is hoped for."""

    def finished(self, result: CaseResult) -> None:
        print(defused(printable(f"ran {result.name}")), file=sys.stderr, flush=True)


def main(arguments: Namespace) -> ExitCode:
    request = request_from(arguments)
    request = replace(request, suites=request.suites or (DEFAULT_SUITE,))
    if output := claim_json(arguments, kinds.SELFTEST):
        output.discard()  # an old pass must not outlive a selftest that is refused or killed
    with catching_interrupts() as stop:
        trial = run_trial(make_plan(request), Progress(), stop)
    show(map(defused, summary.lines(trial)), summary.data(trial), output)
    return trial.exit_code
