"""Cutting a large call into calls on parts of its tensors, so that its float64 reference fits in little memory."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.worker.verify.op.arguments import tensors_among
from runner.worker.verify.op.call import Stored
from runner.worker.verify.op.limits.sensitivity import Kind, Results
from runner.worker.verify.op.pieces.axes import EVERY, Axes, Split, splits_of
from runner.worker.verify.op.traits import OpTraits

PIECE = 2**19  # elements that go into one piece, about
WORTHWHILE = 0.9  # a cut that leaves more than this share of the work only makes more pieces
# Pieces of a long sum each read their operands again. Past so many readings of the whole, they may be so much larger.
READINGS, ROOM = 2, 5
ALIKE = 1.02  # times the least work: an axis of odd length cannot quite be halved
FEWEST = 64  # elements of a result: the limits are tighter for many than for a few

Cuts = dict[Any, tuple[int, int, int]]  # by label: where a piece starts and stops, and the length of the whole
Sizes = tuple[int, int]  # of a piece: the usual, and the largest


@dataclass(frozen=True)
class Piece:
    """Views of a call's arguments, and the part of its results that they give."""

    args: Any
    kwargs: dict[str, Any]
    work: float  # the elements that its reference handles
    item: int | None = None  # of a call on lists of tensors, which of them
    axes: dict[str, Axes] | None = None  # of its results; None if they are whole
    cuts: Cuts | None = None
    stored: Stored | None = None  # of a call on sparse tensors, for which its dense arguments stand

    def results(self, whole: Results) -> Results:
        if self.item is not None:
            own = f"[{self.item}]"
            whole = {name.replace(own, "[0]"): tensor for name, tensor in whole.items() if name.endswith(own)}
        parts = {name: self.part(name, tensor) for name, tensor in whole.items()}
        return {name: whole[name][part] if part else whole[name] for name, part in parts.items() if part is not None}

    def part(self, result: str, tensor: Tensor) -> tuple[slice, ...] | None:
        """An index into that result, if this piece gives some of it."""
        if self.axes is None:
            return ()
        axes = self.axes.get(result, self.axes.get(EVERY))
        return None if axes is None else _index(tensor.shape, axes, self.cuts or {})

    def place(self, result: str, whole: Results) -> str:
        """The words that follow a result's name."""
        tensor = whole.get(result if self.item is None else result.replace("[0]", f"[{self.item}]"))
        part = None if tensor is None else self.part(result, tensor)
        starts = f" in the part from {[some.start for some in part]}" if part else ""
        return starts if self.item is None else f" of tensor {self.item}{starts}"


class Pieces:
    """Together they cover all of a call's results, and an op that cannot be cut is one piece. Each is made on demand,
    as a large product has many thousands."""

    def __init__(self, traits: OpTraits, args: Any, kwargs: dict[str, Any], size: int | None = None) -> None:
        size, roomy = size or PIECE, size or ROOM * PIECE
        on_lists = bool(args) and isinstance(args[0], list) and _each_alone(traits)
        if on_lists and _elements(args) > size:
            named = dict(zip(traits.arguments, args, strict=False))
            calls = [([*_item(named, at).values()], _item(kwargs, at), at) for at in range(len(args[0]))]
            self._grids = [grid for call in calls for grid in _grids(traits, *call, (size, roomy))]
        else:
            self._grids = _grids(traits, args, kwargs, None, (size, roomy))

    def __len__(self) -> int:
        return sum(grid.count for grid in self._grids)

    def __iter__(self) -> Iterator[Piece]:
        return (grid.piece(number) for grid in self._grids for number in range(grid.count))

    def __getitem__(self, number: int) -> Piece:
        for grid in self._grids:
            if number < grid.count:
                return grid.piece(number)
            number -= grid.count
        raise IndexError(number)

    def corners(self) -> list[int]:
        """The last piece of each way to cut the call. Kernels most often go wrong where a tile is left over."""
        ends = [0]
        for grid in self._grids:
            ends.append(ends[-1] + grid.count)
        return [end - 1 for end in ends[1:]]

    def holding(self, result: str, shape: Sequence[int], position: Sequence[int]) -> int:
        """The number of the piece that gives this element of that result."""
        before = 0
        for grid in self._grids:
            axes = grid.split.results.get(result, grid.split.results.get(EVERY))
            if axes is not None and (grid.item is None or result.endswith(f"[{grid.item}]")):
                return before + grid.holding(axes, shape, position)
            before += grid.count
        return 0


class _Grid:
    """The pieces of one split. The axis that saves the most is halved until a piece is small enough.

    Of axes that save alike it takes the outermost, since a strip of columns is many times slower to read than rows.
    """

    def __init__(
        self, traits: OpTraits, args: Any, kwargs: dict[str, Any], item: int | None, split: Split, limits: Sizes
    ):
        self._traits, self._args, self._kwargs, self.item, self.split = traits, args, kwargs, item, split
        self._lengths: dict[Any, int] = {}
        self._strides: Counter[Any] = Counter()
        self._terms = [(elements, set(labels)) for elements, labels in split.between]
        for name, value in traits.bind(args, kwargs).items() if split.arguments else ():
            for tensor in tensors_among([value]):
                self._strides |= Counter(_labelled(tensor.stride(), split.arguments.get(name, {})))
            for shape in _shapes(value) if name != "out" or "out" not in kwargs else ():
                sizes = _labelled(shape, split.arguments.get(name, {}))
                self._lengths |= {label: max(size, self._lengths.get(label, 1)) for label, size in sizes.items()}
                if any(True for _ in tensors_among([value])):
                    self._terms.append((math.prod(shape), {label for label, size in sizes.items() if size > 1}))
        self._lengths |= {label: length for label, length in split.lengths.items() if label in self._lengths}
        self._steps = dict(self._lengths)
        self._work = self._work_of(self._steps) if split.arguments else _elements((*args, *kwargs.values()))
        (usual, roomy), whole = limits, self._work
        while self._work > (roomy if self._all_work() > READINGS * whole else usual) and self._halve():
            pass
        self._counts = {label: math.ceil(self._lengths[label] / step) for label, step in self._steps.items()}
        self.count = math.prod(self._counts.values())

    def piece(self, number: int) -> Piece:
        if self.count == 1 and EVERY in self.split.results:
            return Piece(self._args, self._kwargs, self._work, self.item)
        cuts: Cuts = {}
        for label, count in self._counts.items():
            number, at = divmod(number, count)
            # The last piece reaches back, so that it is as large as the others.
            step, length = self._steps[label], self._lengths[label]
            start = min(at * step, length - step)
            cuts |= {label: (start, start + step, length)} if count > 1 else {}

        def cut(name: str, value: Any) -> Any:
            if name == "out" and name in self._kwargs:  # it is only written, and may not have its size yet
                return torch.empty(0, dtype=value.dtype)
            return _cut(self.split.fixed.get(name, value), self.split.arguments.get(name, {}), cuts)

        args = [cut(name, value) for name, value in zip(self._traits.arguments, self._args, strict=False)]
        kwargs = {name: cut(name, value) for name, value in self._kwargs.items()}
        return Piece(args, kwargs, self._work, self.item, self.split.results, cuts)

    def holding(self, axes: Axes, shape: Sequence[int], position: Sequence[int]) -> int:
        sizes, places, number = _labelled(shape, axes), _labelled(position, axes), 0
        for label, count in reversed(self._counts.items()):
            unit = places[label] * self._lengths[label] // sizes[label] if label in places else 0
            number = number * count + unit // self._steps[label]
        return number

    def _halve(self) -> bool:
        halves = {label: self._steps | {label: (step + 1) // 2} for label, step in self._steps.items() if step > 1}
        left = {label: self._work_of(steps) for label, steps in halves.items()}
        if not left or not 3 * FEWEST < (least := min(left.values())) <= WORTHWHILE * self._work:
            return False
        best = halves[max((label for label in left if left[label] <= ALIKE * least), key=self._strides.__getitem__)]
        self._steps, self._work = best, self._work_of(best)
        return True

    def _all_work(self) -> float:
        return self._work * math.prod(math.ceil(self._lengths[label] / step) for label, step in self._steps.items())

    def _work_of(self, steps: dict[Any, int]) -> float:
        shares = {label: step / self._lengths[label] for label, step in steps.items()}
        return sum(size * math.prod(shares.get(label, 1) for label in labels) for size, labels in self._terms)


WHOLE = Split({}, {EVERY: {}})


def _grids(traits: OpTraits, args: Any, kwargs: dict[str, Any], item: int | None, sizes: Sizes) -> list[_Grid]:
    tensors = list(tensors_among((*args, *kwargs.values())))
    grows = re.search("mm|embedding|conv|attention|slice_backward|zeros|ones|full", traits.name)
    other_outs = kwargs.keys() & {*traits.written} - {"out"} or isinstance(kwargs.get("out"), list)
    unusual = other_outs or any(t.is_nested or t.layout is not torch.strided or not t.numel() for t in tensors)
    if not unusual and (grows or _elements(tensors) > sizes[0]):
        grids = [
            _Grid(traits, args, kwargs, item, split, sizes) for split in splits_of(traits, traits.bind(args, kwargs))
        ]
        if any(grid.count > 1 or EVERY in grid.split.results for grid in grids):
            return grids
    return [_Grid(traits, args, kwargs, item, WHOLE, sizes)]


def _each_alone(traits: OpTraits) -> bool:
    """Whether an op on lists treats each tensor by itself."""
    foreach = traits.op.overloadpacket.__name__.startswith("_foreach_")
    return foreach or (traits.kind is Kind.POINTWISE and traits.name.startswith("_fused"))


def _item(arguments: dict[str, Any], at: int) -> dict[str, Any]:
    """`scalars` has a number for each tensor, in a list or in a tensor."""
    return {
        name: value[at : at + 1] if isinstance(value, list) or name == "scalars" else value
        for name, value in arguments.items()
    }


def _elements(values: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_among(values))


def _shapes(value: Any) -> list[Sequence[int]]:
    if isinstance(value, list) and all(type(size) is int for size in value):
        return [value]
    return [[value]] if type(value) is int else [tensor.shape for tensor in tensors_among([value])]


def _labelled(shape: Sequence[int], axes: Axes) -> dict[Any, int]:
    return {label: shape[dim] for dim, label in axes.items() if -len(shape) <= dim < len(shape)}


def _index(shape: Sequence[int], axes: Axes, cuts: Cuts) -> tuple[slice, ...]:
    """A dimension may hold several elements for each unit of its axis, or be broadcast along it."""
    index = [slice(0, size) for size in shape]
    for dim, label in axes.items():
        if label in cuts and -len(shape) <= dim < len(shape) and shape[dim] > 1:
            start, stop, length = cuts[label]
            index[dim] = slice(start * shape[dim] // length, stop * shape[dim] // length)
    return tuple(index)


def _cut(value: Any, axes: Axes, cuts: Cuts) -> Any:
    if not axes or not isinstance(value, (Tensor, list, int)):
        return value
    if isinstance(value, Tensor):
        return value[_index(value.shape, axes, cuts)]
    if isinstance(value, int):
        return _cut([value], axes, cuts)[0]
    if all(type(size) is int for size in value):
        return [some.stop - some.start for some in _index(value, axes, cuts)]
    return [_cut(item, axes, cuts) for item in value]
