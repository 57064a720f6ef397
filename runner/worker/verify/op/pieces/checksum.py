"""Finds where to look in a matrix product that is too large to recompute whole.

The sum of a block of columns of `left @ right` equals `left` times the sum of those columns of `right`. This checksum
costs about a hundredth of the product. The blocks that miss it by most are only suspects: their pieces are then judged
against float64 like any others.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from runner.worker.pytorch.arguments import Args, Kwargs
from runner.worker.pytorch.tensors import position
from runner.worker.verify.op.row import Cut
from runner.worker.verify.op.traits import OpTraits

# A checksum adds up this many columns. Rounding would hide more in a longer sum.
BLOCK = 128
# Only about this many elements are converted to float32 at a time, which bounds the extra memory.
CHUNK = 2**20
# This many blocks are reported as suspects.
SUSPECTS = 2


def suspects(traits: OpTraits, args: Args, kwargs: Kwargs, result: Tensor) -> list[list[int]]:
    """Returns the positions of the elements of a product's result that are most likely to be wrong."""
    if traits.cut is not Cut.MATMUL or traits.written or traits.has_activation or not result.is_floating_point():
        return []
    left, right = args[1:3] if traits.has_bias else args[:2]
    alpha = kwargs.get("alpha", 1)
    beta = kwargs.get("beta", 1) if traits.has_bias else 0
    bias = args[0].expand_as(result) if beta else None
    right_sums = _by_chunks(right, _block_sums)
    if right_sums.ndim == 2:
        right_sums = right_sums[None]
    expected = _by_chunks(left, lambda rows, batch: rows @ right_sums[batch]).mul_(alpha)
    if bias is not None:
        expected.add_(_by_chunks(bias, _block_sums), alpha=beta)
    sizes = _by_chunks(result, lambda rows, _: _block_sums(rows.abs()))
    misses = expected.sub_(_by_chunks(result, _block_sums)).abs_().div_(sizes + sizes.nanmedian() / 16)
    misses = misses.masked_fill_(sizes + expected == 0, 0).nan_to_num_(nan=torch.inf).flatten()
    found = []
    for flat in misses.topk(min(SUSPECTS, len(misses))).indices.tolist():
        *row, block = position(flat, sizes)
        columns = slice(block * BLOCK, (block + 1) * BLOCK)
        # A piece may be narrower than a block, so one row of the block is recomputed to find the column.
        terms = left[tuple(row)].float()[:, None] * right[tuple(row[:-1])][:, columns].float()
        errors = terms.sum(0).mul_(alpha).sub_(result[tuple(row)][columns])
        if bias is not None:
            errors.add_(bias[tuple(row)][columns], alpha=beta)
        found.append([*row, block * BLOCK + int(errors.abs_().nan_to_num_(nan=torch.inf).argmax())])
    return found


def _by_chunks(matrices: Tensor, function: Callable[[Tensor, slice], Tensor]) -> Tensor:
    """Applies `function` to a few rows at a time, in float32. It also gets their slice of the batch."""
    stacked = matrices if matrices.ndim == 3 else matrices[None]
    step = max(1, CHUNK // stacked[0].numel())
    parts = []
    for start in range(0, len(stacked), step):
        batch = slice(start, start + step)
        chunks = stacked[batch].split(max(1, CHUNK // stacked[batch, 0].numel()), 1)
        parts.append(torch.cat([function(rows.float(), batch) for rows in chunks], 1))
    whole = torch.cat(parts)
    return whole if matrices.ndim == 3 else whole[0]


def _block_sums(rows: Tensor, _batch: slice | None = None) -> Tensor:
    full, left_over = divmod(rows.shape[-1], BLOCK)
    sums = [rows[..., : full * BLOCK].unflatten(-1, (full, BLOCK)).sum(-1)]
    if left_over:
        sums.append(rows[..., full * BLOCK :].sum(-1, keepdim=True))
    return torch.cat(sums, -1)
