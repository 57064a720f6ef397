"""A case of `runner run` that finds a wrong op gets a reproducer, which costs its verdict nothing."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from runner import Failure
from runner.core.contract import Handover
from runner.testing import faulty, run_check
from tests import standin

SCRIPT = "runner-results/repro-tanh.py"
# Every process but the command's own gets a wrong tanh. The process that makes the reproducer first runs SHRINKER.
SITE = """
    import atexit, os, pathlib, sys, time

    def wrong(x):
        return (2 * (2 * x).sigmoid() - 1) * (1.01 if x.dtype == torch.float32 else 1)

    if "worker.verify.explain.reproducer" in sys.orig_argv:
        exec(os.environ.get("SHRINKER", ""))
    if sys.orig_argv[1] != "-m":
        import torch

        library = torch.library.Library("aten", "IMPL")
        library.impl("tanh", wrong, "CPU")
"""
MODELS = "targets: cpu\nmodels: {tanh: {import: torch.nn.Tanh, inputs: [{shape: [8, 8]}]}}\n"
FORWARD = MODELS + "checks: [{check: forward, model: tanh}]"


@pytest.fixture
def env(project):
    project.write("site/sitecustomize.py", SITE)
    (project.folder / "tmp").mkdir()
    return {"PYTHONPATH": str(project.folder / "site"), "TMPDIR": str(project.folder / "tmp")}


def exit_code(script, env=None):
    return subprocess.run([sys.executable, script], env=os.environ | (env or {}), capture_output=True).returncode


def scripts(project):
    return sorted(path.name for path in project.folder.glob("runner-results/repro-*"))


def left_in_tmp(project):
    return list(project.folder.glob("tmp/runner-*"))


def test_a_check_that_runs_in_the_callers_process_saves_nothing(project, monkeypatch):
    saved = []
    monkeypatch.setattr("runner.worker.verify.explain.handover.save_call", lambda *arguments: saved.append(arguments))
    with pytest.raises(Failure):
        run_check("forward", model="mlp", during=faulty("addmm"))
    assert not saved and not list(project.folder.iterdir())


def test_a_call_that_cannot_be_saved_fails_its_case_all_the_same(project, monkeypatch):
    monkeypatch.setattr(Handover, "current", Handover(str(project.folder / "no" / "folder"), "key"))
    with pytest.raises(Failure, match="blame kernel"):
        run_check("forward", model="mlp", during=faulty("addmm"))


@pytest.mark.slow
def test_alike_faults_share_a_script_that_every_report_names_and_that_replaces_none(project, env):
    edited = project.write(SCRIPT, "# mine")
    checks = """checks:
      - {check: forward, model: tanh, name: expected, xfail: known}
      - {check: forward, model: tanh, name: first}
      - {check: forward, model: tanh, name: second, seed: 1}"""
    done = project.run(MODELS + checks, "--html", "page.html", "--markdown", "notes.md", env=env)
    script = "runner-results/repro-tanh-2.py"
    assert [case["values"].get("reproducer") for case in done.cases.values()] == [None, script, script]
    assert list(done.outcomes.values()) == ["skipped", "failed", "failed"]
    assert edited.read_text() == "# mine" and len(scripts(project)) == 2 and not left_in_tmp(project)
    reports = [(project.folder / name).read_text() for name in ("page.html", "notes.md", done.junit)]
    assert all(f"python {script}" in text and "saved_call" not in text for text in (done.stdout, *reports))
    assert (exit_code(script, env), exit_code(script)) == (1, 0)


@pytest.mark.slow
def test_no_file_shows_a_secret_of_the_suite_or_the_environment(project, env):
    copy_files = (
        "atexit.register(lambda: pathlib.Path('left').write_bytes("
        "b''.join(path.read_bytes() for path in pathlib.Path('tmp').glob('runner-calls-*/*'))))"
    )
    suite = "vars: {token: none}\nenv: {CUDNN_MIRROR: '${token}'}\n" + FORWARD
    env |= {"HF_TOKEN": "hf_Zq7Kp2Wx9Lm4", "SHRINKER": copy_files}
    done = project.run(suite, "--set", "token=Vb8Nc3Xs6Tq1", env=env)
    assert done.code == 1, done.stderr
    for written in ((project.folder / name).read_bytes() for name in ("left", SCRIPT)):
        assert b"CUDNN_MIRROR=[redacted]" in written
        assert b"Vb8Nc3Xs6Tq1" not in written and b"hf_Zq7Kp2Wx9Lm4" not in written


@pytest.mark.slow
def test_a_crash_while_shrinking_is_a_warning_and_is_not_on_the_cases_clock(project, env):
    suite = MODELS + "checks: [{check: forward, model: tanh, timeout: 5s}]"
    (case,) = project.run(suite, env=env | {"SHRINKER": "time.sleep(6); os._exit(1)"}).cases.values()
    assert (case["outcome"], case["values"]["op"]) == ("failed", "aten.tanh")
    assert case["warnings"] == ["no reproducer was made: it crashed"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_stops_the_shrinking(project, env, number):
    project.write("suite.yaml", FORWARD)
    env["SHRINKER"] = "pathlib.Path(f'{os.getpid()}.pid').touch(); time.sleep(600)"
    command = [sys.executable, "-m", "runner", "run", "suite.yaml", "--json", "results.json"]
    with subprocess.Popen(command, env=project.environment(env), stdout=subprocess.DEVNULL) as run:
        while not list(project.folder.glob("*.pid")):
            assert run.poll() is None
            time.sleep(0.05)
        shrinker = psutil.Process(int(next(project.folder.glob("*.pid")).stem))
        run.send_signal(number)
        run.wait(30)
    psutil.wait_procs([shrinker], timeout=5)
    assert not shrinker.is_running() or shrinker.status() == psutil.STATUS_ZOMBIE
    if number == signal.SIGKILL:
        assert "aten.tanh" in (project.folder / "runner-results/junit.xml").read_text()
    else:
        (case,) = json.loads((project.folder / "results.json").read_text())["cases"]
        assert (run.returncode, case["outcome"], left_in_tmp(project)) == (130, "failed", [])


@pytest.mark.slow
def test_shrinking_waits_for_the_last_case_and_ends_at_the_deadline(project, env):
    suite = MODELS + "checks: [{check: forward, model: tanh}, {check: forward, model: mlp}]"
    done = project.run(suite, "--deadline", "25s", env=env | {"SHRINKER": "time.sleep(600)"})
    assert (done.code, list(done.outcomes.values())) == (1, ["failed", "passed"])
    assert "no reproducer was made: the run was stopped first" in done.stdout


@pytest.mark.standin
def test_each_dtype_gets_its_own_script_and_the_case_past_the_limit_says_so(project):
    faults = standin.environment("cuda", 1, ["scale:op=tanh,factor=1.5", "scale:op=silu,factor=1.5"])
    models = ", ".join(f"{name}: {{import: torch.nn.{name}, inputs: [{{shape: [8, 8]}}]}}" for name in ("Tanh", "SiLU"))
    checks = (
        "[{check: forward, model: Tanh, dtype: [fp32, bf16, fp16]}, {check: forward, model: SiLU, dtype: [fp32, bf16]}]"
    )
    *with_script, last = project.run(f"models: {{{models}}}\nchecks: {checks}", env=faults).cases.values()
    assert len({case["values"]["reproducer"] for case in with_script}) == 4
    assert "torch.bfloat16" in (project.folder / with_script[1]["values"]["reproducer"]).read_text()
    assert last["warnings"] == ["no reproducer was made: one command makes 4 at most; rerun this case alone"]


@pytest.mark.standin
@pytest.mark.parametrize("trouble", ["crash", "hang"])
def test_a_wrong_result_stands_if_another_device_breaks_in_the_search_for_its_cause(project, trouble):
    faults = standin.environment("cuda", faults=["scale:op=_softmax,device=0", f"{trouble}:op=_softmax,device=1"])
    suite = """
        targets: cuda:0
        models: {softmax: {import: torch.nn.Softmax, args: [-1], inputs: [{shape: [8, 8]}]}}
        checks:
          - {check: forward, model: softmax, timeout: 15s}
          - {check: kernels, family: softmax, dtype: fp32, timeout: 15s}
    """
    done = project.run(suite, env=faults)
    assert list(done.outcomes.values()) == ["failed", "failed"]
    for case in done.cases.values():
        assert "elements are wrong" in case["message"] and "the search for its cause ended early" in case["message"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["health", "selftest"])
def test_health_and_selftest_make_no_reproducer(project, env, command):
    project.write("suite.yaml", FORWARD)
    done = project.command(command, "suite.yaml", env=env)
    assert done.code and "tanh" in done.stdout
    assert not scripts(project) and not left_in_tmp(project)


@pytest.mark.slow
def test_a_run_with_no_wrong_op_imports_nothing_for_reproducers(project):
    project.write("suite.yaml", FORWARD)
    program = "import runner, sys; assert runner.run('suite.yaml').ok; assert 'runner.engine.watch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], env=project.environment(), check=True, capture_output=True)


@pytest.mark.slow
def test_each_rank_names_its_reproducer(project, env):
    project.write("suite.yaml", FORWARD)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--no-python"]
    run = [sys.executable, "-m", "runner", "run", "suite.yaml", "--json", "results.json"]
    subprocess.run([sys.executable, *torchrun, *run], env=project.environment(env), capture_output=True, timeout=600)
    cases = json.loads((project.folder / "results.json").read_text())["cases"]
    assert [(project.folder / case["values"]["reproducer"]).is_file() for case in cases] == [True, True]


@pytest.mark.standin
@pytest.mark.parametrize("slot", ["cuda", "tpu"])
def test_a_device_that_takes_one_process_is_handed_over_and_back(project, slot):
    """The stand-in TPU also multiplies in bf16 by default, so the script must ask for float32 as the check did."""
    (project.folder / "locks").mkdir()
    faults = standin.environment(slot, 1, "products:above=16", exclusive=project.folder / "locks")
    done = project.run("checks: [{check: forward, model: mlp, ops: distinct}, {check: place, model: mlp}]", env=faults)
    assert list(done.outcomes.values()) == ["failed", "passed"]
    script = next(iter(done.cases.values()))["values"]["reproducer"]
    assert (exit_code(script, faults), exit_code(script, standin.environment(slot, 1))) == (1, 0)


@pytest.mark.standin
def test_a_faulty_device_among_several_gets_the_script(project):
    faults = standin.environment("cuda", faults="products:device=1,above=16")
    done = project.run("targets: 'cuda:*'\nchecks: [{check: train, model: mlp}]", env=faults)
    healthy, broken = (case["values"].get("reproducer") for case in done.cases.values())
    assert healthy is None and 'run("cuda:1")' in (project.folder / broken).read_text()
