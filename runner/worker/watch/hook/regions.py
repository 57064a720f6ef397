"""The parts of a job that cannot be looked into. They run as they would unwatched, and are only timed."""

import functools
import threading
from collections import deque
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import _C
from torch._functorch import eager_transforms

from runner.core.process.signals import postponing
from runner.worker.pytorch.arguments import tensors_among
from runner.worker.watch.hook.keys import ASIDE, KeyState, hidden

# This function is called when a region starts. It gets the region's name, and a number that tells the region from
# others of that name. It returns a function to call at the region's end.
Region = Callable[[str, int], Callable[[], None]]

WHY_NOT = {
    "torch.func gradients": "their ops run on tensors that cannot be handed over",
    "Triton kernels": "there is no reference for them",
    "lazy ops": "reading a result would change the graphs that this device compiles; `runner run` checks its models",
}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.transforms: list[KeyState | None] = []  # Each transform that hides the ops has the earlier state here.


_thread = _Thread()


def in_cuda_graphs(captures: Callable[[], Any], unnoticed: Callable[..., Any]) -> None:
    """Tells the object that `captures` returns of each capture, and has it make each replay."""
    graph: Any = torch.cuda.CUDAGraph
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay
    following: deque[Any] = deque(maxlen=1)  # This has that object, or None if it could not be made.

    @functools.wraps(begin)
    def capture_begin(own: Any, *args: Any, **kwargs: Any) -> None:
        following.append(unnoticed("following a capture", captures))
        unnoticed("following a capture", lambda: captures().begin())
        begin(own, *args, **kwargs)

    @functools.wraps(end)
    def capture_end(own: Any) -> None:
        try:
            end(own)
        finally:
            unnoticed("following a capture", lambda: captures().end(own))

    @functools.wraps(replay)
    def replay_checked(own: Any) -> None:
        if following and following[0]:
            following[0].replay(own, functools.partial(replay, own))
        else:
            replay(own)

    graph.capture_begin, graph.capture_end = capture_begin, capture_end
    graph.replay = replay_checked


def in_backward_passes(region: Region, first: Callable[[Any], None]) -> None:
    """Gives `first` the outputs that `backward` or `grad` is about to differentiate.

    The backward pass of `torch.func.grad` and its kin is a region instead, as it works on wrapped numbers.
    """

    def functional(outputs: Any) -> bool:
        if not (wrapped := any(map(_C._functorch.is_functorch_wrapped_tensor, tensors_among([outputs])))):
            first(outputs)
        return wrapped

    around(torch.autograd, "_engine_run_backward", "torch.func gradients", region, functional)


def in_transforms(seen: Callable[[], bool]) -> None:
    """Hides all ops within `torch.func.grad` and forward-mode AD, unless the transform is `seen` from start to end.

    They wrap even the numbers in a call, which then cannot be handed to Python. So an op that is hidden must not pass
    its arguments on to one that is shown, or to itself once it is shown.
    """

    def enter(native: Callable[..., Any], *args: Any) -> Any:
        level = native(*args)
        hides = not is_aside() and not seen()
        _thread.transforms.append(KeyState.now() if hides else None)
        if hides:
            ASIDE.set()
        return level

    def leave(native: Callable[..., Any], *args: Any) -> Any:
        if _thread.transforms and (before := _thread.transforms.pop()):
            before.set()
        return native(*args)

    def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        native = getattr(owner, name)
        setattr(owner, name, lambda *args: postponing(True, wrapper, native, *args))

    for kind in ("grad", "jvp"):
        wrap(eager_transforms, f"_{kind}_increment_nesting", enter)
        wrap(eager_transforms, f"_{kind}_decrement_nesting", leave)
    wrap(torch.autograd.forward_ad.dual_level, "__enter__", enter)
    wrap(torch.autograd.forward_ad.dual_level, "__exit__", leave)


def in_triton_kernels(region: Region, launching: Callable[[list[Any]], object]) -> None:
    """Makes a region of each launch, which is written `kernel[grid](...)` and never comes to torch's dispatcher."""
    jit = import_module("triton.runtime.jit")
    launcher = jit.KernelInterface.__getitem__

    def launch(kernel: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not is_aside():
            launching([*args, *kwargs.values()])
        leave = aside("Triton kernels", id(kernel), region)
        try:
            return run(*args, **kwargs)
        finally:
            leave()

    jit.KernelInterface.__getitem__ = lambda kernel, grid: functools.partial(launch, kernel, launcher(kernel, grid))


def around(owner: Any, method: str, name: str, region: Region, which: Callable[[Any], int] = id) -> None:
    """Makes a region of each call of a function. `which` gets the first argument, and returns its number, if any."""
    function = getattr(owner, method)

    @functools.wraps(function)
    def call(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (number := which(first)):
            return function(first, *args, **kwargs)
        leave = aside(name, number, region)
        try:
            return function(first, *args, **kwargs)
        finally:
            leave()

    setattr(owner, method, call)


def aside(name: str, which: int, region: Region) -> Callable[[], None]:
    """Hides this thread's ops until the result is called. A region within another counts as part of that one."""
    if is_aside():
        return lambda: None
    before = KeyState.now()

    def leave() -> None:
        before.set()
        with hidden():
            end()

    with hidden():
        end = region(name, which)
    ASIDE.set()
    return leave


def is_aside() -> bool:
    return KeyState.now().chosen_ops_excluded
