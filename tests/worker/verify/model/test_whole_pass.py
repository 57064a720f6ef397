"""The comparison of a whole pass: outliers blind it to nothing, and a pass that proves too little says so."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from runner import Failure, Skip
from runner.testing import faulty, run_check
from runner.worker.pytorch.modes import Ops
from runner.worker.verify.compare.approximate import compare
from tests.worker.models import zoo

COLUMNS = torch.arange(32)
OUTLIERS = {
    "mask": lambda y: y.masked_fill(COLUMNS == 0, -1e9),
    "most masked": lambda y: y.masked_fill(COLUMNS > 1, torch.finfo(y.dtype).min),
    "two masks": lambda y: y.masked_fill(COLUMNS < 26, -2e8).masked_fill(COLUMNS < 13, -1e9),
    "mild mask": lambda y: y.masked_fill(COLUMNS < 4, -300),
    "huge channel": lambda y: y + 5000 * (COLUMNS == 3),
    "few left": lambda y: y[:1, :16].masked_fill(COLUMNS[:16] < 8, -100),
    "tiny values": lambda y: (y / 1e6).masked_fill(COLUMNS == 0, -1e9),
}
SHAPED = {
    "tail": lambda y: 100 * functional.gelu(3 * y - 5),
    "dead channels": lambda y: 100 * functional.gelu(y / 4 - 4.5 * (COLUMNS > 3)),
    "probabilities": lambda y: (y * 20).softmax(-1),
    "cancelled": lambda y: torch.cat([y * 50, (y * 50 + 7) - 7 - y * 50, (y * 50 + 3) - 3 - y * 50]),
}
ENDINGS = OUTLIERS | SHAPED | {"lost digits": lambda y: -(torch.special.ndtr(-5 - 2 * y.sigmoid()) + 1e-30).log()}


class Net(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.linear, self.ending = nn.Linear(8, 32), ending

    def forward(self, x):
        return ENDINGS[self.ending](self.linear(x).tanh())


def net(ending):
    return zoo.own(f"{__name__}:Net", args=[ending], inputs=[{"shape": [16, 8]}])


@pytest.mark.parametrize("outliers", OUTLIERS)
@pytest.mark.parametrize(
    ("check", "options"),
    [("forward", {"ops": "none"}), ("forward", {"ops": "none", "tolerance": 1e-3}), ("graph-replay", {})],
)
def test_outliers_in_an_output_excuse_no_other_element(check, options, outliers):
    assert run_check(check, **options, **net(outliers))["warnings"] == []
    with pytest.raises(Failure, match="output: relative error"):
        run_check(check, during=faulty("tanh"), **options, **net(outliers))


@pytest.mark.parametrize("ending", [*OUTLIERS, *SHAPED])
@pytest.mark.parametrize(("check", "dtype"), [("backward", "fp32"), ("backward", "bf16"), ("autocast", "bf16")])
def test_small_elements_beside_large_ones_raise_no_alarm(check, dtype, ending):
    if (ending, dtype) != ("cancelled", "bf16"):
        for seed in range(3):
            assert run_check(check, dtype=dtype, seed=seed, **net(ending))["warnings"] == []


def test_compare_itself_is_not_blinded_by_a_mask():
    right = torch.randn(64, dtype=torch.float64).index_fill(0, torch.tensor([0]), -1e9)
    assert compare({"x": right.float()}, {"x": right}, 1e-5).ok
    assert not compare({"x": right.where(right < -10, right * 1.01)}, {"x": right}, 1e-5).ok


class HugeGradient(nn.Module):
    def __init__(self):
        super().__init__()
        self.huge, self.ordinary = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.huge(x) * 1e12, self.ordinary(x).tanh()


def test_one_huge_gradient_excuses_no_other():
    model = zoo.own(f"{__name__}:HugeGradient", inputs=[{"shape": [16, 8]}])
    run_check("backward", ops="none", **model)
    with pytest.raises(Failure, match=r"gradient of ordinary\."):
        run_check("backward", ops="none", during=faulty("tanh_backward"), **model)


@pytest.mark.parametrize("check", ["forward", "backward", "graph-replay"])
def test_an_output_that_loses_its_digits_in_float32_is_inconclusive_and_the_place_is_named(check):
    with pytest.raises(Skip, match=r"inconclusive: output is [1-9].* off, .* in special_ndtr .*test_whole_pass\.py:"):
        run_check(check, **net("lost digits"))


class Copies(nn.Module):
    def forward(self, x):
        return torch.cat([x.T.contiguous().T, x.clone().double()])


class Unseen(nn.Module):
    """Like a Triton kernel, it computes without torch's dispatcher."""

    def forward(self, x):
        result = torch.empty_like(x)
        result.numpy()[:] = x.detach().numpy() * 3
        return result


@pytest.mark.parametrize("model", ["torch.nn:Identity", "torch.nn:Flatten", "torch.nn:Dropout", f"{__name__}:Copies"])
@pytest.mark.parametrize(("check", "options"), [("forward", {}), ("forward", {"ops": "none"}), ("graph-replay", {})])
def test_a_model_that_only_copies_is_inconclusive(model, check, options):
    with pytest.raises(Skip, match="inconclusive: model 'm' computes nothing on cpu"):
        run_check(check, **options, **zoo.own(model, inputs=[{"shape": [4, 8]}]))


def test_a_model_that_computes_out_of_sight_is_not_its_own_reference():
    with pytest.raises(Skip, match=r"would run code that \S+:(Unseen\.)?forward calls without torch's dispatcher"):
        run_check("forward", **zoo.own(f"{__name__}:Unseen", inputs=[{"shape": [4, 8]}]))


def test_a_model_that_computes_little_still_passes():
    assert run_check("forward", **zoo.own("torch.nn:ReLU", inputs=[{"shape": [4, 8]}]))["error"] < 1e-6


@pytest.mark.parametrize(
    "words",
    [
        "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED",
        "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        "the vendor's kernel has failed",
    ],
)
@pytest.mark.parametrize(("check", "with_grad"), [("forward", True), ("backward", False)])
def test_an_error_of_a_kernel_in_the_other_grad_mode_is_no_pass(check, with_grad, words):
    class Broken(Ops):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.sin.default and args[0].dtype == torch.float32:
                raise RuntimeError(words)
            return op(*args, **(kwargs or {}))

    model = zoo.own(f"{__name__}:SineInOneMode", args=[with_grad], inputs=[{"shape": [4, 8]}])
    with pytest.raises(RuntimeError, match=f"raises (with grad enabled|under no_grad): {words}"):
        run_check(check, during=Broken(), **model)


class SineInOneMode(nn.Linear):
    def __init__(self, with_grad):
        super().__init__(8, 8)
        self.with_grad = with_grad

    def forward(self, x):
        if torch.is_grad_enabled() == self.with_grad:
            x.sin()
        return super().forward(x)


class ForInference(nn.Linear):
    def forward(self, x):
        return torch.tanh(super().forward(x), out=torch.empty(4, 8))


def test_a_model_that_is_not_made_for_the_other_grad_mode_passes_and_says_so():
    values = run_check("forward", **zoo.own(f"{__name__}:ForInference", args=[8, 8], inputs=[{"shape": [4, 8]}]))
    assert "automatic differentiation" in values["unchecked_ops"]["the model with grad enabled"]


class SharpAttention(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).view(4, 12, 2, 16).transpose(1, 2)
        values = hidden * (1 + 1000 * (COLUMNS[:16] == 3))
        return functional.scaled_dot_product_attention(hidden * 16, hidden.flip(2) * 16, values, is_causal=True)


class Variance(nn.Linear):
    """The gradient of its bias is a sum that cancels."""

    def forward(self, x):
        return (super().forward(x) * (1 + 30 * (COLUMNS == 3))).var(1)


@pytest.mark.parametrize("model", ["SharpAttention", "Variance"])
def test_terms_that_cancel_beside_a_huge_channel_raise_no_alarm(model):
    for seed in range(12):
        spec = zoo.own(f"{__name__}:{model}", args=[16, 32], inputs=[{"shape": [4, 12, 16]}])
        assert run_check("backward", seed=seed, **spec)["gradients"] == 2


def covariance(y):
    y = y[:, :6] * torch.tensor([1000.0, 1, 1, 1, 1, 1])
    return y.T @ y


INNER_ERRORS = {
    "losses": lambda y: functional.binary_cross_entropy_with_logits(y * 12, (y > 0).to(y.dtype), reduction="none"),
    "fft": lambda y: torch.fft.irfft(torch.fft.rfft((y * 4).exp(), 64)),
    "offset fft": lambda y: torch.fft.rfft(y + 1000).abs(),
    "eigenvalues": lambda y: torch.linalg.eigvalsh(covariance(y)),
    "eigenvectors": lambda y: torch.linalg.eigh(y[:, :6].T @ y[:, :6]).eigenvectors,
    "singular vectors": lambda y: tuple(torch.linalg.svd(y[:, :6], full_matrices=False)),
    "exponential": lambda y: torch.linalg.matrix_exp(y[:4, :4]) * 1e4,
}
ENDINGS |= INNER_ERRORS


@pytest.mark.parametrize("ending", INNER_ERRORS)
def test_ops_whose_error_or_signs_arise_inside_them_raise_no_alarm(ending):
    for seed in range(6):
        for dtype in ("fp32", "bf16") if ending == "losses" else ("fp32",):
            assert run_check("backward", dtype=dtype, seed=seed, **net(ending))["warnings"] == []


def test_the_reference_takes_the_signs_of_eigenvectors_from_the_target_and_nothing_else():
    def changing(change):
        def run(op, args, kwargs):
            result = op(*args, **kwargs)
            wrong = op is torch.ops.aten._linalg_eigh.default and args[0].dtype == torch.float32
            return (result[0], change(result[1])) if wrong else result

        return Ops(run)

    run_check("forward", during=changing(torch.neg), **net("eigenvectors"))
    with pytest.raises(Failure, match="output: relative error"):
        run_check("forward", ops="none", during=changing(lambda vectors: vectors * -1.02), **net("eigenvectors"))


class TritonOnTheTarget(nn.Linear):
    def forward(self, x):
        if not torch.is_grad_enabled() and x.dtype == torch.float32:
            raise RuntimeError("the launch has failed")
        return super().forward(x)


def test_an_error_outside_the_dispatcher_that_only_the_target_has_under_no_grad_is_no_pass():
    with pytest.raises(RuntimeError, match="raises under no_grad: the launch has failed"):
        run_check("backward", **zoo.own(f"{__name__}:TritonOnTheTarget", args=[8, 8], inputs=[{"shape": [4, 8]}]))
