"""Large weights are held once: lent to the target's copy, and widened for the reference only as it reads them."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner import Failure
from runner.testing import faulty, run_check
from runner.worker.backends.cpu import Cpu
from runner.worker.models import lending, loading
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.compare import approximate, sizes
from runner.worker.verify.float64 import lazy
from runner.worker.verify.float64.cache import cache_of
from runner.worker.verify.float64.passes import PassOptions
from runner.worker.verify.float64.reference import float64_reference, in_float64
from tests.worker.models import zoo


class Language(nn.Module):
    """Few tokens for the size of its weights, so that their gradients are deferred."""

    def __init__(self, writes=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(300, 64, padding_idx=1), nn.Linear(64, 300, bias=False)
        self.up, self.down = nn.Linear(64, 200), nn.Parameter(torch.randn(200, 64) / 14)
        self.head.weight, self.writes = self.embedding.weight, writes

    def forward(self, tokens):
        if self.writes:
            self.up.weight.data.mul_(2)
        return self.head(self.up(self.embedding(tokens)).tanh() @ self.down)


class Looped(Language):
    def forward(self, tokens):
        x = self.embedding(tokens)
        for _ in range(3):
            x = checkpoint(lambda x: self.up(x).tanh() @ self.down, x, use_reentrant=True)
        return checkpoint(self.head, x, use_reentrant=True)


class Conditioned(nn.Module):
    """What is added to every key has a gradient of zero, whose factors cancel."""

    def __init__(self):
        super().__init__()
        self.keys, self.condition = nn.Linear(64, 64), nn.Linear(200, 64, bias=False)

    def forward(self, x, condition):
        keys = self.keys(x) + self.condition(condition.expand(-1, x.shape[1], -1).contiguous())
        return nn.functional.scaled_dot_product_attention(x, keys, x)


class Ragged(nn.Linear):
    def forward(self, x):
        return super().forward(x) * torch.cat(torch.nested.nested_tensor([x[:1], x[1:]]).ge(0).unbind())


def narrow(**arguments):
    return Language(**arguments).bfloat16()


def language(**args):
    return zoo.own(f"{__name__}:narrow", args=args, inputs=[{"values": [[1, 7, 299], [7, 150, 0]]}])


def loaded():
    return list(loading._kept.values())[-1]


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    for module, name, value in [(lending, "LARGE", 64), (lending, "LARGE_MODEL", 1), (lazy, "PIECE", 64)]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(sizes, "ROWS", 1000)
    loading._kept.clear()
    yield
    loading._kept.clear()


def test_the_lazy_reference_is_the_plain_one(monkeypatch):
    run_check("place", **language())
    options = PassOptions(PRECISIONS["fp32"], gradients=True)
    found = float64_reference(loaded(), options)
    monkeypatch.setattr(lending, "LARGE", 10**9)
    expected = float64_reference(replace(loaded()), options)
    deferred = {name for name, gradient in found.gradients.items() if isinstance(gradient, lazy.Deferred)}
    assert deferred == {"embedding.weight", "up.weight", "down"}
    assert approximate.compare(found.outputs, expected.outputs, 1e-13).ok
    assert approximate.compare(found.gradients, expected.gradients, 1e-7).ok


def test_a_backward_pass_ends_at_the_last_gradient_that_is_wanted():
    run_check("place", **language())
    options, found = PassOptions(PRECISIONS["fp32"], gradients=True), {}
    expected = float64_reference(loaded(), options)
    result = in_float64(loaded(), options, receive=found.__setitem__, until=["down"])
    assert list(found) == ["down"]
    assert approximate.measure("", found["down"], expected.gradients["down"], 1e-7).ok
    assert approximate.compare(result.outputs, expected.outputs, 0).ok


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("large", [64, 10**9])
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_a_weight_that_reentrant_checkpoints_share_gets_all_its_gradient(monkeypatch, dtype, large):
    monkeypatch.setattr(lending, "LARGE", large)
    model = zoo.own(f"{__name__}:Looped", inputs=[{"values": [[1, 7, 299], [7, 150, 0]]}])
    assert run_check("backward", dtype=dtype, **model)["gradients"] == 4
    assert not cache_of(loaded()).needs_full_copy
    with pytest.raises(Failure, match="gradient of"):
        run_check("backward", dtype=dtype, ops="none", during=faulty("tanh_backward", lambda g: g * 2), **model)


def test_a_deferred_gradient_that_cancels_is_held_against_the_others():
    model = zoo.own(f"{__name__}:Conditioned", inputs=[{"shape": [2, 8, 64]}, {"shape": [2, 1, 200]}])
    assert run_check("backward", tolerance=1e-4, **model)["too_loose"] == []


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_large_model_may_compare_a_nested_tensor():
    model = zoo.own(f"{__name__}:Ragged", args=[64, 64], inputs=[{"shape": [4, 64]}])
    assert run_check("forward", **model)["error"] < 1e-6


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_a_wrong_element_of_a_large_gradient_is_found_where_it_is(dtype):
    def spoil(gradient):
        gradient[250, 3] += gradient.abs().max()
        return gradient

    assert run_check("backward", dtype=dtype, **language())["warnings"] == []
    with pytest.raises(Failure, match=r"gradient of embedding\.weight: .* worst at \[250, 3\]"):
        run_check("backward", dtype=dtype, ops="none", during=faulty("embedding_dense_backward", spoil), **language())


@pytest.mark.parametrize("model", [zoo.LSTM, zoo.CONV, zoo.ENCODER, zoo.custom("twice"), zoo.custom("routed")])
def test_other_layers_run_on_lazy_weights(model):
    assert run_check("autocast", **model)["warnings"] == []
    assert not cache_of(loaded()).needs_full_copy


def test_a_checkpoint_is_held_in_its_own_dtype_and_plugins_get_float32():
    run_check("forward", dtype="bf16", **language())
    model, cpu = loaded(), Cpu()
    assert model.borrowed(cpu, torch.bfloat16).up.weight.data_ptr() == model.held.up.weight.data_ptr()
    assert (model.held.up.weight.dtype, "module" in vars(model)) == (torch.bfloat16, False)
    for module in (model.module, model.on(cpu)):
        assert module.up.weight.dtype is torch.float32 and module.head.weight is module.embedding.weight
        assert torch.equal(module.up.weight, model.held.up.weight.float())


def test_a_model_that_writes_to_its_weights_leaves_the_held_ones_as_they_were():
    run_check("place", **language(writes=True))
    before = loaded().held.up.weight.clone()
    assert run_check("backward", dtype="bf16", **language(writes=True))["same_bits"]
    assert torch.equal(loaded().held.up.weight, before)
