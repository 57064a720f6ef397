"""The op checker, on single calls."""

import copy
import math

import pytest
import torch
from torch.nn import functional

from runner import Failure
from runner.accelerators.arithmetic import IEEE, Arithmetic
from runner.testing import faulty, run_check
from runner.worker.verify.checker.mode import OpChecker
from runner.worker.verify.op.pieces import cutting
from tests.worker.verify.planted import in_the_kernel

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def checked(work, *modes, every=False, arithmetic=IEEE):
    checker = OpChecker(lambda device: True, arithmetic, every)
    with modes[0] if modes else torch.enable_grad(), checker:
        work()
    return checker


def drawn(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def two_percent(result):
    return result * 1.02


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("op", "work"),
    [
        ("mm", lambda x: x @ x.T),
        ("mean", lambda x: x.abs().mean()),  # one element
        ("rsqrt", lambda x: x[0, :3].abs().rsqrt()),
        ("sin", lambda x: (x * 1000).sin()),  # steep
        ("_softmax", lambda x: (x * 60).softmax(-1)),
        ("mul", lambda x: x.index_fill(1, torch.tensor([0]), 200)[:1] * 1.5),  # one element outweighs the rest
    ],
)
def test_two_percent_is_caught_and_a_healthy_op_is_not(op, work, dtype):
    x = drawn(32, 48, dtype=dtype)
    healthy = checked(lambda: work(x))
    assert (healthy.faults, healthy.unchecked, healthy.compared[f"aten.{op}"]) == ([], {}, 1)
    assert [fault.op for fault in checked(lambda: work(x), faulty(op, two_percent)).faults] == [f"aten.{op}"]


def test_a_fault_names_the_call_the_module_and_the_line_even_in_the_backward_pass():
    class Gate(torch.nn.Module):
        def forward(self, x):
            return x.T.tanh()

    model = torch.nn.Sequential(torch.nn.Linear(8, 4), Gate())
    (fault,) = checked(lambda: model(torch.ones(2, 8)).sum().backward(), faulty("tanh_backward")).faults
    assert fault.call.startswith("aten.tanh_backward(fp32[4, 2] strides [0, 0], fp32[4, 2] strides [1, 4])")
    assert fault.source.module_name() == "1"
    assert fault.source.code().startswith("in the backward pass of") and "x.T.tanh()" in fault.source.code()


def test_distinct_checks_each_shape_and_layout_once_and_all_checks_every_call():
    x = drawn(4, 4)

    def work():
        return [x.exp(), x.exp(), x.T.exp(), x[:2].exp(), x.float().exp()]

    assert checked(work).compared["aten.exp"] == 4
    assert checked(work, every=True).compared["aten.exp"] == 5


def test_a_first_call_on_zeros_does_not_stand_for_the_later_ones():
    inputs = [torch.zeros(8), torch.ones(8)]
    assert checked(lambda: [x.tanh() for x in inputs], faulty("tanh")).faults


def test_what_an_op_writes_is_compared_with_what_was_there_before():
    weights, gradients = [drawn(8), drawn(4, 4)], [drawn(8, seed=1), drawn(4, 4, seed=1)]
    healthy = checked(lambda: (torch._foreach_add_(weights, gradients, alpha=-0.1), weights[0].mul_(weights[0])))
    assert (healthy.faults, healthy.compared.total()) == ([], 2)

    def lost(result):
        return result.copy_(before)

    before = weights[0].clone()
    assert checked(lambda: weights[0].add_(1), faulty("add_", lost)).faults


def test_the_running_statistics_of_a_batch_norm_are_compared():
    norm = torch.nn.BatchNorm1d(4)

    def poison(result):
        norm.running_var[2] = math.nan
        return result

    (fault,) = checked(lambda: norm(drawn(16, 4, dtype=torch.float32)), faulty("native_batch_norm", poison)).faults
    assert [measure.name for measure in fault.measures] == ["running_var"]


@pytest.mark.parametrize(("picked", "right"), [(3, True), (0, False), (9, False)])
def test_either_of_two_tied_indices_is_right_and_no_other(picked, right):
    x = torch.tensor([1.0, 5.0, 2.0, 5.0])
    assert bool(checked(x.argmax, faulty("argmax", lambda _: torch.tensor(picked))).faults) != right


def test_a_number_that_the_kernel_rounds_to_the_dtype_is_no_fault():
    x = torch.tensor([0.1, 0.3, 3000.0, 3008.0]).bfloat16()
    found = checked(lambda: (x > 0.1, x == 0.3, x - 3000, x.clamp(max=0.3), x // 0.1))
    assert (found.faults, found.unchecked) == ([], {})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hidden", ["lowest", -1e4])
def test_rows_of_attention_that_are_all_mask_neither_alarm_nor_excuse_the_others(dtype, hidden):
    query, key, value = (drawn(1, 2, 16, 32, dtype=dtype, seed=seed) * 2 for seed in range(3))
    kept = torch.ones(16, 16).tril().bool() & (torch.arange(16) >= 5)
    mask = torch.zeros(16, 16, dtype=dtype).masked_fill(~kept, torch.finfo(dtype).min if hidden == "lowest" else hidden)

    def work():
        return functional.scaled_dot_product_attention(query, key, value, mask)

    assert checked(work).faults == []
    assert checked(work, faulty("_scaled_dot_product_flash_attention_for_cpu", two_percent)).faults


def test_an_op_that_is_handed_a_nan_is_not_the_one_at_fault():
    def work():
        return (drawn(4, 4) @ drawn(4, 4)).relu().sum()

    found = checked(work, faulty("mm", lambda result: result * math.nan))
    assert [fault.op for fault in found.faults] == ["aten.mm"]


def test_what_cannot_be_compared_is_listed_with_its_reason():
    @torch.library.custom_op("tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    x = torch.ones(4, 4)
    found = checked(lambda: (twice(x), torch.rand(3), x.to_mkldnn().relu()))
    assert "not one of torch's own" in found.unchecked["tests.twice"]
    assert "random" in found.unchecked["aten.rand"]
    assert any("packed" in why for why in found.unchecked.values())


def test_dropout_is_held_to_its_own_mask():
    x = drawn(64, 64)
    assert checked(lambda: torch.native_dropout(x, 0.25, True)).compared["aten.native_dropout"] == 1
    assert checked(lambda: torch.native_dropout(x, 0.25, True), faulty("native_dropout", two_percent)).faults


def test_under_inference_mode_the_ops_inside_a_composite_one_are_checked_and_give_the_same_bits():
    layer, x, results = torch.nn.Linear(8, 8), torch.randn(2, 3, 8), []
    with torch.inference_mode():
        found = checked(lambda: results.append(layer(x)), torch.inference_mode())
        assert torch.equal(results[0], layer(x))
    assert list(found.compared) == ["aten.addmm"]


@pytest.mark.parametrize(
    ("op", "work"),
    [
        ("addmm", lambda x: torch.addmm(x[0, :40], x, x[:40].T)),
        ("bmm", lambda x: x.view(4, 16, 96) @ x.view(4, 96, 16)),
        ("mul", lambda x: x * x[0]),
        ("mul_", lambda x: x.clone().mul_(x[:, :1])),
        ("_softmax", lambda x: x.softmax(-1)),
        ("native_layer_norm", lambda x: functional.layer_norm(x, [96])),
    ],
)
def test_a_large_call_is_checked_in_pieces_that_cover_every_element(monkeypatch, op, work):
    monkeypatch.setattr(cutting, "PIECE", 1024)
    x = drawn(64, 96, dtype=torch.float32)

    def last_element(result):
        result[(-1,) * result.ndim] += 1
        return result

    assert checked(lambda: work(x)).faults == []
    (fault,) = checked(lambda: work(x), faulty(op, last_element)).faults
    assert "in the part from" in str(fault.measures[0])


def test_tf32_is_a_fault_unless_it_was_asked_for():
    x = drawn(64, 64, dtype=torch.float32)
    short = ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    product = short @ short
    assert checked(lambda: x @ x, faulty("mm", lambda _: product)).faults
    assert not checked(lambda: x @ x, faulty("mm", lambda _: product), arithmetic=Arithmetic(products=2**-10)).faults


def test_the_results_of_a_float64_model_are_left_as_they_are():
    x, results = drawn(4, 4, dtype=torch.float64), []
    assert not checked(lambda: results.append(x.exp().sum(0))).faults
    assert torch.equal(results[0], x.exp().sum(0))


def test_a_model_may_use_the_data_of_its_parameters_and_copy_its_modules():
    layer = torch.nn.Linear(4, 4)
    assert checked(lambda: copy.deepcopy(layer).weight.data.tanh(), faulty("tanh")).faults


def test_a_nan_that_reaches_no_result_excuses_nothing():
    def work():
        torch.addmm(torch.full((8, 8), math.nan), drawn(8, 8).float(), drawn(8, 8).float(), beta=0)

    assert not checked(work).faults
    assert checked(work, faulty("addmm", two_percent)).faults


def test_two_percent_in_the_gradient_of_ctc_is_caught():
    def work():
        scores = drawn(12, 3, 5, dtype=torch.float32).requires_grad_()
        functional.ctc_loss(scores.log_softmax(-1), torch.tensor([[1, 2, 3]] * 3), (12, 9, 7), (3, 2, 1)).backward()

    assert not checked(work).faults
    assert checked(work, faulty("_ctc_loss_backward", two_percent)).faults


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("size", [4, 16, 64])
def test_two_percent_in_the_gradient_of_resizing_is_caught(mode, size):
    def work():
        resized = functional.interpolate(drawn(2, 4, size, size).requires_grad_(), scale_factor=2, mode=mode)
        resized.backward(drawn(*resized.shape, seed=1))

    assert not checked(work).faults
    assert checked(work, faulty(f"upsample_{mode}2d_backward", two_percent)).faults


def test_float32_gradients_that_a_kernel_sums_in_half_precision_are_held_to_half_precision():
    def work():
        norm = torch.nn.LayerNorm(32)
        norm(drawn(16, 32).requires_grad_()).backward(drawn(16, 32, seed=1))

    assert not checked(work).faults
    assert checked(work, faulty("native_layer_norm_backward", two_percent)).faults


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_logsumexp_of_nearly_even_attention_is_no_false_alarm(dtype):
    small = drawn(1, 4, 16, 8, dtype=dtype) / 20
    checker = checked(lambda: functional.scaled_dot_product_attention(small, small.flip(2), small))
    assert (checker.faults, checker.compared["aten._scaled_dot_product_flash_attention_for_cpu"]) == ([], 1)


@pytest.mark.parametrize("factor", [1.001, 0.999, float("nan"), float("inf")])
def test_one_wrong_element_shows_in_a_large_result_that_is_otherwise_rounded_correctly(factor):
    def spoil(result):
        result.view(-1)[12345] *= factor
        return result

    model = {"import": "torch.nn:Softsign", "inputs": [{"shape": [256, 256]}]}
    with pytest.raises(Failure, match=r"aten\.add\.Tensor.*\n.* 1 of 65,536 elements"):
        run_check("forward", models={"m": model}, model="m", during=faulty("add", spoil))


def test_a_strided_copy_is_held_to_the_memory_that_it_reads():
    view = drawn(8, 8)[2:, 1::2]

    def work():
        return torch.as_strided_copy(view, [3, 2], [5, 1]), torch.as_strided_copy(view, [4], [2], 1)

    assert checked(work).compared["aten.as_strided_copy"] == 2
    assert checked(work).faults == []
    assert checked(work, faulty("as_strided_copy", two_percent)).faults


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_histogram_in_the_wrong_bins_fails_though_float64_is_right_and_no_value_is_lost(dtype):
    def shift(counts):
        if counts.dtype == dtype:
            counts.copy_(counts.roll(1))

    x = drawn(300, dtype=dtype)
    assert checked(lambda: x.histc(7, -1.3, 2.1)).faults == []
    with in_the_kernel("histc", shift):
        assert checked(lambda: x.histc(7, -1.3, 2.1)).faults
