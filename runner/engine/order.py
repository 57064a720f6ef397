"""The order in which a plan's cases run."""

from collections.abc import Callable

from runner.core.contract import BUILT_IN
from runner.engine.troubles import has_own_model
from runner.suite.plan import Case
from runner.suite.registry import Process, Scope

FIRST = ("nvml", "detect")  # whether the devices are there at all
LENGTHY = ("kernels", "compile", "throughput", "workload")
BRIEF = 2.0  # seconds


def in_order(cases: tuple[Case, ...], hurried: bool) -> list[Case]:
    """Returns the cases in the suite's order or, under a deadline, first those that tell the most in the least time.

    A collective that hangs can take the devices along, so only the cases that need a group's case come after it.
    """
    return _sorted(cases, lambda case: (case.entry.check.scope is Scope.GROUP, _cost(case) if hurried else 0))


def _cost(case: Case) -> float:
    check = case.entry.check
    if check.name in FIRST:
        return 0
    if (seconds := check.lasts(case.options)) > BRIEF:
        return 2 + seconds
    foreign = not check.origin.module.startswith(BUILT_IN) or has_own_model(case)
    return 2 if foreign or check.name in LENGTHY or check.process is not Process.SHARED else 1


def _sorted(cases: tuple[Case, ...], key: Callable[[Case], tuple[bool, float]]) -> list[Case]:
    """Sorts the cases by `key`, but keeps each entry together and after the entries that it needs."""
    places: dict[str, tuple[bool, float]] = {}
    for case in cases:
        name = case.entry.name
        places[name] = max([key(case), *(places[other] for other in (name, *case.entry.needs) if other in places)])
    return sorted(cases, key=lambda case: places[case.entry.name])
