"""Decides which of a thread's ops reach our hook.

The hook is registered under two dispatch keys that torch keeps for tests. They lie above autograd, and count only in a
thread that includes them, and in the backward passes which that thread starts.

- ALL_OPS has a kernel for every op. A thread includes it only during a sampling window, as each call costs time.
- CHOSEN_OPS is always included. An op is hidden from it by laying a fallthrough over its kernel, and is then free.

Dynamo's guards see which keys count, and would compile again if that changed. So within a compiled function only
CHOSEN_OPS does, and a window there is opened by showing every op.
"""

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import _C

from runner.worker.pytorch import compat

NAMES = "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"
ALL_OPS, CHOSEN_OPS = map(_C._dispatch_key_parse, NAMES)
# A thread that has not reached the hook for this many seconds is taken not to be calling the ops that are shown.
IDLE = 5
# In each second, a thread stays in a window for at most this many calls so that another thread can hide an op.
MAX_WAITING_CALLS = 200
# In each second, a regular op stays shown for at most this many calls from inside kernels.
MAX_INNER_CALLS = 32


def key_set(*names: str) -> Any:
    return functools.reduce(_C.DispatchKeySet.__or__, (_C.DispatchKeySet(_C._dispatch_key_parse(n)) for n in names))


OURS = key_set(*NAMES)
_NOT_PLAIN = OURS | compat.AUTOCAST | key_set("AutogradCPU", "AutogradOther", "ADInplaceOrView", "Python")


def include(all_ops: bool, chosen_ops: bool = True) -> None:
    _C._dispatch_tls_set_dispatch_key_included(ALL_OPS, all_ops)
    _C._dispatch_tls_set_dispatch_key_included(CHOSEN_OPS, chosen_ops)


def sees_all() -> bool:
    return _C._dispatch_tls_is_dispatch_key_included(ALL_OPS)


def only_chosen_ops_count() -> bool:
    return _C._dispatch_tls_is_dispatch_key_excluded(ALL_OPS)


class _Entry(threading.local):
    compiled = False  # The call that this thread is handling came from within a compiled function.


entry = _Entry()


def in_compiled_function() -> bool:
    """Returns whether only CHOSEN_OPS counts for the job's code. Within `hidden`, the keys cannot tell that."""
    return entry.compiled if _C._dispatch_tls_is_dispatch_key_excluded(CHOSEN_OPS) else only_chosen_ops_count()


class KeyState(NamedTuple):
    """Which of our keys count in a thread, apart from whether a window is open."""

    all_ops_excluded: bool
    chosen_ops_excluded: bool
    chosen_ops_included: bool

    @classmethod
    def now(cls) -> "KeyState":
        excluded = map(_C._dispatch_tls_is_dispatch_key_excluded, (ALL_OPS, CHOSEN_OPS))
        return cls(*excluded, _C._dispatch_tls_is_dispatch_key_included(CHOSEN_OPS))  # type: ignore[call-arg]

    def set(self) -> None:
        _C._dispatch_tls_set_dispatch_key_excluded(ALL_OPS, self.all_ops_excluded)
        _C._dispatch_tls_set_dispatch_key_excluded(CHOSEN_OPS, self.chosen_ops_excluded)
        _C._dispatch_tls_set_dispatch_key_included(CHOSEN_OPS, self.chosen_ops_included)


ASIDE, IN_COMPILED_FUNCTION = KeyState(True, True, True), KeyState(True, False, True)


@dataclass(slots=True)
class Search:
    """Lets the small calls of an op pass at little cost, so that a large one among them can be reached."""

    size: int  # A call is small if its tensors have at most this many elements.
    calls: int  # This many more may pass.


# These two contexts are written in C++, so a KeyboardInterrupt cannot come between a change and its undoing.
# Within `hidden`, no op of this thread reaches the hook. Within `plain`, none reaches autograd, autocast or a mode.
hidden = functools.partial(_C._ExcludeDispatchKeyGuard, OURS)
plain = functools.partial(_C._ExcludeDispatchKeyGuard, _NOT_PLAIN)


def run_plainly(work: Callable[..., Any], /, *args: Any) -> Any:
    """Runs work within `plain`. Signal handlers must already be postponed, as they would find autograd switched off."""
    with plain(), compat.without_function_modes():
        return work(*args)


def with_autograd() -> Any:
    """Returns a context for a signal handler, which may run within a kernel, where torch has switched autograd off."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, torch.is_inference_mode_enabled())


def recording(enabled: bool, work: Callable[..., Any], /, *args: Any) -> Any:
    """Runs work with an active profiler's recording of ops switched on or off, and then switches it the other way."""
    if not _C._autograd._profiler_enabled():
        return work(*args)
    try:
        _C._autograd._enable_record_function(enabled)
        return work(*args)
    finally:
        _C._autograd._enable_record_function(not enabled)


class ChosenOps:
    """The ops that reach the hook between two windows.

    The `regular` ones are shown anew each second. Any other op is shown while some calls of it are awaited.

    Any thread may show an op. But to hide one would raise an error in a thread that is just then dispatching it under
    CHOSEN_OPS. So an op is hidden only when every other thread that has been active is in a window.
    """

    def __init__(self, regular: Callable[[str], bool]) -> None:
        self.regular = regular
        self.awaited: dict[str, float] = {}  # This says for how many more calls each op is shown.
        self.searches: dict[str, Search] = {}
        self.keeps_all = False  # While this is set, no op is hidden.
        self._fallthroughs: dict[str, Any] = {}  # Each hidden op has a library, whose kernel goes when it does.
        self._to_hide: set[str] = set()
        self._between_windows: dict[int, float] = {}  # This has the time of each such thread's latest call.
        self._waited: Counter[int] = Counter()  # Each thread has waited for this many calls in this second.
        self._inner_calls: Counter[str] = Counter()
        self._transform_is_due = True

    def is_shown(self, name: str) -> bool:
        return name not in self._fallthroughs

    def await_calls(self, name: str, calls: float) -> None:
        if calls >= 1:
            self.awaited[name] = max(self.awaited.get(name, 0), calls)
            self._show(name)

    def count_call(self, name: str) -> None:
        self.awaited[name] = left = self.awaited.get(name, 0) - 1
        if left < 1:
            self.stop_awaiting(name)

    def stop_awaiting(self, name: str) -> None:
        self.awaited.pop(name, None)
        if not self.regular(name):
            self.hide(name)

    def hide(self, name: str) -> None:
        """Hides an op as soon as that is safe, unless it is awaited."""
        if name not in self.awaited and name not in self._fallthroughs and not self.keeps_all:
            self._to_hide.add(name)

    def next_second(self) -> None:
        self._waited.clear()
        self._inner_calls.clear()
        self._transform_is_due = True
        for name in filter(self.regular, list(self._fallthroughs)):
            self._show(name)

    def show_all(self) -> None:
        """Shows every op. Each is hidden again after its next call outside of a window."""
        for name in list(self._fallthroughs):
            self._show(name)

    def await_custom_ops(self, calls: int) -> None:
        for name in [*self._fallthroughs, *self.awaited]:
            if not name.startswith("aten::"):
                self.await_calls(name, calls)

    def sees_transform(self) -> bool:
        """Returns whether a transform such as `torch.func.grad` is seen. Between windows, one in each second is."""
        if only_chosen_ops_count():
            return False
        if self._transform_is_due and not sees_all():
            self._transform_is_due = False
            include(all_ops=True)
        return sees_all()

    def leave_hook(self, window: bool) -> None:
        """Sets which ops this thread sees from now on, and hides what can be hidden."""
        thread, now = threading.get_ident(), time.monotonic()
        window = window or torch.autograd.forward_ad._current_level >= 0  # Forward-mode AD is seen to its end.
        # Autograd restores the keys after each node, so in a backward pass a thread stays as it was at the start.
        settled = not compat.in_backward()
        self._hide_if_safe()
        if settled:
            can_wait = not in_compiled_function()
            if can_wait and self._to_hide and self._waited[thread] < MAX_WAITING_CALLS:
                self._waited[thread] += 1
                window = True
            if can_wait and window:
                self._between_windows.pop(thread, None)
            else:
                self._between_windows[thread] = now
        if window and not sees_all() and in_compiled_function():
            self.show_all()
        include(window)

    def count_inner_call(self, name: str) -> None:
        """Hides an op that kernels keep calling, since such calls cost time and show nothing of the job."""
        self._inner_calls[name] += 1
        if self._inner_calls[name] > MAX_INNER_CALLS:
            self.hide(name)
        self._hide_if_safe()

    def _hide_if_safe(self) -> None:
        thread = threading.get_ident()
        if not self._to_hide or not self._is_alone(thread, time.monotonic()):
            return
        if thread in self._between_windows or not compat.in_backward():
            self._hide_now()

    def _is_alone(self, thread: int, now: float) -> bool:
        return all(other == thread or now - last > IDLE for other, last in self._between_windows.copy().items())

    def _show(self, name: str) -> None:
        self._to_hide.discard(name)
        self._fallthroughs.pop(name, None)

    def _hide_now(self) -> None:
        """Each name stays listed until its op is hidden, so that other threads wait in their windows until then."""
        always = torch.is_warn_always_enabled()  # torch warns that a kernel is laid over another.
        try:
            if always:
                _C._set_warnAlways(False)
            for name in list(self._to_hide):
                library: Any = _C._dispatch_library("IMPL", name.partition("::")[0], NAMES[1])
                library.impl(name, NAMES[1], torch.library.fallthrough_kernel, False)
                self._fallthroughs[name] = library
                self._to_hide.discard(name)
                if name in self.awaited:  # Another thread has asked for it meanwhile.
                    self._show(name)
        finally:
            if always:
                _C._set_warnAlways(True)
