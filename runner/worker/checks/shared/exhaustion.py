"""Checks how a device answers a request for more memory than it can have."""

import math

import torch

from runner.core.contract import Failure
from runner.core.units import format_bytes
from runner.worker.backends import Backend
from runner.worker.backends.refusal import is_out_of_memory

# This is beyond any processor's address space, so that even a host that overcommits memory must refuse it.
IMPOSSIBLE_HOST_BYTES = 2**60
# A device is asked for this many times its memory. Its driver might spill a smaller excess into the host's memory.
DEVICE_MEMORY_FACTOR = 64


def require_refusal(backend: Backend) -> str:
    """Checks that an impossible allocation raises a memory error and leaves the device usable. Returns that error."""
    size = IMPOSSIBLE_HOST_BYTES if backend.host_memory else DEVICE_MEMORY_FACTOR * backend.memory().limit
    asked = f"an allocation of {format_bytes(size)} on {backend.device}"
    try:
        _allocate(backend, size)
    except Exception as error:
        refusal = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        if not is_out_of_memory(error):
            raise Failure(f"{asked} raised an error that does not speak of memory: {refusal}") from error
    else:
        raise Failure(f"{asked} succeeded, so running out of memory will not be reported as an error")
    try:
        backend.release_memory()
        backend.synchronize()
        backend.probe()
    except (Exception, Failure) as error:
        raise Failure(f"{asked} was refused, but left the device unusable: {error}") from error
    return refusal


def _allocate(backend: Backend, size: int) -> None:
    side = math.isqrt(size // 4)  # The tensor is square, since a TPU's dimensions have only 32 bits.
    block = torch.empty(side, side, dtype=torch.float32, device=backend.device)
    backend.synchronize()
    if backend.compiles_each_shape:  # A lazy device raises only when a value is read.
        block[0, 0].item()
