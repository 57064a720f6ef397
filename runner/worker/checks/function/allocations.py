"""Puts guards behind the tensors that a function allocates, and NaN in those that it leaves uninitialised.

A kernel that runs past the end of its output then fails, where it would have damaged the heap or gone unnoticed. The
functions of torch are replaced for the length of a call. A mode would do less: it is off inside a custom op and in a
backward pass, and it changes what `torch.compile` does.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from runner.worker.checks.kernels.layouts import BLOCK

GUARD_BYTE = 0x5A
# A guard keeps its tensor alive. So only this many of a call's first guards and of its latest are kept to its end.
KEPT = 64
UNINITIALISED = [(torch, "empty"), (torch, "empty_like"), (torch, "empty_strided"), (Tensor, "new_empty")]
ZEROED = [(torch, "zeros"), (torch, "zeros_like"), (Tensor, "new_zeros")]


class GuardedAllocations:
    def __init__(self) -> None:
        self._guards: list[Tensor] = []
        self._overwritten = 0  # This counts the overwritten guards that are no longer kept.
        self._active = False  # A module that is imported during the call may keep a replaced function.

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner, name in UNINITIALISED + ZEROED:
                guarding = self._guarding(getattr(owner, name), (owner, name) in UNINITIALISED)
                stack.enter_context(patch.object(owner, name, guarding))
            self._active = True
            stack.callback(setattr, self, "_active", False)
            yield

    def count_overwritten(self) -> int:
        """Returns how many of the tensors had their guards overwritten."""
        return self._overwritten + sum(map(_is_overwritten, self._guards))

    def _guarding(self, allocate: Callable[..., Tensor], uninitialised: bool) -> Callable[..., Tensor]:
        def guarding(*args: Any, **kwargs: Any) -> Tensor:
            tensor = allocate(*args, **kwargs)
            if not torch.compiler.is_compiling() and self._active and not kwargs.keys() & {"out", "pin_memory"}:
                self._active = False  # A device that is written in Python allocates as it fills the guards.
                try:
                    self._guard(tensor, uninitialised)
                finally:
                    self._active = True
            return tensor

        return guarding

    def _guard(self, tensor: Tensor, uninitialised: bool) -> None:
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.numel()
        if not is_plain or tensor.device.type not in ("cpu", "cuda", "xpu"):
            return
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        storage.resize_(size + BLOCK * tensor.itemsize)
        memory = tensor.new_ones(0, dtype=torch.uint8).set_(storage)
        if uninitialised and tensor.is_floating_point():
            memory[:size].fill_(0xFF)  # This is a NaN in every float dtype.
        self._guards.append(memory[size:].fill_(GUARD_BYTE))
        if len(self._guards) > 2 * KEPT:
            self._overwritten += _is_overwritten(self._guards.pop(KEPT))


def _is_overwritten(guard: Tensor) -> bool:
    return bool((guard.cpu() != GUARD_BYTE).any())
