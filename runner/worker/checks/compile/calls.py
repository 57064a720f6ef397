"""The calls that one compiled model gets: the suite's own, then others with new values, numbers and shapes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from runner.core.contract import CannotCheck
from runner.core.trusted import trusted
from runner.worker.models.inputs import Arguments
from runner.worker.models.lending import LARGE
from runner.worker.models.model import Model
from runner.worker.pytorch import compat
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.pytorch.flags import preserved_flags
from runner.worker.verify.compare import compare, differing
from runner.worker.verify.float64 import Pass, PassOptions, in_float64
from runner.worker.verify.whole_pass import SEEDS_TO_TRY

STEP = 0.9  # what the stand-in for an optimizer multiplies each weight by
MAX_VARIED = 6  # numbers, and sizes
CHANGED = "changed elements of input "
ON_HOST = PassOptions(PRECISIONS["fp32"], gradients=True)
Choice = tuple[list[Any], tuple[float, float]]  # numbers or axes, by their places, and their values in two calls


@dataclass(frozen=True)
class Change:
    """How a call's inputs differ from the suite's."""

    kind: str = ""  # `values`, `numbers` or `shapes`
    draw: int = 0
    numbers: dict[int, float] = field(default_factory=dict)  # by their place among the Python numbers
    sizes: dict[tuple[int, int], int] = field(default_factory=dict)  # by tensor and axis
    step: bool = False  # whether the weights are updated before it


@dataclass(frozen=True, eq=False)
class Call(Model):
    """A model at one of its calls. Running it first makes the `earlier` ones, so any state is as they left it."""

    change: Change = field(default_factory=Change)
    earlier: tuple[Change, ...] = ()
    mutated: frozenset[int] = frozenset()  # the input tensors that the model overwrites
    drawn_in: torch.dtype = field(default_factory=torch.get_default_dtype)

    check_finite_differences = False  # that has been done for the eager model already

    @classmethod
    def of(cls, model: Model, change: Change, earlier: tuple[Change, ...] = ()) -> "Call":
        return cls.like(model, change=change, earlier=earlier)

    @trusted()
    def inputs(self, draw: int = 0) -> Arguments:
        change = self.change
        given = super().inputs(draw + change.draw)
        if change.sizes:
            spares, tensors = super().inputs(draw + change.draw + 100).tensors(), count()
            given = given.map(lambda tensor: _resized(tensor, spares[place := next(tensors)], place, change.sizes))
        places = count()

        def changed(number: Any) -> Any:
            return change.numbers.get(next(places), number) if _is_number(number) else number

        return Arguments(*compat.tree_map_only((int, float), changed, tuple(given)))

    def results(self, module: nn.Module, inputs: Arguments) -> dict[str, Tensor]:
        """The inputs count as results: those that the model overwrites by value, the others as being left alone."""
        tensors = inputs.tensors()
        for change, following in zip(self.earlier, (*self.earlier[1:], self.change), strict=False):
            with compat.plain_torch(), preserved_flags():
                torch.set_default_dtype(self.drawn_in)  # the reference's float64 would draw other values
                given = replace(self, change=change).inputs()
            _placed_like(given, tensors).call(module)
            advance(module, following)
        dense = {place: tensor for place, tensor in enumerate(tensors) if tensor.layout is torch.strided}
        with trusted():
            before = {place: tensor.detach().clone() for place, tensor in dense.items()}
        found = super().results(module, inputs)
        for place, tensor in dense.items():
            if place in self.mutated:
                found[f"input {place} after the call"] = tensor
            else:
                with trusted():
                    found[f"{CHANGED}{place}"] = differing(tensor.detach(), before[place])
        return found

    def describe(self) -> str:
        first, given = replace(self, change=Change()).inputs(), self.inputs()
        if self.change.numbers:
            old, new = _numbers(first), _numbers(given)
            how = ", ".join(f"{new[place]:g} for {old[place]:g}" for place in self.change.numbers)
            return f"call {len(self.earlier) + 1}, with other Python numbers ({how})"
        if self.change.sizes:
            how = ", ".join(str(list(tensor.shape)) for tensor in given.tensors())
            return f"call {len(self.earlier) + 1}, with other shapes ({how})"
        return f"call {len(self.earlier) + 1}, with new values" if self.change.kind else "the first call"


@trusted()
def advance(module: nn.Module, change: Change) -> None:
    """What a job does between two calls: it lets go of the last graph, and may update the weights."""
    for part in module.modules():
        for name, value in (*part.named_buffers(recurse=False), *vars(part).items()):
            if isinstance(value, Tensor) and value.grad_fn is not None:
                setattr(part, name, value.detach())
    with torch.no_grad():
        for parameter in module.parameters():
            # Large weights are shared with the model that is held, and with its reference.
            if change.step and parameter.requires_grad and parameter.numel() < LARGE:
                parameter.mul_(STEP)
    torch.clear_autocast_cache()  # it holds the old weights, where several calls share one autocast block


def rehearsed(call: Call) -> Call | str:
    """The call, knowing which inputs it overwrites, or why the model does not take it.

    This runs on the CPU, since an index out of range would leave a GPU unusable.
    """
    try:
        result = in_float64(call, ON_HOST)
    except Exception as refusal:
        own = refusal.__context__ if isinstance(refusal, CannotCheck) else None  # what the reference has reworded
        return f"the model raises {summary(own or refusal)}"
    if any(output.isnan().any() for output in result.outputs.values()):
        return "the model gives NaN, even in float64"
    if is_random(call, result):
        return "the model's outputs are random"
    masks = {name: mask for name, mask in (result.discrete or {}).items() if name.startswith(CHANGED)}
    return replace(call, mutated=frozenset(int(name[len(CHANGED) :]) for name, mask in masks.items() if mask.any()))


def is_random(model: Model, first: Pass | None = None) -> bool:
    """Whether its float outputs depend on torch's random numbers."""
    first = first or in_float64(model, ON_HOST)
    if (
        not first.drew_random_numbers
        or not first.outputs
        or any(output.isnan().any() for output in first.outputs.values())
    ):
        return False
    others = (in_float64(model, ON_HOST, seed=seed) for seed in range(SEEDS_TO_TRY))
    return any(not compare(other.outputs, first.outputs, 1e-7).ok for other in others)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:160]


def variations(model: Model, kind: str) -> list[Change] | str:
    """Two further calls of this kind, or why there are none.

    At the first, dynamo makes a number or a size symbolic. The second then reuses that graph.
    """
    if kind == "values":
        return [Change(kind, 1), Change(kind, 2)]
    inputs = model.inputs()
    choices: list[Choice] = list(_other_numbers(inputs) if kind == "numbers" else _other_sizes(inputs))
    if not choices:
        return f"the model's inputs have no {'Python number' if kind == 'numbers' else 'axis'}"
    draws = (3, 4) if kind == "numbers" else (5, 6)
    taken: list[dict[Any, Any]] = [{}, {}]
    why = ""

    def change(draw: int, values: dict[Any, Any]) -> Change:
        return Change(kind, draw, numbers=values) if kind == "numbers" else Change(kind, draw, sizes=values)

    for places, pair in choices:
        if not taken[0].keys().isdisjoint(places):
            continue
        wider = [values | dict.fromkeys(places, value) for values, value in zip(taken, pair, strict=True)]
        answers = (rehearsed(Call.of(model, proposed)) for proposed in map(change, draws, wider))
        if refusal := next((answer for answer in answers if isinstance(answer, str)), None):
            why = why or refusal
        else:
            taken = wider
    return list(map(change, draws, taken)) if taken[0] else f"with other {kind}, {why}"


def _other_numbers(inputs: Arguments) -> Iterator[Choice]:
    """Floats shrink, so that a share stays one."""
    for place, n in enumerate(_numbers(inputs)[:MAX_VARIED]):
        if isinstance(n, float):
            yield [place], (0.75 * n, 0.25 * n) if n else (0.25, 0.5)
        else:
            yield from (([place], pair) for pair in ((n + 1, n + 2), (n - 1, n - 2), (n + 1, n - 1), (2 * n, 3 * n)))


def _other_sizes(inputs: Arguments) -> Iterator[Choice]:
    """Axes of one size change together: first those at the same place in their tensors, then all of them."""
    dense = ((place, tensor) for place, tensor in enumerate(inputs.tensors()) if tensor.layout is torch.strided)
    axes = {(place, axis): n for place, tensor in dense for axis, n in enumerate(tensor.shape) if n}
    for axis, n in sorted({(axis, n) for (_, axis), n in axes.items()})[:MAX_VARIED]:
        alike = [place for place, size in axes.items() if size == n]
        aligned = [place for place in alike if place[1] == axis]
        for places in (aligned, alike) if aligned != alike else (alike,):
            for pair in ((n + 1, n + 3), (n - 1, n - 3), (n // 2, 3 * n // 4)):
                if min(pair) > 1:  # dynamo compiles the sizes 0 and 1 on their own
                    yield places, pair


def _resized(tensor: Tensor, spare: Tensor, place: int, sizes: dict[tuple[int, int], int]) -> Tensor:
    """Cut short, or continued with the values of `spare`: repeating its own would make exact ties."""
    for axis, old in enumerate(tensor.shape):
        if new := sizes.get((place, axis)):
            kept = torch.arange(new) % (2 * old)
            tensor = torch.cat([tensor, spare], axis).index_select(axis, kept)
            spare = spare.index_select(axis, kept % old)
    return tensor


def _placed_like(inputs: Arguments, others: list[Tensor]) -> Arguments:
    remaining = iter(others)
    return inputs.map(lambda tensor: tensor.to((other := next(remaining)).dtype).to(other.device))


def _numbers(inputs: Arguments) -> list[Any]:
    return list(filter(_is_number, compat.tree_leaves(tuple(inputs))))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
