"""Calls a function on copies of tensors, in another dtype or on another device, and keeps what it writes."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch import compat
from runner.worker.pytorch.modes import Run, tensors_in


def on_copies(
    run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], convert: Callable[[Any], Any]
) -> Any:
    """Calls `run` with each argument passed through `convert`, and writes each changed copy back to its original.

    If the function returns a view of a copy, it is called again on the originals, as a later call may write through
    that view.
    """
    copies: list[tuple[Tensor, Tensor, int]] = []

    def converted(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(converted, value))
        if (copy := convert(value)) is value or not isinstance(value, Tensor) or copy.layout is not torch.strided:
            return copy
        if copy.is_inference():  # an inference tensor has no version counter to show a write
            with torch.inference_mode(False):
                copy = copy.clone()
        copies.append((value, copy, compat.version_of(copy)))
        return copy

    result = run(function, converted(args), {key: converted(value) for key, value in kwargs.items()})
    # Under a dispatch mode, an in-place foreach op does not advance the version counters of the tensors that it writes.
    listed = args[0] if copies and re.fullmatch(r"_foreach_\w+_", getattr(function, "__name__", "")) else ()
    for original, copy, version in copies:
        if compat.version_of(copy) != version or any(original is tensor for tensor in listed):
            with compat.without_function_modes():
                (original if original.shape == copy.shape else original.resize_(copy.shape)).copy_(copy)
            if result is copy:
                result = original
        elif any(tensor is not copy and _shares_memory(tensor, copy) for tensor in tensors_in(result)):
            with compat.without_function_modes():
                return function(*args, **kwargs)
    return result


def _shares_memory(tensor: Tensor, copy: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and not compat.in_functorch()
    return plain and compat.storage_key(tensor) == compat.storage_key(copy)
