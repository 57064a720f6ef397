"""Keeps Python's garbage collector from scanning objects that will never be garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the collector, for work that makes a million small objects and no garbage."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def uncollected() -> Iterator[None]:
    """Hides what is imported within it from the collector for good. Scanning that takes a fifth of an import's time."""
    with collector_paused():
        try:
            yield
        finally:
            gc.freeze()
