"""Cuts a large call into calls on slices of its tensors, so that its float64 reference fits in little memory.

`axes.py` says which axes of a call can be cut. A piece starts as the whole call, and whichever axis saves the most work
is halved until the piece is small enough. The pieces then form a grid, with one grid axis for each axis that was cut.
"Work" is the number of elements that the reference handles: those of the operands and of the tensors that it creates.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch.arguments import Args, Kwargs, holds_tensor, tensors_among, tensors_of_call
from runner.worker.verify.op.call import StoredValues
from runner.worker.verify.op.limits.sensitivity import Results
from runner.worker.verify.op.pieces.axes import ALL_RESULTS, WHOLE, Axes, Label, Split, labelled_dims, splits_of
from runner.worker.verify.op.row import Cut
from runner.worker.verify.op.traits import OpTraits

# Unless the caller gives a size, a piece has about this much work. This and the next five constants are empirical.
PIECE = 2**19
# A cut that leaves more than this fraction of a piece's work is not made, since it would only make more pieces.
MAX_WORK_LEFT = 0.9
# The pieces of a long sum each read their operands again. Once all pieces together do MAX_REREADS times the work of the
# whole call, a piece may be ROOM times the usual size.
MAX_REREADS = 2
ROOM = 5
# Two cuts count as equally good if their work is within this factor, because an odd length cannot be halved exactly.
SIMILAR_WORK = 1.02
# A piece keeps more work than this, which is two operands and a result of 64 elements. Limits are looser for fewer.
MIN_WORK = 3 * 64
# The result of such an op may be large even if its inputs are small.
EXPANDING = (Cut.FILL, Cut.MATMUL, Cut.CONVOLUTION, Cut.ATTENTION, Cut.EMBEDDING, Cut.SPARSE_BAG)

Cuts = dict[Label, tuple[int, int, int]]  # For each axis, it has a piece's start and stop, and the whole length.


@dataclass(frozen=True)
class Piece:
    """A smaller call, on views of a call's arguments, that gives a part of the call's results."""

    args: Args
    kwargs: Kwargs
    work: float
    item: int | None = None  # In a call on lists of tensors, the piece covers only the tensors at this index.
    axes: dict[str, Axes] | None = None  # These are the axes of the results, or None if the results are whole.
    cuts: Cuts | None = None
    stored: StoredValues | None = None  # This is set if the arguments are dense copies of sparse tensors.

    def results(self, whole: Results) -> Results:
        """Returns the parts of the whole call's results that this piece gives."""
        if self.item is not None:
            suffix = f"[{self.item}]"
            whole = {name.replace(suffix, "[0]"): tensor for name, tensor in whole.items() if name.endswith(suffix)}
        parts = {name: self.part(name, tensor) for name, tensor in whole.items()}
        return {name: whole[name][part] if part else whole[name] for name, part in parts.items() if part is not None}

    def part(self, result: str, tensor: Tensor) -> tuple[slice, ...] | None:
        """Returns the index of this piece in a result, or None if the piece gives none of that result."""
        if self.axes is None:
            return ()
        axes = self.axes.get(result, self.axes.get(ALL_RESULTS))
        return None if axes is None else _index(tensor.shape, axes, self.cuts or {})

    def place(self, result: str, whole: Results) -> str:
        """Returns the words that follow a result's name in a report, to say where this piece lies."""
        tensor = whole.get(result if self.item is None else result.replace("[0]", f"[{self.item}]"))
        part = None if tensor is None else self.part(result, tensor)
        starts = f" in the part from {[some.start for some in part]}" if part else ""
        return starts if self.item is None else f" of tensor {self.item}{starts}"


class Pieces:
    """The pieces of a call, which together cover all of its results. An op that cannot be cut has one piece.

    Each piece is made on demand, because a large product has many thousands.
    """

    def __init__(self, traits: OpTraits, args: Args, kwargs: Kwargs, size: int | None = None) -> None:
        usual, largest = size or PIECE, size or ROOM * PIECE
        calls = [_Call(traits, args, kwargs, None, usual, largest)]
        if traits.per_tensor and args and isinstance(args[0], list) and _elements(args) > usual:
            named = dict(zip(traits.arguments, args, strict=False))
            calls = [
                _Call(traits, [*_item(named, at).values()], _item(kwargs, at), at, usual, largest)
                for at in range(len(args[0]))
            ]
        self._grids = [grid for call in calls for grid in _grids(call)]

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
        """Returns the number of each grid's last piece. Kernels most often go wrong in a partial tile at the end."""
        return [end - 1 for end in accumulate(grid.count for grid in self._grids)]

    def holding(self, result: str, shape: Sequence[int], position: Sequence[int]) -> int:
        """Returns the number of the piece that gives one element of a result."""
        before = 0
        for grid in self._grids:
            axes, item = grid.split.axes_of(result), grid.call.item
            if axes is not None and (item is None or result.endswith(f"[{item}]")):
                return before + grid.holding(axes, shape, position)
            before += grid.count
        return 0


@dataclass(slots=True)
class _Call:
    """A call that is to be cut, with the usual and the largest work of a piece."""

    traits: OpTraits
    args: Args
    kwargs: Kwargs
    item: int | None
    usual: int
    largest: int


class _Grid:
    """The pieces of one split."""

    def __init__(self, call: _Call, split: Split) -> None:
        self.call, self.split = call, split
        self._lengths: dict[Label, int] = {}
        self._strides: Counter[Label] = Counter()  # This holds the largest stride along each axis.
        self._tensors = [(elements, set(labels)) for elements, labels in split.created]
        if split.arguments:
            self._measure_arguments()
        self._steps = dict(self._lengths)  # These are the lengths of one piece.
        self._work = self._work_of(self._steps) if split.arguments else _elements((*call.args, *call.kwargs.values()))
        whole = self._work
        while self._work > (call.largest if self._total_work() > MAX_REREADS * whole else call.usual):
            if not self._halve():
                break
        self._counts = {label: math.ceil(self._lengths[label] / step) for label, step in self._steps.items()}
        self.count = math.prod(self._counts.values())

    def piece(self, number: int) -> Piece:
        call = self.call
        if self.count == 1 and ALL_RESULTS in self.split.results:
            return Piece(call.args, call.kwargs, self._work, call.item)
        cuts: Cuts = {}
        for label, count in self._counts.items():
            number, at = divmod(number, count)
            step, length = self._steps[label], self._lengths[label]
            start = min(at * step, length - step)  # The last piece overlaps its neighbour, to be as large as the rest.
            if count > 1:
                cuts[label] = (start, start + step, length)

        def cut(name: str, value: Any) -> Any:
            if name == "out" and name in call.kwargs:  # The op only writes it, and it may not have its size yet.
                return torch.empty(0, dtype=value.dtype)
            return _cut(self.split.replaced.get(name, value), self.split.arguments.get(name, {}), cuts)

        args = [cut(name, value) for name, value in zip(call.traits.arguments, call.args, strict=False)]
        kwargs = {name: cut(name, value) for name, value in call.kwargs.items()}
        return Piece(args, kwargs, self._work, call.item, self.split.results, cuts)

    def holding(self, axes: Axes, shape: Sequence[int], position: Sequence[int]) -> int:
        sizes, places = _by_label(shape, axes), _by_label(position, axes)
        number = 0
        for label, count in reversed(self._counts.items()):
            unit = places[label] * self._lengths[label] // sizes[label] if label in places else 0
            number = number * count + unit // self._steps[label]
        return number

    def _measure_arguments(self) -> None:
        """Notes the length and the stride of each axis, and the size and the axes of each tensor."""
        call, split = self.call, self.split
        for name, value in call.traits.bind(call.args, call.kwargs).items():
            axes = split.arguments.get(name, {})
            for tensor in tensors_among([value]):
                self._strides |= Counter(_by_label(tensor.stride(), axes))
            if name == "out" and name in call.kwargs:
                continue
            for shape in _shapes(value):
                sizes = _by_label(shape, axes)
                self._lengths |= {label: max(size, self._lengths.get(label, 1)) for label, size in sizes.items()}
                if holds_tensor(value):
                    self._tensors.append((math.prod(shape), {label for label, size in sizes.items() if size > 1}))
        self._lengths |= {label: length for label, length in split.lengths.items() if label in self._lengths}

    def _halve(self) -> bool:
        """Halves the axis that saves the most work, and returns whether any was worth halving.

        Among axes that save about the same it takes the outermost, as columns are many times slower to read than rows.
        """
        halved = {label: self._steps | {label: (step + 1) // 2} for label, step in self._steps.items() if step > 1}
        work_left = {label: self._work_of(steps) for label, steps in halved.items()}
        least = min(work_left.values(), default=0)
        if not MIN_WORK < least <= MAX_WORK_LEFT * self._work:
            return False
        candidates = [label for label, work in work_left.items() if work <= SIMILAR_WORK * least]
        best = max(candidates, key=self._strides.__getitem__)
        self._steps, self._work = halved[best], work_left[best]
        return True

    def _total_work(self) -> float:
        return self._work * math.prod(math.ceil(self._lengths[label] / step) for label, step in self._steps.items())

    def _work_of(self, steps: dict[Label, int]) -> float:
        shares = {label: step / self._lengths[label] for label, step in steps.items()}
        return sum(size * math.prod(shares.get(label, 1) for label in labels) for size, labels in self._tensors)


def _grids(call: _Call) -> list[_Grid]:
    traits, kwargs = call.traits, call.kwargs
    tensors = list(tensors_of_call(call.args, kwargs))
    has_other_outs = kwargs.keys() & {*traits.written} - {"out"} or isinstance(kwargs.get("out"), list)
    cannot_slice = any(t.is_nested or t.layout is not torch.strided or not t.numel() for t in tensors)
    expands = traits.expands or traits.cut in EXPANDING
    if not (has_other_outs or cannot_slice) and (expands or _elements(tensors) > call.usual):
        grids = [_Grid(call, split) for split in splits_of(traits, traits.bind(call.args, kwargs))]
        if any(grid.count > 1 or ALL_RESULTS in grid.split.results for grid in grids):
            return grids
    return [_Grid(call, WHOLE)]


def _item(arguments: Kwargs, at: int) -> Kwargs:
    """Returns the arguments for one tensor of a call on lists. `scalars` may be a tensor with a number for each."""
    return {
        name: value[at : at + 1] if isinstance(value, list) or name == "scalars" else value
        for name, value in arguments.items()
    }


def _elements(values: Iterable[Any]) -> int:
    return sum(tensor.numel() for tensor in tensors_among(values))


def _shapes(value: Any) -> list[Sequence[int]]:
    """Returns the shapes of an argument's tensors, or the shape that the argument spells out as sizes."""
    if isinstance(value, list) and all(type(size) is int for size in value):
        return [value]
    return [[value]] if type(value) is int else [tensor.shape for tensor in tensors_among([value])]


def _by_label(per_dim: Sequence[int], axes: Axes) -> dict[Label, int]:
    return {label: per_dim[dim] for dim, label in labelled_dims(axes, len(per_dim))}


def _index(shape: Sequence[int], axes: Axes, cuts: Cuts) -> tuple[slice, ...]:
    """Returns a piece's index. A dimension may have several elements for each unit of its axis, or be broadcast."""
    index = [slice(0, size) for size in shape]
    for dim, label in labelled_dims(axes, len(shape)):
        if label in cuts and shape[dim] > 1:
            start, stop, length = cuts[label]
            index[dim] = slice(start * shape[dim] // length, stop * shape[dim] // length)
    return tuple(index)


def _cut(value: Any, axes: Axes, cuts: Cuts) -> Any:
    """Returns a piece's part of one argument, which may be a tensor, a size or a list of either."""
    if not axes or not isinstance(value, (Tensor, list, int)):
        return value
    if isinstance(value, Tensor):
        return value[_index(value.shape, axes, cuts)]
    if isinstance(value, int):
        return _cut([value], axes, cuts)[0]
    if all(type(size) is int for size in value):
        return [some.stop - some.start for some in _index(value, axes, cuts)]
    return [_cut(item, axes, cuts) for item in value]
