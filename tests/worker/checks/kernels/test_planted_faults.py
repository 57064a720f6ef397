"""Each silent fault from a public bug report, and its relatives, planted in an ATen op on the CPU."""

import math
import weakref

import pytest
import torch

from runner.core.trusted import is_trusted
from runner.worker.backends import open_backend
from runner.worker.checks.kernels.families import FAMILIES, table
from runner.worker.checks.kernels.sweep import variants
from runner.worker.faults.replacing import replacing
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.pytorch.modes import Ops
from tests.worker.checks.kernels.planted import (
    as_if_contiguous,
    caught,
    channels_last,
    dropped,
    gapped,
    longer,
    offset,
    one_element,
    poison,
    scale,
    spoiling,
    transposed,
)

FLASH = "_scaled_dot_product_flash_attention_for_cpu"
slow = pytest.mark.slow


def wrong_results(failure):
    return [line.split(":")[0].strip() for line in failure.splitlines()[1:]]


def shortened(bits):
    def wrong(op, *args):
        keep = -(1 << 24 - bits)
        rounded = [((x.contiguous().view(torch.int32) + (-keep >> 1)) & keep).view(torch.float32) for x in args[:2]]
        return op(*rounded, *args[2:])

    return wrong


@pytest.mark.parametrize("bits", [11, 8])
@pytest.mark.parametrize(
    ("family", "name", "kernel"), [("matmul", "mm", "mm"), ("matmul", "bmm", "bmm"), ("conv", "conv2d", "convolution")]
)
def test_float32_that_is_really_tf32_or_bf16(family, name, kernel, bits):
    assert "output: " in caught(family, name, "fp32", replacing(kernel, shortened(bits)))


@slow
def test_nan_from_a_wide_fp16_convolution():
    def when(x, weight, *rest):
        return x.dtype == torch.float16 and x.shape == (2, 640, 64, 64) and weight.shape[2:] == (3, 3)

    assert "NaN" in caught("conv", "conv2d", "fp16", replacing("convolution", spoiling(poison), when))


@pytest.mark.parametrize(
    ("dtype", "change"),
    [
        ("bf16", poison),
        pytest.param("fp16", poison, marks=slow),
        pytest.param("bf16", torch.Tensor.zero_, marks=slow),
        ("fp32", scale),
    ],
)
def test_only_the_query_gradient_under_a_mask_at_very_negative_logits(dtype, change):
    def when(upstream, query, key, value, out, logsumexp, *rest, attn_mask=None, **options):
        return attn_mask is not None and key.shape[-2] % 128 == 64 and logsumexp.min() < -88.7

    failure = caught("attention", "attention[flash]", dtype, replacing(f"{FLASH}_backward", spoiling(change), when))
    assert wrong_results(failure) == ["gradient of operand 0"]


@pytest.mark.parametrize("when", [transposed, gapped, offset, channels_last])
@pytest.mark.parametrize("name", ["add_", "addcmul_", "addcdiv_", "lerp_", "sqrt_", "clamp_", "silu_", "masked_fill_"])
def test_an_in_place_write_that_is_lost_in_one_layout(name, when):
    assert "operand 0: " in caught("inplace", name, "bf16", replacing(name, dropped, when))


@pytest.mark.parametrize("when", [transposed, gapped, offset])
@pytest.mark.parametrize(
    ("family", "name", "kernel"),
    [
        ("optimizer", "adam[single]", "addcdiv_"),
        ("optimizer", "adamw[single]", "addcmul_"),
        ("optimizer", "sgd[single]", "add_"),
        *(("random", name, name) for name in ("normal_", "uniform_", "bernoulli_", "exponential_", "random_")),
        *(("inplace", name, name) for name in ("fill_", "zero_", "addmm_")),
        *(("indexing", name, name) for name in ("index_add_", "index_put_", "scatter_")),
        ("copy", "copy_", "copy_"),
    ],
)
def test_weights_fills_and_scatters_that_do_not_move(family, name, kernel, when):
    caught(family, name, "fp32", replacing(kernel, dropped, when))


def option(position, test):
    return lambda *args: test(args[position])


@slow
@pytest.mark.parametrize(
    ("name", "when"),
    [
        ("conv1d", lambda x, weight, *rest: weight.shape[0] > 2**16),
        ("conv2d", lambda x, weight, *rest: weight.shape[0] > 2**16),
        ("conv1d", longer(2**16, 1)),
        ("conv1d", longer(2**16, 2)),
        ("conv2d", channels_last),
        ("conv2d", lambda x, *rest: rest[-1] > 1 and transposed(x)),
        ("conv2d", lambda x, *rest: rest[-1] == x.shape[1] > 1),
        ("conv2d", lambda *args: args[3][0] > 1 and args[5][0] > 1 and args[8] > 1),
        ("conv3d", option(5, lambda dilation: dilation[0] > 1)),
        ("conv_transpose1d", option(8, lambda groups: groups > 1)),
        ("conv_transpose2d", option(7, any)),
        ("conv_transpose3d", option(3, lambda stride: stride[0] > 1)),
    ],
)
def test_a_convolution_that_is_wrong_for_one_shape_or_option(name, when):
    caught("conv", name, "fp32", replacing("convolution", spoiling(one_element), when))


def test_a_convolution_that_is_wrong_past_65536_output_channels():
    def wrong(op, *args):
        result = op(*args)
        result[:, 2**16 :] = 0
        return result

    assert "65537" in caught("conv", "conv1d", "fp32", replacing("convolution", wrong))


@pytest.mark.parametrize("dtype", ["fp32", *(pytest.param(half, marks=slow) for half in ("bf16", "fp16"))])
@pytest.mark.parametrize("name", ["mm", "bmm"])
def test_a_product_that_loses_the_terms_past_32768(name, dtype):
    def wrong(op, x, y, **out):
        return op(x[..., : 2**15], y[..., : 2**15, :], **out)

    assert "32769" in caught("matmul", name, dtype, replacing(name, wrong, longer(2**15, -1)))


@pytest.mark.parametrize("name", ["mm", "bmm"])
def test_a_long_product_that_adds_to_what_its_memory_held(name):
    def wrong(op, x, y, out=None):
        result = torch.empty(*x.shape[:-1], y.shape[-1]) if out is None else out
        return result.mul_(0).add_(x @ y)  # right if the memory holds any finite values

    assert "NaN" in caught("matmul", name, "fp32", replacing(name, wrong, longer(2**15, -1)))


@pytest.mark.parametrize(
    ("family", "name", "kernel", "position"),
    [
        ("matmul", "mm[updated]", "mm", 1),
        ("matmul", "bmm[updated]", "bmm", 1),
        ("matmul", "linear[updated]", "addmm", 2),
        ("conv", "conv2d[updated]", "convolution", 1),
    ],
)
def test_a_library_that_keeps_a_copy_of_a_weight_by_its_address(family, name, kernel, position):
    packed = {}

    def wrong(op, *args):
        weight = args[position]  # it is held, so no other tensor gets its address by chance
        _, copy = packed.setdefault(weight.data_ptr(), (weight, weight.clone()))
        return op(*args[:position], copy, *args[position + 1 :])

    failure = caught(family, name, "fp32", replacing(kernel, wrong))
    assert wrong_results(failure) == ["output 1"]


@pytest.mark.parametrize(
    ("family", "name", "kernel"),
    [
        ("matmul", "mm", "mm"),
        ("matmul", "addmv", "mv"),
        ("matmul", "addbmm", "bmm"),
        ("matmul", "outer", "mul"),
        ("conv", "conv2d", "convolution_backward"),
        ("attention", "attention[flash]", f"{FLASH}_backward"),
        ("norm", "layer_norm", "native_layer_norm_backward"),
        ("softmax", "softmax", "_softmax_backward_data"),
        ("elementwise", "gelu", "gelu_backward"),
        ("pooling", "avg_pool2d", "avg_pool2d_backward"),
    ],
)
def test_a_backward_kernel_that_misreads_an_expanded_gradient(family, name, kernel):
    def wrong(op, *args, **kwargs):
        return op(*map(as_if_contiguous, args), **kwargs)

    assert "expanded gradient" in caught(family, name, "fp32", replacing(kernel, wrong))


@pytest.mark.parametrize(
    ("source", "when"),
    [
        ("sum()", lambda upstream, *args, **kwargs: not any(upstream.stride())),
        ("sum(-1)", lambda upstream, *args, **kwargs: upstream.stride(0) and not upstream.stride(-1)),
    ],
)
@pytest.mark.parametrize(
    ("family", "name", "kernel"),
    [("conv", "conv2d", "convolution_backward"), ("elementwise", "gelu", "gelu_backward"), ("matmul", "mm", "mm")],
)
def test_a_kernel_that_misreads_only_the_gradient_of_one_kind_of_sum(family, name, kernel, source, when):
    def wrong(op, upstream, *args, **kwargs):
        return op(as_if_contiguous(upstream), *args, **kwargs)

    assert f"expanded gradient of {source}," in caught(family, name, "fp32", replacing(kernel, wrong, when))


def test_every_op_with_a_backward_pass_gets_an_expanded_gradient():
    ops = [op for family in FAMILIES for op in table(family, open_backend("cpu"), PRECISIONS["fp32"]) if op.backward]
    expanded = {op.name for op in ops for *_, layouts in variants(op, lazy=False) if "expanded" in layouts[0]}
    assert {op.name for op in ops} == expanded


@pytest.mark.parametrize(
    ("family", "name", "kernel"),
    [
        *(("elementwise", name, name) for name in ("rsub", "ones_like", "full_like", "arange", "linspace", "eye")),
        ("elementwise", "prelu", "_prelu_kernel"),
        ("elementwise", "floor_divide[int64]", "floor_divide"),
        ("elementwise", "remainder[int64]", "remainder"),
        ("elementwise", "bitwise_or[int64]", "bitwise_or"),
        ("indexing", "select", "select_backward"),
        ("sort", "histc", "histc"),
    ],
)
def test_one_bad_element_in_the_small_ops_between_layers(family, name, kernel):
    caught(family, name, "fp32", replacing(kernel, spoiling(one_element)))


@pytest.mark.parametrize(
    ("family", "name", "change"), [("elementwise", "zeros_like", poison), ("sort", "isin", torch.Tensor.zero_)]
)
def test_a_factory_or_a_search_that_does_nothing(family, name, change):
    caught(family, name, "fp32", replacing(name, spoiling(change)))


def test_an_output_that_depends_on_used_memory():
    def wrong(op, x):
        return torch.empty_like(x).mul_(0).add_(op(x))

    assert "NaN" in caught("elementwise", "tanh", "fp32", replacing("tanh", wrong))


@slow
@pytest.mark.parametrize(
    ("family", "name", "kernel", "when"),
    [
        ("matmul", "mm", "mm", longer(2**16, 0)),
        ("matmul", "bmm", "bmm", longer(2**16, 0)),
        ("matmul", "bmm", "bmm", longer(2**16, 2, operand=1)),
        ("matmul", "addmm", "addmm", longer(2**16, 1, operand=1)),
        ("matmul", "addmv", "addmv", longer(2**15, 1, operand=1)),
        ("matmul", "addbmm", "addbmm", longer(2**15, 2, operand=1)),
        ("conv", "conv_transpose3d", "convolution", longer(2**16, 1, operand=1)),
        ("softmax", "softmax", "_softmax", longer(2**16, 1)),
        ("softmax", "log_softmax", "_log_softmax_backward_data", longer(2**16, 0)),
        ("reduction", "sum", "sum", longer(2**16, 0)),
        ("reduction", "amax", "amax", longer(2**16, 1)),
        ("reduction", "cumsum", "cumsum", longer(2**15, 1)),
        ("norm", "layer_norm", "native_layer_norm", longer(2**16, 1)),
        ("indexing", "gather", "gather", longer(2**16, 1)),
        ("indexing", "index_select", "index_select", longer(2**16, 0)),
        ("embedding", "embedding", "embedding_dense_backward", longer(2**16, 0)),
        ("sort", "sort", "sort", longer(2**16, 1)),
        ("pooling", "max_pool2d", "max_pool2d_with_indices", longer(2**16, 1)),
        ("loss", "cross_entropy", "nll_loss_forward", longer(2**16, 1)),
        ("elementwise", "gelu", "gelu", longer(2**16, -1)),
        ("copy", "cat", "cat", lambda parts, *rest: parts[0].shape[0] > 2**16),
    ],
)
def test_one_bad_element_at_a_large_size(family, name, kernel, when):
    caught(family, name, "fp32", replacing(kernel, spoiling(one_element), when))


EVERY_FAMILY = [
    ("matmul", "mm", "mm"),
    ("conv", "conv2d", "convolution"),
    ("conv", "conv2d", "convolution_backward"),
    ("attention", "attention[flash]", FLASH),
    ("attention", "attention[flash]", f"{FLASH}_backward"),
    ("norm", "layer_norm", "native_layer_norm"),
    ("norm", "group_norm", "native_group_norm_backward"),
    ("softmax", "softmax", "_softmax"),
    ("softmax", "softmax", "_softmax_backward_data"),
    ("reduction", "sum", "sum"),
    ("elementwise", "gelu", "gelu"),
    ("elementwise", "silu", "silu_backward"),
    ("inplace", "mul_", "mul_"),
    ("indexing", "scatter_add", "scatter_add"),
    ("embedding", "embedding", "embedding_dense_backward"),
    ("sort", "topk", "topk"),
    ("pooling", "avg_pool2d", "avg_pool2d"),
    ("loss", "cross_entropy", "_log_softmax"),
    ("optimizer", "adam[single]", "addcdiv_"),
    ("copy", "clone", "clone"),
]


@pytest.mark.parametrize("change", [scale, pytest.param(one_element, marks=slow)])
@pytest.mark.parametrize(("family", "name", "kernel"), EVERY_FAMILY)
def test_one_percent_or_one_element_shows_even_in_bf16(family, name, kernel, change):
    caught(family, name, "bf16", replacing(kernel, spoiling(change)))


@pytest.mark.parametrize(
    ("family", "name", "kernel", "wrong"),
    [
        ("softmax", "softmax", "_softmax", lambda op, x, dim, _: x.exp() / x.exp().sum(dim, keepdim=True)),
        ("elementwise", "tanh", "tanh", lambda op, x: ((2 * x).exp() - 1) / ((2 * x).exp() + 1)),
        ("elementwise", "expm1", "expm1", lambda op, x: x.exp().half().float() - 1),
        ("elementwise", "gelu", "gelu", lambda op, x, **_: op(x, approximate="tanh")),
        ("elementwise", "round", "round", lambda op, x: (x + 0.5).floor()),
        ("elementwise", "mul", "mul", lambda op, x, y: op(x, y).nan_to_num()),
        ("matmul", "mm", "mm", lambda op, x, y, **out: op(x.clamp(-65504, 65504), y, **out)),
        ("reduction", "var", "var", lambda op, x, *dim, **options: op(x, *dim, **options | {"correction": 0})),
        pytest.param(
            *("sort", "argsort", "sort"),
            lambda op, x, dim=-1, **_: [r.flip(dim) for r in x.sort(dim=dim, descending=True)],
            marks=pytest.mark.skipif(torch.__version__ < "2.5", reason="argsort does not call the spoiled op there"),
        ),
    ],
)
def test_a_formula_that_is_wrong_for_some_values(family, name, kernel, wrong):
    caught(family, name, "fp32", replacing(kernel, wrong))


@pytest.mark.parametrize("kernel", ["sum", "add", "mm"])
def test_a_kernel_that_does_nothing_cannot_vouch_for_itself(kernel):
    family = {"sum": "reduction", "add": "elementwise", "mm": "matmul"}[kernel]
    caught(family, kernel, "fp32", replacing(kernel, spoiling(torch.Tensor.zero_)))


@pytest.mark.parametrize(("family", "name"), [("inplace", "mul_"), ("inplace", "zero_"), ("random", "normal_")])
def test_a_write_just_outside_a_view(family, name):
    def wrong(op, x, *args, **kwargs):
        x.as_strided((1,), (1,), x.storage_offset() - 1).add_(64)
        return op(x, *args, **kwargs)

    assert "outside the view" in caught(family, name, "bf16", replacing(name, wrong, offset))


def test_an_op_that_changes_what_it_should_only_read():
    def wrong(op, x):
        result = op(x)
        x[0, 0] = 0
        return result

    assert "only to be read" in caught("elementwise", "exp", "fp32", replacing("exp", wrong))


@pytest.mark.parametrize("name", ["to[device]", "to[host]", "copy_[from host]"])
def test_a_non_blocking_copy_that_reads_its_source_after_it_was_freed(name):
    pending = []

    def run(op, args, kwargs):
        if is_trusted():
            return op(*args, **kwargs)
        for source, target in pending[:]:
            if source() is None:
                pending.pop()
                target.fill_(math.nan)
        result = op(*args, **kwargs)
        if op is torch.ops.aten._to_copy.default and kwargs.get("non_blocking"):
            pending[:] = [(weakref.ref(args[0].untyped_storage()), result)]
        if op is torch.ops.aten.copy_.default and any(args[2:]):
            pending[:] = [(weakref.ref(args[1].untyped_storage()), result)]
        return result

    assert "non_blocking=True" in caught("copy", name, "fp32", Ops(run))


@pytest.mark.parametrize(
    ("name", "wrong", "symptom"),
    [
        ("normal_", lambda op, x, mean, deviation: op(x, mean, deviation * 1.015), "deviation"),
        ("normal_", lambda op, x, mean, deviation: op(x, mean + 0.1, deviation), "mean"),
        (
            "normal_",
            lambda op, x, *distribution: op(x, *distribution, generator=torch.Generator().manual_seed(1)),
            "two fills",
        ),
        ("normal_", lambda op, x, *distribution: x.uniform_(1 - 12**0.5, 1 + 12**0.5), "another distribution"),
        ("uniform_", lambda op, x, low, high: op(x, low, high * 1.01), "outside"),
        ("uniform_", lambda op, x, *distribution: (op(x[..., :-1], *distribution), x)[1], "never written"),
        ("uniform_", lambda op, x, *distribution: x.copy_(op(x, *distribution).sort().values), "corr"),
    ],
)
def test_random_numbers_that_break_their_distribution(name, wrong, symptom):
    assert symptom in caught("random", name, "fp32", replacing(name, wrong))
