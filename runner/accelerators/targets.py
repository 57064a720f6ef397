"""The names that a target may have, known without importing torch or any backend."""

import re
from functools import cache
from typing import TYPE_CHECKING

from runner.accelerators.hardware import tables
from runner.core.documents.problems import quote, suggest
from runner.core.documents.scalars import fold
from runner.core.resources import PACKAGE

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

WHOLE_MACHINE = ("auto", "accelerator")  # these stand for whatever the machine has, so they answer for all of it
ENTRY_POINT_GROUP = "runner.backends"
UNNUMBERED = ("cpu", "mps")


@cache
def built_in_families() -> tuple[str, ...]:
    """Returns the built-in backends. Each is a file of its name that ends by assigning `BACKEND`."""
    files = sorted((PACKAGE / "worker" / "backends").glob("*.py"))
    return tuple(path.stem for path in files if b"\nBACKEND = " in path.read_bytes())


@cache
def vendor_entry_points() -> "dict[str, EntryPoint]":
    from importlib.metadata import entry_points  # takes a tenth of a second

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def families() -> tuple[str, ...]:
    return tuple(dict.fromkeys([*built_in_families(), *tables()["out_of_tree"], *vendor_entry_points()]))


def answers_for_machine(target: str | None) -> bool:
    return (target or "").partition(":")[0] in WHOLE_MACHINE


def read_target(text: str) -> str:
    family, colon, index = (part.strip() for part in fold(text).partition(":"))
    family = family if family in WHOLE_MACHINE else _family(family)
    if not family:
        names = (*families(), *WHOLE_MACHINE)
        typed = fold(text).partition(":")[0].strip()
        advice = "; did you mean 'cuda', or 'accelerator' for any kind?" if typed == "gpu" else suggest(typed, names)
        raise ValueError(f"unknown target {quote(text)}{advice}")
    if not colon:
        return family
    if family in UNNUMBERED or not re.fullmatch(r"[0-9]{1,3}|\*", index):
        raise ValueError(f"unknown target {quote(text)}; all but {' and '.join(UNNUMBERED)} take :N or :*")
    return f"{family}:{index if index == '*' else int(index)}"


def read_backend(text: str) -> str:
    if family := "accelerator" if fold(text) == "accelerator" else _family(fold(text)):
        return family
    raise ValueError(f"{quote(text)} is not a choice here{suggest(text, (*families(), 'accelerator'))}")


def _family(folded: str) -> str:
    """Returns a backend's own spelling of its name, or nothing."""
    if folded in built_in_families():
        return folded
    return next((name for name in families() if fold(name) == folded), "")


FORMATS = {"target": read_target, "backend": read_backend}  # for a suite's schema
