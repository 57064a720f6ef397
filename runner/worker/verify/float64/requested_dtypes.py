"""The half precisions that a model's own code asks for, which its end-to-end limits must allow for.

They are read from its calls and never from the dtypes of the target's results, so a wrong target cannot add one.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch import compat
from runner.worker.pytorch.dtypes import PRECISIONS, Precision

HALVES = {precision.dtype: precision for precision in PRECISIONS.values() if precision.dtype.itemsize < 4}
CASTS = {Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16}
DEVICE_TYPES = ("cpu", "cuda", "xpu", "mps", "xla", "hpu", "mtia")


class RequestedDtypes:
    """An autocast that is on already when this is made is not the model's."""

    def __init__(self) -> None:
        self.dtypes: set[torch.dtype] = set()
        kinds = filter(torch.amp.is_autocast_available, (*DEVICE_TYPES, compat.out_of_tree_name()))
        self._before = {kind: autocast_dtype(kind) for kind in kinds}

    def note_autocast(self) -> None:
        for kind, before in self._before.items():
            if torch.is_autocast_enabled(kind) and (dtype := torch.get_autocast_dtype(kind)) is not before:
                self.dtypes.add(dtype)

    def note_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """In the reference, where a tensor or a dtype is narrower than float64 only if the model has named it."""
        self.note_autocast()
        self.note_values((CASTS.get(function), *args, *kwargs.values()))

    def note_values(self, values: Iterable[Any]) -> None:
        with compat.without_function_modes():
            dtypes = (value.dtype if isinstance(value, Tensor) else value for value in values)
            self.dtypes.update(dtype for dtype in dtypes if isinstance(dtype, torch.dtype) and dtype in HALVES)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def coarsest(precision: Precision, dtypes: Iterable[torch.dtype]) -> Precision:
    return min([precision, *(HALVES[dtype] for dtype in dtypes if dtype in HALVES)], key=lambda each: each.bits)
