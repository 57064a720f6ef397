"""References for ops on sparse tensors, written in ops on dense ones.

An op that is not listed here means the same on both. Each function takes `counts`, which tells a stored zero from a
value that is not stored (see `Context.counts`), and then the op's arguments in the order of its schema.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch.arguments import Args, Kwargs
from runner.worker.pytorch.compat import OpOverload
from runner.worker.verify.references.definitions import indexed
from runner.worker.verify.references.definitions.tools import blocks, joined
from runner.worker.verify.references.registry import (
    Context,
    NoReference,
    Reference,
    Source,
    arguments_by_name,
    register,
    written_arguments,
    written_by,
)

Counts = Sequence[Tensor]


def _compute(function: Callable[..., Any], op: OpOverload, args: Args, kwargs: Kwargs, context: Context) -> Any:
    """Calls one of the functions below, and writes its result where an in-place or `out=` overload would."""
    outs = kwargs.keys() & written_arguments(op)
    inputs = [value for name, value in arguments_by_name(op, args, kwargs).items() if name not in outs]
    result = function(context.counts, *inputs)
    for tensor in written_by(op, args, kwargs):
        tensor.resize_(result.shape).copy_(result)
    return result


def _softmax(counts: Counts, x: Tensor, dim: int, *_: Any) -> Tensor:
    """Treats a value that is not stored as negative infinity, and leaves it out of the result."""
    return x.where(counts[0] > 0, -math.inf).softmax(dim).where(counts[0] > 0, 0)


def _log_softmax(counts: Counts, x: Tensor, dim: int, *_: Any) -> Tensor:
    return x.where(counts[0] > 0, -math.inf).log_softmax(dim).where(counts[0] > 0, 0)


def _softmax_backward(counts: Counts, grad: Tensor, output: Tensor, dim: int, _: Tensor) -> Tensor:
    return output * (grad - (grad * output).sum(dim, keepdim=True))


def _log_softmax_backward(counts: Counts, grad: Tensor, output: Tensor, dim: int, _: Tensor) -> Tensor:
    grad = grad.where(counts[1] > 0, 0)
    return (grad - output.exp() * grad.sum(dim, keepdim=True)).where(counts[1] > 0, 0)


def _sum_backward(counts: Counts, grad: Tensor, x: Tensor, dims: list[int]) -> Tensor:
    summed = {dim % x.ndim for dim in dims}
    return grad.reshape([1 if dim in summed else size for dim, size in enumerate(x.shape)]).where(counts[1] > 0, 0)


def _product_of_stored(counts: Counts, x: Tensor, dims: list[int], *_: Any) -> Tensor:
    stored = counts[0] > 0
    x = x.where(stored, 1)
    for dim in dims or range(x.ndim):
        x, stored = x.prod(dim, keepdim=True), stored.any(dim, keepdim=True)
    return x.where(stored, 0)


def _projected(counts: Counts, x: Tensor, _: Tensor, every_match: bool = True) -> Tensor:
    """Keeps the values where the mask stores one. With `every_match`, a repeated position multiplies its value."""
    return (x * counts[1] if every_match else x).where(counts[1] > 0, 0).to(x.dtype)


def _addmm(counts: Counts, x: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    return alpha * (left @ right) + beta * x if beta else alpha * (left @ right)


def _reduced_product(counts: Counts, left: Tensor, right: Tensor, reduce: str) -> tuple[Tensor, None]:
    """Returns a matrix product that takes the sum, mean, maximum or minimum of the terms that `left` stores."""
    rows, columns = counts[0].nonzero(as_tuple=True)
    how = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    parts = []
    for some in blocks(right.shape[1], len(rows)):
        terms = left[rows, columns, None] * right[columns, some]
        empty = terms.new_zeros(len(left), terms.shape[1])
        parts.append(empty.scatter_reduce(0, rows[:, None].expand_as(terms), terms, how, include_self=False))
    return joined(parts, 1), None


def _reduced_product_backward(counts: Counts, left: Tensor, grad: Tensor, right: Tensor, reduce: str, *_: Any) -> Any:
    if reduce not in ("sum", "mean"):
        raise NoReference("its indices count the stored values, which a dense tensor does not show")
    grad = grad / counts[0].sum(1, keepdim=True).clamp_min(1) if reduce == "mean" else grad
    return (grad @ right.T).where(counts[0] > 0, 0), left.T @ grad


def _bag_backward(counts: Counts, grad: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, *rest: Any) -> Tensor:
    _, winners, rows, by_frequency, mode, _, weights, padding = rest
    return indexed.embedding_bag_backward(
        grad, indices, bags, winners, rows, by_frequency, mode, weights, padding, offsets
    )


# A row holds the sparse ops, the dense op whose axes and error limits they share, and their function.
_TABLE: tuple[tuple[str, str, Callable[..., Any]], ...] = (
    ("_coalesce _to_dense _to_sparse", "add", lambda counts, x, *_: x.clone()),
    ("_to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc", "add", lambda counts, x, *_: x.clone()),
    ("copy_sparse_to_sparse", "copy", lambda counts, _, source, *rest: source),
    ("_sparse_broadcast_to_copy", "expand", lambda counts, x, size: x.expand(size).clone()),
    ("sparse_mask _sparse_mask_projection", "mul", _projected),
    ("fill full_like", "mul", lambda counts, x, value, *_: (counts[0] * value).to(x.dtype)),
    ("ones_like", "mul", lambda counts, x, *_: counts[0].clone()),
    ("hspmm _sparse_sparse_matmul", "mm", lambda counts, left, right: left @ right),
    ("_sparse_addmm sspaddmm", "addmm", _addmm),
    ("sparse_sampled_addmm", "addmm", lambda counts, *args: _addmm(counts, *args).where(counts[0] > 0, 0)),
    ("_sparse_mm_reduce_impl", "mm", _reduced_product),
    ("_sparse_mm_reduce_impl_backward", "mm_backward", _reduced_product_backward),
    ("_sparse_sum _sparse_csr_sum", "sum", lambda counts, x, dim, keepdim=False, *_: x.sum(dim, keepdim)),
    ("_sparse_sum_backward", "sum_backward", _sum_backward),
    ("_sparse_csr_prod", "prod", _product_of_stored),
    ("native_norm", "norm", lambda counts, x, p, *_: torch.linalg.vector_norm(x, 2 if p is None else p)),
    ("_sparse_softmax", "_softmax", _softmax),
    ("_sparse_log_softmax", "_log_softmax", _log_softmax),
    ("_sparse_softmax_backward_data", "_softmax_backward_data", _softmax_backward),
    ("_sparse_log_softmax_backward_data", "_log_softmax_backward_data", _log_softmax_backward),
    ("_embedding_bag_backward", "_embedding_bag_sparse_backward", _bag_backward),
)
for _names, _like, _function in _TABLE:
    _reference = Reference(Source.SPARSE, partial(_compute, _function), _like, pointwise=_like in ("add", "mul"))
    for _name in _names.split():
        register(f"aten::{_name}.*", _reference)
