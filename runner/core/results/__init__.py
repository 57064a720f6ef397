"""What a run found. Reporters read these records and nothing else."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any

from runner.core.results.rank_names import without_rank

Place = tuple[str, int | None]  # a run and a rank: what ties a case to its host
LOST_RANK = "rank"  # the check of the error that rank 0 records for a rank that died, hung or never came
UNFINISHED = "unfinished"  # the check of the error that keeps a report red until its run ends


class Outcome(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    ERROR = "error"
    SKIPPED = "skipped"

    @property
    def bad(self) -> bool:
        return self in (Outcome.FAILED, Outcome.ERROR)


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    NOTHING_VERIFIED = 3
    INTERRUPTED = 130
    TERMINATED = 143


@dataclass(frozen=True, slots=True)
class Diagnosis:
    rule: str
    cause: str
    fix: str


@dataclass(frozen=True, slots=True)
class CaseResult:
    name: str
    suite: str
    check: str
    outcome: Outcome
    target: str | None = None  # as written; None for a case that needs no device
    device: str | None = None  # what the target turned out to be, such as cuda:0
    rank: int | None = None
    seconds: float = 0.0
    message: str = ""
    details: str = ""  # a traceback or other evidence
    values: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    diagnoses: tuple[Diagnosis, ...] = ()
    hint: str = ""
    rerun: str = ""
    stdout: str = ""
    stderr: str = ""
    applicable: bool = True  # False for a skip that `--strict` accepts
    run: str = ""  # which of several merged runs this is from; the name then ends in @run
    trouble: str = ""  # a `Trouble`: what kind of thing went wrong
    subject: str = ""  # with what, in a few words, such as `bf16 matmul`

    @property
    def place(self) -> Place:
        return self.run, self.rank

    @property
    def devices(self) -> list[str]:
        """The case's devices. There is only one, except where a failure lies between several."""
        return self.device.split(", ") if self.device else []

    @property
    def common_name(self) -> str:
        """The name that this case has on every rank and machine."""
        name = self.name.removesuffix(f"@{self.run}") if self.run else self.name
        return name if self.rank is None else without_rank(name)


@dataclass(frozen=True, slots=True)
class Host:
    """One machine, or one rank's view of it."""

    name: str
    rank: int | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    devices: dict[str, str] = field(default_factory=dict)  # device -> product name, for the devices in use
    run: str = ""
    started: str = field(default="", compare=False, repr=False)  # its own run's start, once runs are merged

    @property
    def place(self) -> Place:
        return self.run, self.rank

    @property
    def label(self) -> str:
        if self.rank is None:
            return self.run or self.name
        return f"rank {self.rank}" + (f" on {self.name}" if self.name else "") + (f" @{self.run}" if self.run else "")


@dataclass(frozen=True, slots=True)
class Difference:
    """One difference from a baseline or from peers."""

    kind: str
    text: str


@dataclass(frozen=True, slots=True)
class Results:
    cases: tuple[CaseResult, ...]
    hosts: tuple[Host, ...] = ()
    started: str = ""  # ISO 8601, UTC
    seconds: float = 0.0
    strict: bool = False
    stopped: ExitCode | None = None  # why the run ended early: a signal, or a suite that would not load
    changes: tuple[Difference, ...] | None = None  # since the baseline; None without one

    @property
    def counts(self) -> Counter[Outcome]:
        return Counter(case.outcome for case in self.cases)

    @property
    def strict_offenders(self) -> list[CaseResult]:
        """The cases that only `--strict` holds against the run."""
        if not self.strict:
            return []
        return [c for c in self.cases if c.warnings or (c.outcome is Outcome.SKIPPED and c.applicable)]

    @property
    def exit_code(self) -> ExitCode:
        if self.stopped is not None:
            return self.stopped
        if any(case.outcome.bad for case in self.cases) or self.strict_offenders:
            return ExitCode.FAILED
        return ExitCode.NOTHING_VERIFIED if self.unverified else ExitCode.OK

    @property
    def unverified(self) -> list[Place]:
        """The runs and ranks on which nothing passed, or nothing on a device. One's pass says nothing of another."""
        on_device = {case.run for case in self.cases if case.target}
        passed = {c.place for c in self.cases if c.outcome is Outcome.PASSED and (c.target or c.run not in on_device)}
        places = dict.fromkeys([*(case.place for case in self.cases), *(host.place for host in self.hosts)])
        return [place for place in places or [("", None)] if place not in passed]

    @property
    def ok(self) -> bool:
        return self.exit_code is ExitCode.OK

    @property
    def lost_places(self) -> set[Place]:
        """The runs and ranks that did not last until their end."""
        return {case.place for case in self.cases if case.check in (LOST_RANK, UNFINISHED)}

    def verified_devices(self) -> list[tuple[Host, str]]:
        """Returns the devices on which something passed and nothing failed, on a rank that lasted the run."""
        passed = {(c.place, c.device) for c in self.cases if c.outcome is Outcome.PASSED}
        passed -= {(c.place, device) for c in self.cases if c.outcome.bad for device in c.devices}
        lost = self.lost_places
        hosts = (host for host in self.hosts if host.place not in lost)
        return [(host, device) for host in hosts for device in host.devices if (host.place, device) in passed]
