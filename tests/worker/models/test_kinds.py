"""Mixtures of experts, quantised models, exported graphs and TorchScript: healthy ones pass, and 2% is caught."""

import pytest
import torch

from runner import Failure, Skip
from runner.core.contract import CannotCheck
from runner.core.trusted import is_trusted
from runner.testing import faulty, run_check
from runner.worker.pytorch.modes import Ops
from tests.worker.models import kinds, zoo

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning"),
]
ROWS, TOKENS = [{"shape": [16, 128]}], [{"shape": [3, 4], "int": [0, 50]}]


def off(op):
    return faulty(op, lambda result: result * 1.02)


def made(factory, inputs=ROWS, **args):
    return zoo.own(f"{kinds.__name__}:{factory}", args=args, inputs=inputs)


def named(spec):
    return {"models": {"m": spec}, "model": "m"}


@pytest.mark.parametrize(
    ("kind", "check", "dtype"),
    [("Mixtral", "forward", "bf16"), ("Mixtral", "backward", "fp32"), ("Qwen3Moe", "backward", "bf16")],
)
def test_a_mixture_of_experts_passes_and_its_grouped_product_is_checked(tmp_path, kind, check, dtype):
    model = named(kinds.experts(tmp_path, kind) | {"args": {"experts_implementation": "grouped_mm"}})
    values = run_check(check, dtype=dtype, **model)
    assert (values["warnings"], values["unchecked_ops"]) == ([], {})
    assert "logits" not in values["too_loose"]  # in bf16 some tokens go to other experts, which the reference follows
    with pytest.raises(Failure, match=r"aten\._grouped_mm"):
        run_check(check, dtype=dtype, during=off("_grouped_mm"), **model)


def test_routing_to_an_expert_that_is_no_near_tie_fails_without_the_ops_too(tmp_path):
    def worst_experts(op, args, kwargs):
        if op is torch.ops.aten.topk.default and not is_trusted():
            return op(*args, **kwargs)[0], op(-args[0], *args[1:], **kwargs)[1]
        return op(*args, **kwargs)

    with pytest.raises(Failure, match="logits"):
        run_check("forward", dtype="bf16", ops="none", during=Ops(worst_experts), **named(kinds.experts(tmp_path)))


@pytest.mark.parametrize(
    ("model", "op"),
    [
        (made("dynamic"), "linear_dynamic"),
        (made("dynamic", dtype="float16"), "linear_dynamic_fp16"),
        (made("dynamic", TOKENS, layer="LSTM"), "quantized_lstm"),
        (made("dynamic", TOKENS, layer="GRU"), "quantized_gru"),
        (made("dynamic", TOKENS, layer="LSTM", dtype="float16"), "quantized_lstm"),
        (made("dynamic", TOKENS, layer="GRUCell"), "quantized_gru_cell_dynamic"),
        (made("dynamic", TOKENS, layer="LSTMCell"), "quantized_lstm_cell_dynamic"),
        (made("dynamic", TOKENS, layer="GRU", per_channel=True), "embedding_byte"),
    ],
)
def test_dynamic_quantisation(model, op):
    for seed in range(2):
        values = run_check("forward", seed=seed, **model)
        assert (values["warnings"], values["unchecked_ops"]) == ([], {})
    with pytest.raises(Failure, match=rf"(?s)\.{op}[.(].*(1\.0[12]\d* times|are wrong)"):
        run_check("forward", during=off(op), **model)


@pytest.mark.parametrize("engine", [e for e in torch.backends.quantized.supported_engines if e != "none"])
def test_every_quantised_engine_passes(monkeypatch, engine):
    monkeypatch.setattr(torch.backends.quantized, "engine", engine)
    assert run_check("forward", seed=len(engine), **made("dynamic"))["unchecked_ops"] == {}


def test_what_quantisation_rules_out_is_said():
    with pytest.raises(Skip, match="only on the CPU, in fp32"):
        run_check("forward", dtype="bf16", **made("dynamic"))
    with pytest.raises(ValueError, match="frozen or quantised"):
        run_check("backward", **made("dynamic"))
    with pytest.raises(CannotCheck, match="quantize_per_tensor has no exact reference"):
        run_check("forward", **made("static"))


@pytest.mark.parametrize(("held", "dtype"), [("float32", "fp32"), ("bfloat16", "bf16"), ("bfloat16", "fp32")])
@pytest.mark.parametrize(
    ("config", "op", "limit"),
    [
        ("Int8WeightOnlyConfig", "mm", 1e-4),
        ("Float8WeightOnlyConfig", "mm", 1e-4),
        ("IntxWeightOnlyConfig", "addmm", 1e-4),
        ("Int8DynamicActivationInt8WeightConfig", "_int_mm", 0.081),
        ("Int8DynamicActivationIntxWeightConfig", "addmm", 0.081),
    ],
)
def test_torchao(config, op, limit, held, dtype):
    pytest.importorskip("torchao")
    model = made("torchao", config=config, dtype=held)
    assert run_check("place", **model)["parameters"] > 65536
    if (config, held, dtype) == ("Float8WeightOnlyConfig", "bfloat16", "fp32"):
        with pytest.raises(CannotCheck, match="cannot be cast to fp32"):
            run_check("forward", dtype=dtype, **model)
        return
    values = run_check("forward", dtype=dtype, **model)
    assert (values["warnings"], values["unchecked_ops"], values["too_loose"]) == ([], {}, [])
    assert dtype != "fp32" or values["limit"] <= limit
    with pytest.raises(Failure, match=rf"aten\.{op}"):
        run_check("forward", dtype=dtype, during=faulty(op, lambda result: (result * 1.02).to(result.dtype)), **model)


@pytest.mark.parametrize("how", kinds.SAVERS)
def test_a_graph_in_a_file(tmp_path, how):
    model = named(kinds.save(kinds.Vision(), how, torch.randn(8, 3, 16, 16), tmp_path / "model.pt2"))
    assert run_check("place", **model)["parameters"] > 900
    trains = [("backward", "fp32"), ("backward", "bf16"), ("autocast", "bf16")] * (how != "frozen")
    for check, dtype in [("forward", "fp32"), ("forward", "bf16"), *trains]:
        values = run_check(check, dtype=dtype, **model)
        assert (values["warnings"], values["too_loose"]) == ([], [])
    for ops in ("distinct", "none"):
        with pytest.raises(Failure):
            run_check(
                "forward",
                ops=ops,
                during=off("_convolution" if how in ("traced", "frozen") else "convolution"),
                **model,
            )


@pytest.mark.parametrize("how", kinds.SAVERS)
def test_a_graph_that_names_its_dtype_runs_in_that_alone(tmp_path, how):
    model = named(kinds.save(kinds.Casting(), how, torch.randn(5, 2, 16), tmp_path / "model.pt2"))
    assert run_check("forward" if how == "frozen" else "backward", **model)["error"] < 1e-5
    with pytest.raises(CannotCheck, match="runs only in fp32"):
        run_check("forward", dtype="bf16", **model)


@pytest.mark.parametrize("how", ["exported", "traced"])
def test_a_relu_that_rounding_flips_inside_a_graph_raises_no_alarm(tmp_path, how):
    def flipping(op, args, kwargs):
        result = op(*args, **kwargs)
        if op is torch.ops.aten.native_batch_norm.default and not is_trusted():
            values = result[0].view(-1)
            values[values.abs().topk(3, largest=False).indices] *= -1
        return result

    vision = kinds.Vision()
    vision.conv.bias.data -= 1  # so that few elements beat their neighbours in the pool
    model = named(kinds.save(vision, how, torch.randn(64, 3, 16, 16), tmp_path / "model.pt2"))
    assert run_check("backward", ops="none", during=Ops(flipping), **model)["limit"] == 1e-4


def test_an_exported_weight_stays_tied(tmp_path):
    model = named(kinds.save(zoo.Tied(), "exported", torch.randint(10, (2, 5)), tmp_path / "model.pt2"))
    assert run_check("backward", **model)["warnings"] == []


def test_the_branch_of_an_exported_graph_is_checked_and_one_in_python_gets_a_sentence(tmp_path):
    model = named(kinds.save(kinds.Branching(8, 8), "exported", torch.randn(4, 8), tmp_path / "model.pt2"))
    assert run_check("backward", **model)["warnings"] == []
    with pytest.raises(Failure, match="wrong on its own inputs"), off("sin"), off("cos"):
        run_check("forward", **model)
    with pytest.raises(CannotCheck, match="inside its `cond`"):
        run_check("forward", **made("Branching", in_features=128, out_features=8))


def test_a_scripted_quantised_model(tmp_path):
    model = named(kinds.save(kinds.dynamic(), "frozen", torch.randn(16, 128), tmp_path / "model.pt"))
    assert run_check("forward", **model)["unchecked_ops"] == {}
    with pytest.raises(Failure, match="linear_dynamic"):
        run_check("forward", during=off("linear_dynamic"), **model)


def test_a_file_that_is_no_graph_and_inputs_that_do_not_fit_get_a_sentence(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt")
    with pytest.raises(CannotCheck, match="a state dict goes under `weights`"):
        run_check("forward", **named({"exported": str(tmp_path / "weights.pt")}))
    spec = kinds.save(kinds.Vision(), "exported", torch.randn(2, 3, 16, 16), tmp_path / "model.pt2")
    with pytest.raises(CannotCheck, match="not of the shapes for which this model was exported"):
        run_check("forward", **named(spec | {"inputs": [{"shape": [3, 3, 16, 16]}]}))
    spec = kinds.save(kinds.Vision(), "scripted", torch.randn(1, 3, 16, 16), tmp_path / "model.pt")
    assert run_check("forward", **named(spec | {"inputs": {"images": spec["inputs"][0], "gain": 3.0}}))["ops"]
    with pytest.raises(CannotCheck, match=r"takes \(images, gain\)"):
        run_check("forward", **named(spec | {"inputs": {"pixels": spec["inputs"][0]}}))


def test_a_custom_op_without_float64_needs_a_reference():
    model = made("Narrow", [{"shape": [8, 16]}], how="custom")
    with pytest.raises(Skip, match="the custom op kinds::cube"):
        run_check("backward", **model)
    model["references"] = {"kinds::cube": lambda x: x**3}
    assert not run_check("backward", **model)["unchecked_ops"]
    with pytest.raises(Failure, match="relative error"):
        run_check("forward", during=off("cube"), **model)


def test_a_model_that_refuses_float64_gets_one_sentence(project):
    model = "{import: 'tests.worker.models.kinds:Narrow', args: [asserts], inputs: {shape: [8, 16]}}"
    (case,) = project.run(f"models: {{m: {model}}}\nchecks: [{{check: forward, model: m}}]").cases.values()
    assert (case["outcome"], case.get("details", "")) == ("error", "")
    assert "the CPU reference of model 'm' raised AssertionError: float32 only, at kinds.py:" in case["message"]
