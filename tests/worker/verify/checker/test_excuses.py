"""An excuse covers the elements that it explains, up to its size, and is reported."""

import math
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.nn import functional

from runner import Failure
from runner.core.reasons.excuses import Cause
from runner.testing import faulty, run_check
from runner.worker.pytorch.modes import Ops
from tests.worker.models import zoo
from tests.worker.verify.checker.test_ops import DTYPES, checked, drawn

WEIGHTS = drawn(16, 16, dtype=torch.float32, seed=1)
BY_ROW = {
    "gelu": functional.gelu,
    "_softmax": lambda x: x.softmax(-1),
    "mm": lambda x: x @ WEIGHTS,
    "native_layer_norm": lambda x: functional.layer_norm(x, [16]),
    "linalg_vector_norm": lambda x: x.norm(dim=1),
    "cumsum": lambda x: x.cumsum(1),
    "amax": lambda x: x.amax(1),
}


def with_one(value):
    x = drawn(8, 16, dtype=torch.float32)
    x[0, 0] = value
    return x


def in_rows(rows, change):
    def spoil(result):
        result[rows] = change(result[rows])
        return result

    return spoil


def causes(checker):
    return {why.cause for _, why in checker.excused}


@pytest.mark.parametrize("value", [1e16, 1e25, -1e25, math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("change", [lambda rows: rows * 1.01, lambda rows: rows * math.nan], ids=["scaled", "nan"])
@pytest.mark.parametrize("op", BY_ROW)
def test_one_unusual_input_excuses_no_other_row(op, change, value):
    x = with_one(value)
    assert checked(lambda: BY_ROW[op](x)).faults == []
    [fault] = checked(lambda: BY_ROW[op](x), faulty(op, in_rows(slice(1, None), change))).faults
    assert fault.op == f"aten.{op}"


def test_a_device_may_make_a_number_of_a_nan_and_that_is_reported():
    x = with_one(math.nan)
    checker = checked(x.relu, faulty("relu", torch.nan_to_num))
    assert (checker.faults, checker.compared["aten.relu"], causes(checker)) == ([], 1, {Cause.NOT_FINITE_INPUT})


def test_an_infinity_has_a_right_result():
    x = with_one(math.inf)
    assert checked(x.sigmoid, faulty("sigmoid", lambda result: result.masked_fill(result == 1, 0.5))).faults


def test_a_nan_may_spread_through_its_own_head_and_no_further():
    query, key, value = (drawn(2, 2, 8, 4, dtype=torch.float32, seed=seed) for seed in range(3))
    key[0, 0, -1] = math.nan  # only the last query sees it

    def spreading_to(heads):
        def spoil(result):
            result[0, :heads] = math.nan
            return result

        fault = faulty("_scaled_dot_product_flash_attention_for_cpu", spoil)
        return checked(lambda: functional.scaled_dot_product_attention(query, key, value, is_causal=True), fault)

    assert (spreading_to(1).faults, causes(spreading_to(1))) == ([], {Cause.NOT_FINITE_INPUT})
    assert spreading_to(2).faults


def test_an_input_that_is_not_read_excuses_nothing():
    unset = torch.full((16, 16), math.nan)
    assert checked(lambda: unset.addmm(WEIGHTS, WEIGHTS, beta=0), faulty("addmm", lambda result: result + unset)).faults


def test_an_overflow_inside_a_healthy_kernel_is_excused_up_to_its_size():
    x = with_one(1e25)
    healthy = checked(lambda: x.norm(dim=1))
    assert (healthy.faults, causes(healthy)) == ([], {Cause.OUT_OF_RANGE})
    garbage = in_rows(0, lambda row: torch.full_like(row, 1e30))
    assert checked(lambda: x.norm(dim=1), faulty("linalg_vector_norm", garbage)).faults


def test_a_call_that_is_mostly_excused_is_not_verified():
    x = with_one(1e25)
    checker = checked(x.norm)
    assert (checker.compared, checker.why_not["aten.linalg_vector_norm"].cause) == ({}, Cause.OUT_OF_RANGE)


@pytest.mark.parametrize(
    ("op", "work"),
    [
        ("index_put", lambda x, index, values: x.index_put((index,), values)),
        ("index_copy", lambda x, index, values: x.index_copy(0, index, values)),
        ("scatter", lambda x, index, values: x.scatter(0, index, values)),
        ("put", lambda x, index, values: x.put(index, values)),
    ],
)
def test_either_of_two_writers_may_win_but_no_other_value_is_right(op, work):
    arguments = torch.zeros(4), torch.tensor([1, 1, 2]), torch.tensor([5.0, 6.0, 7.0])

    def giving(*values):
        return checked(lambda: work(*arguments), faulty(op, lambda _: torch.tensor(values, dtype=torch.float32)))

    assert [bool(giving(0, first, 7, 0).faults) for first in (5, 6, 7, 0)] == [False, False, True, True]
    assert giving(0, 5, 7.1, 0).faults


def test_a_fast_convolution_may_spread_an_outliers_rounding_over_its_own_image_only():
    images, filters = drawn(2, 3, 16, 16, dtype=torch.float32), drawn(4, 3, 3, 3, dtype=torch.float32)
    images[0, 0, 8, 8] = 1e5

    def off_by(amount, image):
        fault = faulty("convolution", in_rows(image, lambda pixels: pixels + amount))
        return checked(lambda: functional.conv2d(images, filters), fault)

    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # NNPACK may then take it
        assert (off_by(0.005, 0).faults, causes(off_by(0.005, 0))) == ([], {Cause.FAST_CONVOLUTION})
        assert off_by(0.005, 1).faults and off_by(10, 0).faults


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("op", "work"),
    [
        ("convolution", lambda x: functional.conv1d(x[:, None], x.new_ones(2, 1, 3))),
        ("cumsum", lambda x: x.cumsum(1)),
        ("avg_pool2d", lambda x: functional.avg_pool1d(x, 2)),
        ("upsample_linear1d", lambda x: functional.interpolate(x[:, None], scale_factor=2, mode="linear")),
    ],
)
@pytest.mark.parametrize("outlier", [40, 3000])
def test_one_huge_row_excuses_no_other_in_any_kind_of_op(op, work, outlier, dtype):
    x = drawn(32, 16, dtype=dtype)
    x[0] *= outlier
    assert checked(lambda: work(x)).faults == []
    assert checked(lambda: work(x), faulty(op, in_rows(slice(1, None), lambda rows: rows * 1.03))).faults


def test_one_large_probability_excuses_no_small_one():
    logits = drawn(8, 500, dtype=torch.float32).index_fill(1, torch.tensor([0]), 25)
    assert checked(lambda: logits.softmax(1)).faults == []
    assert checked(lambda: logits.softmax(1), faulty("_softmax", lambda p: p.where(p > 0.5, p * 1.02))).faults


@pytest.mark.parametrize("mean", [1e4, 1e7])
def test_one_ill_conditioned_row_excuses_no_other_and_may_not_be_anything_itself(mean):
    x = drawn(8, 16, dtype=torch.float32)
    x[0] += mean
    work = BY_ROW["native_layer_norm"]
    assert checked(lambda: work(x)).faults == []
    for rows, factor in ((slice(1, None), 1.001), (0, 1e6)):
        spoil = in_rows(rows, lambda values, factor=factor: values * factor)
        assert checked(lambda: work(x), faulty("native_layer_norm", spoil)).faults


class Twice(torch.nn.Module):
    def forward(self, x):
        return x.tanh() + x[:4].tanh().sum() * 1e-9


def test_a_tolerance_that_excuses_one_call_of_an_op_excuses_no_worse_one():
    model = zoo.own(f"{__name__}:Twice", inputs=[{"shape": [8, 16]}]) | {"tolerance": 0.01}
    values = run_check("forward", during=faulty("tanh", lambda result: result * 1.001), **model)
    assert "within `tolerance`" in values["excused"]["aten.tanh"] and values["warnings"]
    with pytest.raises(Failure, match=r"aten\.tanh\(fp32\[4, 16\]"):
        run_check("forward", during=faulty("tanh", lambda r: r * (1.001 if len(r) == 8 else 2)), **model)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", ["remainder", "fmod", "floor_divide", "round", "histc"])
def test_an_op_with_steps_is_not_held_against_its_own_kernel(op, dtype):
    x = (drawn(600, dtype=torch.float32) * 40).round().div(10).to(dtype)  # many lie on a step
    arguments = {"round": (), "histc": (20, -2, 2)}.get(op, (0.1,))
    options = {"decimals": 1} if op == "round" else {}

    def work():
        return getattr(torch, op)(x, *arguments, **options)

    class WrongEverywhere(Ops):
        def __torch_dispatch__(self, called, types, args=(), kwargs=None):
            result = called(*args, **(kwargs or {}))
            return result * 1.05 if called.overloadpacket.__name__ == op and result.dtype == dtype else result

    assert checked(work).faults == []
    with mock.patch("runner.worker.pytorch.compat.without_dispatch_modes", nullcontext):  # as a wrong kernel would be
        assert checked(work, WrongEverywhere()).faults


@pytest.mark.parametrize(
    ("op", "work", "spoil"),
    [
        ("nansum", lambda x: x.nansum(1), in_rows(0, lambda total: total * 1.5)),
        ("nan_to_num", torch.nan_to_num, lambda result: result.masked_fill(result == 0, 777)),
        ("where", lambda x: torch.where(x == x, x, 0), lambda result: result.masked_fill(result == 0, math.nan)),
        ("isnan", torch.isnan, torch.zeros_like),
        ("clone", torch.clone, torch.nan_to_num),
    ],
)
def test_a_nan_excuses_nothing_in_an_op_that_has_a_rule_for_it(op, work, spoil):
    x = with_one(math.nan)
    assert checked(lambda: work(x)).faults == []
    assert [fault.op for fault in checked(lambda: work(x), faulty(op, spoil)).faults] == [f"aten.{op}"]


def test_an_element_that_is_tiny_by_chance_is_not_held_to_its_own_size():
    """Attention rounds its weights to bf16. With this seed, the terms of one element cancel to 1e-8."""
    assert run_check("forward", model="transformer", dtype="bf16", seed=875)["ops"]
