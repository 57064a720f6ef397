"""Finding plugins, and asking a worker for their schemas, so that the parent never imports one."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from runner.core.process.protocol import Ending

ENTRY_POINT_GROUP = "runner.checks"
IMPORT_TIMEOUT = 120.0


class Origin(NamedTuple):
    module: str  # a module's name or a .py file
    folder: str | None = None  # the suite's, which is importable


class PluginError(Exception):
    pass


@cache
def installed_plugins() -> tuple[Origin, ...]:
    from importlib.metadata import entry_points

    return tuple(Origin(point.module) for point in entry_points(group=ENTRY_POINT_GROUP))


def describe(origin: Origin, env: dict[str, str], stopped: Callable[[], object]) -> dict[str, dict[str, Any]]:
    """Returns the schema of each check that the plugin registers."""
    from runner.core.process.worker import Worker

    with Worker(env, stopped) as worker:
        reply = worker.call({"op": "describe", "origin": origin}, IMPORT_TIMEOUT)
    if reply.ending is not Ending.RETURNED:
        raise PluginError(f"plugin {origin.module!r} cannot be loaded: {reply.message}")
    if not reply.values:
        raise PluginError(f"plugin {origin.module!r} defines no check; decorate a function with @runner.check")
    return reply.values
