"""The op checker, on results whose elements are huge, tiny or both."""

import pytest
import torch

from runner.testing import faulty, run_check
from runner.worker.verify.op.pieces import cutting
from tests.worker.models import zoo
from tests.worker.verify.checker.test_ops import DTYPES, checked, drawn

WORK = {
    "add": lambda x, huge: x + huge,
    "mul": lambda x, huge: (x + huge) * 0.75,
    "baddbmm": lambda x, huge: torch.baddbmm(huge, x, x.mT / 8),
    "mean": lambda x, huge: (x.abs() / 2 + huge / 4).mean(0),
}


def huge_values(kind, dtype):
    if kind == "channel":
        return torch.zeros(64, 64, dtype=dtype).index_fill(1, torch.tensor([7]), 3000)
    mask = torch.full((64, 64), torch.finfo(dtype).min if kind == "least" else -1e4, dtype=dtype).triu(1)
    return mask + (kind == "both") * huge_values("channel", dtype) / 8


def ordinary_ones(factor):
    return lambda result: torch.where(result.abs() < 50, result * factor, result)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["least", "mask", "channel", "both"])
@pytest.mark.parametrize("op", WORK)
def test_a_mask_or_a_huge_channel_excuses_no_other_element(op, kind, dtype):
    x, huge = drawn(2, 64, 64, dtype=dtype), huge_values(kind, dtype)
    healthy = checked(lambda: WORK[op](x, huge))
    assert (healthy.faults, healthy.unchecked) == ([], {})
    [fault] = checked(lambda: WORK[op](x, huge), faulty(op, ordinary_ones(1.02))).faults
    assert fault.op == f"aten.{op}"


@pytest.mark.parametrize("size", [1e-6, 1])
@pytest.mark.parametrize("channel", [200, 1000])
def test_a_wrong_tile_of_a_weight_gradient_is_caught_beside_a_huge_channel(channel, size):
    def spoil(gradient):
        gradient[-32:, -32:] = 0
        return gradient

    gradient, x = drawn(32, 256) * size, drawn(32, 256, seed=1) / 2
    x[:, 3] = channel
    assert checked(lambda: gradient.T @ x).faults == []
    assert len(checked(lambda: gradient.T @ x, faulty("mm", spoil)).faults) == 1


def test_the_few_tokens_that_a_mask_allows_are_checked():
    logits, mask = drawn(4, 32000), torch.full((32000,), -1e9, dtype=torch.bfloat16)
    mask[15000:15002] = 0
    assert checked(lambda: logits + mask).faults == []
    assert len(checked(lambda: logits + mask, faulty("add", ordinary_ones(1.1))).faults) == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("margin", [4, 8, 12, 20])
def test_a_confident_classifier_raises_no_alarm(margin, dtype):
    logits = drawn(64, 3, dtype=dtype) + torch.tensor([margin, 0, 0], dtype=dtype)
    checker = checked(lambda: logits.log_softmax(1).logsumexp(1))
    assert (checker.faults, checker.compared["aten._log_softmax"]) == ([], 1)
    assert len(checked(lambda: logits.log_softmax(1), faulty("_log_softmax", lambda result: result * 1.02)).faults) == 1


def test_a_sum_that_is_small_by_chance_makes_no_outliers_of_the_others():
    assert run_check("backward", model="mlp", dtype="fp16", seed=402)["warnings"] == []


class SmallLoss(torch.nn.Module):
    def forward(self, logits):
        logits = logits / 4 + logits.new_tensor([6, 0, 0])
        return torch.nn.functional.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_small_cross_entropy_raises_no_alarm_in_the_whole_pass(dtype):
    model = zoo.own(f"{__name__}:SmallLoss", inputs=[{"shape": [64, 3]}])
    assert run_check("forward", dtype=dtype, **model)["warnings"] == []


def test_a_wrong_element_beside_a_mask_is_found_where_it_is():
    def spoil(result):
        result[1, 40, 3] = 0
        return result

    scores = drawn(2, 64, 64) + huge_values("least", torch.bfloat16)
    [fault] = checked(lambda: scores.log_softmax(-1), faulty("_log_softmax", spoil)).faults
    assert "apart from its largest values, 1 of 8,192 elements are wrong, worst at [1, 40, 3]" in fault.lines()[1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_huge_terms_that_cancel_raise_no_alarm(dtype):
    x = drawn(64, 64, dtype=dtype)
    x[:, 1], x[:, 2] = 3000, -3000
    weights = drawn(64, 64, dtype=dtype, seed=1)
    weights[2, 8:] = weights[1, 8:]
    checker = checked(lambda: x @ weights)
    assert (checker.faults, checker.compared["aten.mm"]) == ([], 1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_element_that_rightly_overflows_excuses_no_other(dtype):
    def spoil(result):
        result[0] = 77
        return result

    x = drawn(500, dtype=dtype)
    x[5] = torch.finfo(dtype).max
    assert checked(lambda: x * 2).faults == []
    assert len(checked(lambda: x * 2, faulty("mul", spoil)).faults) == 1


@pytest.mark.parametrize(
    ("op", "work", "tiny", "dtype"),
    [("erf", torch.erf, 1e-6, torch.bfloat16), ("linalg_vector_norm", lambda x: x.norm(dim=1), 1e-22, torch.float32)],
)
def test_a_result_under_a_kernels_absolute_error_is_neither_an_alarm_nor_proof(op, work, tiny, dtype):
    x = drawn(16, 64, dtype=dtype)
    small = x * tiny
    checker = checked(lambda: work(small))
    assert (checker.faults, list(checker.unchecked)) == ([], [f"aten.{op}"])
    assert len(checked(lambda: work(x / 100), faulty(op)).faults) == 1


def test_a_large_call_on_lists_is_cut_with_its_tensor_of_scalars(monkeypatch):
    monkeypatch.setattr(cutting, "PIECE", 1000)
    lists = [[drawn(3000, seed=seed), drawn(5, seed=seed)] for seed in range(3)]
    checker = checked(lambda: torch._foreach_addcmul_(*lists, torch.tensor([0.25, 0.5])))
    assert (checker.faults, checker.unchecked, checker.compared["aten._foreach_addcmul_"]) == ([], {}, 1)
