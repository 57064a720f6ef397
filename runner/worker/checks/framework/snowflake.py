"""Checks Snowflake ML's files and requirements. The package is never imported, so it cannot connect to anything."""

import csv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

from runner.core.contract import Context, Failure, Values
from runner.machine.packages import installed_version
from runner.worker.checks.framework import DISTRIBUTIONS


def verify(ctx: Context, compute: bool) -> Values:
    name, _ = DISTRIBUTIONS["snowflake"]
    package = distribution(name)
    files = [row[0] for row in csv.reader((package.read_text("RECORD") or "").splitlines()) if row]
    if lost := [file for file in files if file.endswith(".py") and not Path(str(package.locate_file(file))).exists()]:
        raise Failure(f"{name} is installed but broken: {len(lost)} of its files are gone, such as {lost[0]}")
    needs = [need for need in map(Requirement, package.requires or []) if _applies(need)]
    if absent := [need.name for need in needs if not installed_version(need.name)]:
        raise Failure(f"{name} is installed but broken: it needs {', '.join(absent)}")
    for need in needs:
        version = installed_version(need.name) or ""
        if not need.specifier.contains(version, prereleases=True):
            ctx.warn(f"{name} asks for {need.name}{need.specifier}, but {version} is installed")
    return {"computed": False}


def _applies(need: Requirement) -> bool:
    return need.marker is None or need.marker.evaluate({"extra": ""})
