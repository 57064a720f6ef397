"""Keeps a run or a job from passing in silence if a kernel that was given a reference was never called."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from runner.core.results import CaseResult, Outcome

NOT_FOUND = "the job never defined or imported it"


def uncalled_kernels(values: Sequence[Mapping[str, Any]]) -> list[tuple[int, str]]:
    """Takes the values of a run's cases. Returns a warning for each kernel that none called, with its first case.

    A suite may have several models, each with kernels of its own, so one case is enough.
    """
    reports = {at: found for at, one in enumerate(values) if isinstance(found := one.get("references"), dict)}
    settled = {name for report in reports.values() for name, called in report.items() if called}
    warnings = []
    for at, report in reports.items():
        for name in sorted(report.keys() - settled):
            warnings.append((at, f"`references` has {name}, but no model called it, so it is not checked"))
            settled.add(name)
    return warnings


class References:
    """What the job's processes have said of each name. One process that calls a kernel is enough."""

    def __init__(self) -> None:
        self._why_unchecked: dict[str, str] = {}

    def add(self, name: str, why_unchecked: str) -> None:
        if self._why_unchecked.get(name) != "":
            self._why_unchecked[name] = why_unchecked

    def applied_to(self, cases: list[CaseResult], references: Mapping[str, str]) -> list[CaseResult]:
        reasons = {name: self._why_unchecked.get(name, NOT_FOUND) for name in references}
        lines = [
            f"inconclusive: {name} was not checked against its reference: {why}" for name, why in reasons.items() if why
        ]

        def skipped(case: CaseResult) -> CaseResult:
            return replace(case, outcome=Outcome.SKIPPED, message="\n".join([*lines, case.message]).strip())

        return [skipped(case) if lines and not case.outcome.bad else case for case in cases]
