"""The command that runs one case again."""

import shlex
from collections.abc import Mapping

from runner.accelerators.targets import read_target
from runner.suite.plan import Case, Plan, each_of


def rerun_command(plan: Plan, case: Case, env: Mapping[str, str] | None = None, target: str | None = None) -> str:
    """Returns the command as a line for a shell. `target` is the one to name, if that is not the case's own."""
    request, name, target = plan.request, case.name, target or case.target
    if request.texts:  # A suite that is a mapping has no file to name.
        return f"{''.join(f'with {key}={value}, ' for key, value in (env or {}).items())}runner.run(..., k={name!r})"
    suites = [f"./{suite}" if suite.startswith("-") else suite for suite in request.suites]
    words = [*(f"{variable}={value}" for variable, value in (env or {}).items()), "runner", "run", *suites]
    # Any other target would be opened, though no case then runs on it.
    own = [typed for typed in request.targets if read_target(typed) in (target, each_of(target))]
    for typed in own or request.targets:
        words += ["--target", typed]
    for variable, value in request.variables.items():
        words += ["--set", f"{variable}={plan.redact.variable(variable, value)}"]
    if request.seed is not None:
        words += ["--seed", str(request.seed)]
    if request.against:
        words += ["--against", f"./{request.against}" if request.against.startswith("-") else request.against]
    return shlex.join([*words, *([f"-k{name}"] if name.startswith("-") else ["-k", name])])
