"""The file runner_watch.pth runs in every Python of an environment, so it must load only what is installed there."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from runner.core.watching import STARTUP

HOOK = "runner/core/startup/_runner_startup.py"


@pytest.mark.skipif(sys.platform == "win32", reason="needs the layout of a POSIX environment")
@pytest.mark.parametrize(
    ("flags", "watched", "printed"), [([], True, {"installed"}), ([], False, set()), (["-I"], True, set())]
)
def test_it_runs_only_the_installed_file_under_watch_and_never_in_an_isolated_python(project, flags, watched, printed):
    venv.create(home := project.folder / "environment", symlinks=True)
    packages = next(home.glob("lib/*/site-packages"))
    shutil.copy(STARTUP / "runner_watch.pth", packages)
    project.write(packages / HOOK, "print('installed')")
    project.write(HOOK, "print('foreign')")
    env = {"PYTHONPATH": str(project.folder)} | ({"RUNNER_WATCH": str(project.folder)} if watched else {})
    output = subprocess.check_output([home / "bin/python", *flags, "-c", "pass"], env=os.environ | env, text=True)
    assert set(output.split()) == printed
