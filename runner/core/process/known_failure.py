"""Keeps a failure that has been measured, even if the worker crashes or hangs while it looks for the cause.

Looking for the cause runs a faulty kernel again, and tries other devices, which may be broken too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Send = Callable[[dict[str, Any]], None]

_send: Send | None = None


@contextmanager
def sending_failures(send: Send | None) -> Iterator[None]:
    """Within this context, `explaining` tells the supervisor of a failure through `send`."""
    global _send
    before, _send = _send, send
    try:
        yield
    finally:
        _send = before


@contextmanager
def explaining(message: str, **values: Any) -> Iterator[None]:
    """If the worker ends within this context, its case fails with this message and these values.

    Where such contexts are nested, the outermost one holds.
    """
    send = _send
    if send:
        send({"failure": {"message": message, "values": values}})
    try:
        with sending_failures(None):
            yield
    finally:
        if send:
            send({"failure": None})


def doing(work: str) -> None:
    """Says what the case does from now on, so that its message names that work if the worker crashes or hangs."""
    if _send:
        _send({"doing": work})
