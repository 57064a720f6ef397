"""Which cases may share a worker once it has run the user's own code.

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
    def __init__(self) -> None:
        self.spoiled = False  # by a case itself, so that no other may follow
        self._code: dict[str, Any] = {}  # the plugin and the model of the case at hand, where they are the user's
        self._reserved: dict[str, Any] = {}  # those that changed the process as they were loaded
        self._sources: object = None  # where the last of them came from
        self._imported: set[tuple[str, str | None]] = set()

    def admit(self, origin: tuple[str, str | None], model: Mapping[str, Any] | None, seed: int) -> None:
        """Import the case's check, or raise Declined."""
        plugin = None if origin[0].startswith(BUILT_IN) else origin
        self._code = {"plugin": plugin, "model": (model, seed) if model and "path" in model else None}
        if any(self._code[part] != owner for part, owner in self._reserved.items()):
            raise Declined
        (folders, module), own = locate(*origin), model if model and "path" in model else {}
        if plugin or own:
            sources = ([*own.get("path", ()), *folders], own.get("import", module)), plugin
            if self._sources not in (None, sources) and not switch_to(*sources[0]):
                raise Declined
            self._sources = sources
        if origin not in self._imported:
            with self.loading("plugin", settings=True):
                import_check(*origin)
            self._imported.add(origin)
            if own:  # the model's folders come first again, also if it is built already
                make_importable(own["path"], own.get("import", ""))

    @contextmanager
    def loading(self, part: str, settings: bool = False) -> Iterator[None]:
        """What a plugin or a model changes as it is imported or built belongs to it, and stays for its own cases."""
        if not self._code[part]:
            yield
            return
        before, flags = _State(settings), _flags()
        try:
            yield
        except BaseException:
            self.spoiled |= before.changed()  # it would be loaded again, on top of the half that it has done
            raise
        if before.changed() or before.torch_arrived():
            self._reserved[part] = self._code[part]
        if not settings and flags and flags != _flags():  # they are put back after this case, and its next needs them
            self.spoiled = True

    @contextmanager
    def running(self) -> Iterator[None]:
        if not any(self._code.values()):
            yield
            return
        before = _State(settings=False)
        try:
            yield
        finally:
            self.spoiled |= before.changed()
            if before.torch_arrived():  # so there is nothing to compare it with
                self._reserved |= self._code


class _State:
    """`settings` adds what is put back after a case: a plugin is imported before that begins."""

    def __init__(self, settings: bool) -> None:
        self._environment = _environment() if settings else None
        self._torch = None
        if "torch" in sys.modules:
            from runner.worker.isolation.leftovers import Snapshot

            self._torch = Snapshot(flags=settings)

    def changed(self) -> bool:
        return self._environment not in (None, _environment()) or bool(self._torch and self._torch.differences())

    def torch_arrived(self) -> bool:
        return self._torch is None and "torch" in sys.modules


def _flags() -> list[Any]:
    if "torch" not in sys.modules:
        return []
    from runner.worker.pytorch.flags import flag_values

    return flag_values()


def _environment() -> object:
    folder = os.stat(os.curdir)  # noqa: PTH116  # unlike its name, this is known even once it has been deleted
    return dict(os.environ), folder.st_dev, folder.st_ino, sys.stdout, sys.stderr
