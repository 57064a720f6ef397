import json
import os

import pytest

from runner.cli import selftest_summary as summary
from runner.core.process.faults import FAULTS, ONE_OP
from runner.core.results import CaseResult, ExitCode, Outcome, Results
from runner.engine.selftest import FaultResult, Trial, shortened

HEALTHY = Results((CaseResult("forward[cpu]", "s", "forward", Outcome.PASSED, "cpu"),))


def selftest(project, *arguments, suite=None):
    if suite:
        project.write("suite.yaml", suite)
    done = project.command("selftest", *["suite.yaml"] * bool(suite), *arguments, "--json", "found.json", timeout=1800)
    found = json.loads((project.folder / "found.json").read_text())
    return done, {fault["fault"]: fault for fault in found["faults"]}


def verdicts(faults):
    return {name: fault["verdict"] for name, fault in faults.items()}


@pytest.mark.slow
def test_the_whole_pass_catches_a_fault_where_no_op_is_checked(project):
    _, faults = selftest(project, suite="checks: [{check: forward, model: mlp, ops: none, targets: cpu}]")
    assert verdicts(faults)["scaled-op"] == "caught"


@pytest.mark.slow
def test_a_loose_tolerance_is_exposed_and_the_last_report_is_left_alone(project):
    report = project.write("runner-results/junit.xml", "the last run")
    done, faults = selftest(project, suite="checks: [{check: forward, model: mlp, tolerance: 0.05, targets: cpu}]")
    assert done.code == 1
    assert verdicts(faults) == dict.fromkeys(FAULTS, "not exercised") | {
        "scaled-op": "escaped",
        "silent-tf32": "escaped",
        "bad-element": "caught",
    }
    assert faults["scaled-op"]["missed_by"] == {"forward[cpu,mlp,fp32]": "passed"}
    assert "relative error" in faults["bad-element"]["caught_by"]["forward[cpu,mlp,fp32]"]
    assert "tighten or remove the `tolerance`" in done.stdout
    assert "1 of 8 faults caught, 2 escaped, 5 not exercised" in done.stdout
    assert report.read_text() == "the last run"


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", *(pytest.param(t, marks=getattr(pytest.mark, t)) for t in ("xla", "cuda"))])
def test_the_default_suite_catches_every_fault(project, target):
    # XLA compiles each case anew for each fault, so three of them must do there.
    few = ["-k", "backward[xla,transformer", "-k", "autocast", "-k", "graph-replay"] * (target == "xla")
    done, faults = selftest(project, "--target", target, *few)
    assert verdicts(faults) == dict.fromkeys([*FAULTS, *[ONE_OP] * (target != "xla")], "caught")
    assert done.code == 0


@pytest.mark.slow
def test_only_a_case_that_turns_a_green_run_red_catches_a_fault(project):
    done, faults = selftest(
        project,
        suite="""
        targets: ["auto:*"]
        checks:
          - {check: forward, name: always-fails, model: mlp, tolerance: 1e-12}
          - {check: forward, name: only-warns, model: mlp, severity: warn}
          - {check: soak, duration: 1h, needs: [only-warns]}
        """,
    )
    assert done.code == 1 and "does not pass even with no fault" in done.stdout
    assert [name.partition("[")[0] for name in faults["scaled-op"]["caught_by"]] == ["soak"]
    assert list(faults["scaled-op"]["missed_by"].values()) == ["skipped"]
    assert faults["bit-flip"]["verdict"] == "caught"


def test_a_suite_with_no_device_case_verifies_nothing(project):
    done, faults = selftest(project, suite="checks: [{check: parse, accelerator: t4, expect: {count: 1}}]")
    assert (done.code, faults) == (3, {})
    assert "no fault was tried" in done.stdout


def test_bad_input_is_refused_and_the_suite_is_not_overwritten(project):
    assert project.command("selftest", "missing.yaml").code == 2
    suite = project.write("suite.yaml", "checks: [forward]")
    assert project.command("selftest", "suite.yaml", "--json", "suite.yaml").code == 2
    assert suite.read_text() == "checks: [forward]"


def test_a_fault_must_be_caught_on_each_target():
    caught = FaultResult("scaled-op", "cpu", {"forward[cpu]": "wrong"}, {})
    assert Trial(HEALTHY, (caught,)).exit_code is ExitCode.OK
    assert Trial(HEALTHY, (caught, FaultResult("scaled-op", "cuda", {}, {}))).exit_code is ExitCode.FAILED


def test_an_interrupted_selftest_claims_nothing():
    trial = Trial(HEALTHY, stopped=ExitCode.INTERRUPTED)
    assert summary.lines(trial)[-1] == "INTERRUPTED  before every fault was tried"
    assert summary.data(trial)["exit_code"] == 130


def test_only_a_longer_duration_is_cut(project):
    cases = project.plan("checks: [{check: soak, duration: 1h}, {check: throughput, duration: 1s}, forward]").cases
    assert [shortened(case, 2).options.get("duration") for case in cases] == [2, 1, None]


@pytest.mark.slow
def test_no_variable_is_tried_as_the_cause_of_a_planted_fault(project, monkeypatch):
    monkeypatch.setenv("MKL_DYNAMIC", "TRUE")
    starts = project.folder / "starts"
    project.write("site/sitecustomize.py", f"import sys; print(sys.orig_argv, file=open({str(starts)!r}, 'a'))")
    monkeypatch.setenv("PYTHONPATH", str(project.folder / "site"), prepend=os.pathsep)
    _, faults = selftest(project, suite="checks: [{check: forward, model: mlp, targets: cpu}]")
    assert faults["scaled-op"]["verdict"] == "caught"
    assert "worker.main" in starts.read_text() and "explain.saved_call" not in starts.read_text()
