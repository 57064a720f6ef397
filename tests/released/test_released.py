"""What users wrote for an earlier release keeps working. Each folder beside this file was made with its release.

The stored files there are never edited. A program there is edited only by an upgrade step that the changelog gives.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RELEASES = sorted(Path(__file__).parent.glob("v*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def saved(request, project):
    """The results that the release itself saved. Its files are in the project's folder."""
    shutil.copytree(request.param, project.folder, dirs_exist_ok=True)
    return json.loads((request.param / "results.json").read_text())


@pytest.mark.slow
def test_its_suite_and_plugin_give_the_same_cases_outcomes_and_kinds_of_value(project, saved):
    done = project.command("run", "suite.yaml", "--json", "results.json", "--baseline", "results.json")
    assert done.code == saved["exit_code"] == 0, done.stdout
    assert list(done.outcomes.items()) == [(case["name"], case["outcome"]) for case in saved["cases"]]
    for case in saved["cases"]:
        assert case["values"].keys() <= done.cases[case["name"]]["values"].keys()


@pytest.mark.slow
def test_its_program_prints_the_same(project, saved):
    printed = subprocess.check_output([sys.executable, "program.py"], env=project.environment())
    assert json.loads(printed) == json.loads((project.folder / "program.json").read_text())


def test_its_results_open_whole(project, saved):
    assert project.command("report", "results.json", "--json", "again.json", "--html", "page.html").code == 0
    again = json.loads((project.folder / "again.json").read_text())
    for key in ("cases", "hosts"):
        assert [{name: new[name] for name in old} for old, new in zip(saved[key], again[key], strict=True)] == saved[
            key
        ]


def test_a_documented_full_path_needs_only_the_package_imported():
    code = "import runner; runner.accelerators.get_category"
    subprocess.run([sys.executable, "-c", code], check=True)
