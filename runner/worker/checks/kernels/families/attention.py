"""The family `attention`: each of the device's kernels for scaled dot-product attention, and the fused layers."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.checks.kernels.table import PAST_16, Op, Operand, Sample, constant, mask, of
from runner.worker.pytorch.dtypes import Precision

# The layout `offset` is left out, since fused kernels require aligned rows.
LAYOUTS = ("heads-inside", "padded", "transposed", "sliced")
LAYER_WIDTH = 32


def _attend(kernel: SDPBackend | None, *operands: Any, **options: Any) -> Tensor:
    with nullcontext() if kernel is None else sdpa_kernel(kernel):
        return functional.scaled_dot_product_attention(*operands, **options)


def _by_definition(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (shared.repeat_interleave(query.shape[1] // key.shape[1], 1) for shared in (key, value))
    logits = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        bias = torch.ones(logits.shape[-2:], dtype=torch.bool).tril()
    if bias is not None:
        logits = logits + bias if bias.is_floating_point() else logits.masked_fill(~bias, -math.inf)
    return logits.softmax(-1) @ value


def _sample(
    queries: int, keys: int, size: int, *bias: Operand, heads: tuple[int, int] = (1, 2), **options: Any
) -> Sample:
    return Sample((*heads, queries, size), (*heads, keys, size), (*heads, keys, size), *bias, **options)


def _low_logits(queries: int, keys: int, size: int, *bias: Operand, **options: Any) -> Sample:
    """Returns a sample whose logits are near -120. A kernel that pads its last tile with a logit of 0 overflows."""
    query, key = of("deep-query", 1, 1, queries, size), of("deep-key", 1, 1, keys, size)
    return Sample(query, key, (1, 1, keys, size), *bias, **options)


def _fused_layer(name: str, layer: nn.Module, input_count: int, mask_argument: str) -> Op:
    """Returns a row for a layer that torch runs as one op in inference. Its reference is the unfused training mode.

    The operands are the input, the layer's parameters and, in the second sample, a mask of the positions to keep.
    """
    shapes = {key: parameter.shape for key, parameter in layer.named_parameters()}

    def call(x: Tensor, *others: Tensor, training: bool = False) -> Any:
        parameters = dict(zip(shapes, others, strict=False))
        padding = ~others[-1] if len(others) > len(shapes) else None
        with torch.no_grad():
            return functional_call(layer.train(training), parameters, (x,) * input_count, {mask_argument: padding})

    # A norm's scale is near one, so that its bias does not dominate the output.
    weights = [of("near-one" if "norm" in key else "weights", *shape) for key, shape in shapes.items()]
    plain = Sample((2, 17, LAYER_WIDTH), *weights)
    padded = Sample((2, 17, LAYER_WIDTH), *weights, mask(2, 17))
    layouts = ("transposed first", "sliced first")
    return Op(name, call, [plain], [padded], layouts=layouts, backward=False, reference=partial(call, training=True))


def _fused_layers() -> Iterator[Op]:
    with trusted():
        heads = nn.MultiheadAttention(LAYER_WIDTH, 4, batch_first=True)
        post_norm = nn.TransformerEncoderLayer(LAYER_WIDTH, 4, 40, 0, batch_first=True)
        pre_norm = nn.TransformerEncoderLayer(LAYER_WIDTH, 4, 40, 0, batch_first=True, norm_first=True)
    yield _fused_layer("multi_head_attention", heads, 3, "key_padding_mask")
    yield _fused_layer("encoder_layer", post_norm, 1, "src_key_padding_mask")
    yield _fused_layer("encoder_layer[norm_first]", pre_norm, 1, "src_key_padding_mask")


def attention(backend: Backend, precision: Precision) -> Iterator[Op]:
    samples = [_sample(40, 40, 32, heads=(2, 2)), _sample(33, 48, 16, mask(1, 1, 33, 48))]
    more = [
        _sample(1, 1, 8),
        _sample(1, 129, 64),
        _sample(65, 65, 64, is_causal=True),
        _sample(128, 128, 32, is_causal=True),
        _sample(17, 40, 128, is_causal=True),
        _sample(127, 63, 40, scale=0.25),
        _sample(24, 24, 16, mask(2, 1, 1, 24), heads=(2, 3)),
        _sample(64, 64, 32, constant("holes", 1, 2, 64, 64)),
        _sample(32, 32, 16, of("unit", 1, 2, 32, 32)),
        _sample(9, 520, 16, mask(9, 520)),
        _sample(257, 257, 8, heads=(1, 1)),
        Sample((1, 2, 16, 32), (1, 2, 24, 32), (1, 2, 24, 16)),
    ]
    if torch.__version__ >= "2.5":
        more.append(Sample((1, 4, 24, 16), (1, 2, 24, 16), (1, 2, 24, 16), enable_gqa=True))
    contiguous = [
        _low_logits(64, 64, 64, mask(1, 1, 64, 64)),
        _low_logits(192, 192, 64, mask(1, 1, 192, 192)),
        _low_logits(64, 64, 32, constant("holes", 1, 1, 64, 64)),
        _low_logits(65, 65, 32, is_causal=True),
        _low_logits(1, 128, 64),
        _sample(64, 64, 32, constant("deep", 1, 1, 64, 64)),
        _sample(2, PAST_16, 8, heads=(1, 1)),
    ]
    for name, kernel in backend.attention_kernels().items():
        call = partial(_attend, kernel)
        op = Op(
            f"attention[{name}]",
            call,
            samples,
            more,
            ranges=("unit", "tens"),
            layouts=LAYOUTS,
            reference=_by_definition,
            optional=kernel is not None and kernel != SDPBackend.MATH,
        )
        yield op
        yield op.also(*contiguous, layouts=())
        yield op.also(_sample(PAST_16, 2, 8, heads=(1, 1)), layouts=(), backward=False)
    yield from _fused_layers()
