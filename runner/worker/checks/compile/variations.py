"""Chooses other values, Python numbers and shapes with which a model can be called.

Each kind of variation takes two calls. At the first, dynamo recompiles with the number or size made symbolic, and the
second reuses that graph. Nothing says which numbers and sizes a model accepts, so the search is greedy: each candidate
is added to those already accepted, and stays if both calls still work in float64 on the CPU.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

from runner.worker.checks.compile.call_log import NotTried
from runner.worker.checks.compile.calls import TensorAxis, Variation, python_numbers, rehearse
from runner.worker.models.inputs import Arguments
from runner.worker.models.model import Model

MAX_VARIED = 6  # At most this many of the Python numbers are varied, and this many of the distinct sizes.
Place = TypeVar("Place")  # what is varied: the index of a Python number, or a `TensorAxis`
Value = TypeVar("Value")
Candidate = tuple[list[Place], tuple[Value, Value]]  # places that change together, and their value in each call


@dataclass(frozen=True)
class VariationPlan:
    variations: list[Variation]  # two, or none
    why_none: str = ""


def plan_variations(model: Model, kind: str) -> VariationPlan:
    """Plans two calls with other `values`, `numbers` or `shapes`. Every call has its own draw of random inputs."""
    if kind == "values":
        return VariationPlan([Variation(kind, draw=1), Variation(kind, draw=2)])
    if kind == "numbers":
        numbers = list(_number_candidates(model.inputs()))
        if not numbers:
            return VariationPlan([], "the model's inputs have no Python number")
        return _search(model, numbers, lambda call, values: Variation(kind, draw=3 + call, numbers=values))
    sizes = list(_size_candidates(model.inputs()))
    if not sizes:
        return VariationPlan([], "the model's inputs have no axis")
    return _search(model, sizes, lambda call, values: Variation(kind, draw=5 + call, sizes=values))


def _search(
    model: Model, candidates: list[Candidate[Place, Value]], vary: Callable[[int, dict[Place, Value]], Variation]
) -> VariationPlan:
    """Keeps each candidate that the model accepts. `vary` makes the variation of call 0 or 1 from its values."""
    accepted: list[dict[Place, Value]] = [{}, {}]
    first_refusal = ""
    for places, pair in candidates:
        if any(place in accepted[0] for place in places):
            continue
        proposed = [accepted[call] | dict.fromkeys(places, pair[call]) for call in (0, 1)]
        try:
            for call, values in enumerate(proposed):
                variation = vary(call, values)
                rehearse(model, variation)
            accepted = proposed
        except NotTried as refusal:
            first_refusal = first_refusal or f"with other {variation.kind}, {refusal}"
    if not accepted[0]:
        return VariationPlan([], first_refusal)
    return VariationPlan([vary(call, values) for call, values in enumerate(accepted)])


def _number_candidates(inputs: Arguments) -> Iterator[Candidate[int, float]]:
    for index, n in enumerate(python_numbers(inputs)[:MAX_VARIED]):
        if isinstance(n, float):  # A float only shrinks, so that a probability stays between 0 and 1.
            yield [index], (0.75 * n, 0.25 * n) if n else (0.25, 0.5)
        else:
            for pair in ((n + 1, n + 2), (n - 1, n - 2), (n + 1, n - 1), (2 * n, 3 * n)):
                yield [index], pair


def _size_candidates(inputs: Arguments) -> Iterator[Candidate[TensorAxis, int]]:
    """Axes of equal size change together: first those at the same position in their tensors, then all of them."""
    dense = ((index, tensor) for index, tensor in enumerate(inputs.tensors()) if tensor.layout is torch.strided)
    sizes = {(index, axis): n for index, tensor in dense for axis, n in enumerate(tensor.shape) if n}
    for axis, n in sorted({(axis, n) for (_, axis), n in sizes.items()})[:MAX_VARIED]:
        same_size = [place for place, size in sizes.items() if size == n]
        same_position = [place for place in same_size if place[1] == axis]
        groups = [same_size] if same_position == same_size else [same_position, same_size]
        for places in groups:
            for pair in ((n + 1, n + 3), (n - 1, n - 3), (n // 2, 3 * n // 4)):
                if min(pair) > 1:  # Dynamo never makes the sizes 0 and 1 symbolic.
                    yield places, pair
