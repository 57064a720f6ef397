"""What cannot fit is refused in words, a long case shows progress, and a model can be spread over devices."""

import sys

import pytest
import torch

from runner.core.contract import CannotCheck
from runner.core.process import progress
from runner.testing import run_check
from runner.worker.models import footprint
from tests.standin import environment
from tests.worker.models import kinds, zoo

GB = 10**9
SEVEN_BILLION = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}


@pytest.fixture
def free(monkeypatch):
    return lambda size: monkeypatch.setattr(footprint, "host_memory", lambda: (size, int(size)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "dtype", "room", "words"),
    [
        ("forward", "bf16", 12, r"at least 13\.81 GiB of host memory.*12\.55 GiB in bf16.*help: fewer layers"),
        ("forward", "fp32", 20, r"at least 38\.91 GiB .*help: `dtype: bf16`, which needs 13\.81 GiB"),
        ("backward", "bf16", 20, r"at least 26\.36 GiB .*help: `forward` in bf16"),
    ],
)
def test_a_checkpoint_is_refused_by_its_config_alone(tmp_path, free, check, dtype, room, words):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(**SEVEN_BILLION, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    config.save_pretrained(tmp_path)  # and no weights
    free(room * GB)
    with pytest.raises(CannotCheck, match=words):
        run_check(check, dtype=dtype, models={"m": {"huggingface": str(tmp_path)}}, model="m")


def test_a_users_model_is_refused_early_in_its_building(free):
    free(0.1 * GB)
    built = []
    model = zoo.own(f"{kinds.__name__}:deep", args=[500, 1024], inputs=[{"shape": [2, 1024]}])
    with (
        torch.nn.modules.module.register_module_parameter_registration_hook(lambda *all: built.append(all[2].device)),
        pytest.raises(CannotCheck, match=r"its weights take 1\.955 GiB in fp32"),
    ):
        run_check("forward", **model)
    assert built.count(torch.device("cpu")) < 10


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere an allocation is not capped")
def test_activations_that_do_not_fit_are_refused(free):
    free(0.2 * GB)
    model = zoo.own("torch.nn:Upsample", args={"size": 2**29}, inputs=[{"shape": [1, 1, 4]}])
    with pytest.raises(CannotCheck, match=r"a pass of model .* needs more than .* a smaller batch"):
        run_check("forward", **model)
    assert torch.empty(2**28).numel()  # the cap is lifted


def test_progress_names_each_stage(monkeypatch):
    monkeypatch.setattr(progress, "EVERY", 0)
    said = []
    model = zoo.own(f"{kinds.__name__}:deep", args=[2, 8], inputs=[{"shape": [2, 8]}])
    run_check("forward", during=progress.showing_progress(said.append), **model)
    assert {"running on cpu", "checking each op, op 2", "the reference in float64, op 2"} <= set(said)


@pytest.mark.slow
def test_a_checkpoint_in_bf16_is_held_to_the_limits_of_fp32_in_fp32(tmp_path):
    pytest.importorskip("transformers")
    models = {"m": kinds.experts(tmp_path, dtype=torch.bfloat16)}
    for check, options in (("forward", {}), ("generate", {"new_tokens": 2})):
        assert run_check(check, dtype="fp32", models=models, model="m", **options)["limit"] == 1e-4


SPREAD = """
models:
  own: {import: 'tests.worker.models.kinds:deep', args: [8, 256], inputs: {shape: [4, 256]}, device_map: auto}
  llama: {huggingface: llama, device_map: auto, inputs: {input_ids: {shape: [2, 12], int: [3, 100]}}}
checks:
  - {check: forward, model: [own, llama]}
  - {check: backward, model: llama, dtype: bf16}
  - {check: generate, model: llama, new_tokens: 3}
"""


@pytest.mark.standin
@pytest.mark.parametrize("faults", [(), "products:device=1,above=16,factor=1.02"])
def test_device_map_spreads_a_model_over_two_devices_and_checks_both(project, faults):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=100, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained("llama")
    done = project.run(SPREAD, "--strict", env=environment("cuda", faults=faults))
    assert list(done.outcomes.values()) == ["failed" if faults else "passed"] * 4, done.stdout
    for name, case in done.cases.items():
        assert "generate" in name or case["values"]["devices"] == ["cuda:0", "cuda:1"]
        assert not faults or "cuda:1" in case["message"], case["message"]


@pytest.mark.standin
def test_on_a_device_graphs_move_globals_are_written_and_refusals_are_in_words(project):
    for how in ("exported", "frozen"):
        kinds.save(kinds.Vision(), how, torch.randn(2, 3, 16, 16), project.folder / f"{how}.pt2")
    suite = """
    models:
      exported: {exported: exported.pt2}
      frozen: {exported: frozen.pt2, inputs: {shape: [2, 3, 16, 16]}}
      views: {import: 'tests.worker.verify.habits:Scratch', args: [views, cuda], inputs: {shape: [16, 32]}}
      items: {import: 'tests.worker.verify.habits:Scratch', args: [items, cuda], inputs: {shape: [16, 32]}}
      mixed: {import: 'tests.worker.verify.habits:Mixed', args: [autocast], inputs: {shape: [16, 32]}}
      insists: {import: 'tests.worker.verify.habits:Insisting', args: [cuda], inputs: {shape: [16, 32]}}
      large: {import: 'tests.worker.models.kinds:deep', args: [12, 1024], inputs: {shape: [2, 1024]}}
    checks: [{check: forward, model: [exported, frozen, views, items, mixed, insists, large]}]
    """
    done = project.run(suite, env=environment("cuda", memory=2**25))
    assert list(done.outcomes.values()) == ["passed"] * 5 + ["error"] * 2, done.stdout
    insists, large = list(done.cases.values())[-2:]
    assert "the CPU reference of model 'insists' raised AssertionError, at habits.py:" in insists["message"]
    assert "`device_map: auto`, over the 2 devices" in large["message"]
    assert "Traceback" not in done.stdout
