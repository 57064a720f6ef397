"""Sends a heartbeat whenever Python has moved on, so that the supervisor can tell slow work from a hang."""

import ctypes
import faulthandler
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from runner.core.process.signals import SHOW_STACK

INTERVAL = 0.1
# A thread's position is that of this many of its innermost frames.
FRAME_DEPTH = 8
_unanswered: set[bool] = set()  # not empty while the main thread has yet to answer `_main_thread_has_run`


@contextmanager
def sending_heartbeats(send: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Sends heartbeats from a background thread within it."""

    def watch() -> None:
        before = None
        while not done.wait(INTERVAL):
            now = _positions()
            if _main_thread_has_run() or now != before:
                send({"heartbeat": True})
            before = now

    if SHOW_STACK:
        faulthandler.register(SHOW_STACK, file=2)
    done = threading.Event()
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _main_thread_has_run() -> bool:
    """Returns whether the main thread has run any Python code since this last returned True.

    A loop around a slow op is at the same place whenever it is looked at. So the interpreter is asked to empty a set
    before the main thread's next instruction. The callback is a C function, which no profiler or compiler can see.
    """
    if _unanswered:
        return False
    _unanswered.add(True)
    if ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PySet_Clear, ctypes.py_object(_unanswered)) != 0:
        _unanswered.clear()  # the interpreter's queue is full, so ask again next time
    return True


def _positions() -> list[tuple[int, int, int]]:
    """Returns where each other thread is. A backward pass runs in a thread of its own, while the main one waits."""
    return [
        (thread, id(frame.f_code), frame.f_lasti)
        for thread, innermost in sys._current_frames().items()
        if thread != threading.get_ident()
        for frame, _ in islice(traceback.walk_stack(innermost), FRAME_DEPTH)
    ]
