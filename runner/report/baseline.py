"""What changed since an earlier run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Generic, TypeVar

from runner.core.results import CaseResult, Difference, Host, Outcome, Results
from runner.report.groups import Places, where
from runner.report.measures import number, rates, steady_facts
from runner.report.text import figure, named, quantity, some

RATE_MOVED = 0.10
ERROR_MOVED = 2.0  # times, either way
# An error below this share of its limit changes by rounding alone, so its changes are not reported.
NEGLIGIBLE = 0.01
KINDS = ("failing", "lost", "fixed", "fact", "error", "rate")  # in the order shown

Item = TypeVar("Item")
Change = tuple[str, str, float, str]  # its kind, what changed, by how much, and in words


class _Counterparts(Generic[Item]):
    """The baseline's records for a host: its own where it was there, else its rank's, else everyone's."""

    def __init__(self) -> None:
        self._found: dict[object, list[Item]] = defaultdict(list)

    def add(self, subject: str, host: Host, item: Item) -> None:
        for key in self._keys(subject, host):
            self._found[key].append(item)

    def get(self, subject: str, host: Host) -> Sequence[Item]:
        return next((self._found[key] for key in self._keys(subject, host) if key in self._found), ())

    @staticmethod
    def _keys(subject: str, host: Host) -> list[object]:
        return [(subject, host.name, host.rank), (subject, host.name), (subject, host.rank), subject]


def changes(old: Results, new: Results) -> tuple[Difference, ...]:
    found = [*_case_changes(old, new), *_absent(old, new), *_fact_changes(old, new)]
    return tuple(sorted(found, key=lambda finding: KINDS.index(finding.kind)))


def _case_changes(old: Results, new: Results) -> Iterator[Difference]:
    """Yields how the cases have changed. A change on many ranks is given once, with the figures of the largest."""
    old_places, places = Places(old), Places(new)
    before: _Counterparts[CaseResult] = _Counterparts()
    for case in old.cases:
        before.add(case.common_name, old_places.host(case), case)
    moved: dict[tuple[str, str, str], list[tuple[float, str, CaseResult]]] = defaultdict(list)
    summaries: dict[int, _Before] = {}
    for case in new.cases:
        earlier = before.get(case.common_name, places.host(case))
        if id(earlier) not in summaries:
            summaries[id(earlier)] = _Before(earlier)
        for kind, what, size, text in summaries[id(earlier)].changes_to(case):
            moved[kind, case.common_name, what].append((size, text, case))
    for (kind, name, _), instances in moved.items():
        text = max(instances, key=lambda instance: instance[0])[1]
        place = places.of(case for _, _, case in instances)
        most = "at most, " if kind in ("rate", "error") and instances[1:] else ""
        yield Difference(kind, f"{name}{place and f' on {place}'}: {most}{text}")


class _Before:
    """How one case did in the baseline: its usual outcome and median figures, where it has several counterparts."""

    def __init__(self, cases: Sequence[CaseResult]) -> None:
        outcomes = [case.outcome for case in cases]
        self.outcome = max(Outcome, key=outcomes.count) if cases else None
        self.error = _median(cases, lambda case: number(case.values.get("error")))
        measured: dict[str, list[float]] = defaultdict(list)
        for case in cases:
            for key, rate in rates(case).items():
                measured[key].append(rate)
        self.rates = {key: median(found) for key, found in measured.items()}

    def changes_to(self, case: CaseResult) -> Iterator[Change]:
        was, now = self.outcome, case.outcome
        words = f"{was.value if was else 'not in the baseline'}, now {now.value}"
        if now.bad and not (was and was.bad):
            yield "failing", words, 0, words
        elif was and was.bad and now is Outcome.PASSED:
            yield "fixed", words, 0, words
        elif was is Outcome.PASSED and now is Outcome.SKIPPED:
            yield "lost", words, 0, words
        error, floor = number(case.values.get("error")), NEGLIGIBLE * (number(case.values.get("limit")) or 0)
        if error is not None and self.error is not None:
            low, high = sorted((error, self.error))
            if high > ERROR_MOVED * low and high > floor:
                yield "error", str(error > self.error), high - low, f"error {figure(self.error)} -> {figure(error)}"
        for key, rate in rates(case).items():
            if (earlier := self.rates.get(key)) and abs(share := rate / earlier - 1) > RATE_MOVED:
                words = f"{named(key, earlier)} -> {quantity(key, rate)} ({share:+.0%})"
                yield "rate", f"{key} {share > 0}", abs(share), words


def _median(cases: Sequence[CaseResult], read: Callable[[CaseResult], float | None]) -> float | None:
    found = [value for value in map(read, cases) if value is not None]
    return median(found) if found else None


def _absent(old: Results, new: Results) -> Iterator[Difference]:
    now = {case.common_name for case in new.cases}
    passed = dict.fromkeys(case.common_name for case in old.cases if case.outcome is Outcome.PASSED)
    if gone := [name for name in passed if name not in now]:
        yield Difference("lost", f"passed, now not in the run: {some(gone)}")


def _fact_changes(old: Results, new: Results) -> Iterator[Difference]:
    before: _Counterparts[dict[str, str]] = _Counterparts()
    for host in old.hosts:
        if facts := steady_facts(host):
            before.add("", host, facts)
    changed: dict[tuple[str, str, str], list[Host]] = defaultdict(list)
    for host in new.hosts:
        facts, earlier = steady_facts(host), before.get("", host)
        if facts and earlier:
            for key in {**facts, **earlier[0]}:
                was, now = earlier[0].get(key, "absent"), facts.get(key, "absent")
                if was != now and not (key == "device" and "absent" in (was, now)):
                    changed[key, was, now].append(host)
    for (key, was, now), hosts in changed.items():
        yield Difference(
            "fact", f"{key} {was} -> {now}" + (f" on {where(hosts)}" if len(hosts) < len(new.hosts) else "")
        )
