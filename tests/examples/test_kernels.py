"""The example of a Triton kernel, under Triton's interpreter."""

import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.triton]
EXAMPLE = ROOT / "examples" / "kernels"
INTERPRETED = {"TRITON_INTERPRET": "1"}
SOURCE, SUITE = ((EXAMPLE / name).read_text() for name in ("kernels.py", "suite.yaml"))


def test_the_example_passes_and_bf16_is_not_held_against_it(project):
    project.write("kernels.py", SOURCE)
    run = project.run(SUITE.replace("fp16]", "fp16, bf16]"), "--target", "cpu", env=INTERPRETED)
    fp32, fp16, bf16 = run.cases.values()
    for case in (fp32, fp16):
        assert (case["outcome"], case["values"]["shapes"], case["values"]["gradients"]) == ("passed", 9, 2), run.stdout
        assert "speedup" not in case["values"]
    assert bf16["outcome"] == "skipped"
    assert "Triton's interpreter computes wrongly in bf16" in bf16["message"]


def test_a_load_without_its_mask_fails_with_a_reproducer(project):
    masked = "x = tl.load(X + row * width + columns, inside, 0)"
    project.write("kernels.py", SOURCE.replace(masked, "x = tl.load(X + row * width + columns)"))
    run = project.run(SUITE.replace("[fp32, fp16]", "fp32"), "--target", "cpu", env=INTERPRETED)
    (case,) = run.cases.values()
    values = case["values"]
    assert (run.code, values["library"], values["blame"]) == (1, "kernels", "kernel")
    assert (values["failing_sizes"], values["passing_sizes"]) == ({"rows": 1, "width": 50}, {"rows": 1, "width": 64})

    script = project.folder / values["reproducer"]
    assert "import runner" not in script.read_text()
    faulty = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (faulty.returncode, "output 0: relative error" in faulty.stdout) == (1, True), faulty.stderr
    project.write("kernels.py", SOURCE)
    assert subprocess.run([sys.executable, script]).returncode == 0


def test_a_reference_that_launches_the_kernel_is_inconclusive(project):
    project.write("kernels.py", SOURCE + "\n\ndef plain_rms_norm(x, weight):\n    return rms_norm(x, weight) * 1\n")
    run = project.run(SUITE.replace("[fp32, fp16]", "fp32"), "--target", "cpu", "--strict", env=INTERPRETED)
    (case,) = run.cases.values()
    assert run.code != 0
    assert "inconclusive: the reference itself runs the Triton kernel forward_kernel" in case["message"]


def test_a_block_needs_a_reference_for_the_triton_kernel(project):
    project.write("kernels.py", SOURCE)
    script = """
import kernels, runner, torch

for references in ({}, {kernels.rms_norm: kernels.plain_rms_norm}):
    try:
        with runner.watch(references=references):
            kernels.rms_norm(torch.randn(8, 50), torch.randn(50))
        print("verified")
    except runner.Skip as skip:
        print(skip)
"""
    env = project.environment(INTERPRETED)
    done = subprocess.run([sys.executable, "-c", script], cwd=project.folder, env=env, capture_output=True, text=True)
    assert "the Triton kernel" in done.stdout and done.stdout.endswith("\nverified\n"), done.stderr
