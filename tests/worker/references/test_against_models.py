import shutil
from collections import defaultdict

import pytest
import torch

from runner import SuiteError
from runner.core.contract import CannotCheck, Failure, Skip
from runner.testing import run_check
from runner.worker.models import loading
from tests.support import ROOT
from tests.worker.references import variants

MODULE = variants.__name__


@pytest.fixture(autouse=True)
def nothing_is_patched(monkeypatch):
    monkeypatch.setattr(variants.Norm, "forward", variants.Norm.forward)
    monkeypatch.setattr(loading, "_patches", defaultdict(loading._patches.default_factory))
    monkeypatch.setattr(loading, "_kept", {})


def against(check, model, args=None, reference="Plain", **entry):
    models = {
        "new": {"import": f"{MODULE}:{model}", "args": args or {}},
        "old": {"import": f"{MODULE}:{reference}", "inputs": [{"shape": [40, 16]}]},
    }
    return run_check(check, models=models, model="new", reference="old", **entry)


@pytest.mark.parametrize(("model", "dtype"), [("reseeded", "fp32"), ("reseeded", "bf16"), ("wrapped", "fp32")])
def test_weights_are_copied_where_the_names_match(model, dtype):
    values = against("backward", model, dtype=dtype)
    assert (values["copied_weights"], values["unpaired_weights"], values["gradients"]) == (6, [], 7)


def test_a_model_that_differs_fails_at_its_layer():
    with pytest.raises(Failure, match=r"(?s)first diverges in norm \(OtherNorm\).*'old', with the same weights"):
        against("forward", "reseeded", {"eps": 1e-3})


def test_joined_weights_are_recognised():
    assert against("forward", "Joined")["unpaired_weights"] == ["both", "bias"]
    with pytest.raises(Failure, match="differs from its reference"):
        against("forward", "Joined", {"swapped": True})
    with pytest.raises(Skip, match="no weight like both, bias, so that gradient was not compared"):
        against("backward", "Joined")


def test_other_weights_are_no_fault():
    with pytest.raises(Skip, match="but so may its weights: both, bias could not be copied"):
        against("forward", "Joined", {"same_weights": False})


def test_a_weight_that_was_changed_on_purpose_is_kept():
    assert against("forward", "folded", reference="with_batch_norm")["copied_weights"] == 0


def test_a_patch_does_not_reach_the_reference():
    assert against("backward", "patched", {"factor": 1.0})["error"] < 1e-5
    with pytest.raises(Failure, match="first diverges in norm"):
        against("forward", "patched", {"factor": 1.01})


def test_a_patch_that_came_before_both_models_is_no_pass(monkeypatch):
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: x @ self.weight.T)
    with pytest.raises(Skip, match=r"Linear\.forward comes from tests"):
        against("forward", "reseeded")


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model_needs_a_tolerance():
    with pytest.raises(Skip, match="say how much quantisation may cost"):
        against("forward", "quantised")
    assert 1e-3 < against("forward", "quantised", tolerance=0.05)["error"] < 0.05
    with pytest.raises(Failure):
        against("forward", "quantised", tolerance=0.001)


def test_a_function_can_be_a_model():
    assert against("forward", "engine")["error"] < 1e-5
    with pytest.raises(Failure, match="had no place to be copied to"):
        against("forward", "engine", {"factor": 1.001})
    with pytest.raises(Failure, match="differs from its reference"):
        against("forward", "unnormalised", reference="softmax")
    with pytest.raises(CannotCheck, match="select what they have in common"):
        against("forward", "two_outputs")


@pytest.mark.parametrize(("name", "words"), [("mlp", "cannot be its own"), ("mlpp", "unknown model 'mlpp'")])
def test_the_reference_must_be_another_model(name, words):
    with pytest.raises(SuiteError, match=words):
        run_check("forward", model="mlp", reference=name)


@pytest.mark.parametrize("factor", [1.0, 1.02])
def test_generation_is_held_against_the_unpatched_model(tmp_path, monkeypatch, factor):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    from tests.worker.models.architectures import saved

    monkeypatch.setattr(llama.LlamaMLP, "forward", llama.LlamaMLP.forward)
    old, inputs = saved("llama", tmp_path, initializer_range=0.2), {"input_ids": {"shape": [2, 9], "int": [3, 90]}}
    new = {"import": f"{MODULE}:patched_llama", "args": [str(tmp_path), factor], "inputs": inputs}
    entry = {"models": {"new": new, "old": old}, "model": "new", "reference": "old", "new_tokens": 3}
    if factor == 1:
        assert run_check("generate", **entry)["copied_weights"]
    else:
        with pytest.raises(Failure, match=r"(?s)first diverges at step 1.*'old', with the same weights"):
            run_check("generate", **entry)


def test_an_earlier_case_does_not_patch_the_reference(project):
    old = """
        import torch
        class Net(torch.nn.Linear):
            def act(self, x): return x.tanh()
            def forward(self, x): return self.act(super().forward(x))
    """
    project.write("old.py", old)
    project.write("new.py", "import old\nold.Net.act = lambda self, x: x.sigmoid()\nNet = old.Net")
    done = project.run("""
        targets: [cpu]
        references: {"unused::op": "old:torch.neg"}
        models:
          old: {import: "old:Net", args: [8, 8], inputs: [{shape: [4, 8]}]}
          new: {import: "new:Net", args: [8, 8], inputs: [{shape: [4, 8]}]}
        checks: [{check: forward, model: new}, {check: forward, model: new, reference: old}]
    """)
    assert done.outcomes == {"forward[cpu,new,fp32]": "passed", "forward[cpu,new,old,fp32]": "failed"}
    assert done.stdout.count("`references` has unused::op, but no model called it") == 1


@pytest.mark.slow
def test_the_onnx_example(project):
    for package in ("onnxruntime", "onnxscript"):
        pytest.importorskip(package)
    shutil.copytree(ROOT / "examples" / "onnx", project.folder, dirs_exist_ok=True)
    done = project.command("run", "suite.yaml", "--strict", "--json", "results.json")
    assert done.code == 0, done.stdout
    assert 0 < done.cases["forward[cpu,exported,original,fp32]"]["values"]["error"] < 1e-5
