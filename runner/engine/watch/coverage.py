"""Computes `coverage`: the share of a job's tensor work that is of a kind which was checked and found right."""

from dataclasses import dataclass, field
from typing import Any

from runner.core.reasons.excuses import Cause, WhyNot

ENOUGH = 0.5  # with less coverage than this, a job is not verified


@dataclass(frozen=True)
class Work:
    """Seconds that were spent inside ops and compiled regions. Random draws are left out."""

    verified: float = 0.0
    wrong: float = 0.0
    unverified: dict[str, float] = field(default_factory=dict)  # by op or region
    reasons: dict[str, WhyNot] = field(default_factory=dict)  # for those, and for random draws and collectives

    @classmethod
    def from_journal(cls, work: dict[str, Any]) -> "Work":
        unverified, reasons = {}, {}
        for name, entry in work["unverified"].items():
            reasons[name] = WhyNot(Cause[entry["cause"]], entry["why"])
            if entry["seconds"] is not None and reasons[name].cause is not Cause.RANDOM:
                unverified[name] = entry["seconds"]
        return cls(work["verified"], work["wrong"], unverified, reasons)

    def __add__(self, other: "Work") -> "Work":
        names = self.unverified | other.unverified
        unverified = {name: self.unverified.get(name, 0) + other.unverified.get(name, 0) for name in names}
        return Work(self.verified + other.verified, self.wrong + other.wrong, unverified, other.reasons | self.reasons)

    @property
    def total(self) -> float:
        return self.verified + self.wrong + sum(self.unverified.values())

    @property
    def coverage(self) -> float | None:
        """Rounded down to two digits, so that it is 1 only if all is verified. None if there was no work."""
        if not self.total:
            return None
        percent = int(self.verified / self.total * 100)
        return min(percent, 99 if self.unverified else 100) / 100

    @property
    def shares(self) -> dict[str, float]:
        """The share of each op or region that is not verified, the largest first."""
        ordered = sorted(self.unverified.items(), key=lambda item: -item[1])
        return {name: seconds / (self.total or 1) for name, seconds in ordered}


def of_rank(devices: dict[str, Work]) -> float | None:
    """The coverage of all of a rank's work, or of the work on its accelerators if that is lower.

    So the ops of a data loader on the CPU cannot make up for a model that was not verified.
    """
    everywhere = sum(devices.values(), Work())
    accelerated = sum((work for device, work in devices.items() if device != "cpu"), Work())
    return min((work.coverage for work in (everywhere, accelerated) if work.coverage is not None), default=None)
