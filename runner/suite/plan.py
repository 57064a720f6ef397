"""A plan: the cases to run, each complete in itself."""

from dataclasses import dataclass, field, replace
from typing import Any

from runner.core.secrets.redaction import Redactor
from runner.suite.registry import CheckSpec

DEFAULT_TIMEOUT = 300.0


@dataclass(frozen=True, slots=True)
class Entry:
    """What the cases of one item under `checks` have in common."""

    name: str  # with the prefix of its suite, if it has one
    suite: str
    check: CheckSpec
    timeout: float = DEFAULT_TIMEOUT
    seed: int = 0
    tolerances: dict[str, Any] = field(default_factory=dict)  # by dtype; "*" is the entry's own
    env: dict[str, str] = field(default_factory=dict)
    expect: dict[str, Any] = field(default_factory=dict)
    raises: str = ""
    when: dict[str, list[Any]] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    hint: str = ""
    retries: int = 0
    xfail: str = ""
    severity: str = "fail"
    notes: tuple[str, ...] = ()  # keys that were given and have no effect
    fault: str = ""  # planted in the worker by `runner selftest`


@dataclass(frozen=True, slots=True)
class Case:
    entry: Entry
    target: str | None
    parts: tuple[str, ...] = ()  # the rest of the name
    options: dict[str, Any] = field(default_factory=dict)
    recording: dict[str, Any] = field(default_factory=dict)  # what `--record` and `--against` ask of the worker

    @property
    def name(self) -> str:
        parts = (self.target, *self.parts) if self.target else self.parts
        return f"{self.entry.name}[{','.join(parts)}]" if parts else self.entry.name

    @property
    def each_device(self) -> bool:
        return self.target is not None and self.target.endswith("*")

    def on_device(self, index: int | str) -> "Case":
        """Returns one of the cases that a target such as `cuda:*` stands for."""
        return replace(self, target=f"{self.target}".replace("*", str(index)))


def each_of(target: str | None) -> str:
    """Returns the target, such as `cuda:*`, that stands for this one's device among others."""
    return f"{target}".partition(":")[0] + ":*"


@dataclass(frozen=True)
class Request:
    """What the user asked for, on the command line or from Python."""

    suites: tuple[str, ...]
    targets: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    seed: int | None = None
    strict: bool = False
    fail_fast: bool = False
    record: str | None = None
    against: str | None = None
    texts: dict[str, str] = field(default_factory=dict)  # the YAML of each of `suites` that is a mapping, not a file


@dataclass(frozen=True)
class Plan:
    request: Request
    cases: tuple[Case, ...]
    warnings: tuple[str, ...] = ()  # about the selection as a whole
    required_targets: tuple[str, ...] = ()  # named with `--target`, so they must be there even if no case runs on them
    suite_id: str = ""  # the same wherever the same suites and selection were planned
    redact: Redactor = field(default_factory=Redactor, compare=False)  # knows the secrets of the request and suites
