"""Gives names to the caller's own modules, functions and tensors, so that a case in this process can import them."""

import itertools
import pkgutil
import re
import sys
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from runner.suite.mappings import import_name
from runner.worker.models.deep_copy import deep_copy
from runner.worker.user_modules import LIVE

# A loaded model is kept under its description, so a later call must not use the same names for other objects.
_numbers = itertools.count(1)


class LiveObjects(ExitStack):
    """Makes the caller's objects importable until this context ends. A case gets copies of modules and tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.device = torch.device("cpu")  # This becomes the accelerator of the objects, if they are on one.
        self._names: dict[int, tuple[str, Any]] = {}  # Each object is kept too, so that its `id` stays its own.

    def name_of(self, value: Any) -> str:
        """Returns a `module:name` for the object. A tensor that is given twice stays one tensor."""
        if isinstance(value, str):  # It names something in `__main__`.
            try:
                value = pkgutil.resolve_name(value)
            except AttributeError as error:
                raise ValueError(str(error)) from None
        with suppress(ValueError):
            if not (name := import_name(value)).startswith("__main__:"):
                return name
        if id(value) not in self._names:
            module = ModuleType(f"{LIVE}{next(_numbers)}")
            own_name = getattr(value, "__name__", "")
            attribute = own_name if re.fullmatch(r"[A-Za-z]\w*", own_name) else type(value).__name__
            setattr(module, attribute, self._copy_for_case(value))
            sys.modules[module.__name__] = module
            self.callback(sys.modules.pop, module.__name__, None)
            self._names[id(value)] = f"{module.__name__}:{attribute}", value
        return self._names[id(value)][0]

    def _copy_for_case(self, value: Any) -> Any:
        """Returns what the case gets in the object's place: a tensor on the host, or a copy of a module."""
        if isinstance(value, Tensor):
            self._note_device(value)
            return value.detach().to("cpu", copy=True)
        if isinstance(value, nn.Module):
            for tensor in (*value.parameters(), *value.buffers()):
                self._note_device(tensor)
            return deep_copy(value, {})
        return value

    def _note_device(self, tensor: Tensor) -> None:
        if not tensor.is_cpu:
            self.device = tensor.device
