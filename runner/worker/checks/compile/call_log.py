"""Keeps track of which calls a `compile` case has made, and of whether there is time for another."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from runner.core.contract import Context, Failure, Skip

# An optional call begins only if the time left is this multiple of the longest call so far, and at least this many
# seconds. The minimum is there because the calls so far may have been served from the compiler's cache.
RESERVE_FACTOR = 2
MIN_RESERVE_SECONDS = 20


class NotTried(Exception):
    """A call was not made, or says nothing about the compiler. The message gives the reason."""


@dataclass(frozen=True)
class CallResult:
    """The error and the limit of a call that did not fail."""

    error: float
    limit: float
    why_inconclusive: str = ""


class CallLog:
    """Makes each call and reports its outcome. Later calls are optional, unless the suite has `required` its ways.

    A call that has begun must finish for the case to pass. So an optional call gets a whole timeout of its own.
    """

    def __init__(self, ctx: Context, ways: list[str], required: bool) -> None:
        self._ctx, self._ways, self._required = ctx, ways, required
        self.passed: dict[str, int] = {}  # for each way that was tried, the number of conclusive calls
        self._not_tried: dict[str, str] = {}  # the reasons, by the name of the call
        self._inconclusive: dict[str, str] = {}
        self._first_call = ""
        self._longest_seconds = 0.0

    def attempt(self, way: str, name: str, judge: Callable[[], CallResult]) -> bool:
        """Runs `judge`, which makes the call `name`, if there is time. Returns whether the call was made."""
        is_optional = bool(self.passed) and not self._required and self._first_call not in self._inconclusive
        if is_optional:
            if self._ctx.time_left() < max(RESERVE_FACTOR * self._longest_seconds, MIN_RESERVE_SECONDS):
                self.skip(name, "the time left would not do; raise `timeout`")
                return False
            self._ctx.restart_timeout(f"the way of calling `{name}`")
        self._report()
        self._ctx.progress(name)
        started = time.monotonic()
        try:
            result = judge()
        except NotTried as reason:
            self.skip(name, str(reason))
            return False
        except (Failure, Exception):
            self._ctx.report(way=name)
            self._report()
            raise
        finally:
            self._longest_seconds = max(self._longest_seconds, time.monotonic() - started)
        self._first_call = self._first_call or name
        self.passed.setdefault(way, 0)
        if result.why_inconclusive:
            self._inconclusive[name] = result.why_inconclusive
        else:
            self.passed[way] += 1
        self._report()
        return True

    def skip(self, name: str, reason: str) -> None:
        self._not_tried[name] = reason
        self._report()

    def require_conclusive(self) -> None:
        """Skips the case if no call was made, or if its first way or one that the suite names was inconclusive."""
        if not self.passed:
            raise Skip("inconclusive: " + "; ".join(f"{name}: {why}" for name, why in self._not_tried.items()))
        essential = self._ways if self._required else [self._first_call]
        for name in essential:
            if name in self._inconclusive:
                raise Skip(f"inconclusive: compiled, in the way `{name}`, {self._inconclusive[name]}")

    def _report(self) -> None:
        calls = {way: count for way, count in self.passed.items() if count}
        self._ctx.report(calls=calls, not_tried=self._not_tried, inconclusive=self._inconclusive)
