import os
import signal
import sys
from functools import cache
from importlib.util import find_spec

import pytest

from runner.core.process.collector import uncollected
from runner.machine import inventory
from tests import standin
from tests.environment import DEVICE_MASKS, environment_for_tests
from tests.support import Project

# This comes before anything imports torch, whose libraries read their variables as they load.
ENVIRONMENT = environment_for_tests(os.environ)
os.environ.clear()
os.environ.update(ENVIRONMENT)
sys.dont_write_bytecode = False  # Python has read PYTHONDONTWRITEBYTECODE already.

# A shell starts a background command with these ignored, as `nohup` does, and the tests' own processes inherit that.
for name in ("SIGINT", "SIGQUIT", "SIGHUP"):
    if (number := getattr(signal, name, None)) and signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, signal.default_int_handler if name == "SIGINT" else signal.SIG_DFL)

if STANDIN := os.environ.get("RUNNER_TEST_STANDIN"):
    assert "torch" not in sys.modules, "a pytest plugin imported torch before the stand-in device could be set up"
    for mask in DEVICE_MASKS:
        os.environ.pop(mask, None)
    os.environ.update(standin.environment(STANDIN))
    sys.path.insert(0, str(standin.SITE))


def pytest_xdist_auto_num_workers(config):
    """One process for each core, but not for tests named by their path, nor where they would share a real device."""
    return 0 if config.option.file_or_dir or inventory()["accelerators"] else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports torch and transformers, whose objects the garbage collector would search again and again."""
    with uncollected():
        return (yield)


def _why_not_on_the_standin(item):
    mark = STANDIN and item.get_closest_marker("real_hardware")
    return mark and f"needs real hardware: {mark.args[0]}"


def _why_absent(marker):
    if marker == "triton":
        return None if find_spec("triton") else "Triton is not installed"
    if marker == "xla":
        return None if find_spec("torch_xla") else "torch-xla is not installed"
    if marker == "tpu" and STANDIN != "tpu" and not os.environ.get("RUNNER_TEST_TPU"):
        return "set RUNNER_TEST_TPU=1 on a TPU host"
    from runner.worker.backends import BACKENDS

    return None if BACKENDS[marker].offered() else BACKENDS[marker].why_absent()


def pytest_runtest_setup(item):
    if why := _why_not_on_the_standin(item):
        pytest.skip(why)
    for marker in ("cuda", "mps", "tpu", "xla", "triton"):
        if item.get_closest_marker(marker) and (why := _why_absent(marker)):
            pytest.skip(why)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Where CI has built an environment for a marker, a skip means that the environment is broken."""
    report = yield
    required = any(map(item.get_closest_marker, os.environ.get("RUNNER_TEST_REQUIRE", "").split()))
    if report.skipped and required and not _why_not_on_the_standin(item):
        report.outcome, report.longrepr = "failed", f"must run here, but was skipped: {report.longrepr}"
    return report


@pytest.fixture(autouse=True, scope="session")
def one_inventory_for_run_check():
    """Where NVML may be installed, as with LD_LIBRARY_PATH set, each inventory starts a process to ask it.

    A test that makes up a machine gives it to `run_check` as `machine`.
    """
    with pytest.MonkeyPatch.context() as patch:
        if "runner.testing" in sys.modules:  # Importing it here would import torch for tests that need none.
            patch.setattr("runner.testing.inventory", cache(inventory))
        yield


@pytest.fixture(autouse=True)
def every_standin_device_is_visible(request):
    """The stand-in obeys the device masks, but the caller's masks are meant for the real devices."""
    if request.node.get_closest_marker("standin"):
        monkeypatch = request.getfixturevalue("monkeypatch")
        for mask in DEVICE_MASKS:
            monkeypatch.delenv(mask, raising=False)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)
