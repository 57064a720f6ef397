"""The limits admit the arithmetic of healthy accelerators, imitated here, and little more."""

import math

import pytest
import torch

from runner.worker.backends import open_backend
from runner.worker.checks.kernels.families import FAMILIES, table
from runner.worker.checks.kernels.reference import SampleReference
from runner.worker.checks.kernels.table import Kind, Op, Sample
from runner.worker.faults.replacing import replacing
from runner.worker.pytorch.dtypes import PRECISIONS
from tests.worker.checks.kernels.planted import ops_named, swept

HALVES = ["bf16", "fp16"]


def judged(call, reference, *samples, dtype="fp32", seeds=1, **fields):
    op = Op("op", call, more=samples, layouts=(), reference=reference, **{"backward": False, **fields})
    return "".join(swept([op], dtype, seed=seed).verdict() for seed in range(seeds))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("inner", "parts"), [(256, 4), (4096, 16), (32768, 128)])
def test_a_split_product_may_round_each_partial_sum(dtype, inner, parts):
    def split(x, y):
        return sum((a.float() @ b.float()).to(x.dtype) for a, b in zip(x.chunk(parts, 1), y.chunk(parts), strict=True))

    assert not judged(split, torch.mm, Sample((4, inner), (inner, 3)), dtype=dtype, seeds=3)


def test_a_tensor_core_may_truncate_a_long_float32_sum():
    def truncating(x, y):
        total = 0.0
        for part in (x.double() * y.double()).view(-1, 8).sum(1).tolist():
            fraction, exponent = math.frexp(total + part)
            total = math.ldexp(math.trunc(fraction * 2**24), exponent - 24)
        return torch.tensor(total, dtype=torch.float32)

    assert not judged(truncating, torch.dot, Sample((65536,), (65536,)), seeds=3)


@pytest.mark.slow
def test_a_convolution_may_go_through_a_fourier_transform():
    def spectral(x, weight):
        size = x.shape[-2:]
        product = torch.einsum("bihw,oihw->bohw", torch.fft.rfft2(x), torch.fft.rfft2(weight, size).conj())
        return torch.fft.irfft2(product, size)[..., :-2, :-2]

    assert not judged(spectral, torch.conv2d, Sample((2, 8, 11, 10), (8, 8, 3, 3)), seeds=3, backward=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES)
def test_attention_may_round_its_logits_and_weights_to_the_dtype(dtype):
    for op in ops_named("attention", "attention[math]", dtype):
        samples = [sample for sample in (*op.samples, *op.more) if sample.operands[1].shape[-2] <= 64][:5]
        assert not judged(op.reference, op.reference, *samples, dtype=dtype, backward=op.backward)


@pytest.mark.parametrize("dtype", HALVES)
def test_atomics_may_add_in_the_dtype(dtype):
    def one_by_one(op, x, dim, at, values, alpha=1):
        x = x.clone()
        for row, value in zip(at.tolist(), values.unbind(dim), strict=True):
            x.select(dim, row).add_(value * alpha)
        return x

    fault = replacing("index_add", one_by_one, lambda x, dim, at, *rest, **_: len(at) < 100)
    assert not swept(ops_named("indexing", "index_add"), dtype, fault).verdict()


def test_a_fast_exponential_may_go_through_exp2():
    fast = {"kind": Kind.POINTWISE, "ranges": ["tens"]}
    assert not judged(lambda x: torch.exp2(x * math.log2(math.e)), torch.exp, Sample((65, 33)), **fast)


@pytest.mark.slow
def test_a_sum_that_is_small_by_chance_is_no_alarm():
    def rounding_each(x):
        return sum(x)

    assert not judged(rounding_each, torch.sum, Sample((4,)), dtype="bf16", seeds=60)


def test_the_largest_element_of_a_pointwise_result_excuses_no_other():
    def careless(x):
        return x.exp().where(x.abs() > 0.1, 1.0)

    assert "are wrong" in judged(careless, torch.exp, Sample((65, 33)), kind=Kind.POINTWISE, ranges=["tens"])


def test_overflow_is_right_only_where_the_answer_is_too_large():
    fields = {"dtype": "fp16", "kind": Kind.POINTWISE, "ranges": ["hundreds"]}
    assert not judged(lambda x: x**3, None, Sample((65,)), **fields)
    assert "infinite" in judged(lambda x: x**3 / x, torch.square, Sample((65,)), **fields)


@pytest.mark.parametrize(
    ("wrong", "symptom"),
    [
        (lambda x: x[1:], "shape [8], expected [9]"),
        (lambda x: x.half(), "dtype torch.float16, expected torch.float32"),
        (lambda x: x.nextafter(x * 2), "9 of 9 elements differ"),
    ],
)
def test_a_copy_must_be_exact(wrong, symptom):
    assert symptom in judged(wrong, torch.clone, Sample((9,)), kind=Kind.EXACT)


def test_an_output_of_the_wrong_shape_is_a_failure_and_not_an_error_in_backward():
    assert "output: shape" in judged(lambda x: x[1:] * 2, lambda x: x * 2, Sample((9,)), backward=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_reference_has_its_gradients_and_can_be_nudged(family):
    """Otherwise an op would be swept in name only, or would raise on the first device that came near a limit."""
    for op in table(family, open_backend("cpu"), PRECISIONS["fp32"]):
        sample = min([*op.samples, *op.more], key=lambda sample: sample.size)
        reference = SampleReference(op, sample, op.ranges[0], torch.float32, seed=0)
        if op.backward:
            leaves = [at for at, operand in enumerate(sample.operands) if operand.gradient]
            assert leaves and all(f"gradient of operand {at}" in reference.results for at in leaves), op.name
        for name, result in list(reference.results.items())[:1]:
            assert not result.is_floating_point() or not result.numel() or next(reference.sensitivities(name, 2**-24))
