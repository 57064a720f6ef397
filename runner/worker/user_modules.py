"""Imports the user's modules. Two suites' folders may each hold a module of the same name."""

import sys
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

LIVE = "runner_live_"  # the start of the names of the modules that hold the objects given to `run_check`
_OWN_PATH = tuple(sys.path)
_added_folders: set[str] = set()  # the folders that were put on the path here


def make_importable(folders: list[str], reference: str) -> None:
    """Puts the folders first on the path, and forgets each module whose name now means another file."""
    path = _with(folders, sys.path)
    stale = _found_elsewhere(path, reference)
    for name in [name for name in sys.modules if name.partition(".")[0] in stale]:
        del sys.modules[name]
    _added_folders.update(folders)
    sys.path[:] = path


def switch_to(folders: list[str], reference: str) -> bool:
    """Puts these folders in the place of the earlier ones on the path, and returns whether that was possible.

    It is not if a module was imported that these folders would not give too. Only a new process will do then: a module
    cannot be unloaded, and one that registers an op fails to load twice.
    """
    path = _with(folders, _OWN_PATH)
    if not _added_folders.union(_OWN_PATH).issuperset(sys.path) or _found_elsewhere(path, reference):
        return False
    _added_folders.update(folders)
    sys.path[:] = path
    return True


def locate(module: str, folder: str | None) -> tuple[list[str], str]:
    """Returns the folders and the name under which a check's module, or its .py file, is imported."""
    if folder and module.endswith(".py"):
        file = Path(folder, module)
        return [str(file.parent)], file.stem
    return [folder] if folder else [], module


def import_check(module: str, folder: str | None) -> None:
    folders, name = locate(module, folder)
    if folders:
        make_importable(folders, name)
    import_module(name)


def _with(folders: list[str], path: Iterable[str]) -> list[str]:
    return list(dict.fromkeys([*folders, *path]))


def _found_elsewhere(path: list[str], reference: str) -> set[str]:
    """Returns the imported modules for which `path` gives another file than `sys.path` does.

    It considers the module that `reference` names, and all that were imported since the user's first.
    """
    earlier = _before_the_users()
    if path == sys.path:
        return set()
    names = ((_top_level() - earlier) | {reference.replace(":", ".").partition(".")[0]}) - {"runner"}
    return {name for name in names if name in sys.modules and _place(name, path) != _place(name, sys.path)}


@cache
def _before_the_users() -> frozenset[str]:
    return frozenset(_top_level())


def _top_level() -> set[str]:
    return {name for name in list(sys.modules) if "." not in name}


def _place(name: str, path: list[str]) -> object:
    """Returns a module's file or, for a namespace package, its folders."""
    spec = PathFinder.find_spec(name, path)
    return spec and (spec.origin or list(spec.submodule_search_locations or ()))
