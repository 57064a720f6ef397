"""Saying how far a long case has come, from deep inside it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

EVERY = 1.0  # seconds; a case that is quicker says nothing


class _Progress:
    def __init__(self, send: Callable[[str], None]) -> None:
        self.send, self.stage, self.steps, self.last = send, "", 0, time.monotonic()


_current: list[_Progress] = []


@contextmanager
def showing_progress(send: Callable[[str], None]) -> Iterator[None]:
    _current.append(_Progress(send))
    try:
        yield
    finally:
        _current.pop()


def stage(name: str) -> None:
    for progress in _current[-1:]:
        progress.stage, progress.steps = name, 0
        _show(progress)


def step() -> None:
    """One more op of the stage is done."""
    for progress in _current[-1:]:
        progress.steps += 1
        _show(progress)


def _show(progress: _Progress) -> None:
    if (now := time.monotonic()) - progress.last >= EVERY:
        progress.last = now
        progress.send(progress.stage + f", op {progress.steps:,}" * bool(progress.steps))
