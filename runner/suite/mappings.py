"""Turns a suite that is a Python mapping into YAML, so that it is read and validated like any other."""

import itertools
import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import yaml

from runner.core.documents import limits, scalars
from runner.core.documents.problems import Problem, Source, SuiteError

# The values under these keys are passed to the user's code, so an object among them is written as `{import: ...}`.
ARGUMENTS = ("args", "inputs", "input")
MAX_VALUES = 10**6

Namer = Callable[[Any], str]


class _Dumper(yaml.SafeDumper):
    """Quotes the text that our reader would take for a number, such as `1e5`. YAML 1.1 takes it for text."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(f"^{scalars.NUMBER}$"), list("-+.0123456789"))


def as_yaml(suite: Mapping[str, Any], name_of: Namer) -> str:
    """Returns the suite's text, or raises SuiteError.

    `name_of` returns the `module:name` that stands for a Python object, and raises ValueError if there is none.
    """
    count = itertools.count()

    def plain(value: Any, keys: tuple[Any, ...]) -> Any:
        if len(keys) > limits.MAX_DEPTH or next(count) > MAX_VALUES:
            raise SuiteError([Problem(Source("suite"), f"it has over {MAX_VALUES:,} values, or is {limits.TOO_DEEP}")])
        if isinstance(value, Mapping):
            return {plain(key, ()): plain(item, (*keys, key)) for key, item in value.items()}
        if isinstance(value, (list, tuple, range)):
            return [plain(item, (*keys, position)) for position, item in enumerate(value)]
        is_argument = any(key in ARGUMENTS for key in keys) and keys[-1] not in ("import", "dtype")
        is_argument |= keys[-1:] == ("dtype",) and "args" in keys
        try:
            return _scalar(value, is_argument, name_of)
        except ValueError as error:
            raise SuiteError([Problem(Source(".".join(["suite", *map(str, keys)])), str(error))]) from None

    return yaml.dump(plain(suite, ()), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**6)


def _scalar(value: Any, is_argument: bool, name_of: Namer) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, (str, os.PathLike)):
        text = str.__str__(os.fspath(value))  # The text of an enum member is its value.
        return name_of(text) if text.startswith("__main__:") else text
    if isinstance(value, Real):  # NumPy's numbers are among these.
        return int(value) if isinstance(value, Integral) else float(value)
    if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device"):
        if not is_argument or type(value).__name__ == "device":
            return str(value)
        return {"import": str(value).replace(".", ":")}
    name = name_of(value)
    return {"import": name, "call": False} if is_argument else name


def import_name(value: Any) -> str:
    """Returns the name by which another process can import a class or a function. Raises ValueError if it cannot."""
    if isinstance(value, str):
        return value
    owner = getattr(value, "__self__", None)
    if isinstance(owner, type):  # `MyFunction.apply` is defined in torch, but belongs to the user's class.
        name = f"{owner.__module__}:{owner.__qualname__}.{value.__name__}"
    else:
        name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
    for candidate in (name, f"{name.partition(':')[0]}:{getattr(value, '__name__', '')}"):
        with suppress(ImportError, AttributeError, ValueError):
            if callable(value) and pkgutil.resolve_name(candidate) == value:
                return candidate
    kind = type(value)
    if kind.__module__ == "__main__":
        return f"__main__:{kind.__name__}"  # The reader says what to do about this.
    raise ValueError(
        f"cases run in other processes, which cannot import this {kind.__name__}; give a class or a function from the "
        "top level of a module, and a tensor as {file: PATH}, or check it in this process with runner.testing.run_check"
    )
