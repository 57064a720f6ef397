"""What code can leave behind in torch that no flag puts back: open modes, patches, kernels, rare settings."""

import re
import sys
from collections.abc import Iterator, Mapping
from operator import is_
from typing import Any

from runner.worker.pytorch import compat
from runner.worker.pytorch.flags import flag_values, rare_values

# What a model computes with. All of torch would take several times as long, before and after each case.
WATCHED = re.compile(
    r"torch(\.(nn|optim|autograd|amp|backends|linalg|fft|special|sparse|distributions)(\.[a-z]\w*)*"
    r"|\.(functional|random|cuda|mps|xpu|utils\.checkpoint|_C\._nn|_VF|_tensor))?"
)
SELF_PATCHING = ("torch._dynamo", "torch._compile", "torch.optim.optimizer")  # at first use, they wrap a few functions


class Snapshot:
    def __init__(self, flags: bool) -> None:
        self._flags = flags
        self._state = self._read()
        self._owners = [(owner, dict(vars(owner))) for owner in _owners()]

    def differences(self) -> list[str]:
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
    """The watched modules, and the classes that they define."""
    for name, module in list(sys.modules.items()):
        if WATCHED.fullmatch(name):
            yield module
            classes = (value for value in list(vars(module).values()) if issubclass(type(value), type))
            yield from (value for value in classes if value.__module__ == name)


def _patched(owner: Any, before: Mapping[str, Any]) -> Iterator[str]:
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
    """By where it was defined: a wrapper takes over the `__module__` of what it wraps."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(SELF_PATCHING)
