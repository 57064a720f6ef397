import subprocess
import sys

import pytest

from runner.core.documents.problems import SuiteError

TRACE = """
import torch
from runner import Failure, check

@check("trace")
def trace(ctx, *, model, size):
    found = torch.eye(size, device=ctx.backend.device).trace().item()
    if found != size:
        raise Failure(f"the trace is {found}")
    return {"trace": found, "model": model.name}
"""
SCHEMA = """{
  "properties": {"size": {"type": "integer", "minimum": 1, "default": 8}, "model": {"$ref": "#/$defs/models"}},
  "x-runner": {"values": {"trace": {"type": "number"}, "model": {"type": "string"}}}
}"""
SCRIPT = """
import sys, runner
results = runner.run("suite.yaml", html="page.html", json="results.json", markdown="summary.md")
assert [case.name for case in results.cases] == ["trace[auto,mlp]"] and results.ok
assert not {"torch", "numpy", "team"} & set(sys.modules)
"""


@pytest.mark.slow
def test_an_installed_plugin_runs_like_a_built_in_and_the_parent_stays_free_of_torch(project):
    project.write("site/team.py", TRACE)
    project.write("site/trace.json", SCHEMA)
    project.write("site/team-1.0.dist-info/METADATA", "Name: team\nVersion: 1.0\n")
    project.write("site/team-1.0.dist-info/entry_points.txt", "[runner.checks]\nteam = team\n")
    project.write("suite.yaml", "checks: [{check: trace, model: mlp, size: '3', expect: {trace: 3, model: mlp}}]")
    env = project.environment({"PYTHONPATH": str(project.folder / "site")})
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_plugins_options_are_validated(project, acting):
    with pytest.raises(SuiteError, match="unknown option 'doo' for check 'act'; did you mean 'do'"):
        project.plan(acting(one="doo: fail"))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("", "defines no check"),
        ("import os; os.abort()", "SIGABRT"),
        ("@check('a', schema={'properties': {'size': {}}})\ndef a(ctx): ...", r"must take \(ctx, \*, size\)"),
        ("@check('forward', schema={})\ndef a(ctx): ...", "exists already"),
        ("@check('a', schema={'x-runner': {'scope': 'moon'}})\ndef a(ctx): ...", "moon"),
    ],
)
def test_a_bad_plugin_is_refused_at_its_line(project, source, words):
    project.write("team.py", f"from runner import check\n{source}\n")
    with pytest.raises(SuiteError, match=f"suite.yaml:1:10: .*{words}"):
        project.plan("plugins: team.py\nchecks: [a]")


def test_a_check_that_returns_nothing_is_no_pass(project):
    project.write(
        "team.py", "from runner import check\n@check('a', schema={'x-runner': {'scope': 'host'}})\ndef a(ctx): ..."
    )
    assert project.run("plugins: team\nchecks: [a]").outcomes == {"a": "error"}
