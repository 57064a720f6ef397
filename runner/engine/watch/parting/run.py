"""The trace of one process, as a graph in which each result points at those that it was computed from."""

import base64
import json
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from runner.core.stored.trace import Growth, Phase, Result, Role

CHECKPOINTS = (Role.LOSS, Role.OPTIMIZER, Role.GRADIENT, Role.WEIGHT, Role.STATE)
COMPUTED = (Role.OP, Role.RANDOM, Role.GRAPH)
FLOAT32 = 2.0**-24
# Two devices round the sketches of the same bits differently, but by less than this.
SKETCH_ROUNDING = 1e-5
# Norms have two digits, so they show a difference only from this size on.
NORM_ROUNDING = 0.15
# A tensor that a rank sends counts as a part of the model's work if it has more elements than this.
FEW = 16


@dataclass
class Trace:
    results: list[Result] = field(default_factory=list)
    rank: int | None = None
    settings: dict[str, str] = field(default_factory=dict)
    complete: bool = False  # Its process lasted until the end of the detailed steps, or ended in good order.
    steps: int = 0  # It has made this many.
    full_at: int = 0  # The trace reached its size limit in this step.

    @classmethod
    def parse(cls, data: bytes) -> "Trace":
        """Raises ValueError or TypeError if it is no trace."""
        trace = cls()
        shared: dict[Any, Any] = {}
        for line in data.splitlines():
            if isinstance(entry := json.loads(line), dict):
                trace.rank = int(entry["rank"]) if entry["rank"].isdecimal() else None
                trace.settings = trace.settings or entry["settings"]
                trace.complete, trace.full_at = entry["complete"], entry.get("full_at", trace.full_at)
                trace.steps = int(entry["steps"])
                continue
            result = Result(*(shared.setdefault(item, item) if type(item) is str else item for item in entry))
            if not all(0 <= number < len(trace.results) for number in (*result.inputs, *result.parameters)):
                raise ValueError("a result comes before its inputs")
            trace.results.append(result)
        return trace


class Run:
    """The results of a trace's first steps."""

    def __init__(self, trace: Trace, steps: int) -> None:
        self.trace, self.results = trace, list(trace.results)
        self.numbers: list[int] = []  # These are the results to compare, in the order in which they were made.
        self.with_masked_rows: set[int] = set()  # These calls have a row of scores in which nothing can be attended.
        same: dict[int, int] = {}  # A plain copy stands for its source, so a move to a GPU is no difference.
        gradients: dict[str, int] = {}
        for number, result in enumerate(self.results):
            if result.step > steps:
                break
            inputs, parameters = ([same.get(at, at) for at in own] for own in (result.inputs, result.parameters))
            self.results[number] = result._replace(inputs=inputs, parameters=parameters)
            if result.role == Role.GRADIENT:
                gradients[result.name] = number
            if result.role in (Role.WEIGHT, Role.STATE) and distance(result, self.results[inputs[0]]) != 0:
                # A kernel that is not seen has updated it, as those of some optimizers outside of torch do.
                inputs += [gradients[result.name]] if result.name in gradients else []
                self.results[number] = self.results[number]._replace(growth=Growth.UNBOUNDED)
            if result.role == Role.COPY and len(inputs) == 1 and distance(result, self.results[inputs[0]]) == 0:
                same[number] = inputs[0]
            elif result.role == Role.MASKED_ROWS:
                self.with_masked_rows.update([result.call] if result.norm else [])
            elif result.role not in (Role.ALL_WEIGHTS, Role.CONSTANTS):
                self.numbers.append(number)
        self.trains = any(self.results[number].role == Role.LOSS for number in self.numbers)
        self.dry_run = self._dry_run() if self.trains else set()
        self.numbers = [number for number in self.numbers if number not in self.dry_run]
        self.matters = self.with_ancestors(self._ends())
        self.initial = self._initial_weights()

    def with_ancestors(self, numbers: Iterable[int]) -> set[int]:
        found = set(numbers)
        for number in reversed(self.numbers):
            if number in found:
                found.update(self.results[number].inputs)
        return found

    def _dry_run(self) -> set[int]:
        """Returns what is computed before the first loss from floating-point inputs, if only modules use any of it.

        A job does that to learn a shape, often on uninitialised memory.
        """
        results = [(number, self.results[number]) for number in self.numbers]
        users = (at for at, one in results if one.role in CHECKPOINTS or (one.role in COMPUTED and not one.module))
        used, found = self.with_ancestors(users), set[int]()
        for number, result in takewhile(lambda item: item[1].role != Role.LOSS, results):
            is_source = result.role == Role.INPUT and result.roundoff and number not in used
            if is_source or not found.isdisjoint(result.inputs):
                found.add(number)
        return found

    def _ends(self) -> list[int]:
        """Returns the results that count for their own sake. A timer does not, nor do weights that are overwritten."""
        results = [(number, self.results[number]) for number in self.numbers]
        if not self.trains:
            first = next((number for number, result in results if result.module), 0)
            return [number for number, result in results if number >= first and result.role in COMPUTED]
        return [
            number
            for number, result in results
            if (result.module and result.role in COMPUTED)
            or result.role in CHECKPOINTS
            or (result.role == Role.SENT and result.roundoff and elements(result) > FEW)
            or (result.role == Role.OP and elements(result) > FEW and self._reads_weights(result))
        ]

    def _reads_weights(self, result: Result) -> bool:
        """Returns whether it is made from trained weights, as their moving average is."""
        return any(self.results[at].role == Role.WEIGHT for at in result.inputs)

    def _initial_weights(self) -> set[int]:
        """Returns the results from which the first values of the parameters and of the optimizer's state come."""
        first_loss = next((at for at in self.numbers if self.results[at].role == Role.LOSS), len(self.results))
        wanted: set[int] = set()
        found = set()
        for number in reversed(self.numbers):
            result = self.results[number]
            is_early = result.step == 1 if result.role == Role.INPUT else number < first_loss and not result.module
            if number in wanted and is_early:
                found.add(number)
                wanted.update(result.inputs)
            wanted.update(result.inputs if result.phase == Phase.OPTIMIZER else result.parameters)
        return found


def elements(result: Result) -> int:
    return math.prod(result.shape)


def projections(result: Result) -> tuple[float, ...]:
    data = base64.b64decode(result.sketch)
    return struct.unpack(f"<{len(data) // 4}f", data)


def distance(one: Result, other: Result) -> float | None:
    """Estimates the relative L2 distance of two results, or returns None if nothing is known of it.

    It is 0 only for the same bits, and 1 for any two integer tensors that differ.
    """
    if not (one.fingerprint and other.fingerprint):
        return None
    same = one.fingerprint == other.fingerprint
    if elements(one) != elements(other) or not (one.roundoff and other.roundoff):
        return float(not same or elements(one) != elements(other))
    if one.norm is None or other.norm is None:
        return 0.0 if same else None if one.norm == other.norm else math.inf
    if same and one.sketch == other.sketch:
        return 0.0
    pairs = list(zip(projections(one), projections(other), strict=False))
    size = max(one.norm, other.norm) or 1.0
    apart = math.sqrt(sum((first - second) ** 2 for first, second in pairs) / len(pairs)) / size
    if (by_norms := abs(one.norm - other.norm) / size) > NORM_ROUNDING:
        apart = max(apart, by_norms)
    return 0.0 if same and apart < SKETCH_ROUNDING else max(apart, FLOAT32)
