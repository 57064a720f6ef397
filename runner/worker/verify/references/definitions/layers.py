"""The whole layers that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` run for inference."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from runner.worker.verify.references.definitions.norms import layer_norm
from runner.worker.verify.references.definitions.products import activated, linear
from runner.worker.verify.references.definitions.registry import define
from runner.worker.verify.references.definitions.softmax import broadcast_mask, softmax
from runner.worker.verify.references.definitions.tools import Outputs


def _by_sequence(function: Callable[..., Tensor], *batches: Tensor) -> Tensor:
    """Applies a function to whole batches, or to one sequence at a time if the batches are nested tensors."""
    if not batches[0].is_nested:
        return function(*batches)
    sequences = zip(*(batch.unbind() for batch in batches), strict=True)
    return torch.nested.nested_tensor([function(*(part[None] for part in parts))[0] for parts in sequences])


@define("_native_multi_head_attention", unused="embed_dim", any_tensor=True)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
    need_weights: bool = False,
    average_attn_weights: bool = False,
) -> Outputs:
    returned_weights = []

    def attend(*inputs: Tensor) -> Tensor:
        projected = map(linear, inputs, qkv_weight.chunk(3), qkv_bias.chunk(3))
        q, k, v = (tensor.unflatten(-1, (num_head, -1)).transpose(1, 2) for tensor in projected)
        scores = (q @ k.mT).mul_(q.shape[-1] ** -0.5)
        if mask is not None and mask.is_floating_point():  # The modules' docs say that a floating mask is added.
            scores.add_(broadcast_mask(mask, mask_type))
        elif mask is not None:
            scores.masked_fill_(broadcast_mask(mask, mask_type), -math.inf)
        weights = softmax(scores, -1)
        if need_weights and not query.is_nested:
            returned_weights.append(weights.mean(1) if average_attn_weights else weights)
        return linear((weights @ v).transpose(1, 2).flatten(2), proj_weight, proj_bias)

    return _by_sequence(attend, query, key, value), *returned_weights


@define("_transformer_encoder_layer_fwd", any_tensor=True)
def encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
    device: str,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = qkv_weight, qkv_bias, proj_weight, proj_bias
        return multi_head_attention(x, x, x, num_heads, *projections, mask, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return linear(activated(linear(x, ffn_weight_1, ffn_bias_1), use_gelu, device), ffn_weight_2, ffn_bias_2)

    def layer(x: Tensor) -> Tensor:
        for block, weight, bias in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
            if norm_first:
                x = x + block(layer_norm(x, [embed_dim], weight, bias, eps)[0])
            else:
                x = layer_norm(x + block(x), [embed_dim], weight, bias, eps)[0]
        return x

    return _by_sequence(layer, src)
