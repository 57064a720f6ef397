"""Faults of torch and torch-xla themselves, as `known_faults.yaml` records them.

Each row names its hardware, its versions and the largest error that it explains. They say nothing of the machine, so in
the sweep and in a workload's replay they warn. A model or a job that meets one still fails, and is told of the row.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from runner.core.documents.loader import read_shipped_yaml
from runner.core.reasons.excuses import ErrorSize, Finding


@dataclass(frozen=True)
class Symptom:
    """How a fault shows: by an error of bounded size, by an exception, or by a wrong shape or dtype."""

    call: str
    result: str = ""
    error: Mapping[str, float] = field(default_factory=dict)  # by dtype
    garbage: float = 0
    raises: str = ""
    flaw: str = ""
    terms: Sequence[float] = (0, math.inf)
    flag: str = ""

    def resembles(self, finding: Finding) -> bool:
        if not (re.match(self.call, finding.call) and re.fullmatch(self.result, finding.result)):
            return False
        if self.raises:
            return bool(re.search(self.raises, finding.raised))
        if self.flaw:
            return self.flaw == finding.flaw
        flagged = not self.flag or self.flag in finding.flags
        fewest, most = self.terms
        return flagged and finding.dtype in self.error and fewest <= finding.terms <= most

    def bound(self, dtype: str) -> ErrorSize | None:
        """Returns the largest error that this explains, or None for an exception, a shape or a dtype."""
        return ErrorSize(self.garbage, self.error[dtype]) if self.error else None


@dataclass(frozen=True)
class Platform:
    hardware: frozenset[str]
    device: str
    versions: Mapping[str, str]


@dataclass(frozen=True)
class KnownFault:
    name: str
    explanation: str
    hardware: Sequence[str]
    versions: Mapping[str, str]
    symptoms: Sequence[Symptom]
    device: str = ""

    def __str__(self) -> str:
        return f"known fault {self.name}: {self.explanation}"

    def has_hardware(self, platform: Platform) -> bool:
        driven = self.versions.keys() <= platform.versions.keys()
        return (
            driven and not platform.hardware.isdisjoint(self.hardware) and bool(re.search(self.device, platform.device))
        )

    def shares_a_driver(self, platform: Platform) -> bool:
        """Returns whether the fault is in a package that drives this device too, as torch-xla does a TPU."""
        return bool((self.versions.keys() & platform.versions.keys()) - {"torch"})

    def objection(self, platform: Platform) -> str:
        """Returns why the fault does not apply to the platform, if so. A nightly build counts as its release."""
        if not self.has_hardware(platform):
            return f"that has not been measured on {platform.device} ({self.explanation})"
        for package, wanted in self.versions.items():
            if Version(platform.versions[package]).base_version not in SpecifierSet(wanted):
                return f"it is recorded for {package} {wanted}, and this is {platform.versions[package]}"
        return ""


@cache
def known_faults() -> tuple[KnownFault, ...]:
    rows = read_shipped_yaml(Path(__file__).with_name("known_faults.yaml"))["faults"]
    return tuple(KnownFault(**row | {"symptoms": [Symptom(**entry) for entry in row["symptoms"]]}) for row in rows)


def resembling(platform: Platform, finding: Finding) -> Iterator[tuple[KnownFault, ErrorSize | None]]:
    """Each fault of this hardware or driver that the finding looks like, with the largest error that it explains."""
    for fault in known_faults():
        if fault.has_hardware(platform) or fault.shares_a_driver(platform):
            yield from ((fault, each.bound(finding.dtype)) for each in fault.symptoms if each.resembles(finding))


def objections(platform: Platform, finding: Finding) -> Iterator[tuple[KnownFault, str]]:
    """Yields the same faults, each with the reason why it does not explain the finding. That is empty if it does."""
    for fault, bound in resembling(platform, finding):
        if bound is None or (finding.size and bound.covers(finding.size)):
            yield fault, fault.objection(platform)
        elif finding.size:
            yield fault, f"it explains {bound}, not {finding.size}"


def explaining(platform: Platform, findings: Sequence[Finding | None]) -> KnownFault | None:
    """Returns the fault that explains the first finding, provided that every one of them is explained."""
    explained = []
    for finding in findings:
        alike = objections(platform, finding) if finding else ()
        explained.append(next((fault for fault, objection in alike if not objection), None))
    return explained[0] if explained and all(explained) else None
