"""Device families behind one interface, and finding the one that a target names."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

from runner.accelerators.targets import WHOLE_MACHINE, built_in_families, vendor_entry_points
from runner.core.contract import Failure
from runner.core.units import counted
from runner.worker.backends.accelerator import out_of_tree
from runner.worker.backends.base import Backend, Graph, Memory

__all__ = ["BACKENDS", "Backend", "Graph", "Memory", "available", "best", "open_backend"]


def _vendors() -> list[type[Backend]]:
    return [_vendor(name, point.load) for name, point in vendor_entry_points().items()]


def _vendor(name: str, load: Callable[[], object]) -> type[Backend]:
    """Loads a vendor's backend. One that fails stays in the table, so that `auto` cannot pass over its device."""
    try:
        kind = load()
        if not (isinstance(kind, type) and issubclass(kind, Backend) and getattr(kind, "family", None) == name):
            raise TypeError(f"its entry point must name a subclass of runner.Backend whose `family` is {name!r}")
    except Exception as error:
        cause = error

        class Unloadable(Backend):
            family = name

            @classmethod
            def offered(cls) -> bool:
                raise ImportError(f"backend {name!r} cannot be loaded: {type(cause).__name__}: {cause}") from cause

        return Unloadable
    return kind


def _table() -> dict[str, type[Backend]]:
    """Returns the backends by family. A family's own file replaces the generic one, and a vendor's either."""
    built_in = [import_module(f"{__name__}.{family}").BACKEND for family in built_in_families()]
    by_family = {kind.family: kind for kind in (*out_of_tree(), *built_in, *_vendors())}
    return dict(sorted(by_family.items(), key=lambda item: -item[1].priority))


BACKENDS = _table()  # the best first


def available() -> list[str]:
    """Returns the families that torch offers here. Whether one works is known only once it has been opened."""
    names: list[str] = []
    for kind in BACKENDS.values():
        with suppress(Exception):  # it is not available; `best` raises the error for a target that could mean it
            names += kind.families if kind.offered() else ()
    return list(dict.fromkeys(names))


def best(family: str = "auto") -> type[Backend] | None:
    """Returns the backend that a target's name stands for here."""
    return next((kind for kind in BACKENDS.values() if family in ("auto", *kind.families) and kind.offered()), None)


def open_backend(target: str, report: Callable[..., None] = lambda **facts: None) -> Backend:
    """Opens a target and proves that it runs a kernel. Each fact is reported before a step that could hang."""
    family, _, index = target.partition(":")
    report(available=available())
    kind = best(family)
    if kind is None:
        why = "torch can use no GPU or TPU here" if family in WHOLE_MACHINE else BACKENDS[family].why_absent()
        raise Failure(f"target {target} is missing: {why}")
    report(families=kind.families, numbered=kind.numbered, single_process=kind.single_process)
    count, number = kind.indexable(), int(index) if index.isdigit() else 0
    report(indexable=count)
    if number >= count:
        raise Failure(f"target {target} is missing: torch sees {counted(count, f'{kind.family} device')}")
    report(device=kind.name_of(number))
    backend = kind(number)
    report(**backend.facts())
    backend.first_probe()
    return backend
