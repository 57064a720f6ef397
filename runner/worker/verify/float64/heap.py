"""The C heap, which keeps freed blocks of up to 32 MB for itself, and seldom reuses one for an aligned tensor."""

import ctypes
import mmap
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

SLACK = 2**23  # bytes
BACKWARD_SLACK = 2**25  # a backward pass frees and takes again about this much for each large weight
LARGEST_BLOCK = 2**25 - 2**16
_lowest = 0  # the least that was resident since the last trim


def trim_heap(backward: bool = False) -> None:
    """Hand its free pages back to the system, if the process has grown. They are slow to get again."""
    global _lowest
    if not (trim := _malloc_trim()):
        return
    now = _resident()
    if now > _lowest + (BACKWARD_SLACK if backward else SLACK):
        trim(0)
        _lowest = _resident()
    _lowest = min(_lowest, now)


def keep_heap() -> None:
    """glibc shrinks the heap whenever twice the largest block that it has seen is free at its end. Until it has seen a
    large one, each piece of a large op has its pages faulted in anew."""
    torch.empty(LARGEST_BLOCK, dtype=torch.uint8, device="cpu")


def _resident() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE


@cache
def _malloc_trim() -> Callable[[int], Any] | None:
    return ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None
