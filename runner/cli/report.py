import os
from argparse import Namespace
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from runner.cli.shared import destinations_from, refuse
from runner.core.documents.problems import SuiteError
from runner.core.process.collector import collector_paused
from runner.core.results import ExitCode, Results
from runner.core.secrets.redaction import Redactor
from runner.report import fleet, kinds
from runner.report.console import console_listener
from runner.report.merge import contains, merge
from runner.report.outputs import DestinationError, Output
from runner.report.saved import NotResults, load, merged_from


@collector_paused()  # a cluster's results are a million objects with no cycles
def main(arguments: Namespace) -> ExitCode:
    destinations = destinations_from(arguments)
    if saved := destinations.outputs.get("json"):
        saved.kind = kinds.ANY_RESULTS
        destinations.merged_from = _relative_to(saved, arguments.results)
    destinations.claim([*arguments.results, *filter(None, [arguments.expect_hosts])])
    try:
        parts = _parts(arguments)
    except (NotResults, SuiteError, OSError) as error:
        destinations.discard(but=saved)  # it may be the only copy of some host's results
        return refuse(f"cannot read {error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error))
    merged = merge(parts)
    if saved and saved.head() and saved is not destinations.baseline_at and not arguments.overwrite:
        _require_nothing_lost(saved, merged, set(destinations.merged_from), bool(arguments.expect_hosts))
    results = destinations.write(merged)
    console = console_listener(destinations)
    if len(results.hosts) < 2:
        for case in results.cases:
            console.finished(case)
    console.ended(results)
    return results.exit_code


def _parts(arguments: Namespace) -> list[Results]:
    expected = fleet.read_hosts(arguments.expect_hosts) if arguments.expect_hosts is not None else []
    parts, redact = [], Redactor()
    for path in arguments.results:
        try:
            parts.append(load(path, redact))
        except NotResults as error:
            if not expected:
                raise
            parts.append(redact(fleet.unreadable(path, str(error))))
    if expected or arguments.max_age:
        return fleet.with_silence(parts, expected, arguments.max_age, datetime.now(timezone.utc))
    return parts


def _relative_to(output: Output, paths: list[str]) -> tuple[str, ...]:
    """Names the inputs from the output's folder, so that they are known again after the whole tree has moved."""
    folder = Path() if output.is_stream else Path(output.path).parent
    return Redactor()(tuple(os.path.relpath(path or ".", folder) for path in paths))


def _require_nothing_lost(output: Output, merged: Results, inputs: set[str], names_missing_hosts: bool) -> None:
    """Refuse to replace saved results, unless the merge contains them or is the same merge made again.

    `--json *.json` makes the first file the output, and the merge of the others would pass without its hosts.
    """
    earlier_inputs = merged_from(output.path)
    if earlier_inputs and earlier_inputs <= inputs:
        return
    with suppress(NotResults):  # it is damaged, or from a later version
        old = load(output.path, Redactor())
        if contains(merged, old):
            return
        # With --expect-hosts, it is still the same merge if a host's file has gone: that host is reported as missing.
        hosts, old_hosts = ({host.name for host in results.hosts} for results in (merged, old))
        if names_missing_hosts and earlier_inputs & inputs and old_hosts <= hosts:
            return
    raise DestinationError(
        f"this would overwrite {output.path}, which holds results that are not among those to merge; "
        "give another name, or --overwrite"
    )
