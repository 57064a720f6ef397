"""Suites that are Python mappings."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import runner
from runner import SuiteError
from runner.suite.mappings import as_yaml, import_name
from runner.suite.plan import Request
from runner.suite.planner import make_plan


def model_of(description):
    text = as_yaml({"models": {"m": description}, "checks": [{"check": "forward", "model": "m"}]}, import_name)
    return make_plan(Request(("suite",), texts={"suite": text})).cases[0].options["model"]


def test_a_mapping_runs_as_a_file_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(torch.randn(2, 8), "x.pt")
    model = {"import": torch.nn.Linear, "args": (8, 4), "inputs": [{"file": Path("x.pt")}]}
    entry = {"check": "forward", "model": "m", "dtype": [torch.float32], "expect": {"error": "> 1"}}
    [case] = runner.run({"models": {"m": model}, "checks": [entry]}, targets="cpu", quiet=True).cases
    assert case.name == "forward[cpu,m,fp32]" and case.values["error"] < 1e-6
    assert case.rerun == "runner.run(..., k='forward[cpu,m,fp32]')"


def test_arguments_keep_their_types():
    arguments = ["1e5", "on", "null", "007", "", 1e-5, float("-inf"), None, True, "é: #"]
    assert model_of({"import": "a:B", "args": arguments})["args"] == arguments
    given = model_of({"import": "a:B", "args": {"dtype": torch.bfloat16, "layer": torch.nn.ReLU}})["args"]
    assert given["dtype"] == {"$object": {"import": "torch:bfloat16"}}
    assert given["layer"] == {"$object": {"import": "torch.nn.modules.activation:ReLU", "call": False}}


@pytest.mark.parametrize("live", [torch.nn.Linear(2, 2), torch.ones(2), lambda: None])
def test_an_object_that_another_process_cannot_import_is_refused(live):
    with pytest.raises(SuiteError, match=r"suite\.models\.m\.import: .*runner\.testing\.run_check"):
        model_of({"import": live})


def test_a_mapping_that_holds_itself_is_refused():
    suite = {"checks": []}
    suite["checks"].append(suite)
    with pytest.raises(SuiteError, match="nested"):
        runner.run(suite, junit=None)


@pytest.mark.parametrize("given", ["Net", "Net()", "'__main__:Net'"])
def test_a_class_of_the_script_itself_gets_advice(tmp_path, given):
    script = f"""
import runner
class Net: pass
try:
    runner.run({{"models": {{"m": {{"import": {given}}}}}, "checks": [{{"check": "forward", "model": "m"}}]}})
except runner.SuiteError as error:
    print(error)
"""
    said = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout
    assert "Net is defined in __main__" in said and "%%writefile" in said
