"""Large float64 tensors that take no memory of their own, so that a model's reference fits beside its checkpoint.

A weight is widened only while an op reads it. Its gradient is kept as the two thin matrices whose product it is.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch import compat
from runner.worker.pytorch.modes import Run, tensors_in, unchanged

ATEN = torch.ops.aten
PIECE = 2**17  # elements of a weight that are widened at a time, so that they stay in the processor's cache
LOOKUPS = (ATEN.embedding.default, ATEN.index_select.default, ATEN.index.Tensor)
ALIASES = (ATEN.detach.default, ATEN.alias.default, ATEN.clone.default)
SUMS = (ATEN.add.Tensor, ATEN.add_.Tensor)  # autograd adds to a parameter's gradient in place
GROUPED_PRODUCT = ATEN._grouped_mm.default if hasattr(ATEN, "_grouped_mm") else None  # older torch has none
Finish = Callable[[Tensor], Tensor]  # works on each element alone, and may do so in place
Index = tuple[slice, ...]  # one for each axis
Block = Callable[[Index], Tensor]


class Overwritten(Exception):
    """An op would write to a lazy tensor, which has nowhere to keep that."""


class Lazy(compat.WrapperTensor):
    def whole(self) -> Tensor:
        raise NotImplementedError

    def lazily(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of an op on it, where that needs less than the whole. Otherwise None."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run_lazily(op, args, kwargs or {})


def run_lazily(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Run = unchanged) -> Any:
    """`run` gets the op with plain tensors, unless a lazy one among its arguments has a better way."""
    lazy = _first_lazy(args)
    if lazy is None:
        return run(op, args, kwargs)
    if (result := lazy.lazily(op, args, kwargs)) is not None:
        return result
    for argument, value in zip(compat.schema_of(op).arguments, args, strict=False):
        if argument.alias_info and argument.alias_info.is_write and _first_lazy([value]) is not None:
            raise Overwritten(f"{op} changes a weight in place")
    return run(op, *compat.tree_map_only(Lazy, lambda tensor: tensor.whole(), (args, kwargs)))


def _first_lazy(values: Any) -> Lazy | None:
    for value in values:
        found = _first_lazy(value) if type(value) is list else value
        if isinstance(found, Lazy):
            return found
    return None


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


class LazyUpcast(Lazy):
    """A tensor of a narrower dtype, seen as float64."""

    held: Tensor
    finish: Finish

    @staticmethod
    def __new__(cls: "type[LazyUpcast]", held: Tensor, finish: Finish = _as_it_is) -> "LazyUpcast":
        self = compat.wrapper(cls, held.shape, held.stride(), held.storage_offset())
        self.held, self.finish = held, finish
        return self

    def then(self, finish: Finish) -> "LazyUpcast":
        return LazyUpcast(self.held, lambda tensor: finish(self.finish(tensor)))

    def whole(self) -> Tensor:
        return self._wide(self.held)

    def lazily(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self is args[0] and op.is_view and op is not ATEN.view.dtype:
            viewed = op(self.held, *args[1:], **kwargs)
            if isinstance(viewed, Tensor):
                return LazyUpcast(viewed, self.finish)
            return [LazyUpcast(part, self.finish) for part in viewed]
        if self is args[0] and op in LOOKUPS:
            return self._wide(op(self.held, *args[1:], **kwargs))
        if self is args[-1] and op is ATEN.mm.default:
            return self._times(args[0])
        if self is args[-1] and op is ATEN.addmm.default and not kwargs:
            return self._times(args[1]).add_(args[0])
        if op is GROUPED_PRODUCT and self is args[1] and (args[0].ndim, self.ndim) == (2, 3):
            result = args[0].new_zeros(len(args[0]), self.shape[2])
            for group, matrix in zip(_groups(args[2]), self.held, strict=True):
                if group.stop > group.start:
                    result[group] = LazyUpcast(matrix, self.finish)._times(args[0][group])
            return result
        return None

    def _wide(self, part: Tensor) -> Tensor:
        return self.finish(part.to(torch.float64, copy=True))

    def _times(self, left: Tensor) -> Tensor:
        """`left @ self`, with the weight cut as it lies in memory."""
        by_column = self.held.stride(1) > self.held.stride(0)
        rows = self.held.T if by_column else self.held
        step = max(PIECE // rows.shape[1], 64)
        result, room = left.new_zeros(len(left), self.held.shape[1]), left.new_empty(rows[:step].shape)
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            wide = self.finish(room[: len(rows) - start].copy_(rows[some]))
            if by_column:
                result[:, some] = left.mm(wide.T)
            else:
                result.addmm_(left[:, some], wide)
        return result


class Deferred(Lazy):
    """A tensor of which any block can be computed when it is wanted. Slicing it computes that block alone."""

    block: Block
    factors: tuple[list[Any], ...]  # the arguments from which `block` computes

    @staticmethod
    def __new__(cls: "type[Deferred]", shape: tuple[int, ...], block: Block, *factors: list[Any]) -> "Deferred":
        self = compat.wrapper(cls, shape)
        self.block, self.factors = block, factors
        return self

    def compact(self) -> "Deferred":
        """Keep its factors in float32 from now on."""
        for args in self.factors:
            args[:] = [arg.float() if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args]
        return self

    def whole(self) -> Tensor:
        return self.block((slice(None),) * self.ndim).contiguous()

    def lazily(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
            total, more = self if op is ATEN.add_.Tensor else Deferred(self.shape, block), args[1].block
            total.block, total.factors = lambda index: block(index) + more(index), self.factors + args[1].factors
            return total
        return None


def deferred_gradient(op: Any, args: tuple[Any, ...], shapes: set[tuple[int, ...]]) -> Deferred | None:
    """The result of a backward op, if it may be the gradient of a weight and its operands take less room than it does.

    `shapes` are those of the weights, each with its sizes sorted.
    """
    if op is ATEN.mm.default:
        shape, block = (len(args[0]), args[1].shape[1]), _block_of_product
    elif op is GROUPED_PRODUCT and args[0].ndim == args[1].ndim == 2:
        shape, block = (len(args[2]), len(args[0]), args[1].shape[1]), _block_of_grouped_product  # type: ignore[assignment]
    elif op is ATEN.embedding_dense_backward.default and not args[4]:
        shape, block = (args[2], args[0].shape[-1]), _block_of_embedding
    else:
        return None
    if tuple(sorted(shape)) not in shapes or _first_lazy(args) is not None:
        return None
    if sum(tensor.numel() for tensor in tensors_in(args)) > torch.Size(shape).numel():
        return None
    factors = list(args)  # under a dispatch mode, autograd adds to no gradient in place
    return Deferred(shape, lambda index: block(factors, index), factors)


def _block_of_product(args: list[Any], index: Index) -> Tensor:
    return args[0][index[0]].double().mm(args[1][:, index[1]].double())


def _block_of_grouped_product(args: list[Any], index: Index) -> Tensor:
    some, rows, columns = index
    pairs = ([args[0][:, group], args[1][group]] for group in _groups(args[2])[some])
    return torch.stack([_block_of_product(pair, (rows, columns)) for pair in pairs])


def _block_of_embedding(args: list[Any], index: Index) -> Tensor:
    gradient, tokens, count, padding, _ = args
    rows, tokens = range(count)[index[0]], tokens.flatten()
    inside = (tokens >= rows.start) & (tokens < rows.stop) & (tokens != padding)
    terms = gradient.reshape(len(tokens), -1)[inside][:, index[1]].double()
    table = terms.new_zeros(max(rows.stop - rows.start, 0), terms.shape[1])
    return table.index_add_(0, tokens[inside] - rows.start, terms)[:: rows.step]


def _groups(ends: Tensor) -> list[slice]:
    return [slice(*pair) for pair in pairwise([0, *ends.tolist()])]
