import sys
from argparse import Namespace

from runner.cli.shared import claim_json, request_from, show, table
from runner.core.documents.loader import read_shipped_yaml
from runner.core.documents.schema import definition
from runner.core.resources import ready_suites
from runner.core.results import ExitCode
from runner.report import kinds
from runner.report.text import printable
from runner.suite.planner import make_plan
from runner.suite.registry import Registry


def main(arguments: Namespace) -> ExitCode:
    output = claim_json(arguments, kinds.LISTING)
    if arguments.suites:
        plan = make_plan(request_from(arguments))
        cases = plan.cases
        for warning in plan.warnings:
            print(printable(plan.redact(f"warning: {warning}")), file=sys.stderr)
        data = [{"name": c.name, "check": c.entry.check.name, "target": c.target, "tags": c.entry.tags} for c in cases]
        show(plan.redact([case.name for case in cases]), plan.redact(data), output)
        return ExitCode.OK
    registry = Registry()
    sections = {
        "checks": {check.name: check.description for check in registry.all()},
        "models": {name: model["description"] for name, model in definition("builtin-args")["properties"].items()},
        "suites": {name: read_shipped_yaml(path)["description"] for name, path in ready_suites().items()},
    }
    lines = [line for title, rows in sections.items() for line in ("", f"{title}:", *table(rows, "  "))]
    show([*lines[1:], *(f"warning: {why}" for why in registry.broken)], sections, output)
    return ExitCode.OK
