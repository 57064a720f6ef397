"""Detects the changes to torch that cannot be undone after a case: open modes, patches, kernels, rare settings."""

import re
import sys
from collections.abc import Iterator, Mapping
from operator import is_
from typing import Any

from runner.worker.pytorch import compat
from runner.worker.pytorch.flags import flag_values, rare_values

# A model computes with these modules. Scanning all of torch around each case would take several times as long.
WATCHED = re.compile(
    r"torch(\.(nn|optim|autograd|amp|backends|linalg|fft|special|sparse|distributions)(\.[a-z]\w*)*"
    r"|\.(functional|random|cuda|mps|xpu|utils\.checkpoint|_C\._nn|_VF|_tensor))?"
)
# These parts of torch wrap a few of its functions when they are first used, which is no patch of the user's.
SELF_PATCHING = ("torch._dynamo", "torch._compile", "torch.optim.optimizer")


class Snapshot:
    """torch's state at one moment. With `flags`, it includes the settings that are restored after each case."""

    def __init__(self, flags: bool) -> None:
        self._flags = flags
        self._state = self._read()
        self._owners = [(owner, dict(vars(owner))) for owner in _owners()]

    def differences(self) -> list[str]:
        """Returns the names of the settings and functions that have changed since the snapshot."""
        now = self._read()
        patched = (name for owner, before in self._owners for name in _patched(owner, before))
        return [*(name for name, value in self._state.items() if now[name] != value), *patched]

    def _read(self) -> dict[str, object]:
        return {
            **compat.dispatcher_state(),
            "compiler": compat.compiler_state(),
            "rare flags": rare_values(),
            "flags": self._flags and flag_values(),
        }


def _owners() -> Iterator[Any]:
    """Yields the watched modules, and the classes that they define."""
    for name, module in list(sys.modules.items()):
        if WATCHED.fullmatch(name):
            yield module
            classes = (value for value in list(vars(module).values()) if issubclass(type(value), type))
            yield from (value for value in classes if value.__module__ == name)


def _patched(owner: Any, before: Mapping[str, Any]) -> Iterator[str]:
    """Yields the names of the functions of a module or class that are no longer those in `before`."""
    now = vars(owner)
    if len(now) == len(before) and all(map(is_, now.values(), before.values())):
        return
    bases = owner.__mro__[1:] if isinstance(owner, type) else ()
    for name in now.keys() | before.keys():
        inherited = next((vars(base)[name] for base in bases if name in vars(base)), None)
        old, new = before.get(name, inherited), now.get(name, inherited)
        is_code = callable(old) or hasattr(type(old), "__get__")
        if old is not new and is_code and not _is_torchs_wrapper(new):
            yield f"{owner.__name__}.{name}"


def _is_torchs_wrapper(function: Any) -> bool:
    """Returns whether torch defined the function. `__module__` cannot tell: a wrapper copies that of what it wraps."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(SELF_PATCHING)
