"""Notices the classes and functions that loading a model replaces, so that another model can run without that."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from runner.core.process.collector import collector_paused

ABSENT = object()
# These patch themselves as they are first used, or are no part of any model.
NOT_PATCHED = ("runner", "torch._dynamo", "torch._inductor", "torch._functorch", "torch.optim", "torch.fx", "triton")


class Patches:
    """What one block of code has replaced in the modules that were imported before it, and in their classes."""

    def __init__(self) -> None:
        self._changes: list[tuple[Any, str, Any, Any]] = []  # Each has an owner, a name, and the old and new value.

    @contextmanager
    def recording(self) -> Iterator[None]:
        with collector_paused():
            snapshot = [(owner, vars(owner).copy()) for owner in _owners()]
        yield
        for owner, before in snapshot:
            for name, new in [item for item in vars(owner).items() if before.get(item[0], ABSENT) is not item[1]]:
                old = before.get(name, ABSENT)
                overrides = old is ABSENT and isinstance(owner, type) and any(hasattr(b, name) for b in owner.__bases__)
                if _is_code(new if overrides else old):
                    self._changes.append((owner, name, old, new))

    def set(self, applied: bool) -> None:
        for owner, name, old, new in self._changes if applied else reversed(self._changes):
            value = new if applied else old
            if value is not ABSENT:
                setattr(owner, name, value)
            elif name in vars(owner):
                delattr(owner, name)

    @contextmanager
    def switched(self, applied: bool) -> Iterator[None]:
        self.set(applied)
        try:
            yield
        finally:
            self.set(not applied)


def shared_patch(model: nn.Module, reference: nn.Module) -> str:
    """Describes a `forward` that another package has put into a class of the reference, if there is one."""
    for kind in {type(part) for part in reference.modules()} & {type(part) for part in model.modules()}:
        owner = next(base for base in kind.__mro__ if "forward" in vars(base))
        if isinstance(forward := vars(owner)["forward"], FunctionType):
            source = getattr(inspect.unwrap(forward), "__globals__", {}).get("__name__", owner.__module__)
            if source.partition(".")[0] != owner.__module__.partition(".")[0]:
                return f"{owner.__name__}.forward comes from {source}"
    return ""


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, (staticmethod, classmethod, property))


def _owners() -> Iterator[Any]:
    for name, module in list(sys.modules.items()):
        is_standard = name.partition(".")[0] in sys.stdlib_module_names
        is_left_out = any(name == package or name.startswith(f"{package}.") for package in NOT_PATCHED)
        if isinstance(module, ModuleType) and not is_standard and not is_left_out:
            yield module
            classes = (value for value in list(vars(module).values()) if issubclass(type(value), type))
            yield from (value for value in classes if vars(value).get("__module__") == name)
