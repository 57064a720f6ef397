"""The references that users give for their own kernels: custom ops, and Python functions that launch kernels."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.core.reasons.excuses import Cause, short_reason
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Kwargs
from runner.worker.pytorch.compat import OpOverload
from runner.worker.pytorch.modes import LocalOps
from runner.worker.pytorch.tensors import HOST
from runner.worker.verify.references.registry import NoReference, arguments_by_name, written_by

HALVES = (torch.float16, torch.bfloat16)
WIDENED = (torch.float32, *HALVES)
# Every launch of a Triton kernel, compiled or interpreted, goes through the method `run` of one of these classes.
TRITON_LAUNCHERS = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}
TRAMPOLINE_FILE = "<frozen runner>"  # The code that redirects a function to its reference has this file name.


@dataclass(eq=False)
class Kernel:
    """A user's kernel and its reference."""

    name: str  # This is `mine::rms` for a custom op, and `kernels:softmax` for a function.
    function: Callable[..., Any]
    reference_name: str
    reference: Callable[..., Any]
    called: bool = False  # It was called on the target.
    halves: set[torch.dtype] = field(default_factory=set)  # The reference itself casts to these dtypes.

    def __deepcopy__(self, memo: Any) -> "Kernel":
        return self

    def run_reference(self, args: Args, kwargs: Kwargs) -> Any:
        if self in THREAD.replaced:
            raise NoReference(f"the reference {self.reference_name} calls {self.name}, the very kernel under test")
        with THREAD.having(replaced=(*THREAD.replaced, self)):
            return self.reference(*args, **kwargs)


class _Thread(threading.local):
    in_reference = False  # A float64 reference is being computed, so each kernel is replaced by its own reference.
    replaced: tuple[Kernel, ...] = ()  # The references of these kernels are running.
    running: tuple[Kernel, ...] = ()  # These kernels are running.

    @contextmanager
    def having(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)


THREAD = _Thread()
KERNELS: dict[str, Kernel] = {}  # These have a reference now, by name.


def kernel_of(op: Any) -> Kernel | None:
    """Returns the kernel that the user has registered for a custom op, or that a `FunctionOp` calls."""
    if not isinstance(op, OpOverload):
        return getattr(op, "kernel", None)
    return KERNELS.get(op.name().partition(".")[0]) if KERNELS else None


def in_order_of_schema(op: OpOverload, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Fills in a custom op's defaults, which its reference need not have, and passes by position all that can be."""
    named = arguments_by_name(op, args, kwargs)
    keywords = {one.name: named.pop(one.name) for one in compat.schema_of(op).arguments if one.kwarg_only}
    return list(named.values()), keywords


def inside_a_kernel() -> bool:
    """Returns whether this thread is within a kernel that has a reference: forward, backward, or the reference."""
    node: Any = compat.in_backward() and torch._C._current_autograd_node()
    return bool(THREAD.running or THREAD.replaced or (node and KERNELS and Kernel in node.metadata))


@contextmanager
def replacing_kernels(on_launch: Callable[[str], None]) -> Iterator[None]:
    """Replaces each kernel of this thread by its reference. `on_launch` is told of a Triton kernel before it runs."""
    with announcing_triton_launches(on_launch), THREAD.having(in_reference=True):
        yield


@contextmanager
def announcing_triton_launches(on_launch: Callable[[str], None]) -> Iterator[None]:
    """Calls `on_launch` with the name of each Triton kernel that this thread is about to launch."""
    thread = threading.get_ident()

    def announced(run: Callable[..., Any]) -> Callable[..., Any]:
        def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                on_launch(kernel.fn.__name__)
            return run(kernel, *args, **kwargs)

        return launch

    with ExitStack() as stack:
        for module, name in TRITON_LAUNCHERS.items():
            if launcher := getattr(sys.modules.get(module), name, None):
                stack.callback(setattr, launcher, "run", launcher.run)
                launcher.run = announced(launcher.run)
        yield


@contextmanager
def computing_reference(halves: set[torch.dtype]) -> Iterator[set[int]]:
    """Keeps the reference of one call in float64 on the CPU, whatever dtype or device its code names.

    It changes nothing outside of this thread. It adds to `halves` the half dtypes that were named, and gives a set
    that collects the storages which are written.
    """

    def refuse(triton_kernel: str) -> None:
        raise NoReference(f"its reference launches the Triton kernel {triton_kernel}, and is not plain torch")

    written: set[int] = set()
    try:
        with replacing_kernels(refuse), LocalOps(partial(_in_float64, halves, written)):
            yield written
    except NoReference:
        raise
    except Exception as error:  # The user's code may raise anything.
        raise NoReference(short_reason(f"its reference raises {type(error).__name__}: {error}")) from error


def _in_float64(halves: set[torch.dtype], written: set[int], op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    def widened(value: Any) -> Any:
        if isinstance(value, Tensor):
            is_right = value.is_cpu and value.dtype not in WIDENED
            return value if is_right else value.to(HOST, torch.float64 if value.dtype in WIDENED else None)
        if isinstance(value, torch.dtype) and value in WIDENED:
            halves.update({value}.intersection(HALVES))
            return torch.float64
        if type(value) in (list, tuple):
            return type(value)(map(widened, value))
        return HOST if isinstance(value, torch.device) else value

    if op.is_view:
        return op(*args, **kwargs)
    if torch.Tag.nondeterministic_seeded in op.tags and arguments_by_name(op, args, kwargs).get("dropout_p", True):
        raise NoReference(cause=Cause.RANDOM)
    args, kwargs = widened(args), {name: widened(value) for name, value in kwargs.items()}
    written.update(map(compat.storage_key, written_by(op, args, kwargs)))
    return widened(op(*args, **kwargs))
