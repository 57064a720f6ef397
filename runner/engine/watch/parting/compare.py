"""Compares one process of a run with its record, and finds the first difference that rounding does not explain."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Any

from runner.core.stored.trace import Growth, Phase, Result, Role
from runner.engine.watch.parting import limits
from runner.engine.watch.parting.limits import FLIPS, SLACK, STEEP, Precision
from runner.engine.watch.parting.lineup import TINY, Lineup, is_data
from runner.engine.watch.parting.run import CHECKPOINTS, COMPUTED, FEW, Run, distance, elements, projections

LOOK_BACK = 3  # An op with a pole is allowed the distances of this many ops before its inputs.
SHORT_FINGERPRINT = 2  # With this few digits it may agree by chance, so integers from other integers count as other.
NEAR = 0.25  # Results further apart than this are not paired by their values, whatever rounding may explain.
# An input may have been made from the model's results by code that is not seen. That explains at most this distance.
MAX_AMBIENT = 0.03
# Options may differ by the first of these. One that was read from a tensor may differ as that does, up to the second.
SAME_NUMBER, MAX_READ_NUMBER = 1e-6, 0.1


@dataclass(frozen=True)
class Difference:
    """A result of the run and its counterpart in the record, by their numbers. Either may be missing."""

    ours: int | None
    theirs: int | None
    step: int
    distance: float | None = None
    limit: float = 0.0


class Comparison:
    def __init__(self, record: Run, run: Run) -> None:
        self.record, self.run = record, run
        self.lineup, self.precision = Lineup(record, run), Precision.of(record, run)
        self.first_bits: Difference | None = None
        self.parting: Difference | None = None
        self.aside: Difference | None = (
            None  # This is the first unexplained difference in a result that does not matter.
        )
        self.received: list[Difference] = []  # These are unexplained, unless other ranks have sent such differences.
        self.sent: dict[int, float] = defaultdict(float)  # This has the largest distance that was sent in each step.
        # These results differ, but perhaps only in rows that an attention mask hides wholly. Later results decide.
        self.after_masked_rows: set[int] = set()
        self._agreed: list[int] = []  # These tensors of modules were held to a limit, and are within it.
        self._levels: dict[Run, dict[int, float]] = {record: {}, run: {}}  # These are measured or likely distances.
        self._ambient = self._scalars = 0.0
        self._flipped = False
        self._largest_unseen = {one: _largest_unseen(one) for one in (record, run)}
        for number in run.numbers:
            self._judge(number)
            if self.parting:
                break
        self._find_missing_checkpoint()

    @property
    def number_tolerance(self) -> float:
        """The relative difference that rounding explains in a number, which the job may have read from a tensor."""
        return _number_tolerance(SLACK * self._scalars)

    def changed_options(self, ours: Result, theirs: Result) -> dict[str, tuple[Any, Any]]:
        return changed_options(ours, theirs, SLACK * self._scalars)

    def unverified(self, run: Run) -> list[Result]:
        """Returns the calls of which no result was compared, either by itself or through what was made from it."""
        # Any rounding may change an index, so it says nothing of the values that it was chosen from.
        reached = run.with_ancestors(at for at in self.paired(run) if run.results[at].roundoff) | self.paired(run)
        verified = {run.results[number].call for number in reached}
        results = (run.results[number] for number in run.numbers if number in run.matters)
        return [result for result in results if result.role in COMPUTED and result.call not in verified]

    def lasting_difference(self) -> int | None:
        """Returns the first result that may differ in masked rows, and that no later result has cleared.

        A result is cleared if a module computes a tensor from it that agrees in both runs. A loss does not count, as
        a mean hides much. Nor does a tensor that depends on it only through a token or an optimizer's step.
        """
        results, cleared = self.run.results, set(self._agreed)
        for number in reversed(self.run.numbers):
            if number in cleared and results[number].roundoff and results[number].phase == Phase.FORWARD:
                cleared.update(results[number].inputs)
        calls = {results[number].call for number in cleared}
        differing = self.after_masked_rows & self.run.matters
        return min((number for number in differing if results[number].call not in calls), default=None)

    def paired(self, run: Run) -> Set[int]:
        return self.lineup.pairs.keys() if run is self.run else self.lineup.counterparts

    def _judge(self, number: int) -> None:
        result, lineup = self.run.results[number], self.lineup
        counterpart = lineup.sure.get(number)
        if counterpart is None and result.role in CHECKPOINTS:
            if result.role != Role.STATE:  # Two kernels of one optimizer may keep different states.
                self.parting = Difference(number, None, result.step)
            return
        if counterpart is None:
            if (nearest := lineup.nearest(result)) is not None:
                found = self._measure(number, nearest)
                if found.distance is not None and found.distance <= min(found.limit, NEAR):
                    self._accept(number, nearest, found)
                    return
            if not is_data(result) or (counterpart := lineup.other_input(result)) is None:
                return
        found = self._measure(number, counterpart)
        if self._may_differ_in_masked_rows(found):
            self.after_masked_rows.add(number)
            self.first_bits = self.first_bits or (found if number in self.run.matters else None)
            return
        if self._is_unexplained(result, self.record.results[counterpart], found):
            if number not in self.run.matters:
                self.aside = self.aside or (found if self._ambient or result.step > 1 else None)
            elif result.role == Role.RECEIVED:
                self.received.append(found)
            else:
                self.parting = found
                return
        self._accept(number, counterpart, found)

    def _may_differ_in_masked_rows(self, found: Difference) -> bool:
        """Returns whether a difference may come from two kernels of attention that fill wholly masked rows differently.

        Padding on the left makes such rows. No result between that attention and this one may have agreed.
        """
        assert found.ours is not None and found.theirs is not None
        ours, theirs = self.run.results[found.ours], self.record.results[found.theirs]
        if not found.distance or found.distance <= found.limit or self.changed_options(ours, theirs):
            return False
        if not ours.roundoff or ours.role not in (Role.OP, Role.COPY, Role.PART) or math.isinf(found.distance):
            return False
        if self._follows_masked_rows(found.ours):
            return True
        ends = (self.run, found.ours), (self.record, found.theirs)
        return any(one.call in run.with_masked_rows for run, at in ends for _, one in self.unpaired_before(run, at))

    def _follows_masked_rows(self, number: int) -> bool:
        earlier = self.unpaired_before(self.run, number) if self.after_masked_rows else ()
        return any(at in self.after_masked_rows for at, _ in earlier)

    def unpaired_before(self, run: Run, number: int) -> Iterator[tuple[int, Result]]:
        """Yields the results that lie between a result and the last ones that agreed, the nearest first."""
        paired, seen, waiting = self.paired(run), set(), deque(run.results[number].inputs)
        while waiting:
            if (at := waiting.popleft()) not in paired and at not in seen:
                seen.add(at)
                waiting += run.results[at].inputs
                yield at, run.results[at]

    def _is_unexplained(self, ours: Result, theirs: Result, found: Difference) -> bool:
        if changed := self.changed_options(ours, theirs):
            # A count or an index may have been read from a tensor in which rounding has changed a choice.
            from_a_flip = self._flipped and ours.role == Role.OP
            if not (from_a_flip and all(type(value) is int for value, _ in changed.values())):
                return True
        if found.distance and not ours.roundoff:
            assert found.ours is not None
            # Nothing has shown that the values which this was chosen from are within rounding.
            if ours.draws != theirs.draws or self._follows_masked_rows(found.ours):
                return True
        return found.distance is not None and found.distance > found.limit

    def _measure(self, number: int, counterpart: int) -> Difference:
        ours, theirs = self.run.results[number], self.record.results[counterpart]
        if not (apart := distance(ours, theirs)):
            return Difference(number, counterpart, ours.step, apart)
        roundoff = self.precision.allowed(ours, theirs)
        limit = max(self._limit(self.run, number, roundoff), self._limit(self.record, counterpart, roundoff))
        return Difference(number, counterpart, ours.step, apart, limit)

    def _accept(self, number: int, counterpart: int, found: Difference) -> None:
        result, level = self.run.results[number], found.distance
        if level is None or (level and _understatement(result) > 1):
            likely = max(self._level(self.run, number), self._level(self.record, counterpart))
            level = likely if level is None else max(level, min(likely, level * _understatement(result)))
        if not result.roundoff and len(result.fingerprint) <= SHORT_FINGERPRINT:
            integers = (at for at in result.inputs if not self.run.results[at].roundoff)
            level = max([level, *(self._level(self.run, at) == 1 for at in integers)])
        level = min(level, 1.0)
        self._levels[self.run][number] = self._levels[self.record][counterpart] = level
        self.lineup.pair(number, counterpart)
        is_within = found.distance is not None and found.distance <= found.limit < math.inf
        if is_within and result.module and elements(result) > FEW:
            self._agreed.append(number)
        if not level:
            return
        if result.role == Role.SENT and number in self.run.matters:
            self.sent[result.step] = max(self.sent[result.step], level)
        if number not in self.run.matters and not (found.distance and found.distance <= found.limit):
            return
        if found.distance != 0 and result.role != Role.OPTIMIZER and result.fingerprint and number in self.run.matters:
            self.first_bits = self.first_bits or found
        if not result.roundoff:
            self._flipped |= bool(found.distance) and "pool" not in result.op
        elif elements(result) <= FEW and result.phase == Phase.FORWARD:
            self._scalars = max(self._scalars, found.distance or 0)
        elif result.phase == Phase.FORWARD and result.module and result.role in COMPUTED:
            self._ambient = min(max(self._ambient, level), MAX_AMBIENT)

    def _limit(self, run: Run, number: int, roundoff: float) -> float:
        result = run.results[number]
        if result.role == Role.INPUT and not result.roundoff:
            return math.inf if self._flipped and elements(result) <= TINY else 0.0
        inputs = [(run.results[at], self._level(run, at)) for at in limits.deciding_inputs(run, number)]
        limit = limits.limit(result, inputs, roundoff)
        if result.growth == Growth.STEEP and result.role == Role.OP:
            # The small elements of a softmax may differ far more than the whole does, as its own inputs still show.
            earlier = result.inputs
            for _ in range(LOOK_BACK):
                earlier = [at for later in earlier for at in run.results[later].inputs[:1]]
                limit = max([limit, *(SLACK * self._level(run, at) for at in earlier)])
        if result.role == Role.INPUT and number not in run.initial:
            return limit + SLACK * max(self._ambient, min(self._scalars, MAX_AMBIENT))
        return max(limit, SLACK * self._of_unseen(run, result)) if result.role == Role.UNSEEN else limit

    def _of_unseen(self, run: Run, result: Result) -> float:
        """Returns the distance to expect of a result whose ops are not known. It may be noise beside the others."""
        if not all(self._largest_unseen.values()):
            return 0.0  # The other run's ops say what to expect.
        if self.first_bits and not result.roundoff:
            return 1.0
        rounding = STEEP * max(self.precision.coarsest, limits.USUAL_FLOAT32_KERNELS)
        largest = self._largest_unseen[run].get(result.step, 0)
        return (FLIPS if self.first_bits else rounding) * max(1, largest / (limits.rms(result) or 1e-30))

    def _level(self, run: Run, number: int) -> float:
        """Returns a result's measured distance, or else the one that its inputs make likely."""
        levels, waiting = self._levels[run], [number]
        while number not in levels:
            result, deciding = run.results[waiting[-1]], limits.deciding_inputs(run, waiting[-1])
            if unknown := [at for at in deciding if at not in levels]:
                waiting += unknown
                continue
            inputs = [(run.results[at], levels[at]) for at in deciding]
            level = limits.likely(result, inputs, self.precision.allowed(result))
            unseen = self._of_unseen(run, result) if result.role == Role.UNSEEN else 0
            levels.setdefault(waiting.pop(), min(max(level, unseen), 1))
        return levels[number]

    def _find_missing_checkpoint(self) -> None:
        """Finds a loss, a gradient or a weight that only the record has, before the step in which the runs part."""
        placed = set(self.lineup.sure.values())
        for number in self.record.numbers:
            result = self.record.results[number]
            if self.parting and result.step >= self.parting.step:
                return
            if result.role in CHECKPOINTS and result.role != Role.STATE and number not in placed:
                self.parting = Difference(None, number, result.step)


def changed_options(ours: Result, theirs: Result, explained: float) -> dict[str, tuple[Any, Any]]:
    """Returns each option that differs by more than is explained, with its values in the record and in the run."""
    if ours.options == theirs.options:
        return {}
    tolerance = _number_tolerance(explained)
    pairs = {name: (theirs.options[name], ours.options[name]) for name in ours.options if name in theirs.options}
    return {name: pair for name, pair in pairs.items() if not _same(*pair, tolerance)}


def _number_tolerance(explained: float) -> float:
    return SAME_NUMBER + min(explained, MAX_READ_NUMBER)


def _understatement(result: Result) -> float:
    """Returns by what factor a sketch of few numbers may show too little. Beyond SLACK, that has a chance of 1e-5."""
    return 10 ** (5 / len(projections(result))) / SLACK if result.sketch and elements(result) > 1 else 1


def _largest_unseen(run: Run) -> dict[int, float]:
    """Returns, for each step, the RMS of the largest result that unseen code has made."""
    largest: dict[int, float] = {}
    for result in (run.results[number] for number in run.numbers):
        if result.role == Role.UNSEEN and not (result.step > 1 and result.phase == Phase.FORWARD and not result.inputs):
            largest[result.step] = max(largest.get(result.step, 0), limits.rms(result))
    return largest


def _same(one: Any, other: Any, tolerance: float) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(_same(*pair, tolerance) for pair in zip(one, other, strict=True))
    if {type(one), type(other)} in ({float}, {float, int}):
        return math.isclose(one, other, rel_tol=tolerance)
    return bool(one == other)
