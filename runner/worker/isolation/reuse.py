"""Decides which cases may share a worker once it has run the user's own code.

torch's flags and the environment are put back after each case. A patched function or a mode that was left open cannot
be undone safely, so it is only noticed, and the next case that must not see it gets a new process.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from runner.core.contract import BUILT_IN
from runner.worker.user_modules import import_check, locate, make_importable, switch_to


class Declined(BaseException):
    """The case needs a worker in which no other code of the user's has run."""


class WorkerReuse:
    """Tracks what the user's code has changed in this worker, and so which cases it can still run."""

    def __init__(self) -> None:
        self.spoiled = False  # a case has changed the process, so that no other case may follow
        self._code: dict[str, Any] = {}  # the current case's plugin and model, each None if it is built in
        self._reserved: dict[str, Any] = {}  # a plugin or model whose loading changed the process, now kept for it
        self._sources: object = None  # the folders and modules that the user's code last came from
        self._imported: set[tuple[str, str | None]] = set()

    def admit(self, origin: tuple[str, str | None], model: Mapping[str, Any] | None, seed: int) -> None:
        """Imports the case's check, or raises Declined if the case needs a new worker."""
        plugin = None if origin[0].startswith(BUILT_IN) else origin
        own_model = model if model and "path" in model else {}
        paired = (model or {}).get("reference", {})
        own_model = own_model or (paired if "path" in paired else {})
        self._code = {"plugin": plugin, "model": (model, seed) if own_model else None}
        if paired and own_model and "model" not in self._reserved:
            if self._sources:  # An earlier model may have patched the classes of this one's reference.
                raise Declined
            self._reserved["model"] = self._code["model"]
        if any(self._code[part] != owner for part, owner in self._reserved.items()):
            raise Declined
        if plugin or own_model:
            folders, module = locate(*origin)
            folders = [*own_model.get("path", ()), *folders]
            module = own_model.get("import", module)
            if self._sources not in (None, (folders, module, plugin)) and not switch_to(folders, module):
                raise Declined
            self._sources = folders, module, plugin
        if origin not in self._imported:
            with self.loading("plugin", settings=True):
                import_check(*origin)
            self._imported.add(origin)
            if own_model:  # the model's folders come first again, even if the model is built already
                make_importable(own_model["path"], own_model.get("import", ""))

    @contextmanager
    def loading(self, part: str, settings: bool = False) -> Iterator[None]:
        """Wraps the loading of the `plugin` or the `model`. If that changes the process, the worker is kept for it."""
        if not self._code[part]:
            yield
            return
        before, flags = _State(settings), _flags()
        try:
            yield
        except BaseException:
            self.spoiled |= before.changed()  # the next case would load it again, on top of the half-done changes
            raise
        if before.changed() or before.torch_was_imported():
            self._reserved[part] = self._code[part]
        # The flags that a model sets as it is built are restored after this case, so its next case must build it anew.
        if not settings and flags and flags != _flags():
            self.spoiled = True

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wraps the run of a case. If the user's code changes the process, no other case may follow."""
        if not any(self._code.values()):
            yield
            return
        before = _State(settings=False)
        try:
            yield
        finally:
            self.spoiled |= before.changed()
            if before.torch_was_imported():  # there is no earlier snapshot of torch to compare with
                self._reserved |= self._code


class _State:
    """The process's state at one moment.

    `settings` adds the environment and torch's flags. Those are restored after a case, but a plugin is imported before
    its case begins.
    """

    def __init__(self, settings: bool) -> None:
        self._environment = _environment() if settings else None
        self._torch = None
        if "torch" in sys.modules:
            from runner.worker.isolation.leftovers import Snapshot

            self._torch = Snapshot(flags=settings)

    def changed(self) -> bool:
        return self._environment not in (None, _environment()) or bool(self._torch and self._torch.differences())

    def torch_was_imported(self) -> bool:
        return self._torch is None and "torch" in sys.modules


def _flags() -> list[Any]:
    if "torch" not in sys.modules:
        return []
    from runner.worker.pytorch.flags import flag_values

    return flag_values()


def _environment() -> object:
    folder = os.stat(os.curdir)  # noqa: PTH116  # unlike the folder's name, this is known even after its deletion
    return dict(os.environ), folder.st_dev, folder.st_ino, sys.stdout, sys.stderr
