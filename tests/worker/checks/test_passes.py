"""place, forward, backward and autocast: healthy models pass, and each kind of fault fails."""

from unittest import mock

import pytest
import torch

from runner import Failure, Skip
from runner.testing import faulty, run_check
from runner.worker.backends.cpu import Cpu
from tests.worker.models import zoo

BUILTINS = ["transformer", "mlp", "feed-forward", "convnet"]
PASSES = ["forward", "backward", "autocast"]


def test_the_mlp_is_as_documented():
    assert run_check("place", model="mlp")["parameters"] == 1236
    values = run_check("forward", model="mlp")
    assert (values["shapes"], values["dtypes"]) == ([[32, 2, 12], [12]], ["fp32", "fp32"])
    assert 0 < values["error"] < values["limit"] == 1e-5
    assert run_check("backward", model="mlp")["gradients"] == 6


@pytest.mark.parametrize("model", BUILTINS)
@pytest.mark.parametrize(
    ("check", "dtype"), [("forward", "fp16"), ("backward", "fp32"), ("autocast", "bf16"), ("autocast", "fp16")]
)
def test_built_in_models_pass_layer_by_layer(check, dtype, model):
    values = run_check(check, model=model, dtype=dtype, layers="all")
    assert 0 < values["error"] <= values["limit"]
    assert len(values["layers"]) >= 4


@pytest.mark.parametrize("check", PASSES)
@pytest.mark.parametrize(
    "model",
    [
        *map(zoo.custom, ["twice", "casts", "masked", "routed", "kinked", "cancels", "nested"]),
        zoo.TIED,
        zoo.LSTM,
        zoo.CONV,
        zoo.own("tests.worker.models.zoo:scripted", inputs={"shape": [8, 16]}),
        zoo.own(
            "tests.worker.models.zoo:Attends", mode="train", inputs={"x": {"shape": [8, 16]}, "mask": {"shape": [8, 8]}}
        ),
    ],
)
def test_the_habits_of_real_models_raise_no_alarm(check, model):
    values = run_check(check, **model)
    assert values["error"] <= values["limit"]


@pytest.mark.parametrize("check", ["backward", "autocast"])
def test_relu_flips_raise_no_alarm_and_need_no_wider_limit(check):
    limits = {run_check(check, seed=seed, **zoo.ENCODER)["limit"] for seed in range(40)}
    assert limits == {1e-4 if check == "backward" else 3e-2}


def test_a_model_that_changes_on_its_way_to_the_device_fails_place():
    def place(self, module):
        module.fc1.weight.data.view(torch.int32)[3, 3] ^= 1
        return module

    with mock.patch.object(Cpu, "place", place), pytest.raises(Failure, match=r"fc1\.weight came back .* changed"):
        run_check("place", model="mlp")


def test_a_parameter_on_another_device_fails_place():
    with mock.patch.object(Cpu, "place", lambda _, m: m.to("meta")), pytest.raises(Failure, match="is on meta"):
        run_check("place", model="mlp")


@pytest.mark.parametrize(
    ("op", "model", "layer"),
    [
        ("gelu", {}, r"encoder\.0\.act"),
        ("native_layer_norm", {}, r"encoder\.0\.attention\.norm"),
        ("_scaled_dot_product_flash_attention_for_cpu", {}, r"encoder\.0\.attention \(Attention"),
        ("convolution", zoo.CONV, r"m \(Conv2d"),
    ],
)
def test_an_op_off_by_one_percent_fails_forward_and_is_located(op, model, layer):
    with pytest.raises(Failure, match=f"(?s)relative error.*first diverges in {layer}"):
        run_check("forward", during=faulty(op), **model)


def test_one_bad_element_is_found():
    def spoil(result):
        result.view(-1)[77] += 0.01
        return result

    with pytest.raises(Failure, match=r"worst at \[0, 0, 7, 7\]"):
        run_check("forward", during=faulty("convolution", spoil), **zoo.CONV)


def test_tf32_passed_off_as_float32_fails_even_behind_a_residual():
    def tf32(result):
        return ((result.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)

    with pytest.raises(Failure):
        run_check("forward", model="feed-forward", during=faulty("addmm", tf32))


@pytest.mark.parametrize(("op", "model"), [("gelu_backward", {"model": "mlp"}), ("threshold_backward", zoo.ENCODER)])
def test_a_wrong_gradient_under_a_right_forward_fails_backward(op, model):
    run_check("forward", during=faulty(op), **model)
    with pytest.raises(Failure, match=r"gradient of \w+\.(weight|bias): relative error"):
        run_check("backward", during=faulty(op), **model)


def test_the_reference_does_not_follow_a_wrong_decision():
    def wrong_winners(result):
        return result.flip(-1)

    with pytest.raises(Failure):
        run_check("backward", during=faulty("_softmax", wrong_winners), **zoo.custom("routed"))


def test_nan_only_in_bf16_fails_autocast_alone():
    def fault():
        return faulty("addmm", lambda result: result * torch.nan, dtype=torch.bfloat16)

    run_check("backward", during=fault())
    with pytest.raises(Failure, match=r"(?s)NaN.*first diverges in encoder\.0\.attention\.query"):
        run_check("autocast", during=fault())


def test_layers_all_sees_one_percent_in_bf16():
    run_check("autocast", model="feed-forward", ops="none", during=faulty("gelu"))
    with pytest.raises(Failure, match="first diverges in act"):
        run_check("autocast", model="feed-forward", ops="none", layers="all", during=faulty("gelu"))


def test_an_autocast_that_does_nothing_fails():
    real = torch.autocast
    idle = mock.patch.object(torch, "autocast", lambda kind, dtype: real(kind, dtype, enabled=False))
    with pytest.raises(Failure, match="no op ran in bf16"):
        run_check("autocast", during=idle)


@pytest.mark.parametrize("how", ["overflows", "overflows_quietly"])
def test_an_overflow_of_fp16_is_blamed_on_the_model(how):
    run_check("autocast", dtype="bf16", **zoo.custom(how))
    with pytest.raises(Failure, match=r"the model overflows fp16 in \w"):
        run_check("autocast", dtype="fp16", **zoo.custom(how))


def test_the_value_that_overflows_fp16_is_the_models_own_largest():
    class Square(torch.nn.Module):
        def forward(self, x):
            return x * x

    with pytest.raises(Failure, match=r"it reaches 9e\+04"):
        run_check("forward", model=torch.nn.Sequential(Square()), inputs=[torch.linspace(1, 300, 64)], dtype="fp16")


def test_a_parameter_without_a_gradient_is_named_unless_it_is_unused():
    with pytest.raises(Failure, match=r"no gradient for b\.weight, b\.bias"):
        run_check("backward", **zoo.custom("half_used"))
    values = run_check("backward", unused=["b.*", "typo"], **zoo.custom("half_used"))
    assert values["gradients"] == 2
    assert values["warnings"] == ["`unused: typo` matches no parameter of m"]


@pytest.mark.parametrize("tolerance", [1e-9, {"rtol": 1e-9, "atol": 1e-12}])
def test_a_suites_own_tolerance_is_never_widened(tolerance):
    with pytest.raises(Failure, match="limit"):
        run_check("forward", tolerance=tolerance)


@pytest.mark.parametrize(("how", "words"), [("random", "is random"), ("nan", "NaN even in"), ("integers", "no float")])
def test_a_model_that_cannot_be_judged_is_an_error_and_never_a_pass(how, words):
    with pytest.raises(ValueError, match=words):
        run_check("backward" if how == "integers" else "forward", **zoo.custom(how))


def test_tf32_does_not_apply_to_a_cpu():
    with pytest.raises(Skip, match="no TF32"):
        run_check("forward", dtype="tf32")


def test_randomness_that_seldom_shows_never_widens_a_limit():
    endings = set()
    for seed in range(12):
        try:
            endings.add(run_check("forward", seed=seed, **zoo.custom("rarely_random"))["limit"])
        except ValueError as error:
            endings.add(str(error)[:19])
    assert endings == {1e-4, "model 'm' is random"}


def test_an_output_that_rounding_swamps_is_checked_op_by_op():
    assert run_check("autocast", **zoo.custom("swamped"))["ops"] > 2
    with pytest.raises(Failure, match="first diverges in a"):
        run_check("autocast", during=faulty("addmm", lambda result: result * 1.02), **zoo.custom("swamped"))


@pytest.mark.parametrize("tolerance", [1e4, {"rtol": 1e3, "atol": 1e5}])
def test_a_tolerance_that_verifies_nothing_is_a_warning(tolerance):
    (warning,) = run_check("forward", model="mlp", tolerance=tolerance)["warnings"]
    assert "so wide" in warning
