"""A declarative test runner for ML accelerators.

`run` runs suites from Python, and `watch` checks a block of code. `check`, `Context`, `Failure`, `Skip` and `trusted`
are what a plugin needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.core.contract import Context, Failure, Skip, check
    from runner.core.documents.problems import SuiteError
    from runner.core.results import Outcome, Results
    from runner.core.trusted import trusted
    from runner.engine.run import run
    from runner.worker.backends.base import Backend, Memory
    from runner.worker.block import watch

__version__ = "0.1.0"
__all__ = [
    "Backend",
    "Context",
    "Failure",
    "Memory",
    "Outcome",
    "Results",
    "Skip",
    "SuiteError",
    "check",
    "run",
    "trusted",
    "watch",
]

# Imported on first use: a worker has no need of the YAML and schema libraries, nor `--help` of anything.
_HOMES = {
    "run": "engine.run",
    "watch": "worker.block",
    "SuiteError": "core.documents.problems",
    "trusted": "core.trusted",
    **dict.fromkeys(["Backend", "Memory"], "worker.backends.base"),
    **dict.fromkeys(["Outcome", "Results"], "core.results"),
    **dict.fromkeys(["Context", "Failure", "Skip", "check"], "core.contract"),
}


def __getattr__(name: str) -> Any:
    if name == "accelerators":  # it is public, so `import runner` must be enough to reach it
        return import_module("runner.accelerators")
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(import_module(f"runner.{_HOMES[name]}"), name)
