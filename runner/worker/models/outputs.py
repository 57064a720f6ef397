"""Finds and names the tensors in whatever a model returns."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor


def select_outputs(returned: Any, path: str | None = None) -> dict[str, Tensor]:
    """Returns every tensor under `path`, in the order returned. Other objects, such as caches, are passed over."""
    for step in path.split(".") if path else []:
        parts = _parts(returned)
        if step in parts:
            returned = parts[step]
        elif step.removeprefix("-").isdigit() and -len(parts) <= int(step) < len(parts):
            returned = list(parts.values())[int(step)]
        elif not (isinstance(returned, Tensor) and step == "0"):
            choices = f"it has {', '.join(parts)}" if parts else f"it is a {type(returned).__name__}"
            raise LookupError(f"`output: {path}`: the model's output has no {step!r}; {choices}")
    if path and path[0].isdigit():
        path = f"output.{path}"
    return dict(_tensors(returned, path or ""))


def split_outputs(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the float and complex tensors, and then the integer and boolean ones."""
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point() or tensor.is_complex()}
    return floats, {name: tensor for name, tensor in tensors.items() if name not in floats}


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name or "output", value
        return
    for key, part in _parts(value).items():
        yield from _tensors(part, f"{name or 'output'}.{key}" if name or key.isdigit() else key)


def _parts(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {str(key): part for key, part in value.items()}
    if isinstance(value, (tuple, list)):
        return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return {}
