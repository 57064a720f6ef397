"""Embeddings, bags of them, and reductions into the places that an index names."""

from collections.abc import Callable

import torch
from torch import Tensor

from runner.worker.verify.references.definitions.registry import NoReference, define

SUM, MEAN, MAX = range(3)
# These reductions combine two rows by another function than addition.
COMBINE: dict[str, Callable[..., Tensor]] = {"prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}


def _reduced(x: Tensor, places: Tensor, rows: Tensor, reduce: str, include_self: bool) -> Tensor:
    """Returns `x` with each of `rows` reduced into the row that `places` names.

    The rows are sorted into groups by their place. Each group is then reduced as a binary tree into its first row: in
    each pass, a row whose rank in its group is an odd multiple of `stride` is combined into the row `stride` before it.
    """
    combine = COMBINE.get(reduce, torch.add)
    places, order = places.long().sort(stable=True)
    places, counts = places.unique_consecutive(return_counts=True)
    rows = rows[order]
    starts = counts.cumsum(0) - counts
    rank = torch.arange(len(rows)) - starts.repeat_interleave(counts)
    pending = torch.arange(len(rows))[rank > 0]
    stride = 1
    while len(pending):
        odd = (rank[pending] & stride) > 0
        sources = pending[odd]
        rows[sources - stride] = combine(rows[sources - stride], rows[sources])
        pending = pending[~odd]
        stride *= 2
    totals = combine(x[places], rows[starts]) if include_self else rows[starts]
    if reduce == "mean":
        rounding = None if x.is_floating_point() or x.is_complex() else "floor"
        totals = totals.div((counts + include_self).view(-1, *[1] * (x.dim() - 1)), rounding_mode=rounding)
    return x.index_put((places,), totals.to(x.dtype))


@define("index_reduce", any_tensor=True)
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    into, rows = (torch.atleast_1d(tensor).movedim(dim, 0) for tensor in (x, source))
    return _reduced(into, index.flatten(), rows, reduce, include_self).movedim(0, dim).reshape(x.shape)


@define("scatter_reduce.two", any_tensor=True)
def scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool) -> Tensor:
    if not index.numel():
        return x.clone()
    places = torch.arange(x.numel()).view(x.shape).gather(dim, index.long())
    values = torch.atleast_1d(src)[tuple(map(slice, index.shape))]
    return _reduced(x.flatten(), places.flatten(), values.flatten(), reduce, include_self).view(x.shape)


@define("embedding_dense_backward")
def embedding_backward(
    grad: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    indices = indices.flatten().long()
    rows = grad.reshape(len(indices), grad.shape[-1])
    if scale_grad_by_freq:
        rows = rows / indices.bincount()[indices, None]
    counted = indices != padding_idx
    return grad.new_zeros(num_weights, rows.shape[1]).index_add_(0, indices[counted], rows[counted])


@define("embedding_renorm_")
def embedding_renorm(x: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = (indices.long() % len(x)).unique()
    norms = torch.linalg.vector_norm(x[rows], norm_type, 1, keepdim=True)
    return x.index_put_((rows,), x[rows] * (max_norm / (norms + 1e-7)).where(norms > max_norm, 1))


def _members(indices: Tensor, offsets: Tensor, bags: int, padding_idx: int) -> tuple[Tensor, Tensor]:
    """Returns a mask of the indices that are not padding, and the bag of each such index."""
    bag = torch.bucketize(torch.arange(len(indices)), offsets.long(), right=True) - 1
    if len(bag) and bag[-1] >= bags:
        raise NoReference("it has indices after its last bag, which only some kernels leave out")
    counted = indices != padding_idx
    return counted, bag[counted]


@define("_embedding_bag _embedding_bag_forward_only", unused="scale_grad_by_freq sparse")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
) -> Tensor:
    empty = weight.new_zeros(len(offsets) - include_last_offset, weight.shape[1])
    counted, bag = _members(indices, offsets, len(empty), padding_idx)
    rows = weight[indices[counted].long()]
    rows = rows if per_sample_weights is None else rows.mul_(per_sample_weights[counted, None])
    return _reduced(empty, bag, rows, ("sum", "mean", "amax")[mode], include_self=False)


@define("_embedding_bag_backward _embedding_bag_dense_backward", unused="bag_size")
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offset2bag: Tensor,
    maximum_indices: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Tensor | None,
    padding_idx: int,
    offsets: Tensor | None = None,
    sparse: bool = False,
) -> Tensor:
    if sparse:
        raise NoReference("it gives a sparse tensor")
    offsets = torch.searchsorted(offset2bag, torch.arange(len(grad))) if offsets is None else offsets
    counted, bag = _members(indices, offsets, len(grad), padding_idx)
    if mode == MAX:
        filled = bag.unique()
        return grad.new_zeros(num_weights, grad.shape[1]).scatter_add_(0, maximum_indices[filled].long(), grad[filled])
    rows = grad[bag] / bag.bincount()[bag, None] if mode == MEAN else grad[bag]
    rows = rows if per_sample_weights is None else rows.mul_(per_sample_weights[counted, None])
    return embedding_backward(rows, indices[counted], num_weights, padding_idx, scale_grad_by_freq)


@define("_embedding_bag_per_sample_weights_backward", unused="offset2bag mode")
def sample_weights_backward(grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, padding_idx: int) -> Tensor:
    counted, bag = _members(indices, offsets, len(grad), padding_idx)
    return grad.new_zeros(len(indices)).index_put_((counted,), (grad[bag] * weight[indices[counted].long()]).sum(1))
