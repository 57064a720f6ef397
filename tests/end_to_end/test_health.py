"""`runner health` with real workers on the stand-in device. The deadlines are far off, so that no load can matter."""

import subprocess
import sys
import uuid

import pytest

from tests import standin
from tests.machine.fake_hardware import T4, with_nvml

pytestmark = pytest.mark.standin
FORWARD = "{targets: ['cuda:*'], checks: [{check: forward, model: mlp, dtype: bf16}]}"


def health(project, suite, *flags, cards=None, **device):
    env = standin.environment("cuda", **{"devices": 1} | device)
    if cards:
        cards = [T4 | {"uuid": f"GPU-{uuid.UUID(int=index + 1)}"} | card for index, card in enumerate(cards)]
        env["PYTHONPATH"] += ":" + with_nvml(project.folder / "nvml", cards=cards)
    suites = [project.write("suite.yaml", suite)] if suite else []
    flags = ("--lock", "lock", "--deadline", "9m", "--json", "results.json", *flags)
    finished = project.command("health", *suites, *flags, env=env)
    assert finished.stderr == ""
    return finished


def test_the_ready_suite_finds_the_one_device_that_is_wrong_in_one_precision(project):
    finished = health(project, None, devices=2, faults="products:device=1,dtype=bfloat16,above=16")
    assert (finished.code, finished.stdout) == (2, "CRITICAL cuda:1 wrong bf16 matmul\n")
    assert {case["outcome"] for case in finished.cases.values() if case["device"] == "cuda:0"} == {"passed"}


@pytest.mark.parametrize(
    ("fault", "line"),
    [("crash:above=16", "CRITICAL cuda:0 crashed twice in bf16 forward"), ("dead", "CRITICAL cuda:0 dead: ")],
)
def test_a_device_that_fails_again_in_a_new_process_is_critical(project, fault, line):
    assert health(project, FORWARD, faults=fault).stdout.startswith(line)


def test_a_kernel_that_hangs_twice_is_critical(project):
    impatient = "import runner.engine.health.run as run; run.PATIENCE_SHARE, run.LEAST_PATIENCE = 0, 5"
    project.write("site/sitecustomize.py", impatient)
    project.write("suite.yaml", FORWARD)
    env = standin.environment("cuda", 1, "hang:dtype=bfloat16")
    env["PYTHONPATH"] += ":site"
    finished = project.command("health", "suite.yaml", "--lock", "lock", "--deadline", "9m", env=env)
    assert (finished.code, finished.stdout) == (2, "CRITICAL cuda:0 hung twice in bf16 forward\n")


def test_a_busy_device_is_not_touched_but_its_driver_is_asked(project):
    finished = health(project, None, devices=2, faults="crash:device=0", cards=[{"pids": [41]}, {"rows": (0, 0, 0, 1)}])
    assert finished.stdout == "CRITICAL gpu1 failed to remap a memory row; cuda:0 busy\n"
    assert finished.outcomes["soak[auto:1]"] == "passed"


def test_a_shared_device_is_tested_within_256_mib(project):
    suite = "{targets: [cuda], checks: [{check: soak, duration: 0.1, memory: 0.9}]}"
    finished = health(project, suite, "--busy", "share", cards=[{"pids": [41]}])
    assert finished.code == 0 and 2**25 < finished.cases["soak[cuda]"]["values"]["memory_tested"] < 2**28


def test_a_device_that_takes_one_process_and_has_one_is_busy(project):
    env = project.environment(standin.environment("cuda", 1, exclusive=project.folder))
    job = "import torch; torch.ones(1, device='cuda') + 1; print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", job], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        finished = health(project, FORWARD, exclusive=project.folder)
        holder.kill()
    assert (finished.code, finished.stdout) == (3, "UNKNOWN cuda:0 busy\n")


def test_a_device_whose_memory_others_hold_is_busy(project):
    assert health(project, FORWARD, memory=80 * 2**30).stdout == "UNKNOWN cuda:0 busy\n"


def test_a_site_checks_the_calls_of_its_own_job(project):
    project.write("job.py", "import torch; torch.nn.functional.softplus(torch.randn(64, 64).cuda())")
    wrong = {"devices": 1, "faults": "scale:op=softplus"}
    flags = ("--save-workload", "calls.json", "--prometheus", "job.prom", "--", sys.executable, "job.py")
    assert project.command("watch", *flags, env=standin.environment("cuda", **wrong)).code == 1
    assert 'status="CRITICAL cuda:0 wrong aten.softplus"' in (project.folder / "job.prom").read_text()
    finished = health(project, "{targets: [cuda], checks: [{check: kernels, workload: calls.json}]}", **wrong)
    assert finished.code == 2 and "softplus" in finished.stdout


@pytest.mark.slow
def test_a_target_that_the_suite_makes_optional_is_not_missing(project):
    optional = "{check: forward, name: gpu, model: mlp, targets: [cuda], when: {available: cuda}}"
    project.write("suite.yaml", f"checks: [{{check: forward, model: mlp, targets: [cpu]}}, {optional}]")
    done = project.command("health", "suite.yaml", "--lock", "lock", env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.stdout.startswith("OK")
