"""What the model checks conclude from ops, whole passes, grad modes and finite differences together."""

import math
from unittest import mock

import pytest
import torch

from runner import Failure, Skip
from runner.core.process.faults import EXERCISED_OPS
from runner.core.trusted import is_trusted
from runner.testing import faulty, run_check
from runner.worker.backends.cpu import Cpu
from runner.worker.faults.one_op import spoiling
from runner.worker.pytorch.modes import Ops
from tests.worker.models import zoo
from tests.worker.verify.witnessed import habit, padded

CPU = Cpu()


@pytest.mark.parametrize(("check", "model"), [("autocast", "transformer"), ("backward", "convnet")])
def test_two_percent_in_any_one_op_of_a_bf16_model_is_caught_and_named(check, model):
    found = {}
    values = run_check(check, model=model, dtype="bf16", during=spoiling(None, lambda: CPU, found.update))
    assert values["same_bits"] and values["ops"] >= len(found[EXERCISED_OPS]) >= 10
    for op in found[EXERCISED_OPS]:
        with pytest.raises(Failure, match=rf"its own inputs:\n{op}[.(]"):
            run_check(check, model=model, dtype="bf16", during=spoiling(op, lambda: CPU, found.update))


def test_an_op_that_makes_only_zeros_and_infinities_is_not_offered_for_spoiling():
    found = {}
    with spoiling(None, lambda: CPU, found.update):
        torch.where(torch.tensor([True, False]), 0.0, -torch.inf).exp()
    assert found[EXERCISED_OPS] == ["aten.exp"]


def test_with_no_ops_the_limit_is_the_same_for_a_healthy_and_a_wrong_target():
    def limit(factor):
        during = faulty("gelu", lambda result: result * factor)
        return run_check("forward", model="feed-forward", dtype="bf16", ops="none", during=during)["limit"]

    assert limit(1) == limit(1.05) < 0.1


def test_an_output_that_rounding_swamps_is_proved_by_its_ops_or_is_inconclusive():
    values = run_check("autocast", **zoo.custom("swamped"))
    assert "output" in values["too_loose"] and 0.1 < values["error"] <= values["limit"]  # the output's own
    with pytest.raises(Skip, match=r"inconclusive: output is .* no op was checked") as skip:
        run_check("autocast", ops="none", **zoo.custom("swamped"))
    assert skip.value.applicable


def test_a_suites_wide_tolerance_passes_no_wrong_result():
    half = {"model": "mlp", "tolerance": 0.9}
    with pytest.raises(Failure, match=r"aten\.gelu"):
        run_check("forward", during=faulty("gelu", lambda result: result * 1.2), **half)
    with pytest.raises(Skip, match="inconclusive"):
        run_check("forward", ops="none", during=faulty("gelu", lambda result: result * 1.2), **half)


def test_an_op_within_the_suites_own_tolerance_is_a_warning():
    (warning,) = run_check("forward", model="mlp", tolerance=0.05, during=faulty("gelu"))["warnings"]
    assert "within `tolerance`" in warning and "aten.gelu" in warning


@pytest.mark.parametrize("check", ["forward", "backward", "graph-replay"])
@pytest.mark.parametrize(
    "model", [habit("zeros"), habit("ramp"), habit("zeros", inputs=[{"shape": [2, 16], "fill": 1}])]
)
def test_constant_outputs_are_inconclusive(check, model):
    with pytest.raises(Skip, match=r"inconclusive: .* constant"):
        run_check(check, **model)


@pytest.mark.parametrize("how", ["right_function", "detached", "needs_grad", "rotated", "samples", "tied_labels"])
@pytest.mark.parametrize("check", ["backward", "autocast"])
def test_habits_that_could_mislead_a_witness_raise_no_alarm(check, how):
    values = run_check(check, **habit(how))
    assert values["finite_differences"] >= 1 and values["warnings"] == []


@pytest.mark.parametrize(("how", "name"), [("wrong_function", "Cube"), ("straight_through", "StraightThrough")])
def test_a_function_whose_backward_is_not_its_derivative_is_named_unless_it_is_a_surrogate(how, name):
    (warning,) = run_check("backward", **habit(how))["warnings"]
    assert f"surrogate: [{name}]" in warning
    assert run_check("backward", surrogate=[name], **habit(how))["warnings"] == []


def test_a_backward_formula_that_is_wrong_in_float64_too_fails():
    def run(op, args, kwargs):
        result = op(*args, **kwargs)
        return result * 1.01 if op is torch.ops.aten.cos.default else result

    with pytest.raises(Failure, match=r"(?s)finite differences.*\nsin: "):
        run_check("backward", ops="none", during=Ops(run), **habit("sine"))


@pytest.mark.parametrize("eps", [1e-12, 1e-14, 1e-16])
def test_a_function_that_bends_within_the_step_is_no_mismatch(eps):
    rows = [[0.0] * 8, [0.3, -1.0, 2.0, 0.7, 0.1, -0.4, 1.5, -2.2]]
    norm = {"import": "torch.nn:LayerNorm", "args": [8, eps], "inputs": [{"values": rows}]}
    stack = {"import": "torch.nn:Sequential", "inputs": norm.pop("inputs")}
    stack["args"] = [{"import": "torch.nn:Linear", "args": [8, 8, False]}, norm]
    assert run_check("backward", models={"stack": stack}, model="stack")["gradients"] == 3


@pytest.mark.parametrize("check", ["forward", "backward"])
def test_outputs_must_not_depend_on_the_grad_mode(check):
    with pytest.raises(Failure, match="depend on whether grad is enabled"):
        run_check(check, **habit("by_grad_mode"))


@pytest.mark.parametrize("check", ["forward", "backward"])
def test_only_the_padded_positions_themselves_may_differ_on_the_nested_path(check):
    assert run_check(check, **padded(pooled=False))["warnings"] == []
    with pytest.raises(Failure, match="TransformerEncoder drops the padded positions"):
        run_check(check, **padded(pooled=True))


def test_the_fused_path_is_the_one_that_is_checked():
    with pytest.raises(Failure, match=r"aten\._transformer_encoder_layer_fwd"):
        run_check("forward", during=faulty("_transformer_encoder_layer_fwd"), **zoo.ENCODER)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_indices_and_masks_pass_through_near_ties(dtype):
    for seed in range(5):
        assert run_check("forward", dtype=dtype, seed=seed, **habit("labels"))["too_loose"] == []


@pytest.mark.parametrize("ops", ["distinct", "none"])
def test_wrong_indices_fail(ops):
    with pytest.raises(Failure, match="elements differ"):
        run_check("forward", ops=ops, during=faulty("argmax", lambda result: result.roll(1)), **zoo.custom("integers"))


def test_a_tie_that_the_device_breaks_the_other_way_passes():
    def last(op, args, kwargs):
        if op is torch.ops.aten.argmax.default and not is_trusted():
            return args[0].shape[-1] - 1 - op(args[0].flip(-1), *args[1:])
        return op(*args, **kwargs)

    assert run_check("forward", during=Ops(last), **habit("tied_labels"))["unchecked_ops"] == {}


@pytest.mark.parametrize("check", ["forward", "train"])
def test_a_nan_in_a_running_variance_fails_without_the_ops_too(project, check):
    def run(op, args, kwargs):
        result = op(*args, **kwargs)
        if op is torch.ops.aten.native_batch_norm.default and not is_trusted():
            args[4][0] = math.nan
        return result

    more = {"steps": 2, "epochs": 1} if check == "train" else {}
    assert run_check(check, **habit("normed", mode="train"), **more)["warnings"] == []
    with pytest.raises(Failure, match=r"buffer norm\.running_var: 1 of 16 elements are NaN"):
        run_check(check, ops="none", during=Ops(run), **habit("normed", mode="train"), **more)


@pytest.mark.parametrize("ops", ["distinct", "none"])
def test_a_nan_that_does_not_repeat_is_not_taken_for_an_overflow_of_fp16(ops):
    calls = iter(range(1000))
    once = faulty("gelu_backward", lambda result: result * (math.nan if next(calls) == 0 else 1))
    with pytest.raises(Failure, match="does not repeat"):
        run_check("autocast", model="mlp", dtype="fp16", ops=ops, during=once)


def test_a_captured_step_with_a_gradient_one_percent_off_fails():
    with pytest.raises(Failure, match=r"(?s)not with float64.*gradient of"):
        run_check("graph-replay", model="feed-forward", capture="step", during=faulty("gelu_backward"))


def test_a_parameter_of_a_pretrained_model_that_rightly_gets_no_gradient_is_reported(project):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    Dinov2Model(config).save_pretrained(project.folder / "dino")
    model = {"huggingface": str(project.folder / "dino"), "inputs": {"pixel_values": {"shape": [1, 3, 28, 28]}}}
    assert run_check("backward", models={"m": model}, model="m")["no_gradient"] == ["embeddings.mask_token"]


def test_a_lazy_device_checks_ops_only_where_nothing_else_can_tell():
    with mock.patch.object(Cpu, "compiles_each_shape", True):
        assert run_check("autocast", model="mlp")["ops"] == 0
        assert run_check("autocast", **zoo.custom("swamped"))["ops"] > 0


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("how", ["winners", "masked_winners", "levels"])
def test_following_a_decision_hides_no_error_in_what_was_decided_on(how, dtype):
    case = {"dtype": dtype, "ops": "none", **habit(how)}
    assert not run_check("forward", **case)["too_loose"]
    with pytest.raises(Failure, match=r"^the input of \w+: relative error 1" if dtype == "bf16" else "^output"):
        run_check("forward", during=faulty("addmm", lambda result: result + 0.12 * result.flip(-1)), **case)


def test_a_mask_does_not_make_a_tie_of_the_other_scores():
    with pytest.raises(Failure, match="elements differ"):
        run_check("forward", ops="none", during=faulty("argmax", lambda at: at.roll(1)), **habit("masked_winners"))


@pytest.mark.parametrize("how", ["finds_its_mask", "recomputed", "signed", "distances"])
def test_a_healthy_habit_passes_and_a_wrong_product_in_it_does_not(how):
    assert not run_check("backward", **habit(how))["too_loose"]
    with pytest.raises(Failure, match="relative error"):
        run_check("backward", ops="none", during=faulty("addmm", lambda result: result * 1.05), **habit(how))


def test_an_exponent_with_a_kernel_of_its_own_is_a_distinct_call():
    def wrong_root(op, args, kwargs):
        spoiled = op is torch.ops.aten.pow.Tensor_Scalar and args[1] == 0.5 and not is_trusted()
        return op(*args, **kwargs) * 1.02 if spoiled else op(*args, **kwargs)

    with pytest.raises(Failure, match=r"aten\.pow.*0\.5"):
        run_check("forward", dtype="bf16", during=Ops(wrong_root), **habit("powers"))
