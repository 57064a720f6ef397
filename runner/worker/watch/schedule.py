"""Which of a job's calls are checked."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from runner.core.reasons.excuses import Cause, WhyNot
from runner.worker.verify.checker import MAX_TRIES, call_signature
from runner.worker.verify.op import Kind, OpTraits
from runner.worker.watch.budget import Budget

REMEMBERED = 2**15  # distinct calls
SMALL = 4  # an integer up to this is an option, such as an axis, and a larger one is a size or a position
LONGEST_ROUND = 2048
SHAPES = 16  # of one kind of call, which are checked whatever that costs. A job whose shapes keep changing has more.
LASTING = (Cause.NO_REFERENCE, Cause.TOO_LARGE)  # other values in the same call would not change these causes
UNFINISHED = WhyNot(Cause.NO_REFERENCE, "no check of it was completed")


class Reason(Enum):
    NEW_KIND = "no call of this op with such dtypes, layouts and options has been checked"
    NEW_SHAPE = "none of just these sizes has"
    REPEAT = "its turn has come again"
    TWICE = "running it a second time is a cheap way to notice a passing fault"


@dataclass(eq=False)
class Seen:
    """What is known of a distinct call, or of a kind of call."""

    kind: "Seen | None" = None
    tries: int = 0
    shapes: int = 0  # of a kind: its distinct calls so far. Of a call: how many of those came before it.
    round: int = -1  # in which it was last checked
    why_not: WhyNot | None = None  # why it could not be, that time
    steady: bool = True  # it gives the same bits each time, for all that is known
    verified: bool = False  # a check has found it right
    informative: bool = False  # and not only on zeros, which would hide a wrong factor
    calls: int = 0  # of a kind: those that were seen before it had an informative check

    @property
    def unverified(self) -> WhyNot | None:
        return None if self.verified else self.why_not or UNFINISHED

    @property
    def uncheckable(self) -> WhyNot | None:
        """Why this distinct call cannot be checked, even if others of its kind can."""
        latest = self if self.tries else self.kind or self
        return latest.why_not if not self.verified and latest.why_not and latest.why_not.cause in LASTING else None


class Schedule:
    def __init__(self, budget: Budget, every: bool) -> None:
        self.budget, self._every = budget, every
        self._calls: dict[Any, Seen] = {}
        self._kinds: dict[Any, Seen] = {}
        self._round = self._idle = 0
        self._lead = 0.0  # the seconds spent on float64, less those spent on running ops twice

    def seen(self, traits: OpTraits, args: Any, kwargs: dict[str, Any]) -> tuple[Seen, bool]:
        """And whether that is for the first time."""
        key = call_signature(traits.op, args, kwargs)
        if seen := self._calls.get(key):
            return seen, False
        if len(self._calls) >= REMEMBERED:
            self._calls.clear()
        kind = self._kinds.setdefault((traits.op, _kinds(args), _kinds(kwargs.values())), Seen())
        self._calls[key] = seen = Seen(kind, shapes=kind.shapes)
        kind.shapes += 1
        return seen, True

    def reason(self, traits: OpTraits, seen: Seen) -> Reason | None:
        """In each round every distinct call gets one turn, so that the rare ones are checked as often as the common."""
        new, kind = seen.tries < MAX_TRIES, seen.kind or seen
        if new and kind.tries < MAX_TRIES:
            return Reason.NEW_KIND
        if new and (self._every or seen.shapes < SHAPES or self.budget.for_shapes):
            return Reason.NEW_SHAPE
        if self._every:
            return Reason.REPEAT
        if (
            not kind.informative and not seen.uncheckable
        ):  # its values may get better, so try again at ever longer steps
            kind.calls += 1
            if kind.calls.bit_count() == 1:
                return Reason.REPEAT
        cheap = traits.kind is Kind.SUMMING and not traits.written and seen.steady and not seen.why_not
        cheap = cheap and torch.Tag.nondeterministic_seeded not in traits.op.tags
        if not self.budget.for_repeats:
            return Reason.TWICE if cheap and self.budget.early else None
        if (kind if new else seen).round < self._round and (self._lead <= 0 or not cheap):
            return Reason.REPEAT
        self._idle += 1
        if self._idle > min(4 * len(self._calls), LONGEST_ROUND):
            self._round, self._idle = self._round + 1, 0
        return Reason.TWICE if cheap else None

    def checked(self, seen: Seen, informative: bool, why_not: WhyNot | None) -> None:
        self._idle = 0
        for one in (seen, seen.kind or seen):
            one.round, one.tries = self._round, MAX_TRIES if informative else one.tries + 1
            one.why_not = why_not
            one.verified |= not why_not
            one.informative |= informative

    def pay(self, reason: Reason, seconds: float) -> None:
        if reason is Reason.NEW_KIND:
            self.budget.borrow(seconds)
        elif reason is Reason.NEW_SHAPE or (reason is Reason.TWICE and self.budget.early):
            self.budget.draw(seconds)
        else:
            self.budget.spend(seconds)
            self._lead = max(-1, min(1, self._lead + (seconds if reason is Reason.REPEAT else -seconds)))


def _kinds(values: Iterable[Any]) -> tuple[Any, ...]:
    """As a signature, but with only the order of magnitude of each size, so that a job has few whatever its shapes."""
    return tuple(map(_kind, values))


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.is_nested or value.layout is not torch.strided:
            return value.dtype, value.layout, value.device
        strides = [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]
        order = tuple(stride and 1 + sorted(strides).index(stride) for stride in strides)
        return value.dtype, value.device, value.ndim, order, value.numel().bit_length() // 4
    if isinstance(value, (list, tuple)):
        return frozenset(_kinds(value)) if value and isinstance(value[0], Tensor) else _kinds(value)
    option = isinstance(value, (str, torch.dtype, torch.device)) or (isinstance(value, int) and abs(value) <= SMALL)
    return value if option else type(value)
