"""Which cases `--record` and `--against` apply to, and their files."""

import os
from dataclasses import replace
from typing import Any

from runner.core.documents.problems import Problem, Problems, Source
from runner.core.stored.reading import OverLimit
from runner.report.outputs import DestinationError, Output
from runner.report.records import JOB, files_of, path_of, read_description
from runner.suite.plan import Case, Plan


def with_records(plan: Plan, overwrite: bool) -> Plan:
    """Raises SuiteError, with nothing written, where a record cannot be made or there is none to be had."""
    request, problems = plan.request, Problems()
    if request.record is None and request.against is None:
        return plan

    def refuse(flag: str, message: str) -> Exception:
        return problems.refuse(Problem(Source(flag), plan.redact(message)))

    cases = tuple(_with_record(plan, case, overwrite) for case in plan.cases)
    for flag, folder in (("--against", request.against), ("--record", request.record)):
        if folder == "":
            raise refuse(flag, "name a folder")
        if folder and not any(case.recording for case in cases):
            raise refuse(
                flag, "no selected case has a record; those of `forward`, `backward`, `generate` and `workload` do"
            )
    if request.against and not os.path.isdir(request.against):  # noqa: PTH112  # never raises
        raise refuse("--against", f"there is no folder {request.against}; make the record with --record")
    for path in dict.fromkeys(filter(None, (case.recording.get("against") for case in cases))):
        try:
            read_description(path)
        except OverLimit as error:
            raise refuse("--against", f"a file of the record {path} is {error}") from None
        except (OSError, ValueError):
            pass  # a record that is missing or damaged fails only its own case
    of_jobs = {case.recording.get("record") for case in cases if case.recording.get("keeps") == "job"}
    for path in dict.fromkeys(filter(None, (case.recording.get("record") for case in cases))):
        try:
            for output in [Output(path, JOB)] if path in of_jobs else files_of(path):
                output.claim(overwrite)
        except DestinationError as error:
            raise refuse("--record", str(error)) from None
    return replace(plan, cases=cases)


def _with_record(plan: Plan, case: Case, overwrite: bool) -> Case:
    """Gives the case its record. That is named without the target, so one from any device serves on another."""
    if not case.entry.check.records or case.entry.raises:
        return case
    name, request = plan.redact(replace(case, target=None).name), plan.request
    paths = {"record": request.record, "against": request.against}
    recording: dict[str, Any] = {key: path_of(folder, name) if folder else None for key, folder in paths.items()}
    recording |= {"case": name, "keeps": case.entry.check.records, "overwrite": overwrite}
    return replace(case, recording=recording, options=_without_secret_prompts(plan, case.options))


def _without_secret_prompts(plan: Plan, options: dict[str, Any]) -> dict[str, Any]:
    """Replaces the secrets in a model's prompts before the case runs, as its record keeps their text and tokens."""
    model = options.get("model")
    if not isinstance(model, dict) or "prompts" not in model:
        return options
    return options | {"model": model | {"prompts": plan.redact(model["prompts"])}}
