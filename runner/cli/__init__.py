"""The command line: arguments in, exit code out."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from importlib import import_module
from types import ModuleType

from runner.cli import conventions
from runner.core.process.collector import uncollected
from runner.core.process.signals import held_back


def main(argv: Sequence[str] | None = None) -> int:
    words, began = [*(sys.argv[1:] if argv is None else argv)], time.monotonic()
    if conventions.asks_for_health(words):
        return _health(words, began)
    # A signal that comes during the imports waits until the run can report it: torchrun sends one to every rank as
    # soon as one fails to start.
    with held_back() if words[:1] == ["run"] else nullcontext():
        return int(load("dispatch").dispatch(words, began))


def _health(words: list[str], began: float) -> int:
    """Runs `runner health`. An exception must not exit with 1, or a broken installation would drain every node."""
    try:
        with held_back():
            return int(load("health").main(words, began))
    except Exception as error:
        with suppress(OSError):
            os.write(1, f"UNKNOWN runner cannot run: {type(error).__name__}".encode()[:79] + b"\n")
        return conventions.CONVENTIONS[conventions.meant(words)][-1]


def load(name: str) -> ModuleType:
    """Imports a command's module. Only the command that was asked for is imported."""
    with uncollected():
        return import_module(f"runner.cli.{name}")
