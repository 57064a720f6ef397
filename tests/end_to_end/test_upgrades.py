"""`--record` and `--against`, through the real command."""

import json
import os

import jsonschema
import pytest

from runner.cli import main
from runner.core.resources import SCHEMAS
from runner.report.records import files_of, path_of
from tests import standin

SUITE = """
models:
  net: {import: "tests.worker.record.upgraded:Net", inputs: [{shape: [6, 4]}]}
checks:
  - {check: place, model: net}
  - {check: forward, model: net, dtype: [bf16, tf32]}
  - {check: backward, model: [net, transformer]}
"""
LLM = """
models:
  lm: {import: "tests.worker.models.architectures:build", args: {name: llama, rms_norm_eps: "${eps}"}}
vars: {eps: 1.0e-6}
checks: [{check: generate, model: lm, dtype: bf16, new_tokens: 4}]
"""


@pytest.mark.slow
def test_a_model_that_has_moved_fails_though_it_agrees_with_its_own_reference(project):
    notes = project.write("old/notes.txt", "mine")
    assert project.run(SUITE, "--record", "old", "--target", "cpu", env={"OMP_NUM_THREADS": "1"}).code == 0
    written = sorted(notes.parent.glob("*.json"))
    assert [path.name.partition(".")[0] for path in written] == [
        *("backward-net-fp32", "backward-transformer-fp32", "forward-net-bf16")
    ]
    for path in written:
        jsonschema.validate(json.loads(path.read_text()), json.loads((SCHEMAS / "record.schema.json").read_text()))

    env = {"OMP_NUM_THREADS": "3", "UPGRADE": "scaled"}
    done = project.run(SUITE, "--against", "old", "--record", "old", "--target", "cpu", env=env)
    assert list(done.outcomes.values()) == ["passed", "failed", "skipped", "failed", "passed"]
    moved = done.cases["forward[cpu,net,bf16]"]
    assert (done.code, moved["values"]["first_moved"], moved["values"]["error"] < 0.03) == (1, "act", True)
    assert "--against old" in moved["rerun"]
    assert "--record" not in moved["rerun"]
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--against", "nowhere"], "--against: there is no folder nowhere"),
        (["--against", ""], "--against: name a folder"),
        (["--against", ".", "-k", "place"], "--against: no selected case has a record"),
        (["--record", "suite.yaml"], "suite.yaml is not a folder"),
        (["--record", "json"], "which is not a record of runner"),
        (["--record", "tensors"], "which is not a record of runner"),
    ],
)
def test_a_folder_that_will_not_do_is_refused_before_any_case_runs(project, capsys, arguments, message):
    project.write("suite.yaml", SUITE)
    mine = [files_of(path_of(folder, "backward[net,fp32]"))[at].path for at, folder in enumerate(["json", "tensors"])]
    mine = [project.write(path, '{"format": 1, "mine": true}') for path in mine]
    assert main(["run", "suite.yaml", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert [(list(path.parent.iterdir()), "mine" in path.read_text()) for path in mine] == [([p], True) for p in mine]


@pytest.mark.parametrize(
    ("at", "spoil", "message"),
    [
        (0, lambda path: os.truncate(path, 2**26 + 1), "at most 64 MiB"),
        (1, lambda path: os.truncate(path, 2**30 + 1), "at most 1 GiB"),
        (0, lambda path: path.write_text("[" * 17 + "]" * 17), "more than 16 levels"),
        (0, lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
        (1, lambda path: (path.unlink(), path.symlink_to("/dev/zero")), "not a regular file"),
    ],
)
def test_a_record_beyond_the_limits_is_refused_before_any_case_runs(project, capsys, at, spoil, message):
    project.write("suite.yaml", SUITE)
    spoil([project.write(output.path, "{}") for output in files_of(path_of("old", "backward[net,fp32]"))][at])
    assert main(["run", "suite.yaml", "--against", "old"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.standin
def test_a_record_from_the_cpu_holds_on_a_device_and_the_other_way(project):
    on_devices = standin.environment("cuda")
    assert project.run(SUITE, "--record", "cpu", "--target", "cpu", "-k", "backward").code == 0
    done = project.run(
        SUITE, "--against", "cpu", "--record", "cuda", "--target", "cuda:*", "-k", "backward", env=on_devices
    )
    assert list(done.outcomes.values()) == ["passed"] * 4
    assert project.run(SUITE, "--against", "cuda", "--target", "cpu", "-k", "backward").code == 0


@pytest.mark.standin
def test_a_generation_on_a_device_is_recorded_and_replayed(project):
    pytest.importorskip("transformers")
    assert project.run(LLM, "--record", "old", "--target", "cuda", env=standin.environment("cuda", 1)).code == 0
    done = project.run(LLM, "--against", "old", "--target", "cpu", "--set", "eps=1.0e-5")
    assert done.cases["generate[cpu,lm,bf16]"]["values"]["first_moved"] == "model.layers.0.input_layernorm"
