"""Running suites and writing their reports: what the command line and `runner.run` share."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from json import dumps
from typing import TYPE_CHECKING, Any

from runner.core.documents.problems import SuiteError
from runner.core.results import CaseResult, ExitCode, Outcome, Results
from runner.core.results.listener import Listener
from runner.engine.checkpoint import Recorder, begin, end
from runner.engine.deadline import Deadline
from runner.engine.interrupts import Stop, catching_interrupts
from runner.engine.records import with_records
from runner.engine.supervisor import Supervisor
from runner.engine.world import World
from runner.report.console import console_listener
from runner.report.destinations import DEFAULT_JUNIT, Destinations, StrPath
from runner.report.notebook import ShownResults
from runner.suite.mappings import as_yaml, import_name
from runner.suite.plan import Request
from runner.suite.planner import make_plan

if TYPE_CHECKING:
    from runner.engine.ranks.launcher import Launch

SIGNS_OF_A_LAUNCHER = ("TORCHELASTIC_RUN_ID", "SLURM_STEP_NUM_TASKS")


def run(
    *suites: StrPath | Mapping[str, Any],
    targets: str | Iterable[str] = (),
    k: str | Iterable[str] = (),
    tags: str | Iterable[str] = (),
    variables: Mapping[str, Any] | None = None,
    seed: int | None = None,
    strict: bool = False,
    fail_fast: bool = False,
    junit: StrPath | None = DEFAULT_JUNIT,
    json: StrPath | None = None,
    html: StrPath | None = None,
    markdown: StrPath | None = None,
    baseline: StrPath | None = None,
    quiet: bool = False,
    overwrite: bool = False,
    record: StrPath | None = None,
    against: StrPath | None = None,
) -> Results:
    """Runs suites as `runner run` does, and returns the results. A suite that cannot be run raises SuiteError.

    A suite is a path, the name of a ready suite, or a mapping with the keys of a suite file.
    Checks run in new processes, so it does not matter what the caller has done with torch or CUDA.
    Under torchrun or srun every rank must call it: rank 0 gets all the results, the others their own.
    """
    typed = {name: _as_typed(value) for name, value in (variables or {}).items()}
    names, texts = _names_and_texts(suites)
    record, against = (None if folder is None else os.fspath(folder) for folder in (record, against))
    selection = _several(targets), _several(k), _several(tags)
    request = Request(names, *selection, typed, seed, strict, fail_fast, record, against, texts)
    destinations = Destinations.of(baseline, overwrite, junit=junit, json=json, html=html, markdown=markdown)
    return ShownResults.of(execute(request, destinations, Listener() if quiet else console_listener(destinations)))


def execute(
    request: Request, destinations: Destinations, listener: Listener, deadline: Deadline | None = None
) -> Results:
    with catching_interrupts() as stop:
        stop.deadline = deadline
        work = partial(_work, request, destinations.overwrite, stop)
        if launch := _launch(destinations):
            from runner.engine.ranks.session import run_as_rank

            results = run_as_rank(launch, request, work, destinations, listener, stop)
        else:
            recorder = Recorder(listener, World(), request.strict, destinations.write_so_far)
            begin(destinations, request.suites, recorder.so_far())
            stop.watchers.append(destinations.restore)
            if deadline:
                deadline.salvage = lambda: destinations.write(recorder.so_far())
            results, refusal = work(recorder)
            if deadline:
                deadline.salvage = bool
            results = end(destinations, results, refusal, listener, stop)
        stop.watchers.clear()
        listener.delivered(stop)
        # A signal may be what ended the wait for a reader, which then has not got everything.
        return replace(results, stopped=stop.code) if stop.code and not launch else results


def _launch(destinations: Destinations) -> "Launch | None":
    if os.environ.keys().isdisjoint(SIGNS_OF_A_LAUNCHER):
        return None
    from runner.engine.ranks.launcher import detect

    try:
        return detect(os.environ)
    except SuiteError:
        destinations.discard()
        raise


def _work(request: Request, overwrite: bool, stop: Stop, recorder: Recorder) -> tuple[Results, SuiteError | None]:
    """Runs this process's cases. A suite that cannot be run gives results too, so that no report is missing."""
    world = recorder.world
    try:
        plan = with_records(make_plan(request, world.rank is not None, lambda: stop.code), overwrite)
    except SuiteError as error:
        first = str(error.problems[0]).partition("\n")[0]
        case = world.stamp(CaseResult("suite", "runner", "suite", Outcome.ERROR, message=first, details=str(error)))
        # The host and the start stay in, as a monitor must learn which host has the bad suite, and since when.
        return replace(recorder.so_far(), cases=(case,), stopped=stop.code or ExitCode.BAD_INPUT), error
    world.planned(plan.suite_id)
    with recorder.checkpoint.active(stop):
        return Supervisor(plan, recorder, stop, world).run(), None


def _names_and_texts(suites: Sequence[StrPath | Mapping[str, Any]]) -> tuple[tuple[str, ...], dict[str, str]]:
    """Returns each suite's name, and the YAML of those that are mappings."""
    names, texts = [], {}
    for number, suite in enumerate(suites, start=1):
        if isinstance(suite, Mapping):
            name = f"suite{number}" if len(suites) > 1 else "suite"
            texts[name] = as_yaml(suite, import_name)
        else:
            name = os.fspath(suite)
        names.append(name)
    return tuple(names), texts


def _several(value: str | Iterable[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def _as_typed(value: Any) -> str:
    """Returns a variable's value as it would be given to `--set`."""
    return os.fspath(value) if isinstance(value, (str, os.PathLike)) else dumps(value)
