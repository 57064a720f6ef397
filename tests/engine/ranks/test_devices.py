"""Which device a case gets: side by side under `cuda:*`, and each rank its own. The GPUs are stand-ins."""

from unittest import mock

import pytest

from runner.core.results.listener import Listener
from runner.engine import run as api
from runner.engine.interrupts import Stop
from runner.engine.ranks.launcher import Launch
from runner.engine.ranks.member import Member
from runner.engine.supervisor import Supervisor

THREE_GPUS = """
    import os
    if "RUNNER_WORKER" in os.environ:
        from runner.worker.backends import BACKENDS
        from runner.worker.backends.cpu import Cpu

        class Gpu(Cpu):
            family, families = "cuda", ("cuda", "accelerator")
            indexable = classmethod(lambda _: 3)

            def __init__(self, index):
                super().__init__()
                self.index = index
                with open("opened", "a") as log:
                    log.write(f"{index}\\n")

            def facts(self):
                return {"device": f"cuda:{self.index}", "name": "stand-in"}

            def probe(self):
                assert str(self.index) != os.environ.get("BROKEN"), "it fell off the bus"

        BACKENDS["cuda"] = Gpu
"""
PLUGIN = '''
    import pathlib, time
    from runner import Failure, check

    @check("relay", schema={})
    def relay(ctx):
        """Ends only after the next device's case has, which it can only if they run at the same time."""
        while ctx.backend.index < 2 and not pathlib.Path(f"done-{ctx.backend.index + 1}").exists():
            time.sleep(0.02)
        pathlib.Path(f"done-{ctx.backend.index}").touch()
        return {}

    @check("odd", schema={})
    def odd(ctx):
        if ctx.backend.index % 2:
            raise Failure("an odd device")
        return {}

    @check("all", schema={"x-runner": {"scope": "group"}})
    def everything(ctx):
        raise Failure("the group is bad")
'''


@pytest.fixture
def run(project, monkeypatch):
    project.write("toys.py", PLUGIN)

    def run(suite, world=None, **request):
        plan = project.plan(f"{{plugins: [toys], defaults: {{timeout: 60}}, {suite}}}", **request)
        hook = project.write("hook/sitecustomize.py", THREE_GPUS).parent
        monkeypatch.setenv("PYTHONPATH", project.environment({"PYTHONPATH": str(hook)})["PYTHONPATH"])
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        return Supervisor(plan, Listener(), Stop(), world).run().cases

    return run


def rank(local_rank, local_size, bound=False):
    launch = Launch(local_rank, 8, local_rank, local_size, bound, "", 0, True, "", 60)
    return Member(launch, mock.Mock(), Stop())


def outcomes(cases):
    return [(case.name, case.outcome.value) for case in cases]


@pytest.mark.slow
def test_devices_run_side_by_side_and_are_reported_in_order(run, project):
    cases = run("targets: ['cuda:*'], checks: [relay, odd, {check: odd, name: next, needs: odd}]")
    assert outcomes(cases) == [
        *((f"relay[cuda:{index}]", "passed") for index in range(3)),
        ("odd[cuda:0]", "passed"),
        ("odd[cuda:1]", "failed"),
        ("odd[cuda:2]", "passed"),
        ("next[cuda:0]", "passed"),
        ("next[cuda:1]", "skipped"),
        ("next[cuda:2]", "passed"),
    ]
    assert sorted((project.folder / "opened").read_text().split()) == ["0", "1", "2"]


@pytest.mark.slow
def test_a_broken_first_device_leaves_the_others_tested(run):
    assert outcomes(run("targets: ['cuda:*'], env: {BROKEN: '0'}, checks: [odd]")) == [
        ("target[cuda:0]", "error"),
        ("odd[cuda:0]", "skipped"),
        ("odd[cuda:1]", "failed"),
        ("odd[cuda:2]", "passed"),
    ]


@pytest.mark.slow
def test_a_groups_case_runs_last_but_before_what_needs_it(run):
    cases = run("targets: ['cuda:*'], checks: [all, {check: odd, name: after, needs: all}, relay]")
    assert outcomes(cases)[3:] == [("all[cuda:*]", "failed"), *((f"after[cuda:{i}]", "skipped") for i in range(3))]


@pytest.mark.slow
def test_a_rank_opens_only_its_own_device_and_the_rerun_takes_that_one(run, project):
    (case,) = run("checks: [odd]", rank(1, 3))
    assert (case.name, case.device) == ("odd[auto,rank1]", "cuda:1")
    assert case.rerun.startswith("CUDA_VISIBLE_DEVICES=1 runner run")
    assert (project.folder / "opened").read_text().split() == ["1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "world", "expected"),
    [
        ("cuda", rank(2, 4, bound=True), [("odd[cuda,rank2]", "cuda:0")]),
        ("cuda:*", rank(2, 3), [("odd[cuda:2,rank2]", "cuda:2")]),
        ("cuda:*", rank(0, 2), [("odd[cuda:0,rank0]", "cuda:0"), ("odd[cuda:2,rank0]", "cuda:2")]),
    ],
)
def test_the_ranks_of_a_host_divide_its_devices(run, target, world, expected):
    assert [(case.name, case.device) for case in run(f"targets: ['{target}'], checks: [odd]", world)] == expected


@pytest.mark.slow
@pytest.mark.parametrize("target", ["auto", "cuda:*"])
def test_a_rank_whose_device_is_missing_fails_rather_than_borrow_one(run, target):
    cases = run(f"targets: ['{target}'], checks: [odd]", rank(3, 4))
    assert outcomes(cases) == [(f"target[{target},rank3]", "failed"), (f"odd[{target},rank3]", "skipped")]
    assert "torch sees 3 cuda devices" in cases[0].message


@pytest.mark.parametrize("name", ["parse[a100x4,rank12]", "parse[a100x4]"])
def test_a_name_from_a_clusters_report_selects_its_case(project, name):
    entries = [f"{{check: parse, accelerator: {kind}, expect: {{count: 4}}}}" for kind in ("a100x4", "h100x4")]
    suite = project.write("suite.yaml", f"checks: [{', '.join(entries)}]")
    assert [case.name for case in api.run(suite, k=name, quiet=True).cases] == ["parse[a100x4]"]
