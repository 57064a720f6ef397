"""Signs of life for a supervisor that must tell a hang from slow work: a message whenever Python has moved on."""

import ctypes
import faulthandler
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from runner.core.process.signals import SHOW_STACK

INTERVAL = 0.1
DEPTH = 8  # of the frames that tell one place from another
_unanswered: set[bool] = set()  # not empty while the main thread has yet to answer `_main_thread_has_run`


@contextmanager
def pulsing(send: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    def watch() -> None:
        before = None
        while not done.wait(INTERVAL):
            now = _places()
            if _main_thread_has_run() or now != before:
                send({"pulse": True})
            before = now

    if SHOW_STACK:
        faulthandler.register(SHOW_STACK, file=2)
    done, thread = threading.Event(), threading.Thread(target=watch, daemon=True)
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


def _places() -> list[tuple[int, int, int]]:
    """Where each other thread is. A backward pass runs in a thread of its own, while the main one waits."""
    places = []
    for thread, innermost in sys._current_frames().items():
        frame: Any = innermost
        for _ in range(DEPTH * (thread != threading.get_ident())):
            if frame:
                places.append((thread, id(frame.f_code), frame.f_lasti))
                frame = frame.f_back
    return places
