"""The docs are true: their examples run, their links and paths lead somewhere, and no public name is left out."""

import inspect
import os
import re
import runpy
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import yaml

import runner
from runner import accelerators, testing
from runner.core.resources import ready_suites
from runner.suite.plan import Request
from runner.suite.planner import make_plan
from tests.support import ROOT

DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]
OTHER_SUITES = [
    *sorted(ROOT.glob("examples/megatron/*.yaml")),
    ROOT / "examples/onnx/suite.yaml",
    *sorted(ROOT.glob("benchmarks/*.yaml")),
]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"# ([\w./]+\.(?:py|ya?ml))\n")  # a block that starts with a file's name is that file
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return [text for kind, text in BLOCK.findall(read(page)) if kind == language]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def follow(page, project, env):
    """Do as a reader would, block by block. Returns all that was printed."""
    printed = []

    def run(command, folder=project.folder, code=0):
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == code, f"{command[-1]}\n{done.stdout}{done.stderr}"
        printed.append(done.stdout)

    for language, text in BLOCK.findall(read(page)):
        if named := FILE_NAME.match(text):
            project.write(named[1], text)
        elif language == "python":
            run(["python", "-c", text])
        if language == "sh":
            for line in text.splitlines():
                folder = ROOT if line.endswith("pip install .") else project.folder
                run(["sh", "-c", line], folder, code=1 if line.endswith("# exits with 1") else 0)
        if language == "yml":  # a GitHub Actions workflow
            for job in yaml.safe_load(text)["jobs"].values():
                for script in (step["run"] for step in job["steps"] if "run" in step):
                    run(["sh", "-ec", script])
    assert printed, "the page has nothing to run"
    return "".join(printed)


def test_the_reference_is_current():
    script = runpy.run_path(str(DOCS / "make_reference.py"))
    assert read(script["PAGE"]) == script["render"](), "run: python docs/make_reference.py"


def test_the_python_reference_has_every_public_name():
    functions = (runner.run, runner.check, testing.run_check, testing.faulty)
    keywords = [
        name
        for function in functions
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    ]
    code = " ".join(re.findall(r"`([^`]+)`", BLOCK.sub("", read(DOCS / "python.md"))))
    assert {*runner.__all__, *testing.__all__, *accelerators.__all__, *keywords} <= set(re.findall(r"\w+", code))


@pytest.mark.parametrize(
    ("page", "suite"),
    [(page, suite) for page in PAGES for suite in blocks(page, "yaml")],
    ids=lambda v: getattr(v, "name", ""),
)
def test_every_yaml_example_is_a_valid_suite(project, page, suite):
    for source in blocks(page, "python"):
        if named := FILE_NAME.match(source):
            project.write(named[1], source)
    assert project.plan(suite).cases


@pytest.mark.parametrize("suite", [*ready_suites(), *map(str, OTHER_SUITES)])
def test_every_shipped_suite_is_valid(suite):
    assert make_plan(Request((suite,))).cases


@each_page
def test_links_lead_to_files_and_headings(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", read(page))):
        linked = page.parent / path if path else page
        if not linked.exists() or (anchor and anchor not in anchors(linked)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in DOCS.glob("*.md") if f"](docs/{page.name})" not in read(ROOT / "README.md")] == []


def test_the_map_of_checks_has_every_check():
    table = read(DOCS / "checks.md").partition("\n## ")[0]
    assert [path.stem for path in (ROOT / "schemas" / "checks").glob("*.json") if f"`{path.stem}`" not in table] == []


@each_page
def test_paths_in_the_repository_exist(page):
    """NAME stands for a file that the reader is to add."""
    paths = re.findall(r"`((?:runner|tests|schemas|suites|docs|benchmarks|examples|\.ci)/[\w./-]*)`", read(page))
    assert [path for path in paths if "NAME" not in path and not (ROOT / path).exists()] == []


@pytest.mark.slow
def test_the_python_page_runs_as_written(project):
    path = os.pathsep.join([str(Path(sys.executable).parent), sysconfig.get_path("scripts"), os.environ["PATH"]])
    follow(DOCS / "python.md", project, project.environment({"PATH": path}))


@pytest.mark.slow
def test_the_tutorial_runs_as_written(project, tmp_path_factory):
    # It installs into an environment of its own, which sees this one's torch.
    home = tmp_path_factory.mktemp("reader")
    venv.create(home, symlinks=True)
    (next(home.glob("lib/*/site-packages")) / "outer.pth").write_text("\n".join(site.getsitepackages()))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    printed = follow(DOCS / "tutorial.md", project, env | {"PATH": f"{home / 'bin'}{os.pathsep}{env['PATH']}"})
    assert (home / "bin" / "runner").exists()

    # The failure that it teaches to read is the one that the reader gets, rounding apart.
    failure = next(text for text in blocks(DOCS / "tutorial.md", "text") if text.startswith("FAILED"))
    shown = re.findall(r"^FAILED +\S+|it reaches .+|(?:cause|fix|rerun)  .+", failure)
    assert len(shown) == 5
    assert [line for line in shown if line not in printed] == []
