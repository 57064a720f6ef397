"""Reports how far a long case has come, from code that has no access to the case's context."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# Progress is sent at most once in this many seconds, so a quicker case sends none.
EVERY = 1.0


@dataclass
class _Progress:
    send: Callable[[str], None]
    last_sent: float
    stage: str = ""
    steps: int = 0


_current: list[_Progress] = []


@contextmanager
def showing_progress(send: Callable[[str], None]) -> Iterator[None]:
    """Sends what `stage` and `step` report within it to `send`. Outside it, they do nothing."""
    _current.append(_Progress(send, time.monotonic()))
    try:
        yield
    finally:
        _current.pop()


def stage(name: str) -> None:
    """Starts a stage of the case, whose ops `step` then counts."""
    if _current:
        _current[-1].stage = name
        _current[-1].steps = 0
        _show(_current[-1])


def step() -> None:
    if _current:
        _current[-1].steps += 1
        _show(_current[-1])


def _show(progress: _Progress) -> None:
    now = time.monotonic()
    if now - progress.last_sent >= EVERY:
        progress.last_sent = now
        progress.send(f"{progress.stage}, op {progress.steps:,}" if progress.steps else progress.stage)
