"""Results host by host: which hosts have given none lately, and which are to be drained."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path

from runner.core.documents.problems import Problem, Source, SuiteError, quote
from runner.core.encoding import NotText, decode
from runner.core.reasons.trouble import Trouble
from runner.core.results import CaseResult, Host, Outcome, Results
from runner.report.states import NodeStatus, State, verdict

SILENT_HOST = "silent-host"  # the check of the error that stands in for a host's fresh results
HOST_NAME = re.compile(r"\w[\w.-]*")
MAX_HOSTS_BYTES = 2**24
UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


@dataclass
class Node:
    """All that the results hold of one host: every rank on it, and every run."""

    name: str
    cases: list[CaseResult] = field(default_factory=list)
    started: datetime | None = None  # its latest run

    @property
    def verdict(self) -> NodeStatus:
        return verdict(self.cases)


def nodes(results: Results) -> list[Node]:
    found: dict[str, Node] = {}
    names = {host.place: host.name for host in results.hosts}
    for host in results.hosts:
        node = found.setdefault(host.name, Node(host.name))
        started = host.started if host.started or host.run else results.started
        node.started = max(filter(None, [node.started, _time(started)]), default=None)
    for case in results.cases:
        name = names.get(case.place, "")
        found.setdefault(name, Node(name)).cases.append(case)
    return list(found.values())


def standings(results: Results) -> dict[str, list[tuple[str, str]]]:
    """The closing lists of a report on several hosts, by title: each host with its reason. The last may be empty."""
    if len({host.name for host in results.hosts}) < 2 and not any(case.check == SILENT_HOST for case in results.cases):
        return {}
    hosts: dict[State, list[tuple[str, str]]] = defaultdict(list)
    for node in sorted(nodes(results), key=lambda node: node.name):
        if node.name:
            hosts[(found := node.verdict).state].append((node.name, found.reason))
    unknown = {"Hosts that could not be judged": hosts[State.UNKNOWN]} if hosts[State.UNKNOWN] else {}
    return unknown | {"Hosts to drain": hosts[State.CRITICAL]}


def read_hosts(path: str) -> list[str]:
    """Reads a file of host names, between spaces, commas or line ends. `#` starts a comment."""
    try:
        with Path(path).open("rb") as file:
            source = Source(path, decode(file.read(MAX_HOSTS_BYTES)))
    except NotText as error:
        raise SuiteError([Problem(Source(path), str(error))]) from None
    names = []
    for number, line in enumerate(source.lines):
        for word in re.finditer(r"[^\s,]+", line.partition("#")[0]):
            if not HOST_NAME.fullmatch(word[0]):
                advice = "; expand a range with `scontrol show hostnames`" if "[" in word[0] else ""
                raise SuiteError(
                    [Problem(source, f"{quote(word[0])} is not a host's name{advice}", number, word.start())]
                )
            names.append(word[0])
    if not names:
        raise SuiteError([Problem(source, "it names no host, so none could be missed")])
    return list(dict.fromkeys(names))


def with_silence(parts: list[Results], expected: list[str], max_age: float | None, now: datetime) -> list[Results]:
    """The results to merge, with an error for each host that has none, or none from the last `max_age` seconds."""
    parts = [_without_silence(part, keep_missing=not expected, keep_old=max_age is None) for part in parts]
    latest: dict[str, datetime | None] = {}
    for node in (node for part in parts for node in nodes(part) if any(c.check != SILENT_HOST for c in node.cases)):
        latest[node.name] = max(filter(None, [latest.get(node.name), node.started]), default=None)
    old = {name: why for name, started in latest.items() if name and (why := _too_old(started, max_age, now))}
    whole, short = {name.lower() for name in latest}, {name.lower().partition(".")[0] for name in latest}
    missing = [name for name in expected if not _among(name.lower(), whole, short)]
    absent = (Results((_silence("missing-results", "no results"),), (Host(name),)) for name in missing)
    return [*(_marked(part, old) for part in parts), *absent]


def unreadable(path: str, why: str) -> Results:
    """Returns an error in place of one host's damaged file, which must not cost the report on all the others."""
    return Results((_silence("unreadable-results", why),), (Host(Path(path).name),))


def _among(name: str, whole: set[str], short: set[str]) -> bool:
    """Returns whether a host is among those with results. A name without a domain stands for that name in any."""
    return name in short or name in whole or name.partition(".")[0] in whole


def _too_old(started: datetime | None, max_age: float | None, now: datetime) -> str:
    if max_age is None:
        return ""
    if started is None:
        return "its results do not say when they were made"
    age = (now - started).total_seconds()
    if age < -max_age:
        return f"its results are dated {_span(-age)} ahead; check its clock"
    return f"its results are {_span(age)} old, and --max-age is {_span(max_age)}" if age > max_age else ""


def _marked(part: Results, old: dict[str, str]) -> Results:
    firsts = {(host.run, host.name): host for host in reversed(part.hosts) if host.name in old}
    errors = [_silence("old-results", old[host.name], host) for host in firsts.values()]
    return replace(part, cases=(*part.cases, *errors)) if errors else part


def _without_silence(part: Results, keep_missing: bool, keep_old: bool) -> Results:
    """Removes the errors that an earlier merge added for silent hosts, so that they are found anew."""
    kept = {"missing-results": keep_missing, "old-results": keep_old}
    stale = tuple(name for name, keep in kept.items() if not keep)
    cases = tuple(case for case in part.cases if not (case.check == SILENT_HOST and case.name.startswith(stale)))
    if len(cases) == len(part.cases):
        return part
    places = {case.place for case in cases}
    return replace(part, cases=cases, hosts=tuple(host for host in part.hosts if host.place in places))


def _silence(name: str, message: str, host: Host | None = None) -> CaseResult:
    hint = "See whether the host is up, and whether its check runs and its results are collected."
    run, rank = host.place if host else ("", None)
    name += (f"[rank{rank}]" if rank is not None else "") + (run and f"@{run}")
    rest = {"message": message, "hint": hint, "run": run, "trouble": Trouble.SILENT.value}
    return CaseResult(name, "runner", SILENT_HOST, Outcome.ERROR, rank=rank, **rest)  # type: ignore[arg-type]


def _time(text: str) -> datetime | None:
    try:
        time = datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        return None
    return time if time.tzinfo else time.replace(tzinfo=timezone.utc)


def _span(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in UNITS if seconds >= size), UNITS[-1])
    return f"{round(seconds / size, 1):g} {unit}"
