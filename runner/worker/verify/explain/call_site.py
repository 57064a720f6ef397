"""Where in the user's code an op was called."""

import linecache
import sys
import sysconfig
from collections import OrderedDict
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from runner.core.resources import PACKAGE
from runner.worker.pytorch import compat

TORCH_FOLDER, OURS = str(Path(torch.__file__).parent), str(PACKAGE)
BUILT_IN_MODELS = str(Path(OURS, "worker", "models", "builtin.py"))
STANDARD_LIBRARY, SITE = sysconfig.get_path("stdlib"), ("site-packages", "dist-packages")
REMEMBERED = 2**14  # forward calls whose backward has yet to run


@dataclass(frozen=True)
class CallSite:
    modules: tuple[nn.Module, ...] = ()  # those that were running, the innermost first
    file: str = ""
    line: int = 0
    backward: bool = False  # the op belongs to the backward pass of that line
    module: str = ""  # the innermost, by name, in a source that has let go of the modules themselves

    def detached(self) -> "CallSite":
        """It keeps no model alive."""
        if not self.modules:
            return self
        name, kind = self.module_name(), type(self.modules[0]).__name__
        return replace(self, modules=(), module=f"{name} ({kind})" if name else kind)

    def module_name(self) -> str:
        """Its path within the outermost module, which is empty for that one itself."""
        paths = {id(module): name for name, module in self.modules[-1].named_modules()} if self.modules else {}
        return next((paths[id(module)] for module in self.modules if id(module) in paths), "")

    def code(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{'in the backward pass of' if self.backward else 'at'} {self.file}:{self.line}: {text}" * bool(
            self.file
        )


class CallSites:
    """A backward op has no Python stack, so the place of each forward op is kept under its autograd node's number."""

    def __init__(self, modules: bool = True) -> None:
        """Without `modules` it keeps only lines, which is far quicker."""
        self._modules = modules
        self._of_node: OrderedDict[int, CallSite] = OrderedDict()

    def note_forward(self) -> None:
        if torch.is_grad_enabled() and (node := compat.last_node_number()) not in self._of_node:
            self._of_node[node] = _on_the_stack(self._modules)
            if len(self._of_node) > REMEMBERED:
                self._of_node.popitem(last=False)

    def here(self) -> CallSite:
        node = compat.running_node_number()
        if node is None or node not in self._of_node or torch.is_grad_enabled():  # the last: a checkpoint recomputes
            return _on_the_stack()
        forward = self._of_node[node]
        return CallSite(forward.modules, forward.file, forward.line, backward=True)


def _on_the_stack(with_modules: bool = True) -> CallSite:
    """The innermost line outside torch and this package or, for one of torch's own modules, the line of its forward."""
    modules: list[nn.Module] = []
    own = of_torch = None
    frame: FrameType | None = sys._getframe(1)
    while frame and (with_modules or not own):
        name, file = frame.f_code.co_name, frame.f_code.co_filename
        if file.startswith(TORCH_FOLDER):
            if name == compat.MODULE_CALL and with_modules:
                modules.append(frame.f_locals["self"])
            elif name == "forward":
                of_torch = of_torch or (file, frame.f_lineno)
        elif file.startswith(OURS) and file != BUILT_IN_MODELS:
            if modules:  # this is what called the model
                break
        elif not own and (not file.startswith((STANDARD_LIBRARY, "<frozen")) or any(part in file for part in SITE)):
            own = file, frame.f_lineno
        frame = frame.f_back
    return CallSite(tuple(modules), *(own or of_torch or ("", 0)))
