"""Keeping account of a case's calls, and of its time."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from runner.core.contract import Context, Failure, Skip

RESERVE = 2  # times the longest call so far: the time that must be left for another
LEAST_RESERVE = 20  # seconds, as the calls so far may have come from the compiler's cache
NO_TIME = "the time left would not do; raise `timeout`"


class NotTried(Exception):
    """A call says nothing of the compiler, for the reason given."""


@dataclass(frozen=True)
class Verdict:
    """Of a call that did not fail."""

    error: float
    limit: float
    doubt: str = ""  # why it proves too little, if it does


class Ledger:
    """Records which calls were tried. Unless the ways are `required`, a later call is begun only if time is left.

    A call that was begun must finish, or the case is no pass. So it gets a whole timeout, as the first call did.
    """

    def __init__(self, ctx: Context, ways: list[str], required: bool) -> None:
        self._ctx, self._ways, self._required = ctx, ways, required
        self.tried: dict[str, int] = {}  # the calls that passed
        self._not_tried: dict[str, str] = {}
        self._doubts: dict[str, str] = {}
        self._first = ""
        self._longest = 0.0

    def attempt(self, way: str, name: str, judge: Callable[[], Verdict]) -> bool:
        """Returns whether the call was made."""
        may_be_left_out = bool(self.tried) and not self._required and not self._doubts.get(self._first)
        if may_be_left_out and self._ctx.time_left() < max(RESERVE * self._longest, LEAST_RESERVE):
            self.skip(name, NO_TIME)
            return False
        if may_be_left_out:
            self._ctx.restart_timeout(f"the way of calling `{name}`")
        self._report()
        self._ctx.progress(name)
        started = time.monotonic()
        try:
            verdict = judge()
        except NotTried as reason:
            self.skip(name, str(reason))
            return False
        except (Failure, Exception):
            self._ctx.report(way=name)
            self._report()
            raise
        finally:
            self._longest = max(self._longest, time.monotonic() - started)
        self._first = self._first or name
        self.tried[way] = self.tried.get(way, 0) + (not verdict.doubt)
        if verdict.doubt:
            self._doubts[name] = verdict.doubt
        self._report()
        return True

    def skip(self, name: str, reason: str) -> None:
        self._not_tried[name] = reason
        self._report()

    def require_proof(self) -> None:
        """A pass rests on the first way, and on each that the suite names."""
        if not self.tried:
            raise Skip("inconclusive: " + "; ".join(f"{name}: {why}" for name, why in self._not_tried.items()))
        for name in self._ways if self._required else [self._first]:
            if name in self._doubts:
                raise Skip(f"inconclusive: compiled, in the way `{name}`, {self._doubts[name]}")

    def _report(self) -> None:
        calls = {way: count for way, count in self.tried.items() if count}
        self._ctx.report(calls=calls, not_tried=self._not_tried, inconclusive=self._doubts)
