"""Several saved results as one: the ranks of a run, separate runs, or both."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from runner.core.reasons.trouble import Trouble
from runner.core.results import LOST_RANK, UNFINISHED, CaseResult, ExitCode, Host, Outcome, Results
from runner.core.results.rank_names import named

MISSING = "missing-rank"  # the check of the error that stands in for a rank's results
OTHER_SUITE = "other-suite"  # that of the error of a rank that did not run what the others ran
MAX_RANKS = 1 << 17  # no job is larger, so a damaged file cannot ask for errors without end


@dataclass
class _Run:
    """What one launch left behind. A rank's cases keep their order, and each name appears once."""

    hosts: dict[int | None, Host] = field(default_factory=dict)
    cases: dict[tuple[int | None, str], CaseResult] = field(default_factory=dict)

    def fact(self, name: str) -> object:
        return next((host.facts[name] for host in self.hosts.values() if name in host.facts), None)

    def has(self, rank: int | None) -> bool:
        return rank in self.hosts and bool(self.hosts[rank].name)

    def includes(self, other: "_Run") -> bool:
        """Returns whether `other` is more of the same launch, or a copy of some of it. Both have ranks."""
        mine, theirs = self.fact("run_id"), other.fact("run_id")
        if (mine and theirs) or self.fact("suite_id"):  # what has a suite's id always has its launch's too
            return mine == theirs
        sizes = {str(size) for size in (self.fact("world_size"), other.fact("world_size")) if size}
        names = ((self.hosts.get(rank, host).name, host.name) for rank, host in other.hosts.items())
        return (
            len(sizes) < 2
            and all(one == two or not (one and two) for one, two in names)
            and all(self.cases.get(key, case) == case for key, case in other.cases.items())
        )

    def add(self, other: "_Run") -> None:
        for rank, host in other.hosts.items():
            if rank not in self.hosts or len(host.facts) > len(self.hosts[rank].facts):
                self.hosts[rank] = host
        for key, case in other.cases.items():
            self.cases.setdefault(key, case)

    def mark_missing_ranks(self) -> None:
        size = self.fact("world_size")
        if not self.ranked() or not isinstance(size, int):
            return
        for rank in set(range(min(size, MAX_RANKS))) - {rank for rank, _ in self.cases}:
            message = f"rank {rank} of {size} left no results"
            hint = "Add that rank's saved JSON, or see the launcher's log for why it did not finish."
            case = CaseResult(f"results[rank{rank}]", "runner", MISSING, Outcome.ERROR, rank=rank, message=message)
            self.cases[rank, case.name] = replace(case, hint=hint)
            self.hosts.setdefault(rank, Host("", rank))

    def mark_other_suites(self) -> None:
        """Adds an error for each rank that ran another suite than most did or, in a tie, than the lowest."""
        suites: dict[int | None, object] = {
            rank: host.facts["suite_id"] for rank, host in self.hosts.items() if "suite_id" in host.facts
        }
        if not suites and self.ranked():  # release 0.1 saved no id, but its cases name their suites and checks
            checks: dict[int | None, set[tuple[str, str]]] = defaultdict(set)
            for case in self.cases.values():
                checks[case.rank] |= {(case.suite, case.check)} if case.check != "target" else set()
            finished = {rank for rank, host in self.hosts.items() if "packages" in host.facts}
            cut_short = {case.rank for case in self.cases.values() if case.suite == "runner" and case.outcome.bad}
            whole = finished - cut_short
            suites = {rank: sorted(found) for rank, found in checks.items() if rank in whole}
        ranks: dict[str, list[int]] = defaultdict(list)
        for rank in sorted(rank for rank in suites if rank is not None):
            ranks[str(suites[rank])].append(rank)
        usual = max(ranks.values(), key=len, default=[])
        for rank in (rank for odd in ranks.values() if odd is not usual for rank in odd):
            message = f"rank {rank} ran another suite, or other cases of it, than {named(usual)}"
            hint = "Give every host the same suite files and every rank the same command line."
            case = CaseResult(f"same-suite[rank{rank}]", "runner", OTHER_SUITE, Outcome.ERROR, rank=rank)
            self.cases[rank, case.name] = replace(case, message=message, hint=hint)

    def ranked(self) -> bool:
        return any(rank is not None for rank in self.hosts) or any(rank is not None for rank, _ in self.cases)


def merge(parts: list[Results]) -> Results:
    """Merges in rank order. What is given twice counts once, and a rank that left nothing becomes an error.

    Where there are several runs, each is named after its first host and its cases' names end in @that name.
    """
    # Rank 0's account comes first and stands: it alone knew why a rank stopped.
    runs = _gathered(sorted((piece for part in parts for piece in _runs_in(part)), key=lambda piece: -len(piece.hosts)))
    hosts: list[Host] = []
    cases: list[CaseResult] = []
    seen: Counter[str] = Counter()
    for run in runs:
        run.mark_other_suites()
        run.mark_missing_ranks()
        own_hosts = sorted(run.hosts.values(), key=_rank_order)
        own_cases = sorted(run.cases.values(), key=_rank_order)
        if len(runs) > 1:
            label = next((host.name for host in own_hosts if host.name), "unknown")
            seen[label] += 1
            label += f"#{seen[label]}" if seen[label] > 1 else ""
            own_hosts = [replace(host, run=label) for host in own_hosts]
            own_cases = [replace(case, name=f"{case.name}@{label}", run=label) for case in own_cases]
        else:  # the results themselves say when it started
            own_hosts = [replace(host, started="") for host in own_hosts]
        hosts += own_hosts
        cases += own_cases
    signals = [part.stopped for part in parts if part.stopped]
    # A launcher answers a rank's death by terminating the others.
    if any(case.check in (MISSING, LOST_RANK, UNFINISHED) for case in cases):
        signals = [signal for signal in signals if signal is not ExitCode.TERMINATED]
    return Results(
        tuple(cases),
        tuple(hosts),
        started=min((part.started for part in parts if part.started), default=""),
        seconds=max((part.seconds for part in parts), default=0.0),
        # Strict where that decides a part's verdict, and never where it would fail parts that all passed.
        strict=any(part.strict_offenders for part in parts) or all(part.strict for part in parts),
        stopped=min(signals, default=None),
        changes=parts[0].changes if len(parts) == 1 else None,
    )


def contains(whole: Results, part: Results) -> bool:
    """Returns whether every case that a run has saved in `part` is also in `whole`, with the same host and result."""
    return _saved_cases(part) <= _saved_cases(whole)


def _saved_cases(results: Results) -> set[tuple[object, ...]]:
    return {
        (run.hosts[rank].name if rank in run.hosts else "", rank, name, case.outcome, case.seconds, case.message)
        for run in _runs_in(results)
        for (rank, name), case in run.cases.items()
        if case.trouble != Trouble.SILENT  # what a merge has said of a host without results
    }


def _gathered(pieces: list[_Run]) -> list[_Run]:
    """Joins the pieces into runs. A piece's run is looked up and never searched for: there may be thousands."""
    runs: list[_Run] = []
    launches = _Launches()
    alone: dict[object, _Run] = {}
    namesakes = Counter(tuple(host.name for host in piece.hosts.values()) for piece in pieces)
    for piece in pieces:
        if piece.ranked():
            home = launches.home_of(piece)
        else:
            names = tuple(host.name for host in piece.hosts.values())
            home = alone.setdefault(repr(piece) if namesakes[names] > 1 else names, piece)
        if home is piece:
            runs.append(piece)
    return runs


class _Launches:
    """A piece is known by its launch's id. In release 0.1, a rank that finished early saved none."""

    def __init__(self) -> None:
        self._all: list[_Run] = []
        self._by_id: dict[str, _Run] = {}
        self._by_case: dict[str, list[_Run]] = defaultdict(list)  # by the first case of each of their ranks
        self._filled: Counter[object] = Counter()  # for each rank, how many of the first launches are known to have it

    def home_of(self, piece: _Run) -> _Run:
        """Returns the launch to which the piece has been added, or the piece itself as a new one."""
        run_id, firsts = piece.fact("run_id"), {rank: case for (rank, _), case in reversed(piece.cases.items())}
        marks = [f"{case.name} {case.seconds}" for case in firsts.values()]
        home = self._by_id.get(str(run_id)) if run_id else None
        if home is None and not any("suite_id" in host.facts for host in piece.hosts.values()):
            copies = (run for mark in marks[:1] for run in self._by_case[mark])
            home = next((run for run in chain(copies, self._lacking(piece)) if run.includes(piece)), None)
        if home is None:
            self._all.append(home := piece)
        home.add(piece)
        if run_id:
            self._by_id[str(run_id)] = home
        for mark in marks:
            self._by_case[mark].append(home)
        return home

    def _lacking(self, piece: _Run) -> Iterator[_Run]:
        """Returns the launches that may still lack the piece's first rank."""
        rank, launches = next(iter(piece.hosts), None), self._all
        while self._filled[rank] < len(launches) and launches[self._filled[rank]].has(rank):
            self._filled[rank] += 1
        return (launches[index] for index in range(self._filled[rank], len(launches)))


def _runs_in(part: Results) -> Iterator[_Run]:
    """Undoes an earlier merge, so that merging in steps gives what merging at once does."""
    runs: dict[str, _Run] = defaultdict(_Run)
    for host in part.hosts:
        started = host.started if host.started or host.run else part.started
        runs[host.run].hosts[host.rank] = replace(host, run="", started=started)
    for case in part.cases:
        if case.check not in (MISSING, OTHER_SUITE):
            bare = replace(case, name=case.name.removesuffix(f"@{case.run}"), run="") if case.run else case
            runs[case.run].cases[bare.rank, bare.name] = bare
    return iter(runs.values())


def _rank_order(record: Host | CaseResult) -> tuple[bool, int]:
    return record.rank is None, record.rank or 0
