"""Reads a case's `options`: the arguments of `torch.compile`, and settings of inductor, dynamo and functorch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from runner.core.contract import Skip
from runner.core.documents.problems import quote, suggest
from runner.worker.backends import Backend
from runner.worker.pytorch import compat

COMPILE_ARGUMENTS = ("backend", "mode", "dynamic", "fullgraph")
# For each type that a setting can have, this gives its name in messages and the types that a suite may give for it.
ACCEPTED_TYPES: dict[type, tuple[str, tuple[type, ...]]] = {
    bool: ("true or false", (bool,)),
    int: ("a whole number", (int,)),
    float: ("a number", (int, float)),
    str: ("text", (str,)),
}


@dataclass(frozen=True)
class CompileSettings:
    compiler: str  # the name of a `torch.compile` backend
    dynamic: bool | None
    fullgraph: bool
    changes: dict[str, dict[str, Any]]  # the settings to change, under `inductor`, `dynamo` and `functorch`

    @classmethod
    def read(cls, options: dict[str, Any], backend: Backend) -> "CompileSettings":
        compiler = options.get("backend") or backend.compiler()
        mode = options.get("mode", "default")
        if "backend" in options and compiler not in (known := torch.compiler.list_backends(())):
            raise ValueError(f"`options`: torch.compile has no backend {quote(compiler)}{suggest(compiler, known)}")
        changes = {"inductor": {} if mode == "default" else compat.settings_of_mode(mode)}
        for key, value in _flattened({key: value for key, value in options.items() if key not in COMPILE_ARGUMENTS}):
            part, name, current = _look_up(key)
            changes.setdefault(part, {})[name] = _validated(key, value, current)
        if changes["inductor"] and compiler != "inductor":
            why = f"`options` has a mode or a setting of inductor, and {backend.device} is compiled by {compiler}"
            raise Skip(f"not applicable: {why}", applicable=False)
        # A device that compiles a program for each shape, as XLA does, has no use for symbolic shapes.
        dynamic = options.get("dynamic", False if backend.compiles_each_shape else None)
        return cls(compiler, dynamic, options.get("fullgraph", False), changes)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for part, changes in self.changes.items():
                if changes:
                    stack.enter_context(compat.compiler_config(part).patch(changes))
            yield


def _flattened(options: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in options.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _look_up(key: str) -> tuple[str, str, Any]:
    """Returns which part of the compiler has the setting `key`, the setting's name there, and its current value."""
    # A suite may write `torch._inductor.config.x`, `inductor.x`, `options.x` or just `x`.
    typed = key.replace("-", "_").removeprefix("torch._").replace(".config.", ".", 1).removeprefix("options.")
    names = list(COMPILE_ARGUMENTS)
    for part in compat.COMPILER_PARTS:
        known = compat.compiler_config(part).get_config_copy()
        if (name := typed.removeprefix(f"{part}.")) in known:
            return part, name, known[name]
        names += known
    bare = typed.partition(".")[2] if typed.partition(".")[0] in compat.COMPILER_PARTS else typed
    close = suggest(bare, [name for name in names if name[:1] == bare[:1]])
    where = ", ".join(f"torch._{part}.config" for part in compat.COMPILER_PARTS)
    hint = close if "?" in close else f"; it takes {', '.join(COMPILE_ARGUMENTS)}, and the names in {where}"
    raise ValueError(f"`options`: torch {torch.__version__} has no compiler setting {quote(key)}{hint}")


def _validated(key: str, value: Any, current: Any) -> Any:
    if isinstance(current, str) and value is False:
        return "off"  # YAML reads a bare `off` as false.
    wanted, types = ACCEPTED_TYPES.get(type(current), ("", (type(value),)))
    if type(value) not in types:
        raise ValueError(f"`options`: {quote(key)} takes {wanted}, not {quote(str(value))}")
    return value
