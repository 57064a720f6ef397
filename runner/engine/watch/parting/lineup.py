"""Pairs the results of a run with those of the record.

A pair is **sure** if its place alone makes it one: it is a loss, a gradient or a weight, or its module or its line has
called the same ops in both runs. Only a sure pair can show that the runs part. Where the ops differ, as between fused
and plain attention, two results are paired if their values agree, and are otherwise left for the next sure pair.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import islice

from runner.core.stored.trace import Phase, Result, Role
from runner.engine.watch.parting.run import CHECKPOINTS, Run, distance, elements

# A search by value looks at this many results, and at the second number for a result of a compiled graph.
CANDIDATES, GRAPH_CANDIDATES = 32, 512
# Whether these are there, and in which order, depends on the layouts that kernels choose.
NO_SURE_PLACE = (Role.COPY, Role.INPUT, Role.PART)
# An input of at most this many elements may be a constant of a kernel, so it is paired only with one at the same line.
TINY = 4

Key = Callable[[Result], Hashable]


class Lineup:
    def __init__(self, record: Run, run: Run) -> None:
        self._record, self._run = record, run
        self.pairs: dict[int, int] = {}  # For a result of the run, this has its counterpart in the record.
        self.counterparts: set[int] = set()
        self.sure: dict[int, int] = {}
        self._taken: set[int] = set()
        self._place_checkpoints()
        self._place_by(lambda result: (result.step, result.phase, result.module))
        self._place_by(lambda result: (result.step, result.phase, result.module, result.code))
        self._by_bits, self._by_size, self._by_module, self._of_graphs, self._inputs = (
            self._index(key) for key in (_bits, _size, _module, _of_graph, _input)
        )
        self._own_bits = {_bits(run.results[number]) for number in run.numbers}

    def pair(self, number: int, counterpart: int) -> None:
        self.pairs[number] = counterpart
        self.counterparts.add(counterpart)
        self._taken.add(counterpart)

    def nearest(self, result: Result) -> int | None:
        """Returns the result of the record that has no place, and is nearest to this one in its values."""
        candidates = list(islice(self._free(self._by_bits, _bits(result)), 1))
        if not candidates and result.roundoff and result.phase != Phase.OPTIMIZER:
            if result.role in (Role.GRAPH, Role.UNSEEN):
                candidates += islice(self._free(self._by_size, _size(result)), GRAPH_CANDIDATES)
            elif is_data(result):
                candidates += islice(self._free(self._inputs, _input(result)), CANDIDATES)
            else:
                candidates += islice(self._free(self._by_module, _module(result)), CANDIDATES)
                candidates += islice(self._free(self._of_graphs, _size(result)), CANDIDATES)
        measured = [(distance(result, self._record.results[number]), number) for number in candidates]
        return min(((apart, number) for apart, number in measured if apart is not None), default=(0, None))[1]

    def other_input(self, result: Result) -> int | None:
        """Returns an input of the record that this input has taken the place of."""
        for number in islice(self._free(self._inputs, _input(result)), GRAPH_CANDIDATES):
            other = self._record.results[number]
            anywhere = result.role == Role.INPUT and elements(result) > TINY
            alike = other.shape == result.shape and (anywhere or other.code == result.code)
            if alike and number in self._record.matters and _bits(other) not in self._own_bits:
                return number
        return None

    def _place_checkpoints(self) -> None:
        def key(result: Result) -> Hashable:
            kind = result.op if result.role == Role.STATE else result.role
            return (result.step, kind, result.name, tuple(result.shape)) if result.role in CHECKPOINTS else None

        theirs = _grouped(self._record, key)
        for place, numbers in _grouped(self._run, key).items():
            self.sure.update(zip(numbers, theirs.get(place, ()), strict=False))
        self._taken.update(self.sure.values())

    def _place_by(self, scope: Key) -> None:
        """Pairs the results in order, within each scope that has the same ops in both runs."""

        def key(result: Result) -> Hashable:
            # The gradients of a tensor that is used several times may be added up in any order.
            accumulates = result.phase == Phase.BACKWARD and result.op in ("aten.add", "aten.add_")
            return None if accumulates or result.role in NO_SURE_PLACE + CHECKPOINTS else scope(result)

        def ops(run: Run, numbers: list[int]) -> list[Hashable]:
            results = (run.results[number] for number in numbers)
            return [(result.op, result.name, tuple(result.shape)) for result in results]

        theirs = _grouped(self._record, key)
        for place, numbers in _grouped(self._run, key).items():
            others = theirs.get(place, [])
            if numbers[0] not in self.sure and ops(self._run, numbers) == ops(self._record, others):
                self.sure.update(zip(numbers, others, strict=True))
                self._taken.update(others)

    def _index(self, key: Key) -> dict[Hashable, list[int]]:
        """Returns the record's results that have no place yet, the earliest last."""
        groups = _grouped(self._record, lambda result: None if result.role in CHECKPOINTS else key(result))
        return {place: [n for n in reversed(numbers) if n not in self._taken] for place, numbers in groups.items()}

    def _free(self, index: dict[Hashable, list[int]], place: Hashable) -> Iterator[int]:
        numbers = index.get(place, [])
        while numbers and numbers[-1] in self._taken:
            numbers.pop()
        return (number for number in reversed(numbers) if number not in self._taken)


def is_data(result: Result) -> bool:
    """Returns whether a result is an input, or a slice that is taken outside of the model, as a batch may be."""
    is_slice = result.role == Role.PART and result.phase == Phase.FORWARD and not result.module
    return is_slice or result.role == Role.INPUT


def _grouped(run: Run, key: Key) -> dict[Hashable, list[int]]:
    groups = defaultdict(list)
    for number in run.numbers:
        if (place := key(run.results[number])) is not None:
            groups[place].append(number)
    return groups


def _bits(result: Result) -> Hashable:
    """Small integer tensors share their short fingerprints by chance, so those must also come from the same op."""
    return result.step, elements(result), result.fingerprint, result.roundoff > 0 or result.op


def _size(result: Result) -> Hashable:
    return result.step, elements(result)


def _module(result: Result) -> Hashable:
    return result.step, elements(result), result.phase, result.module


def _of_graph(result: Result) -> Hashable:
    return _size(result) if result.role in (Role.GRAPH, Role.UNSEEN) else None


def _input(result: Result) -> Hashable:
    return (result.step, result.role, elements(result), result.roundoff > 0) if is_data(result) else None
