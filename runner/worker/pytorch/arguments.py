"""Walks over the arguments of a call."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

Args = Sequence[Any]
Kwargs = dict[str, Any]
Change = Callable[[Any], Any]  # It takes one argument of an op, and returns the value to use instead.


def positional_names(function: Callable[..., Any]) -> list[str]:
    """Returns the names of the parameters that a function takes by position."""
    with suppress(TypeError, ValueError):  # A function in C has no signature.
        parameters = inspect.signature(function).parameters.values()
        return [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return []


def map_arguments(change: Change, value: Any) -> Any:
    """Applies `change` to each leaf, and turns tuples into lists. It is many times faster than a pytree."""
    if isinstance(value, dict):
        return {key: map_arguments(change, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [map_arguments(change, item) for item in value]
    return change(value)


def clone_tensors(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    return map_arguments(lambda value: value.clone() if isinstance(value, Tensor) else value, (args, kwargs))


def tensors_among(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yields the tensors among these values, including those inside lists and tuples."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_among(value)


def tensors_of_call(args: Args, kwargs: Kwargs) -> Iterator[Tensor]:
    return tensors_among((*args, *kwargs.values()))


def holds_tensor(value: Any) -> bool:
    return next(tensors_among([value]), None) is not None


def is_written(argument: torch.Argument) -> bool:
    """Returns whether an op's schema says that the op writes to this argument or result."""
    return bool(argument.alias_info and argument.alias_info.is_write)
