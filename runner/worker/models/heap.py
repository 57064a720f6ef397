"""Controls when glibc's heap gives memory back to the system.

glibc keeps freed blocks of up to 32 MB for itself, yet seldom reuses one for an aligned tensor. Left alone, the float64
pass of a large model would hold far more memory than it uses.
"""

import ctypes
import mmap
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

# The process may grow by this many bytes before the heap is trimmed.
ALLOWED_GROWTH = 2**23
# A backward pass frees about this many bytes for each large weight, and then takes them again.
ALLOWED_GROWTH_IN_BACKWARD = 2**25
# This is just under the size of the largest block that glibc takes from the heap.
LARGEST_BLOCK = 2**25 - 2**16

_least_resident = 0  # the fewest bytes that have been resident since the last trim


def trim_heap(backward: bool = False) -> None:
    """Hands the heap's free pages back to the system, but only if the process has grown: they are slow to get again."""
    global _least_resident
    malloc_trim = _malloc_trim()
    if not malloc_trim:
        return
    resident = _resident_bytes()
    if resident > _least_resident + (ALLOWED_GROWTH_IN_BACKWARD if backward else ALLOWED_GROWTH):
        malloc_trim(0)
        _least_resident = _resident_bytes()
    _least_resident = min(_least_resident, resident)


def keep_heap() -> None:
    """Stops glibc from shrinking the heap after each piece of a large op, only to fault the same pages in again.

    glibc shrinks the heap whenever the free space at its end is twice the largest block that has been freed. So
    this allocates one large block and frees it.
    """
    torch.empty(LARGEST_BLOCK, dtype=torch.uint8, device="cpu")


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE


@cache
def _malloc_trim() -> Callable[[int], int] | None:
    return ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None
