"""Keeps a job from passing if a kernel for which the user gave a reference was never checked."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from runner.core.results import CaseResult, Outcome

NOT_FOUND = "the job never defined or imported it"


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
        skipped = partial(replace, outcome=Outcome.SKIPPED, message="\n".join(lines))
        return [skipped(case) if lines and case.outcome is Outcome.PASSED else case for case in cases]
