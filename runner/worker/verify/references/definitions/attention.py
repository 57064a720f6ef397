"""Fused attention. The kernels differ in their layouts, and in the corner that a causal mask starts from."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from runner.worker.verify.references.definitions.registry import NoReference, define
from runner.worker.verify.references.definitions.tools import Maybe, Several, blocks, joined, without_dropout

# The forward ops' bookkeeping. What a GPU saves as logsumexp is padded or scaled, so its backward must do without.
PRIVATE = """compute_log_sumexp return_debug_mask logsumexp philox_seed philox_offset rng_state unused max_q max_k
    max_seqlen_q max_seqlen_k num_splits num_splits_key shared_storage_dqdkdv enable_gqa"""
MASKED_ROWS_ARE_ZERO = hasattr(torch.ops.aten, "_safe_softmax")  # before torch 2.5 they are NaN
TOP_LEFT, BOTTOM_RIGHT = 1, 2  # the corner in which the diagonal of a causal mask ends


class Attention:
    """On [..., heads, tokens, features], a block of queries at a time. A window reaches `left` and `right` keys from
    the diagonal."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Maybe,
        scale: float | None,
        corner: int,
        left: Any = None,
        right: Any = None,
    ) -> None:
        self._q, self._shapes = q, (k.shape, v.shape)
        self._k, self._v = (
            t if t.shape[-3] == q.shape[-3] else t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v)
        )
        self._scale = q.shape[-1] ** -0.5 if scale is None else scale
        self._size = queries, keys = q.shape[-2], k.shape[-2]
        if mask is not None and mask.dtype is torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -math.inf)
        self._mask = None if mask is None else mask.expand(*mask.shape[:-2], queries, keys)
        diagonal, right = 0 if corner == TOP_LEFT else keys - queries, 0 if corner else right
        self._first = None if left is None or left < 0 else diagonal - left
        self._last = None if right is None or right < 0 else diagonal + right

    def _blocks(self, logsumexp: Maybe = None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some queries, their weights, and the logsumexp of their scores."""
        for rows in blocks(self._size[0], self._q.shape[:-2].numel() * self._size[1]):
            scores = (_some(self._q, rows) @ self._k.mT).mul_(self._scale)
            if self._mask is not None:
                scores += _some(self._mask, rows)
            if self._last is not None:
                scores.masked_fill_(_everywhere(scores).triu_(rows.start + self._last + 1), -math.inf)
            if self._first is not None:
                scores.masked_fill_(_everywhere(scores).tril_(rows.start + self._first - 1), -math.inf)
            if logsumexp is not None:
                yield rows, scores.sub_(_some(logsumexp.unsqueeze(-1), rows)).clamp_max_(0).exp_(), logsumexp
                continue
            top = scores.amax(-1, keepdim=True)
            if self._mask is None or MASKED_ROWS_ARE_ZERO:
                top.nan_to_num_(math.nan, math.inf, 0)
            total = scores.sub_(top).exp_().sum(-1, keepdim=True).clamp_min_(1)
            yield rows, scores.div_(total), total.log_().add_(top)

    def forward(self) -> Several:
        outs, sums = zip(*((weights @ self._v, total) for _, weights, total in self._blocks()), strict=True)
        return joined(outs, -2), joined(sums, -2).squeeze(-1)

    def backward(self, grad: Tensor, out: Tensor, logsumexp: Maybe = None, of_mask: bool = False) -> Several:
        along, of_q, of_scores = (grad * out).sum(-1, keepdim=True), [], []
        totals: list[Tensor] = []
        for rows, weights, _ in self._blocks(logsumexp):
            slope = (_some(grad, rows) @ self._v.mT).sub_(_some(along, rows)).mul_(weights)
            of_q.append(slope @ self._k)
            of_scores += [slope] * of_mask
            parts = [slope.mT @ _some(self._q, rows), weights.mT @ _some(grad, rows)]
            totals = [total.add_(part) for total, part in zip(totals, parts, strict=True)] if totals else parts
        of_k, of_v = map(_ungrouped, totals, self._shapes)
        of_bias = joined(of_scores, -2) if of_mask else None
        return joined(of_q, -2).mul_(self._scale), of_k.mul_(self._scale), of_v, of_bias


def _some(tensor: Tensor, rows: slice) -> Tensor:
    return tensor if rows.stop - rows.start == tensor.shape[-2] else tensor[..., rows, :]


def _everywhere(scores: Tensor) -> Tensor:
    return torch.ones(scores.shape[-2:], dtype=torch.bool)


def _ungrouped(grad: Tensor, shape: torch.Size) -> Tensor:
    return grad if grad.shape == shape else grad.unflatten(-3, (shape[-3], -1)).sum(-3).sum_to_size(shape)


def _define(forward: str, backward: str, corner: int) -> None:
    @define(f"{forward} {backward}", f"{PRIVATE} cum_seq_q cum_seq_k", any_tensor=True)
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout_p: float,
        is_causal: bool,
        scale: float | None,
        device: str,
        mask: Maybe = None,
        grad: Maybe = None,
        out: Any = None,
        logsumexp: Maybe = None,
        grad_input_mask: Any = (False,),
    ) -> Several:
        without_dropout(dropout_p)
        if query.is_nested or not query.numel() or not key.numel():
            raise NoReference("its tensors are nested or empty")
        layer = Attention(query, key, value, mask, scale, corner * is_causal)
        if grad is None:
            return layer.forward()[: 2 if device == "cpu" else 1]
        of_mask = mask is not None and grad_input_mask[-1]
        *grads, of_scores = layer.backward(grad, out, logsumexp if device == "cpu" else None, of_mask)
        return *grads, of_scores.sum_to_size(mask.shape) if mask is not None and of_mask else None


for _kernel in ("flash_attention_for_cpu", "efficient_attention", "cudnn_attention", "fused_attention_overrideable"):
    _define(f"_scaled_dot_product_{_kernel}", f"_scaled_dot_product_{_kernel}_backward", TOP_LEFT)
_define("_scaled_dot_product_attention_math_for_mps", "", TOP_LEFT)
_define("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward", BOTTOM_RIGHT)


@define(
    "_flash_attention_forward _flash_attention_backward _efficient_attention_forward _efficient_attention_backward",
    PRIVATE,
)
def attention_by_token(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    scale: float | None,
    cum_seq_q: Maybe = None,
    cum_seq_k: Maybe = None,
    is_causal: bool = False,
    custom_mask_type: int = 0,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    bias: Maybe = None,
    bias_requires_grad: bool = False,
    grad: Maybe = None,
    out: Maybe = None,
) -> Several:
    """On [batch, tokens, heads, features], or on sequences of several lengths, laid end to end."""
    without_dropout(dropout_p)
    spans = [(slice(None), slice(None))]
    if cum_seq_q is not None and cum_seq_k is not None and cum_seq_q.numel():
        ends = cum_seq_q.tolist(), cum_seq_k.tolist()
        if bias is not None or (ends[0][-1], ends[1][-1]) != (query.shape[-3], key.shape[-3]):
            raise NoReference("its sequences have a bias, or leave tokens over")
        spans = [(slice(*q), slice(*k)) for q, k in zip(*map(pairwise, ends), strict=True)]
    corner, results = BOTTOM_RIGHT if is_causal else custom_mask_type, []
    for queries, keys in spans:
        q, *given = (t[..., queries, :, :].transpose(-2, -3) for t in (query, grad, out) if t is not None)
        k, v = (t[..., keys, :, :].transpose(-2, -3) for t in (key, value))
        layer = Attention(q, k, v, bias, scale, corner, window_size_left, window_size_right)
        results.append(layer.backward(given[0], given[1], None, bias_requires_grad) if given else layer.forward())
    parts = list(zip(*results, strict=True))[: 1 if grad is None else 3]
    of_bias = results[0][3].sum_to_size(bias.shape) if bias is not None and bias_requires_grad else None
    return *(joined(part, -2).transpose(-2, -3) for part in parts), of_bias
