"""Leaving a device alone that another process is using, or keeping to a corner of it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from runner.core.contract import Skip
from runner.core.units import format_bytes
from runner.worker.backends import Backend, open_backend

# More than a driver, a desktop and our own context take together, if both are passed.
OTHERS_BYTES, OTHERS_SHARE = 2**31, 0.1


def open_politely(
    target: str, report: Callable[..., None], users: dict[str, str], allowance: int | None, first: bool
) -> Backend:
    """As `open_backend`. A device in use is reported as `busy`, and skipped unless there is an `allowance` of bytes.

    `users` says who holds which card, by its UUID. After the `first` time, memory in use may be an earlier worker's.
    """

    def in_use(how: str) -> None:
        report(busy=how)
        if not allowance:
            raise Skip(f"busy: {how}")

    def heed(**facts: Any) -> None:
        report(**facts)
        # The device is named before it is touched, and its properties can be read without a context on it.
        if users and facts.get("device", "").startswith("cuda:") and "name" not in facts:
            uuid = str(getattr(torch.cuda.get_device_properties(facts["device"]), "uuid", ""))
            if how := users.get(f"GPU-{uuid.removeprefix('GPU-')}"):
                in_use(how)

    backend = open_backend(target, heed)
    if first and (taken := _taken_by_others(backend)):
        in_use(f"other processes hold {format_bytes(taken, '.1f')} of its memory")
    if allowance:
        backend.confine(allowance)
    return backend


def _taken_by_others(backend: Backend) -> int:
    """For a driver that lists no processes, as in a container, under MIG, and for other vendors than NVIDIA."""
    with suppress(Skip):
        memory = backend.memory()
        taken = 0 if backend.host_memory else memory.limit - memory.free - (memory.used or 0)
        return taken if taken > max(OTHERS_BYTES, OTHERS_SHARE * memory.limit) else 0
    return 0
