"""Leaves a device alone if another process is using it, or uses only a little of its memory."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from runner.core.contract import Skip
from runner.core.units import format_bytes
from runner.worker.backends import Backend, open_backend

# A device is busy if others hold more than both this many bytes and this share of its memory. That is more than a
# driver, a desktop and our own context take together.
BUSY_BYTES = 2**31
BUSY_SHARE = 0.1


def open_politely(
    target: str, report: Callable[..., None], users: dict[str, str], allowance: int | None, first: bool
) -> Backend:
    """Opens a target, but reports a device in use as `busy`, and skips it unless given an `allowance` of bytes.

    `users` says who holds each card, by its UUID. Memory in use counts only the `first` time that a device is opened:
    after that, it may be an earlier worker's.
    """

    def in_use(how: str) -> None:
        report(busy=how)
        if not allowance:
            raise Skip(f"busy: {how}")

    def report_and_check(**facts: Any) -> None:
        report(**facts)
        # The device is named before it is touched, and its properties can be read without a context on it.
        if users and facts.get("device", "").startswith("cuda:") and "name" not in facts:
            uuid = str(getattr(torch.cuda.get_device_properties(facts["device"]), "uuid", ""))
            if how := users.get(f"GPU-{uuid.removeprefix('GPU-')}"):
                in_use(how)

    backend = open_backend(target, report_and_check)
    if first and (taken := _taken_by_others(backend)):
        in_use(f"other processes hold {format_bytes(taken, '.1f')} of its memory")
    if allowance:
        backend.confine(allowance)
    return backend


def _taken_by_others(backend: Backend) -> int:
    """Returns the bytes that other processes hold, or 0 if that is too little to call the device busy.

    This finds a job where the driver lists no processes: in a container, under MIG, and on other vendors' devices.
    """
    with suppress(Skip):
        memory = backend.memory()
        taken = 0 if backend.host_memory else memory.limit - memory.free - (memory.used or 0)
        return taken if taken > max(BUSY_BYTES, BUSY_SHARE * memory.limit) else 0
    return 0
