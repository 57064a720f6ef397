"""What a watched job leaves in its temporary folder, and whose versions its reports give."""

import json
import sys

import pytest

JOB = """
    import os, pathlib, sys
    os.environ.update(MY_SETTING="chosen-by-the-job", WRONG_BY="1.01")
    import torch

    def load(password):
        return torch.randn(8)

    load(password="hunter2").tanh()
    files = [path for path in pathlib.Path(os.environ["RUNNER_WATCH"]).iterdir() if path.is_file()]
    pathlib.Path("left").write_bytes(b"".join(path.read_bytes() for path in files if path.suffix != ".draft"))
"""
# Any process that has the job's environment gets a wrong tanh.
FAULT = """
    import os, torch

    def wrong(x):
        return (2 * (2 * x).sigmoid() - 1) * (float(os.environ.get("WRONG_BY", 1)) if x.dtype == torch.float32 else 1)

    library = torch.library.Library("aten", "IMPL")
    library.impl("tanh", wrong, "CPU")
"""


def with_its_own_numpy(project):
    """Returns a command that runs a Python in which numpy seems to have another version."""
    project.write("own/numpy-1.99.dist-info/METADATA", "Name: numpy\nVersion: 1.99\n")
    return [sys.executable, "-c", "import sys; sys.path.insert(0, 'own'); import torch; torch.randn(4).sin()"]


@pytest.mark.slow
def test_the_environment_reaches_the_reproducer_and_no_file_shows_it(project):
    project.write("site/sitecustomize.py", FAULT)
    project.write("train.py", JOB)
    env = {"PYTHONPATH": str(project.folder / "site"), "HF_TOKEN": "hf_Zq7Kp2Wx9Lm4"}
    assert project.command("watch", "--", sys.executable, "train.py", env=env).code == 1
    left = (project.folder / "left").read_bytes()
    assert b"train.py:8" in left
    assert not [word for word in (b"hf_Zq7Kp2Wx9Lm4", b"chosen-by-the-job", b"hunter2") if word in left]
    assert "only inside the job" not in (project.folder / "runner-results/repro-tanh.py").read_text()


@pytest.mark.slow
def test_reports_give_the_versions_of_the_jobs_python(project):
    def facts(*job):
        project.command("watch", "--json", "results.json", "--", *job)
        return json.loads((project.folder / "results.json").read_text())["hosts"][0]["facts"]

    command = with_its_own_numpy(project)
    assert facts(*command)["packages"]["numpy"] == "1.99"
    assert not facts(sys.executable, "-c", "pass").keys() & {"python", "packages", "torch_build"}
    entry = {"check": "workload", "command": command, "expect": {"packages": {"numpy": "== 1.99"}}}
    assert project.run(json.dumps({"checks": [entry]})).outcomes == {"workload": "passed"}
