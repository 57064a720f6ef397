"""Finds a number in a compiled graph, such as an epsilon, that the same call does not have in the other run.

A graph's ops are not seen, and such a change is often too small to show in its results. The other run may be eager.
"""

import math
from collections import defaultdict

from runner.core.stored.trace import Phase, Result, Role
from runner.engine.watch.parting.causes import Cause, Origin

MAX_LISTED = 4


def other_constant(record: list[Result], run: list[Result], tolerance: float) -> Origin | None:
    """Returns the earliest such number of either run. Two numbers are the same within a relative `tolerance`."""
    found = []
    ours, theirs = _Calls(run), _Calls(record)
    if changed := ours.first_unknown_to(theirs, tolerance):
        call, value, others = changed
        found.append(Origin(Cause.OPTION, call, f"it is given {value!r}, and was given {_listed(others, call)}"))
    if changed := theirs.first_unknown_to(ours, tolerance):
        call, value, others = changed
        detail = f"it is given {_listed(others, call)}, and was given {value!r}"
        found.append(Origin(Cause.OPTION, others[0]._replace(module=""), detail))  # Any of their modules may be meant.
    return min(found, key=lambda origin: origin.result.step, default=None)


class _Calls:
    """The forward calls of a run that have numbers, by their step and line."""

    def __init__(self, results: list[Result]) -> None:
        # Dropout may be switched off, and then only a graph has its probability.
        self._graphs = [one for one in results if one.role == Role.CONSTANTS and "dropout" not in one.op and one.file]
        self._by_text: dict[tuple[int, int], list[Result]] = defaultdict(list)
        self._by_number: dict[tuple[int, str, int], list[Result]] = defaultdict(list)
        for one in results:
            if one.role in (Role.CONSTANTS, Role.OP) and one.phase == Phase.FORWARD:
                self._by_text[one.step, one.code].append(one)
                self._by_number[one.step, one.file, one.line].append(one)

    def first_unknown_to(self, other: "_Calls", tolerance: float) -> tuple[Result, float, list[Result]] | None:
        """Returns a call in a graph, a number of it, and the other run's calls there, none of which has that number."""
        for call in self._graphs:
            others, own = other._like(call, self), self._like(call, self)
            if len(others) == len(own) and all(one.role == Role.CONSTANTS for one in (*own, *others)):
                # Two graphs make their calls in the same order, so each has one counterpart.
                own, others = [call], [one for one, mine in zip(others, own, strict=True) if mine is call]
            # Where the other run has fewer calls, it may have passed some of the numbers as tensors.
            if others and len(others) >= len(own):
                known = _numbers(others)
                for value in _numbers([call]):
                    if not any(math.isclose(value, one, rel_tol=tolerance) for one in known):
                        return call, value, others
        return None

    def _like(self, call: Result, its_run: "_Calls") -> list[Result]:
        """Returns the calls of this op at a line with the same text, or else at the same line if that was edited."""
        at_line = self._by_text.get((call.step, call.code))
        if not at_line:
            at_line = self._by_number.get((call.step, call.file, call.line), [])
            at_line = [one for one in at_line if (one.step, one.code) not in its_run._by_text]
        return [one for one in at_line if _name(one) == _name(call) and _floats([one])]


def _name(call: Result) -> str:
    """Returns the same name for a function in a graph and for the op that it calls."""
    return call.op.removeprefix("aten.").removeprefix("native_").removeprefix("true").strip("_")


def _numbers(calls: list[Result]) -> list[float]:
    return [value for call in calls for value in call.options.values() if type(value) in (int, float)]


def _floats(calls: list[Result]) -> list[float]:
    return [value for value in _numbers(calls) if type(value) is float]


def _listed(calls: list[Result], other: Result) -> str:
    """Lists the floats of these calls, if possible only those that the other call does not have too."""
    own = [value for value in _floats(calls) if value not in _numbers([other])] or _floats(calls)
    return " or ".join(map(repr, list(dict.fromkeys(own))[:MAX_LISTED]))
