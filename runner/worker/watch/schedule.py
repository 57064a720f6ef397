"""Which of a job's calls are checked."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from runner.core.excuses import WhyNot
from runner.worker.verify.op_info import OpInfo
from runner.worker.verify.op_reference import Kind
from runner.worker.verify.ops import TRIES, signature
from runner.worker.watch.budget import Budget

REMEMBERED = 2**15  # distinct calls
SMALL = 4  # an integer up to this is an option, such as an axis, and a larger one is a size or a position
LONGEST_ROUND = 2048
SHAPES = 16  # of one kind of call, which are checked whatever that costs. A job whose shapes keep changing has more.


class Reason(Enum):
    NEW_KIND = "no call of this op with such dtypes, layouts and options has been checked"
    NEW_SHAPE = "none of just these sizes has"
    REPEAT = "its turn has come again"
    TWICE = "running it a second time is a cheap way to notice a passing fault"


@dataclass
class Seen:
    """What is known of a distinct call, or of a kind of call."""

    kind: "Seen | None" = None
    tries: int = 0
    shapes: int = 0  # of a kind: its distinct calls so far. Of a call: how many of those came before it.
    round: int = -1  # in which it was last checked
    why_not: WhyNot | None = None  # why it could not be, that time
    steady: bool = True  # it gives the same bits each time, for all that is known


class Schedule:
    def __init__(self, budget: Budget, every: bool) -> None:
        self.budget, self._every = budget, every
        self._calls: dict[Any, Seen] = {}
        self._kinds: dict[Any, Seen] = {}
        self._round = self._idle = 0
        self._lead = 0.0  # the seconds spent on float64, less those spent on running ops twice

    def seen(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> tuple[Seen, bool]:
        """And whether that is for the first time."""
        key = signature(info.op, args, kwargs)
        if seen := self._calls.get(key):
            return seen, False
        if len(self._calls) >= REMEMBERED:
            self._calls.clear()
        kind = self._kinds.setdefault((info.op, _kinds(args), _kinds(kwargs.values())), Seen())
        self._calls[key] = seen = Seen(kind, shapes=kind.shapes)
        kind.shapes += 1
        return seen, True

    def reason(self, info: OpInfo, seen: Seen) -> Reason | None:
        """In each round every distinct call gets one turn, so that the rare ones are checked as often as the common."""
        new, kind = seen.tries < TRIES, seen.kind or seen
        if new and kind.tries < TRIES:
            return Reason.NEW_KIND
        if new and (self._every or seen.shapes < SHAPES or self.budget.for_shapes):
            return Reason.NEW_SHAPE
        if self._every:
            return Reason.REPEAT
        cheap = info.kind is Kind.SUMMING and not info.written and seen.steady and not seen.why_not
        cheap = cheap and torch.Tag.nondeterministic_seeded not in info.op.tags
        if not self.budget.for_repeats:
            return Reason.TWICE if cheap and self.budget.early else None
        if (kind if new else seen).round < self._round and (self._lead <= 0 or not cheap):
            return Reason.REPEAT
        self._idle += 1
        if self._idle > min(4 * len(self._calls), LONGEST_ROUND):
            self._round, self._idle = self._round + 1, 0
        return Reason.TWICE if cheap else None

    def checked(self, seen: Seen, telling: bool, why_not: WhyNot | None) -> None:
        seen.why_not, self._idle = why_not, 0
        for one in (seen, seen.kind or seen):
            one.round, one.tries = self._round, TRIES if telling else one.tries + 1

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
