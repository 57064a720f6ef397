from argparse import Namespace

from runner.cli.shared import request_from, show
from runner.core.results import ExitCode
from runner.core.units import counted
from runner.suite.planner import make_plan


def main(arguments: Namespace) -> ExitCode:
    plan = make_plan(request_from(arguments))
    notes = dict.fromkeys(f"warning: {case.entry.name}: {note}" for case in plan.cases for note in case.entry.notes)
    summary = f"{', '.join(arguments.suites)}: valid, {counted(len(plan.cases), 'case')}"
    show(plan.redact([*notes, *(f"warning: {warning}" for warning in plan.warnings), summary]))
    return ExitCode.OK
