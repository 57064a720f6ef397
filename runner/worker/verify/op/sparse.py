"""Turns a call on sparse tensors into the same call on dense ones, which the op checker then judges as any other.

Tensors are made dense here from their indices and values, so that no kernel under test takes part. Of a call that is
too large, some rows and columns are taken: those of a few stored values, and as many others.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from runner.core.reasons.excuses import Cause
from runner.worker.verify.op.arguments import MOST_DENSE, is_sparse, map_arguments, tensors_among
from runner.worker.verify.op.call import Stored
from runner.worker.verify.op.limits.formula import TRUNCATION
from runner.worker.verify.op.limits.sensitivity import Kind, Results
from runner.worker.verify.op.pieces.axes import EVERY, PRODUCTS, Axes, Split, splits_of
from runner.worker.verify.op.pieces.cutting import WHOLE, Piece
from runner.worker.verify.op.traits import STEPPED, OpTraits
from runner.worker.verify.references import MEANINGS, NoReference

MOST_STORED = 8  # times as many values may be stored as are made dense, since each is only copied once
PLACES = (4096, 1024, 256, 64, 16, 4, 1)  # the numbers of stored values that are tried, until their part fits
# These jump at some values, and the sum of several values that are stored in one place may round to either side.
JUMPING = STEPPED - {"div"} | {"ceil", "floor", "trunc", "frac", "sign", "sgn", "signbit", "angle"}
JUMPING |= {"threshold_backward", "any"}

Chosen = dict[Any, Tensor]  # by label, the places along that axis that are taken, in order


class Malformed(Exception):
    """A sparse result whose indices are wrong, whatever its values are."""


def is_sparse_call(traits: OpTraits, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it takes a sparse tensor, or makes one."""
    if traits.name.startswith("_to_sparse") or "sparse" in str(kwargs.get("layout")):
        return True
    if traits.name == "_embedding_bag_backward":
        return bool(traits.bind(args, kwargs)["sparse"])
    return any(map(is_sparse, tensors_among((*args, *kwargs.values()))))


@dataclass(frozen=True)
class Entries:
    """A sparse tensor of any layout, on the host. A place may be listed several times, and then holds their sum."""

    shape: Sequence[int]
    indices: Tensor  # a row for each sparse dimension
    values: Tensor  # its first dimension goes with the columns of `indices`, and the others are the dense ones

    @classmethod
    def of(cls, tensor: Tensor, most: float) -> "Entries":
        tensor, coo = tensor.detach(), tensor.layout is torch.sparse_coo
        values = tensor._values() if coo else tensor.values()
        if values.numel() > MOST_STORED * most:
            raise NoReference(cause=Cause.TOO_LARGE)
        if coo:
            return cls(tensor.shape, tensor._indices().cpu(), values.cpu())
        by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
        starts = (tensor.crow_indices() if by_rows else tensor.ccol_indices()).cpu().long().contiguous()
        plain = (tensor.col_indices() if by_rows else tensor.row_indices()).cpu().long()
        numbers = torch.arange(plain.shape[-1]).expand(plain.shape).contiguous()
        compressed = torch.searchsorted(starts, numbers, right=True) - 1
        rows, columns = (compressed, plain) if by_rows else (plain, compressed)
        if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc):
            height, width = values.shape[plain.ndim : plain.ndim + 2]
            rows = rows[..., None, None] * height + torch.arange(height)[:, None]
            rows, columns = torch.broadcast_tensors(rows, columns[..., None, None] * width + torch.arange(width))
        batch = torch.ones(rows.shape, dtype=torch.bool).nonzero().T[: plain.ndim - 1]
        indices = torch.cat([batch, rows.reshape(1, -1), columns.reshape(1, -1)])
        return cls(tensor.shape, indices, values.cpu().flatten(0, rows.ndim - 1))

    def select(self, dim: int, places: Tensor) -> "Entries":
        shape = [len(places) if at == dim else size for at, size in enumerate(self.shape)]
        if dim >= len(self.indices):
            return Entries(shape, self.indices, self.values.index_select(dim - len(self.indices) + 1, places))
        kept = torch.isin(self.indices[dim], places)
        indices = self.indices[:, kept]
        indices[dim] = torch.searchsorted(places, indices[dim].contiguous())
        return Entries(shape, indices, self.values[kept])

    def sums(self, values: Tensor) -> Tensor:
        """A dense tensor in which these values, which stand in for the stored ones, are added up in float64."""
        wide = torch.complex128 if values.is_complex() else torch.float64 if values.is_floating_point() else torch.int64
        dense = torch.zeros(math.prod(self.shape[: len(self.indices)]), *values.shape[1:], dtype=wide)
        return dense.index_add_(0, self.flat_indices(), values.to(wide)).view(self.shape)

    def flat_indices(self) -> Tensor:
        flat = self.indices.new_zeros(self.indices.shape[1])
        for row, side in zip(self.indices, self.shape, strict=False):
            flat = flat * side + row
        return flat

    def dense(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns its dense values, and what `Stored` calls its counts and its spread."""
        sums, counts = self.sums(self.values), self.sums(torch.ones(()).expand(self.values.shape))
        if sums.dtype is torch.int64 or not (counts > 1).any():
            return sums.to(self.values.dtype), counts, None
        # Rounding moves a sum by a share of its terms, and terms that are alike all round the same way.
        spread = self.sums(self.values.abs()) + sums.abs() * counts / TRUNCATION
        return sums.to(self.values.dtype), counts, spread * (counts > 1)

    @property
    def in_bounds(self) -> bool:
        sides = torch.tensor(self.shape[: len(self.indices)], dtype=torch.int64)
        return bool(((self.indices >= 0) & (self.indices < sides[:, None])).all())


@dataclass(frozen=True)
class SparsePiece(Piece):
    """Its arguments are dense copies on the host, and so are the results that it gives."""

    chosen: Chosen | None = None
    most: float = MOST_DENSE

    def results(self, whole: Results) -> Results:
        axes, parts = (self.axes or {}).get(EVERY, {}), {}
        coalesces = self.stored and self.stored.traits.packet == "aten._coalesce"
        for name, tensor in whole.items():
            entries = Entries.of(tensor, self.most) if is_sparse(tensor) else None
            if entries and not entries.in_bounds:
                raise Malformed(f"{name}: it has an index that is out of bounds")
            if entries and coalesces and (entries.flat_indices().diff() <= 0).any():
                raise Malformed(f"{name}: its indices are repeated or out of order")
            part = _selected(entries or tensor, axes, self.chosen or {})
            if math.prod(part.shape) > self.most:
                raise NoReference(cause=Cause.TOO_LARGE)
            parts[name] = part.sums(part.values).to(tensor.dtype) if isinstance(part, Entries) else part
        return parts

    def place(self, result: str, whole: Results) -> str:
        return " in some of its rows and columns" * bool(self.chosen)


def sparse_piece(traits: OpTraits, args: Any, kwargs: dict[str, Any], most: float) -> SparsePiece:
    """The call on dense tensors, or a part of it that has at most this many elements."""
    meaning, most = MEANINGS.get(traits.name), min(most, MOST_DENSE)
    if meaning:
        traits = replace(
            traits, name=meaning.like, kind=Kind.POINTWISE if meaning.like in ("add", "mul") else Kind.SUMMING
        )
    kwargs = {name: _emptied(value) if name in traits.written else value for name, value in kwargs.items()}
    named = dict(zip(traits.arguments, args, strict=False)) | kwargs
    operands = [(name, tensor) for name, value in named.items() for tensor in tensors_among([value])]
    entries = {id(tensor): Entries.of(tensor, most) for _, tensor in operands if is_sparse(tensor)}
    if not all(each.in_bounds for each in entries.values()):
        raise NoReference("it was given an index that is out of bounds", Cause.UNDEFINED)
    split = _split_of(traits, traits.bind(args, kwargs))
    labelled = [(entries.get(id(tensor), tensor), split.arguments.get(name, {})) for name, tensor in operands]
    chosen, work = _choose(labelled, split, most)

    parts = [_dense(_selected(operand, axes, chosen)) for operand, axes in labelled]
    dense, counts, spreads = ([part[at] for part in parts] for at in range(3))
    if any(spread is not None for spread in spreads):
        to_whole_numbers = (dtype := kwargs.get("dtype")) and not (dtype.is_floating_point or dtype.is_complex)
        if traits.name in JUMPING or kwargs.get("rounding_mode") or to_whole_numbers:
            raise NoReference("it steps where a sum of repeated entries may round either way")
        traits = replace(traits, kind=Kind.SUMMING) if traits.kind is Kind.EXACT else traits
    copies = iter(dense)
    args, kwargs = map_arguments(lambda value: next(copies) if isinstance(value, Tensor) else value, (args, kwargs))
    stored = Stored(traits, meaning.function if meaning else None, counts, spreads)
    return SparsePiece(args, kwargs, work, axes=split.results, stored=stored, chosen=chosen, most=most)


def _dense(operand: Tensor | Entries) -> tuple[Any, ...]:
    if isinstance(operand, Entries):
        return operand.dense()
    return operand.detach().to("cpu", copy=True), torch.ones(()).expand(operand.shape), None


def _emptied(out: Any) -> Any:
    return torch.empty(0, dtype=out.dtype) if isinstance(out, Tensor) else out


def _split_of(traits: OpTraits, bound: dict[str, Any]) -> Split:
    """A product's inner axis is labelled `k`, as it can be left out wherever the sparse operand stores nothing."""
    splits = splits_of(traits, bound)
    if len(splits) != 1 or not all(isinstance(bound[name], Tensor) for name in splits[0].arguments):
        return WHOLE
    arguments = dict(splits[0].arguments)
    if traits.name in PRODUCTS:
        left, right = traits.arguments[PRODUCTS[traits.name] :][:2]
        arguments |= {left: arguments[left] | {-1: "k"}, right: arguments[right] | {-2: "k"}}
    return replace(splits[0], arguments=arguments)


def _choose(operands: list[tuple[Tensor | Entries, Axes]], split: Split, most: float) -> tuple[Chosen, float]:
    """Returns the places that are taken along each axis, and the number of elements that this leaves."""
    lengths: dict[Any, int] = {}
    stored: dict[Any, list[Tensor]] = {}
    terms = [(elements, set(labels)) for elements, labels in split.between]
    for operand, axes in operands:
        dims = _dims(operand.shape, axes)
        terms.append((math.prod(operand.shape), set(dims.values())))
        for dim, label in dims.items():
            lengths[label] = operand.shape[dim]
            if isinstance(operand, Entries) and dim < len(operand.indices):
                stored.setdefault(label, []).append(operand.indices[dim])

    chosen: Chosen = {}
    for count in (*PLACES, 0):
        shares = {label: len(places) / lengths[label] for label, places in chosen.items()}
        if (work := sum(size * math.prod(shares.get(label, 1) for label in labels) for size, labels in terms)) <= most:
            return chosen, work
        chosen = {
            label: torch.cat([_spaced(length, count), *(at[_spaced(len(at), count)] for at in stored.get(label, []))])
            for label, length in lengths.items()
            if label != "k" and count
        }
        chosen = {label: places.unique() for label, places in chosen.items()}
        for operand, axes in operands:
            inner = [dim for dim, label in _dims(operand.shape, axes).items() if label == "k"]
            if inner and "k" not in chosen and isinstance(operand, Entries) and inner[0] < len(operand.indices):
                chosen["k"] = _selected(operand, axes, chosen).indices[inner[0]].unique()
    raise NoReference(cause=Cause.TOO_LARGE)


def _spaced(length: int, count: int) -> Tensor:
    """Up to this many places of an axis, evenly spaced from its last to its first."""
    return torch.linspace(length - 1, 0, min(count, length), dtype=torch.float64).round().long()


def _dims(shape: Sequence[int], axes: Axes) -> Axes:
    """The labelled dimensions, without those that are broadcast."""
    return {
        dim % len(shape): label for dim, label in axes.items() if -len(shape) <= dim < len(shape) and shape[dim] > 1
    }


def _selected(operand: Any, axes: Axes, chosen: Chosen) -> Any:
    """The part of a dense tensor, or of the entries of a sparse one, that lies at the chosen places."""
    places = {dim: chosen[label] for dim, label in _dims(operand.shape, axes).items() if label in chosen}
    for dim in sorted(places, key=lambda dim: len(places[dim]) / operand.shape[dim]):  # the deepest cut first
        if isinstance(operand, Entries):
            operand = operand.select(dim, places[dim])
        else:
            operand = operand.index_select(dim, places[dim].to(operand.device))
    return operand
