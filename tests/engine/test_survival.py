"""Whatever a worker does, it costs one case, the report is written and no process is left."""

import signal
import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest
from junitparser import JUnitXml

from runner.core.process.signals import STOPPING
from runner.core.process.worker import POLL, Worker


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pids(project):
    return [int(pid) for pid in (project.folder / "pids").read_text().split()]


def test_each_way_to_die_costs_one_error_with_its_evidence(project, acting):
    deaths = ["abort", "segfault", "exit", "sys-exit", "hang", "deadlock"]
    entries = {name: f"do: {name}" + ", timeout: 2" * (name in ("hang", "deadlock")) for name in deaths}
    done = project.run(acting(**entries, after="do: nothing"))
    assert (done.code, done.outcomes) == (1, dict.fromkeys(deaths, "error") | {"after": "passed"})
    for name in deaths:
        assert f"about to {name}" in done.cases[name]["stderr"]
    for name, words in {
        "abort": "SIGABRT",
        "segfault": "SIGSEGV",
        "hang": "timed out",
        "deadlock": "timed out",
    }.items():
        assert words in done.cases[name]["message"]
        assert "team.py" in done.cases[name]["stderr"]  # its stack
    assert "code 0" in done.cases["exit"]["message"]
    assert JUnitXml.fromfile(str(done.junit)).errors == len(deaths)
    wait_for(lambda: all(map(gone, pids(project))))


def test_a_timeout_in_optional_work_is_a_warning_and_one_after_it_an_error(project, acting):
    within = "do: optional, timeout: 2, expect: {answer: %s}"
    entries = {"within": within % "'<= 2'", "unmet": within % "'> 2'", "after": "do: optional-ends, timeout: 2"}
    done = project.run(acting(**entries))
    assert done.outcomes == {"within": "passed", "unmet": "failed", "after": "error"}
    assert "the extra is not verified: it timed out after 2 s" in done.cases["within"]["warnings"][0]


def test_a_step_that_hangs_after_restarting_the_timeout_is_no_pass(project, acting):
    case = project.run(acting(step="do: step-hangs, timeout: 2")).cases["step"]
    assert case["outcome"] != "passed" and "the second step" in case["message"]


def test_megabytes_of_control_characters_cost_nothing_else(project, acting):
    done = project.run(acting(flood="do: flood", read="do: read", after="do: nothing"))
    assert done.outcomes == {"flood": "passed", "read": "error", "after": "passed"}
    assert done.junit.stat().st_size < 200_000
    assert JUnitXml.fromfile(str(done.junit)).tests == 3
    assert done.cases["after"]["stdout"] == ""


def hanging_run(project, acting):
    project.write("suite.yaml", acting(first="do: nothing", stuck="do: hang", later="do: nothing"))
    command = [sys.executable, "-m", "runner", "run", "suite.yaml"]
    heeding = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    process = subprocess.Popen(command, env=project.environment(), stdout=subprocess.DEVNULL, preexec_fn=heeding)
    wait_for((project.folder / "pids").exists)
    return process


@pytest.mark.parametrize("number", STOPPING)
def test_an_interrupted_run_writes_what_is_known(project, acting, number):
    process = hanging_run(project, acting)
    process.send_signal(number)
    assert process.wait(60) == (130 if number == signal.SIGINT else 143)
    (suite,) = JUnitXml.fromfile("runner-results/junit.xml")
    assert {case.name: case.is_passed for case in suite} == {"first": True, "stuck": False, "later": False}
    wait_for(lambda: all(map(gone, pids(project))))


@pytest.mark.skipif(sys.platform == "win32", reason="there a signal cannot be sent to one thread")
def test_a_signal_whose_handler_outlasts_a_poll_still_stops_the_wait(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(20)")  # a worker that says nothing
    stopped = threading.Event()
    previous = signal.signal(signal.SIGUSR1, lambda *_: (time.sleep(2 * POLL), stopped.set()))
    try:
        with Worker({"PYTHONPATH": str(tmp_path)}, stopped.is_set) as worker:
            threading.Timer(4.5 * POLL, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
            reply = worker.call({"op": "describe", "origin": "runner.worker.checks.parse"}, timeout=60)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert reply.message == "interrupted before it finished"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a process with its parent")
def test_a_killed_parent_takes_its_worker_along(project, acting):
    process = hanging_run(project, acting)
    worker, stray = pids(project)
    process.kill()
    process.wait()
    psutil.Process(stray).kill()
    wait_for(lambda: gone(worker))


@pytest.mark.parametrize("source", ["raise ImportError('libcudart is gone')", "import os; os.abort()"])
def test_a_torch_that_cannot_be_imported_fails_the_target_once(project, source):
    project.write("broken/torch/__init__.py", source)
    suite = "checks: [place, forward, {check: parse, accelerator: l4, expect: {count: 1}}]"
    done = project.run(suite, env={"PYTHONPATH": str(project.folder / "broken")})
    assert done.code == 1
    assert list(done.outcomes.values()) == ["error", "skipped", "skipped", "passed"]
    assert "target[auto]" in done.cases["forward[auto,transformer,fp32]"]["message"]


def test_a_bad_suite_exits_2_and_its_report_says_why(project):
    done = project.run("checks: [foward]")
    assert done.code == 2
    assert done.stderr.startswith("suite.yaml:1:10: unknown check 'foward'")
    ((case,),) = JUnitXml.fromfile(str(done.junit))
    assert "unknown check 'foward'" in case.result[0].text
