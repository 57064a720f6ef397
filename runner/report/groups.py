"""Saying once what happened on many ranks or machines, and naming where."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby

from runner.core.results import CaseResult, Host, Outcome, Results
from runner.report.text import advice, evidence, some

NUMBER = re.compile(r"\d[\d.,e+-]*")
MAX_MACHINES_NAMED = 4


@dataclass(frozen=True)
class Group:
    """One case, wherever it ended in the same way. `case` is the first of them."""

    case: CaseResult
    count: int
    where: str  # empty for a run on one machine
    also: tuple[str, ...] = ()  # other cases with the same cause in the same places

    @property
    def advice(self) -> list[tuple[str, str]]:
        return advice(self.case) + ([("also", some(list(self.also), 6))] if self.also else [])

    @property
    def name(self) -> str:
        return self.case.name if self.count == 1 and not self.case.run else self.case.common_name

    @property
    def title(self) -> str:
        device = self.case.device if self.count == 1 else None
        place = ", ".join(filter(None, [device, self.where]))
        return f"{self.name} on {place}" if place else self.name


class Places:
    """Looks up and names the hosts of cases."""

    def __init__(self, results: Results) -> None:
        self._hosts = {host.place: host for host in results.hosts}
        self.several = len(results.hosts) > 1 or any(case.run or case.rank for case in results.cases)

    def host(self, case: CaseResult) -> Host:
        return self._hosts.get(case.place) or Host("", case.rank, run=case.run)

    def of(self, cases: Iterable[CaseResult]) -> str:
        return where(map(self.host, cases)) if self.several else ""


def grouped(cases: Iterable[CaseResult], places: Places) -> list[Group]:
    alike: dict[object, list[CaseResult]] = defaultdict(list)
    for case in cases:
        alike[case.common_name, case.outcome, _words(case)].append(case)
    return [Group(same[0], len(same), places.of(same)) for same in alike.values()]


def problems(results: Results, but: Iterable[CaseResult] = ()) -> list[Group]:
    """Returns what the reader must look at: failures and errors, then warnings and whatever `--strict` rejects.

    Cases with one cause are one problem, so that a single bad setting does not bury the rest.
    """
    strict, shown = set(map(id, results.strict_offenders)), set(map(id, but))
    cases = (c for c in results.cases if (c.outcome.bad or c.warnings or id(c) in strict) and id(c) not in shown)
    by_cause: dict[object, list[Group]] = defaultdict(list)
    for group in grouped(cases, Places(results)):
        case = group.case
        cause = (case.diagnoses or case.message, case.warnings, evidence(case))
        by_cause[cause, case.outcome, case.hint, case.device, group.where].append(group)
    found = [replace(first, also=tuple(group.case.common_name for group in rest)) for first, *rest in by_cause.values()]
    return sorted(found, key=lambda group: not group.case.outcome.bad)


def _words(case: CaseResult) -> str:
    """Returns what a case says, without the figures that differ from device to device."""
    if not (case.message or case.warnings or case.diagnoses):
        return ""
    return NUMBER.sub("0", "\n".join([case.message, *case.warnings, *(found.cause for found in case.diagnoses)]))


def failing_hosts(results: Results) -> str:
    """Returns where the failures are, in a run of several ranks or machines."""
    places = Places(results)
    return places.of(case for case in results.cases if case.outcome.bad)


def standing(case: CaseResult) -> str:
    """Returns the outcome, with a pass that warns set apart."""
    return "warned" if case.warnings and case.outcome is Outcome.PASSED else case.outcome.value


def where(hosts: Iterable[Host]) -> str:
    """Names hosts briefly, however many there are, as in `ranks 0-7 (node-a), rank 12 (node-b)`."""
    runs: dict[str, dict[int | None, str]] = defaultdict(dict)
    for host in hosts:
        runs[host.run][host.rank] = host.name
    told = []
    for run, names in runs.items():
        machines = dict.fromkeys(names.values())
        if len(machines) > MAX_MACHINES_NAMED:
            told.append(_in_run(run, names))
        else:
            told += [_in_run(run, {rank: name for rank, name in names.items() if name == one}) for one in machines]
    return some(told)


def number_ranges(numbers: Iterable[int]) -> list[str]:
    """Returns each run of consecutive numbers as text, such as `0-2` and `5`."""
    runs = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return [f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans]


def _in_run(run: str, names: dict[int | None, str]) -> str:
    ranks = sorted(rank for rank in names if rank is not None)
    machines = some(list(dict.fromkeys(filter(None, names.values()))), 2)
    if not ranks:
        return run or machines
    numbers = number_ranges(ranks)
    listed = ", ".join(numbers[:8]) + (f", ... {len(ranks):,} in all" if numbers[8:] else "")
    return f"rank{'s' if ranks[1:] else ''} {listed}" + (f" ({machines})" if machines else "") + (run and f" @{run}")
