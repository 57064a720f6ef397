"""A planted fault for each sampling op, loss, grouped reduction, bag and recurrent layer, and for ties."""

import pytest
import torch
from torch.nn import functional

from runner.core.trusted import is_trusted
from runner.worker.faults.replacing import replacing
from runner.worker.pytorch.modes import Ops
from tests.worker.checks.kernels.planted import (
    as_if_contiguous,
    caught,
    one_element,
    scale,
    spoiling,
)

slow = pytest.mark.slow
ONEDNN = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="only oneDNN has a fused LSTM")
GROUPED = pytest.mark.skipif(not hasattr(functional, "grouped_mm"), reason="torch has no grouped product")
RESIZES = [f"upsample_{mode}" for mode in ("nearest1d", "nearest3d", "linear1d", "trilinear3d")]
RESIZES += [f"_upsample_{mode}" for mode in ("nearest_exact1d", "nearest_exact2d", "nearest_exact3d")]
RESIZES += ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]


def both_ways(family, name, kernel):
    return [(family, name, kernel), (family, name, f"{kernel}_backward")]


@pytest.mark.parametrize(
    ("family", "name", "kernel"),
    [
        *(
            pytest.param(*case, marks=slow)
            for kernel in RESIZES
            for case in both_ways("pooling", "interpolate", kernel)
        ),
        *both_ways("pooling", "grid_sample", "grid_sampler_2d"),
        *both_ways("pooling", "grid_sample", "grid_sampler_3d"),
        ("pooling", "affine_grid", "affine_grid_generator"),
        *both_ways("loss", "soft_margin_loss", "soft_margin_loss"),
        *both_ways("loss", "multi_margin_loss", "multi_margin_loss"),
        *both_ways("loss", "ctc_loss", "_ctc_loss"),
        ("loss", "multilabel_margin_loss", "multilabel_margin_loss_forward"),
        ("loss", "multilabel_margin_loss", "multilabel_margin_loss_backward"),
        ("loss", "multilabel_soft_margin_loss", "log_sigmoid_forward"),
        ("loss", "margin_ranking_loss", "clamp_min_"),
        ("loss", "hinge_embedding_loss", "clamp_min_"),
        ("loss", "poisson_nll_loss", "exp"),
        ("loss", "gaussian_nll_loss", "log"),
        ("loss", "cosine_embedding_loss", "sqrt_"),
        ("loss", "triplet_margin_loss", "clamp_min"),
        ("loss", "pairwise_distance", "add"),
        ("indexing", "index_reduce", "index_reduce"),
        ("indexing", "take", "take"),
        ("embedding", "embedding", "embedding_renorm_"),
        ("embedding", "embedding_bag", "_embedding_bag_forward_only"),
        ("embedding", "embedding_bag", "_embedding_bag_per_sample_weights_backward"),
        pytest.param("recurrent", "lstm", "mkldnn_rnn_layer", marks=ONEDNN),
        pytest.param("recurrent", "lstm", "mkldnn_rnn_layer_backward", marks=ONEDNN),
        ("recurrent", "gru", "sigmoid_"),
        ("recurrent", "rnn_tanh", "tanh_backward"),
        ("recurrent", "rnn_relu", "relu"),
        ("recurrent", "lstm_cell", "sigmoid_backward"),
        ("recurrent", "gru_cell", "tanh_"),
        ("attention", "multi_head_attention", "_native_multi_head_attention"),
        ("attention", "encoder_layer", "_transformer_encoder_layer_fwd"),
        ("attention", "encoder_layer[norm_first]", "_transformer_encoder_layer_fwd"),
        *both_ways("norm", "weight_norm", "_weight_norm_interface"),
        pytest.param("matmul", "grouped_mm", "_grouped_mm", marks=GROUPED),
        ("reduction", "nansum", "nansum"),
        ("reduction", "logcumsumexp", "logcumsumexp"),
        ("elementwise", "new_ones", "new_ones"),
    ],
)
def test_one_percent_in_a_kernel(family, name, kernel):
    caught(family, name, "fp32", replacing(kernel, spoiling(scale)))


@slow
@pytest.mark.parametrize(
    ("family", "name", "kernel"),
    [
        *both_ways("pooling", "interpolate", "upsample_linear1d"),
        ("pooling", "grid_sample", "grid_sampler_3d"),
        ("loss", "soft_margin_loss", "soft_margin_loss"),
        ("indexing", "index_reduce", "index_reduce"),
        ("attention", "encoder_layer", "_transformer_encoder_layer_fwd"),
        ("norm", "weight_norm", "_weight_norm_interface"),
    ],
)
def test_two_percent_in_bf16(family, name, kernel):
    caught(family, name, "bf16", replacing(kernel, spoiling(lambda result: result.mul_(1.02))))


@pytest.mark.parametrize(
    ("family", "name", "overload", "wrong"),
    [
        ("reduction", "all", "all.default", lambda op, x: ~op(x)),
        ("reduction", "any", "any.default", lambda op, x: ~op(x)),
        ("elementwise", "gt", "gt.Scalar", lambda op, x, other: x >= other),
        ("elementwise", "div[int64]", "div.Tensor_mode", lambda op, x, y, **_: op(x, y, rounding_mode="trunc")),
        ("elementwise", "arange", "arange.default", spoiling(one_element)),
        ("inplace", "fill_", "fill_.Tensor", lambda op, x, value: x),
        ("indexing", "scatter", "scatter.value", spoiling(one_element)),
        ("copy", "item", "_local_scalar_dense.default", lambda op, x: -op(x)),
    ],
)
def test_a_fault_in_one_overload(family, name, overload, wrong):
    def run(op, args, kwargs):
        return wrong(op, *args, **kwargs) if str(op) == f"aten.{overload}" and not is_trusted() else op(*args, **kwargs)

    caught(family, name, "fp32", Ops(run))


@pytest.mark.parametrize("kernel", ["upsample_nearest2d", "upsample_bilinear2d"])
def test_a_resize_that_works_its_scale_out_from_the_sizes(kernel):
    """It is right wherever the scale divides evenly, as a power of two does."""

    def wrong(op, x, size, *options):
        return op(x, size, *(option for option in options if isinstance(option, bool)))

    assert "scale_factor=1.37" in caught("pooling", "interpolate", "fp32", replacing(kernel, wrong))


def test_a_resize_that_holds_its_coordinates_in_half_precision():
    def wrong(op, x, size, *scales):
        steps = (torch.arange(size[1]) * (x.shape[3] / size[1])).floor()
        steps = steps.bfloat16().long().clamp_max(x.shape[3] - 1)
        return op(x, [size[0], x.shape[3]], *scales[:1])[..., steps] if not any(scales) else op(x, size, *scales)

    assert "1031" in caught("pooling", "interpolate", "bf16", replacing("upsample_nearest2d", wrong))


@pytest.mark.parametrize(
    ("family", "name", "kernel", "position", "value"),
    [
        ("pooling", "grid_sample", "grid_sampler_2d", 3, 0),  # the padding mode
        ("pooling", "grid_sample", "grid_sampler_2d_backward", 5, False),  # align_corners
        ("embedding", "embedding_bag", "_embedding_bag", 8, -1),  # padding_idx
        ("embedding", "embedding_bag", "_embedding_bag", 6, None),  # the weights of the samples
        ("loss", "huber_loss", "huber_loss", 3, 1.0),
        ("loss", "smooth_l1_loss", "smooth_l1_loss", 3, 1.0),
        ("loss", "binary_cross_entropy", "binary_cross_entropy", 2, None),
        ("loss", "binary_cross_entropy_with_logits", "binary_cross_entropy_with_logits", 3, None),
        ("loss", "multi_margin_loss", "multi_margin_loss", 2, 1),
    ],
)
def test_a_kernel_that_ignores_an_option(family, name, kernel, position, value):
    def wrong(op, *args):
        return op(*args[:position], value, *args[position + 1 :]) if position < len(args) else op(*args)

    caught(family, name, "fp32", replacing(kernel, wrong))


@slow
@pytest.mark.parametrize("name", ["index_reduce", "scatter_reduce"])
@pytest.mark.parametrize("how", ["mean", "prod", "amax", "amin"])
def test_a_reduction_that_always_counts_what_was_there(name, how):
    fault = replacing(name, lambda op, *args, **_: op(*args), lambda *args, **_: args[4] == how)
    assert "include_self=False" in caught("indexing", name, "fp32", fault)


def in_bf16_step_by_step(terms, dim):
    total = torch.zeros_like(terms.select(dim, 0))
    for term in terms.unbind(dim):
        total += term
    return total


@slow
@pytest.mark.parametrize(
    ("family", "name", "kernel", "wrong", "when"),
    [
        (
            *("pooling", "adaptive_avg_pool2d", "_adaptive_avg_pool2d"),
            lambda op, x, size: in_bf16_step_by_step(x.reshape(1, 2, *size, -1), -1) / 4096,
            lambda x, size: x.shape[-1] == 64,
        ),
        (
            *("pooling", "avg_pool2d", "avg_pool2d"),
            lambda op, x, *window: in_bf16_step_by_step(x.reshape(1, 2, 2, 1, -1), -1) / 4096,
            lambda x, *window: x.shape[-1] == 64,
        ),
        (
            *("reduction", "sum", "sum"),
            lambda op, x, dims: in_bf16_step_by_step(x, 0),
            lambda x, *dims: x.shape == (4097, 8),
        ),
        (
            *("matmul", "mv", "mv"),
            lambda op, x, y: in_bf16_step_by_step(x * y, 1),
            lambda x, y: x.shape == (5, 4097),
        ),
        (
            *("indexing", "index_add", "index_add"),
            lambda op, x, dim, at, rows: x + torch.stack([in_bf16_step_by_step(rows[at == g], 0) for g in range(4)]),
            lambda x, *rest, **_: x.shape == (4, 4),
        ),
    ],
)
def test_a_long_sum_that_is_kept_in_half_precision(family, name, kernel, wrong, when):
    assert "fraction" in caught(family, name, "bf16", replacing(kernel, wrong, when))


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_a_search_that_gives_the_last_of_equal_values(name):
    def wrong(op, x, dim, keepdim=False):
        return x.shape[dim] - 1 - op(x.flip(dim), dim, keepdim)

    fault = replacing(name, wrong, lambda x, *dim: bool(dim))
    assert "halves" in caught("reduction", name, "fp32", fault)


def test_a_pool_that_gives_its_whole_gradient_to_every_tied_value():
    def wrong(op, upstream, x, *window):
        found = op(upstream, x, *window)
        twins = x.shape[-1] % 2 == 0 and torch.equal(x[..., ::2], x[..., 1::2])
        return (found[..., ::2] + found[..., 1::2]).repeat_interleave(2, -1) if twins else found

    assert "gradient" in caught("pooling", "max_pool2d", "fp32", replacing("max_pool2d_with_indices_backward", wrong))


def test_a_relu_that_lets_the_gradient_through_at_zero():
    fault = replacing("threshold_backward", lambda op, upstream, result, threshold: upstream.where(result >= 0, 0))
    caught("elementwise", "relu", "fp32", fault)


@pytest.mark.parametrize(
    ("family", "name", "kernel", "when"),
    [
        ("conv", "conv2d", "convolution_backward", lambda *args: args[9] > 1),  # groups
        ("pooling", "avg_pool2d", "avg_pool2d_backward", lambda *args: args[5]),  # ceil_mode
        ("pooling", "interpolate", "upsample_linear1d_backward", lambda *args: True),
    ],
)
def test_an_expanded_gradient_that_is_misread_only_under_one_option(family, name, kernel, when):
    def wrong(op, upstream, *args):
        return op(as_if_contiguous(upstream), *args)

    assert "expanded gradient" in caught(family, name, "fp32", replacing(kernel, wrong, when))


def test_a_mistake_that_float64_shares():
    """On target `cpu` the reference runs this same kernel, and only its definition can tell."""

    def run(op, args, kwargs):
        result = op(*args, **kwargs)
        return result * 1.01 if op.overloadpacket.__name__ == "soft_margin_loss" else result

    assert "output: " in caught("loss", "soft_margin_loss", "fp32", Ops(run))
