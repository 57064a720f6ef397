"""Finds the half precisions that a model's own code asks for, since the limits of its whole pass must allow for them.

They are read from the model's calls and never from the dtypes of the target's results, so that a faulty target cannot
widen its own limits.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch import compat
from runner.worker.pytorch.dtypes import HALVES, autocast_dtype

CAST_METHODS = {Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16}
DEVICE_TYPES = ("cpu", "cuda", "xpu", "mps", "xla", "hpu", "mtia")


class RequestedDtypes:
    """Collects in `dtypes` the half precisions that a model casts to, or turns autocast on for.

    An autocast that is already on when this object is made belongs to the case and not to the model.
    """

    def __init__(self) -> None:
        self.dtypes: set[torch.dtype] = set()
        device_types = filter(torch.amp.is_autocast_available, (*DEVICE_TYPES, compat.out_of_tree_name()))
        self._autocast_before = {device_type: autocast_dtype(device_type) for device_type in device_types}

    def note_autocast(self) -> None:
        """Notes the dtype of any autocast that the model has turned on."""
        for device_type, before in self._autocast_before.items():
            if (
                torch.is_autocast_enabled(device_type)
                and (dtype := torch.get_autocast_dtype(device_type)) is not before
            ):
                self.dtypes.add(dtype)

    def note_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Notes a call in the float64 reference, where only the model's own code can have named a half precision."""
        self.note_autocast()
        self.note_values((CAST_METHODS.get(function), *args, *kwargs.values()))

    def note_values(self, values: Iterable[object]) -> None:
        """Notes each half-precision tensor or dtype among the values."""
        with compat.without_function_modes():
            dtypes = (value.dtype if isinstance(value, Tensor) else value for value in values)
            self.dtypes.update(dtype for dtype in dtypes if isinstance(dtype, torch.dtype) and dtype in HALVES)
