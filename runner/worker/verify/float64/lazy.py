"""Large float64 tensors that take no memory of their own, so that a model's reference fits beside its checkpoint.

There are two kinds. A `LazyUpcast` is a weight that is upcast only while an op reads it, a few rows at a time. A
`Deferred` is usually a weight's gradient, which is kept as the two thin matrices whose product it is. An op that has no
such shortcut gets the whole tensor, which is freed again afterwards.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import is_written
from runner.worker.pytorch.compat import OpOverload
from runner.worker.pytorch.modes import Run, tensors_in, unchanged

ATEN = torch.ops.aten
# This many elements of a weight are upcast at a time, so that they stay in the processor's cache.
PIECE = 2**17
LOOKUPS = (ATEN.embedding.default, ATEN.index_select.default, ATEN.index.Tensor)
ALIASES = (ATEN.detach.default, ATEN.alias.default, ATEN.clone.default)
SUMS = (ATEN.add.Tensor, ATEN.add_.Tensor)  # autograd adds to a parameter's gradient in place
GROUPED_PRODUCT = ATEN._grouped_mm.default if hasattr(ATEN, "_grouped_mm") else None  # older torch has none

Transform = Callable[[Tensor], Tensor]  # works on each element alone, and may do so in place
Index = tuple[slice, ...]  # has one slice for each axis
ComputeBlock = Callable[[Index], Tensor]


class Overwritten(Exception):
    """An op would write to a lazy tensor, which has no memory to keep the new values in."""


class Lazy(compat.WrapperTensor):
    """A float64 tensor whose values are computed only when an op needs them."""

    def whole(self) -> Tensor:
        """Computes all of its values, as a plain tensor."""
        raise NotImplementedError

    def shortcut(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the op's result if that can be had without computing the whole tensor, and otherwise None."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run_lazily(op, args, kwargs or {})


def run_lazily(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], run: Run = unchanged) -> Any:
    """Runs an op by the shortcut of its first lazy argument. If there is none, `run` gets the op with plain tensors."""
    lazy = _first_lazy(args)
    if lazy is None:
        return run(op, args, kwargs)
    if (result := lazy.shortcut(op, args, kwargs)) is not None:
        return result
    for argument, value in zip(compat.schema_of(op).arguments, args, strict=False):
        if is_written(argument) and _first_lazy([value]) is not None:
            raise Overwritten(f"{op} changes a weight in place")
    return run(op, *compat.tree_map_only(Lazy, lambda tensor: tensor.whole(), (args, kwargs)))


def _first_lazy(values: Iterable[object]) -> Lazy | None:
    for value in values:
        found = _first_lazy(value) if type(value) is list else value
        if isinstance(found, Lazy):
            return found
    return None


def _identity(tensor: Tensor) -> Tensor:
    return tensor


class LazyUpcast(Lazy):
    """Shows `original`, a tensor of a smaller dtype, as float64. `transform` is applied to whatever is upcast."""

    original: Tensor
    transform: Transform

    @staticmethod
    def __new__(cls: "type[LazyUpcast]", original: Tensor, transform: Transform = _identity) -> "LazyUpcast":
        self = compat.wrapper(cls, original.shape, original.stride(), original.storage_offset())
        self.original = original
        self.transform = transform
        return self

    def then(self, transform: Transform) -> "LazyUpcast":
        """Returns the same tensor with one more transform, such as a rounding."""
        return LazyUpcast(self.original, lambda tensor: transform(self.transform(tensor)))

    def whole(self) -> Tensor:
        return self._upcast(self.original)

    def shortcut(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self is args[0] and op.is_view and op is not ATEN.view.dtype:
            viewed = op(self.original, *args[1:], **kwargs)
            if isinstance(viewed, Tensor):
                return LazyUpcast(viewed, self.transform)
            return [LazyUpcast(part, self.transform) for part in viewed]
        if self is args[0] and op in LOOKUPS:
            return self._upcast(op(self.original, *args[1:], **kwargs))
        if self is args[-1] and op is ATEN.mm.default:
            return self._multiplied_by(args[0])
        if self is args[-1] and op is ATEN.addmm.default and not kwargs:
            return self._multiplied_by(args[1]).add_(args[0])
        if op is GROUPED_PRODUCT and self is args[1] and (args[0].ndim, self.ndim) == (2, 3):
            result = args[0].new_zeros(len(args[0]), self.shape[2])
            for rows, matrix in zip(_group_slices(args[2]), self.original, strict=True):
                if rows.stop > rows.start:
                    result[rows] = LazyUpcast(matrix, self.transform)._multiplied_by(args[0][rows])
            return result
        return None

    def _upcast(self, part: Tensor) -> Tensor:
        return self.transform(part.to(torch.float64, copy=True))

    def _multiplied_by(self, left: Tensor) -> Tensor:
        """Returns `left @ self`. The weight is upcast some rows or columns at a time, whichever are contiguous."""
        by_column = self.original.stride(1) > self.original.stride(0)
        rows = self.original.T if by_column else self.original
        step = max(PIECE // rows.shape[1], 64)
        result = left.new_zeros(len(left), self.original.shape[1])
        scratch = left.new_empty(rows[:step].shape)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            upcast = self.transform(scratch[: len(rows) - start].copy_(rows[part]))
            if by_column:
                result[:, part] = left.mm(upcast.T)
            else:
                result.addmm_(left[:, part], upcast)
        return result


class Deferred(Lazy):
    """A tensor of which any block can be computed on demand. Slicing its first axis computes only that block."""

    block: ComputeBlock
    factors: tuple[list[Any], ...]  # the lists of arguments that `block` computes from

    @staticmethod
    def __new__(cls: "type[Deferred]", shape: tuple[int, ...], block: ComputeBlock, *factors: list[Any]) -> "Deferred":
        self = compat.wrapper(cls, shape)
        self.block = block
        self.factors = factors
        return self

    def compact(self) -> "Deferred":
        """Converts the factors to float32, in place, to save memory."""
        for args in self.factors:
            args[:] = [arg.float() if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args]
        return self

    def whole(self) -> Tensor:
        return self.block((slice(None),) * self.ndim).contiguous()

    def shortcut(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        block = self.block
        if op in ALIASES:
            return Deferred(self.shape, block, *self.factors)
        if op is ATEN.slice.Tensor and args[1:2] == (0,):
            return block((slice(*args[2:]), *[slice(None)] * (self.ndim - 1))).contiguous()
        if op is ATEN.transpose.int or (op is ATEN.t.default and self.ndim == 2):
            first, second = args[1:] or (0, 1)

            def swapped(items: Any) -> tuple[Any, ...]:
                items = list(items)
                items[first], items[second] = items[second], items[first]
                return tuple(items)

            return Deferred(swapped(self.shape), lambda at: block(swapped(at)).transpose(first, second), *self.factors)
        if op in SUMS and not kwargs and all(type(arg) is Deferred and arg.shape == self.shape for arg in args):
            other_block = args[1].block
            total = self if op is ATEN.add_.Tensor else Deferred(self.shape, block)
            total.block = lambda index: block(index) + other_block(index)
            total.factors = self.factors + args[1].factors
            return total
        return None


def deferred_gradient(op: OpOverload, args: tuple[Any, ...], shapes: set[tuple[int, ...]]) -> Deferred | None:
    """Returns an op of the backward pass as a deferred tensor, or None if it should be computed now.

    It is deferred if its result has the shape of a lazy weight, and its operands are smaller than that result. `shapes`
    has the shape of each lazy weight, with its sizes sorted, since a gradient may be computed transposed.
    """
    shape: tuple[int, ...]
    if op is ATEN.mm.default:
        shape, block = (len(args[0]), args[1].shape[1]), _block_of_product
    elif op is GROUPED_PRODUCT and args[0].ndim == args[1].ndim == 2:
        shape, block = (len(args[2]), len(args[0]), args[1].shape[1]), _block_of_grouped_product
    elif op is ATEN.embedding_dense_backward.default and not args[4]:  # that is `scale_grad_by_freq`
        shape, block = (args[2], args[0].shape[-1]), _block_of_embedding_gradient
    else:
        return None
    if tuple(sorted(shape)) not in shapes or _first_lazy(args) is not None:
        return None
    if sum(tensor.numel() for tensor in tensors_in(args)) > torch.Size(shape).numel():
        return None
    # The operands need no copy: under a dispatch mode, autograd never adds to a gradient in place.
    factors = list(args)
    return Deferred(shape, lambda index: block(factors, index), factors)


def _block_of_product(args: list[Any], index: Index) -> Tensor:
    return args[0][index[0]].double().mm(args[1][:, index[1]].double())


def _block_of_grouped_product(args: list[Any], index: Index) -> Tensor:
    groups, rows, columns = index
    pairs = ([args[0][:, group], args[1][group]] for group in _group_slices(args[2])[groups])
    return torch.stack([_block_of_product(pair, (rows, columns)) for pair in pairs])


def _block_of_embedding_gradient(args: list[Any], index: Index) -> Tensor:
    gradient, tokens, row_count, padding_row, _ = args
    rows = range(row_count)[index[0]]
    tokens = tokens.flatten()
    in_block = (tokens >= rows.start) & (tokens < rows.stop) & (tokens != padding_row)
    terms = gradient.reshape(len(tokens), -1)[in_block][:, index[1]].double()
    table = terms.new_zeros(max(rows.stop - rows.start, 0), terms.shape[1])
    return table.index_add_(0, tokens[in_block] - rows.start, terms)[:: rows.step]


def _group_slices(ends: Tensor) -> list[slice]:
    """Turns the offsets of a grouped product, which say where each group ends, into a slice for each group."""
    return [slice(*pair) for pair in pairwise([0, *ends.tolist()])]
