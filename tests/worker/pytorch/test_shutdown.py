"""A process that ends right after a backward pass on a device exits in good order."""

import os
import subprocess
import sys

import pytest

from tests import standin

# On one core, the main thread usually reaches its end before autograd's thread has released the pass's objects.
SCRIPT = """
import atexit, os
import standin_device, torch, runner, runner.testing

atexit.unregister(standin_device.let_autograd_finish)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
model, given = torch.nn.Linear(8, 8).cuda(), torch.randn(4, 8, device="cuda")
{use}
"""
USES = {
    "block": "with runner.watch(): model(given).sum().backward()",
    "run_check": "runner.testing.run_check('place', model=model, inputs=[given]); model(given).sum().backward()",
}


@pytest.mark.standin
@pytest.mark.parametrize("use", USES)
def test_autograds_thread_finishes_before_python_shuts_down(use):
    script = SCRIPT.format(use=USES[use])
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | standin.environment("cuda"), capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
