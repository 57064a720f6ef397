"""Where to look in a product that is too large to redo whole.

The sum of a block of columns of `left @ right` is `left` times the sum of those columns of `right`, which costs a
hundredth of the product. The blocks that miss it by most are only suspects: float64 then judges them like any others.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from runner.worker.verify.compare import position
from runner.worker.verify.op.pieces.axes import PRODUCTS
from runner.worker.verify.op.traits import OpTraits

BLOCK = 128  # columns in one sum: rounding hides more in a longer one
CHUNK = 2**20  # elements held in float32 at a time
SUSPECTS = 2


def suspects(traits: OpTraits, args: Any, kwargs: dict[str, Any], result: Tensor) -> list[list[int]]:
    """The positions of the elements of a product's result that are most likely wrong."""
    place = PRODUCTS.get(traits.name)
    if place is None or traits.written or "activation" in traits.name or not result.is_floating_point():
        return []
    left, right = args[place : place + 2]
    alpha, beta = kwargs.get("alpha", 1), kwargs.get("beta", place)
    bias = args[0].expand_as(result) if beta else None
    expected = _by_chunks(left, right=_by_chunks(right, _block_sums)).mul_(alpha)
    if bias is not None:
        expected.add_(_by_chunks(bias, _block_sums), alpha=beta)
    sizes = _by_chunks(result, lambda rows: _block_sums(rows.abs()))
    misses = expected.sub_(_by_chunks(result, _block_sums)).abs_().div_(sizes + sizes.nanmedian() / 16)
    misses = misses.masked_fill_(sizes + expected == 0, 0).nan_to_num_(nan=torch.inf).flatten()
    found = []
    for flat in misses.topk(min(SUSPECTS, len(misses))).indices.tolist():
        *row, block = position(flat, sizes)
        columns = slice(block * BLOCK, (block + 1) * BLOCK)
        # A piece may be narrower than a block, so that one row of it is redone to find the column.
        terms = left[tuple(row)].float()[:, None] * right[tuple(row[:-1])][:, columns].float()
        errors = terms.sum(0).mul_(alpha).sub_(result[tuple(row)][columns])
        errors = errors if bias is None else errors.add_(bias[tuple(row)][columns], alpha=beta)
        found.append([*row, block * BLOCK + int(errors.abs_().nan_to_num_(nan=torch.inf).argmax())])
    return found


def _by_chunks(matrices: Tensor, change: Any = None, right: Tensor | None = None) -> Tensor:
    """Some rows at a time, in float32: changed, or multiplied by `right`."""
    stacked = matrices if matrices.ndim == 3 else matrices[None]
    right = right if right is None or right.ndim == 3 else right[None]

    def chunks(batch: slice) -> Iterator[Tensor]:
        for rows in stacked[batch].split(max(1, CHUNK // stacked[batch, 0].numel()), 1):
            yield change(rows.float()) if right is None else rows.float() @ right[batch]

    step = max(1, CHUNK // stacked[0].numel())
    whole = torch.cat([torch.cat(list(chunks(slice(at, at + step))), 1) for at in range(0, len(stacked), step)])
    return whole if matrices.ndim == 3 else whole[0]


def _block_sums(rows: Tensor) -> Tensor:
    full = rows.shape[-1] // BLOCK
    sums = [rows[..., : full * BLOCK].unflatten(-1, (full, BLOCK)).sum(-1)]
    return torch.cat([*sums, *[rows[..., full * BLOCK :].sum(-1, keepdim=True)] * (rows.shape[-1] % BLOCK > 0)], -1)
