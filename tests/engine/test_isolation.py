"""No case sees the code, or the side effects, of a model or a plugin that is not its own."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from runner.core.process.worker import Worker
from runner.suite.plan import Request
from runner.suite.planner import make_plan
from runner.testing import run_check
from runner.worker.isolation.leftovers import Snapshot
from runner.worker.pytorch import compat
from runner.worker.pytorch.modes import Calls, Ops, unchanged

MODEL = """
    import os, torch
    {imports}
    def make():
        return torch.nn.Linear(4, WIDTH, bias=False)
"""
SUITE = """
    models: {m: {import: "model:make", inputs: [{shape: [2, 4]}]}}
    checks: [{check: place, model: m, expect: {parameters: %d}}]
"""
PLUGIN = """
    import os
    from runner import check
    from helper import ANSWER
    {effect}

    VALUES = {{"answer": {{"type": "integer"}}, "pid": {{}}, "setting": {{}}}}

    @check("{name}", schema={{"properties": {{"{option}": {{}}}}, "x-runner": {{"scope": "host", "values": VALUES}}}})
    def answer(ctx, *, {option}):
        return {{"answer": ANSWER, "pid": os.getpid(), "setting": os.environ.get("TEAM_SETTING")}}
"""


def run(project, *suites):
    done = project.command("run", *suites, "--target", "cpu", "--json", "results.json")
    assert done.code == 0, done.stdout + done.stderr
    return done


@pytest.mark.slow
def test_each_suite_gets_its_own_model_and_all_that_it_imports(project):
    own_path = "import sys; sys.path.append(os.path.dirname(__file__) + '/src'); from w import WIDTH"
    layouts = {
        "parts/own.py": "from parts.own import WIDTH",
        "src/w.py": own_path,
        "sizes.py": "from sizes import WIDTH",
    }
    folders = ["a", "b", "c", "d", ".", "e"]  # the working folder is on the path from the start
    for width, (folder, file) in enumerate(zip(folders, sorted([*layouts] * 2, key=[*layouts].index), strict=True), 1):
        project.write(f"{folder}/model.py", MODEL.format(imports=layouts[file]))
        project.write(f"{folder}/{file}", f"WIDTH = {width}")
        project.write(f"{folder}/s{width}.yaml", SUITE % (4 * width))
    assert len(run(project, *(f"{folder}/s{width}.yaml" for width, folder in enumerate(folders, 1))).cases) == 6


def test_a_suite_that_is_linked_into_two_folders_takes_the_model_of_each(project):
    shared = project.write("shared.yaml", SUITE % 4)
    for folder in "ab":
        project.write(f"{folder}/{folder}.yaml", "include: common.yaml").with_name("common.yaml").symlink_to(shared)
    cases = make_plan(Request(("a/a.yaml", "b/b.yaml"))).cases
    assert [Path(case.options["model"]["path"][0]).name for case in cases] == ["a", "b"]


def test_plugins_of_one_name_each_serve_their_own_suite(project):
    for answer, folder in enumerate(["outer", "inner", "other"]):
        project.write(f"{folder}/team.py", PLUGIN.format(name="answer", option=folder, effect=""))
        project.write(f"{folder}/helper.py", f"ANSWER = {answer}")
        entry = f"{{check: answer, {folder}: 1, expect: {{answer: {answer}}}}}"
        include = "include: ../inner/inner.yaml" * (folder == "outer")
        project.write(f"{folder}/{folder}.yaml", text := f"{include}\nplugins: team\nchecks: [{entry}]")
    project.write("other/again.yaml", text)
    assert len(run(project, "other/other.yaml", "outer/outer.yaml", "other/again.yaml").cases) == 4


def test_what_a_plugin_sets_as_it_is_imported_stays_for_its_own_cases_alone(project):
    project.write("helper.py", "ANSWER = 1")
    project.write("one.py", PLUGIN.format(name="one", option="a", effect="os.environ['TEAM_SETTING'] = 'on'"))
    project.write("two.py", PLUGIN.format(name="two", option="a", effect=""))
    project.write("s.yaml", "{plugins: [one, two], checks: [one, {check: one, name: again}, two]}")
    one, again, two = (case["values"] for case in run(project, "s.yaml").cases.values())
    assert (one["setting"], again["setting"], two["setting"]) == ("on", "on", None) and one["pid"] == again["pid"]


SPOILER = """
    import os, torch
    from runner import check

    class Net(torch.nn.Linear):
        def __init__(self, when):
            super().__init__(4, 4)
            self.when = when
            if when == "built":
                torch.nn.functional.gelu = torch.relu

        def forward(self, x):
            if self.when == "autocast":
                torch.autocast("cpu").__enter__()
            return super().forward(x)

    @check("look", schema={"properties": {"model": {"$ref": "#/$defs/models"}}})
    def look(ctx, *, model):
        seen = [torch.nn.functional.gelu is torch.relu, torch.is_autocast_enabled("cpu")]
        model.module(torch.ones(4)) if hasattr(model.module, "when") else None
        return {"seen": seen, "pid": os.getpid()}
"""


@pytest.mark.slow
def test_a_side_effect_costs_a_new_worker_and_nothing_else_does(project):
    project.write("spoiler.py", SPOILER)
    order = ["clean", "mlp", "built", "built", "mlp", "autocast", "autocast"]
    models = {when: {"import": "spoiler:Net", "args": [when]} for when in order if when != "mlp"}
    checks = [{"check": "look", "name": f"look{index}", "model": model} for index, model in enumerate(order)]
    project.write("s.yaml", json.dumps({"plugins": "spoiler", "models": models, "checks": checks}))
    values = [case["values"] for case in run(project, "s.yaml").cases.values()]
    assert [found["seen"] for found in values] == [[model == "built", False] for model in order]
    pids = [found["pid"] for found in values]
    assert [pids.index(pid) for pid in pids] == [0, 0, 0, 0, 4, 4, 6]


@pytest.mark.slow
def test_a_flag_that_a_model_sets_as_it_is_imported_holds_in_each_of_its_cases(project):
    project.write("spoiler.py", SPOILER.replace('return {"seen": seen', 'return {"seen": torch.is_anomaly_enabled()'))
    project.write("net.py", "import torch\ntorch.set_anomaly_enabled(True)\nNet = torch.nn.Tanh")
    checks = [{"check": "look", "name": name, "model": "net"} for name in ("first", "second")]
    suite = {"plugins": "spoiler", "models": {"net": {"import": "net:Net"}}, "checks": checks}
    project.write("s.yaml", json.dumps(suite))
    assert [case["values"]["seen"] for case in run(project, "s.yaml").cases.values()] == [True, True]


def overriding_a_kernel():
    stack, library = ExitStack(), torch.library.Library("aten", "IMPL")
    library.impl("erfinv", torch.clone, "CPU")
    stack.callback(library._destroy)
    return stack


def flushing_denormals():
    stack = ExitStack()
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    stack.callback(torch.set_flush_denormal, False)
    return stack


EFFECTS = {
    "autocast": lambda: torch.autocast("cpu"),
    "inference mode": torch.inference_mode,
    "dispatch mode": Ops,
    "function mode": lambda: Calls(unchanged),
    "default device": lambda: torch.device("meta"),
    "forward gradients": torch.autograd.forward_ad.dual_level,
    "kernel": overriding_a_kernel,
    "denormals": flushing_denormals,
    "compiler setting": lambda: compat.compiler_config("dynamo").patch(disable=True),
    "compiler pass": lambda: compat.compiler_config("inductor").patch(post_grad_custom_post_pass=print),
    "rare flag": lambda: torch.backends.mkldnn.flags(enabled=True, deterministic=True, allow_tf32=None),
    "torch": lambda: mock.patch.object(torch, "matmul", torch.add),
    "inherited method": lambda: mock.patch.object(torch.Tensor, "__matmul__", torch.add),
    "method of the native base": lambda: mock.patch.object(torch.Tensor, "sum", torch.mean),
    "functional": lambda: mock.patch.object(nn.functional, "linear", lambda *_: 0),
    "class": lambda: mock.patch.object(nn, "LayerNorm", nn.Identity),
    "forward": lambda: mock.patch.object(nn.Linear, "forward", nn.Identity.forward),
    "call": lambda: mock.patch.object(nn.Linear, "__call__", nn.Identity.forward),
    "initializer": lambda: mock.patch.object(nn.init, "kaiming_uniform_", nn.init.zeros_),
    "optimizer": lambda: mock.patch.object(torch.optim.SGD, "step", print),
}


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("effect", EFFECTS)
def test_each_kind_of_side_effect_is_noticed_while_it_lasts(effect):
    if effect == "rare flag" and torch.__version__ < "2.7":
        pytest.skip("oneDNN has these flags from torch 2.7")
    snapshot = Snapshot(flags=False)
    with EFFECTS[effect]():
        assert snapshot.differences()
    assert snapshot.differences() == []


def test_in_one_process_a_module_is_imported_again_with_its_siblings(project, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    for width in (1, 2, 1):
        project.write(f"{width}/own_net.py", MODEL.format(imports="from own_sizes import WIDTH"))
        project.write(f"{width}/own_sizes.py", f"WIDTH = {width}")
        models = {"m": {"import": "own_net:make", "path": str(project.folder / str(width))}}
        assert run_check("place", model="m", models=models, machine={})["parameters"] == 4 * width


def test_a_file_of_the_users_named_runner_does_not_take_the_workers_place(project, monkeypatch):
    monkeypatch.syspath_prepend(project.write("runner.py", "raise SystemExit(0)").parent)
    with Worker({}) as worker:
        assert worker.call({"op": "describe", "origin": ("runner.worker.checks.parse", None)}, 60).ending == "returned"
