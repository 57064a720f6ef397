"""Keeping Python's garbage collector from searching objects that will never be garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """For imports. Searching what they make, then and ever after, is a fifth of the time that they take."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
