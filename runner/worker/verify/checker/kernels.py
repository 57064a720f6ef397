"""Gives users' kernels their references, and brings each call of such a kernel to the checker that is active."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from runner.core.trusted import is_trusted
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Kwargs, positional_names, tensors_among
from runner.worker.pytorch.dtypes import autocast_dtype
from runner.worker.pytorch.tensors import is_dense
from runner.worker.verify.checker import patching
from runner.worker.verify.checker.kernel_gradients import BackwardPlan, GradientFollower, edges_of
from runner.worker.verify.op import UPSTREAM, FunctionOp
from runner.worker.verify.references import (
    KERNELS,
    THREAD,
    Kernel,
    find,
    in_order_of_schema,
    is_custom,
    is_op,
    name_for,
)


@runtime_checkable
class KernelChecker(Protocol):
    def check_call(self, op: FunctionOp, args: Args, run: Callable[[], Any], dispatched: bool) -> Any:
        """Returns what `run` does. A `dispatched` call is of a custom op, which the checker will also see as that."""

    def plan_backward(self, op: FunctionOp, args: Args) -> BackwardPlan | None:
        """Is told of the backward op of a call that is about to be made with these arguments."""


@contextmanager
def using_references(references: Mapping[Any, Any], checker: KernelChecker | None = None) -> Iterator[list[Kernel]]:
    """Within this context an `OpChecker` checks these kernels and their gradients, and float64 uses their references.

    A key is a custom op, a function or an `autograd.Function`, and a value is a function. Each may be given by its
    name, as `mine::rms` or `kernels:softmax`. Raises ValueError for one that cannot be found. It gives the kernels,
    whose `called` says whether they have run. `checker` takes the place of the active `OpChecker`.
    """
    with ExitStack() as undo:
        # The module of a reference may be the one that defines a custom op, so those are imported first.
        functions = [find(reference) for reference in references.values()]
        kernels = []
        for (target, reference), function in zip(references.items(), functions, strict=True):
            found = find(target)
            kernel = Kernel(name_for(target, found), found, name_for(reference, function), function)
            if function == found:
                raise ValueError(f"{kernel.name} cannot be its own reference; name a function in plain torch")
            if is_op(found) and not is_custom(found):
                raise ValueError(f"{kernel.name} is one of torch's own ops, and has its reference already")
            patching.replace_item(KERNELS, kernel.name, kernel, undo)
            patching.redirect(found, partial(_handle, kernel, checker), undo)
            kernels.append(kernel)
        undo.callback(_function_op.cache_clear)
        yield kernels


def active_checker() -> KernelChecker | None:
    modes = () if is_trusted() else reversed(_get_current_dispatch_mode_stack())
    return next((mode for mode in modes if isinstance(mode, KernelChecker)), None)


def _handle(
    kernel: Kernel, checker: KernelChecker | None, original: Callable[..., Any], args: Any, kwargs: Kwargs
) -> Any:
    """Takes one call of a kernel."""
    if kernel in THREAD.running and not THREAD.in_reference:  # A mode or a hook is passing on the call.
        return original(*args, **kwargs)
    run, dispatched = partial(original, *args, **kwargs), False
    kernel.called |= not THREAD.in_reference
    checker = checker or active_checker()
    if not THREAD.in_reference and not (checker and _are_plain(args, kwargs)):
        with THREAD.having(running=(*THREAD.running, kernel)):
            return run()
    if is_op(kernel.function):
        overload = patching.overload_for(kernel.function, args, kwargs)
        args, kwargs = in_order_of_schema(overload, args, kwargs)
        dispatched = not compat.is_composite(overload)
    if THREAD.in_reference or not checker:
        return kernel.run_reference(args, kwargs)

    values = [*args, *kwargs.values()]
    tensors = list(tensors_among(values))
    inputs = edges_of(tensors) if torch.is_grad_enabled() else {}
    device_type = next((tensor.device.type for tensor in tensors if not tensor.is_cpu), "cpu")
    autocast = (device_type, dtype) if (dtype := autocast_dtype(device_type)) else None
    tuples = tuple(at for at, value in enumerate(values) if isinstance(value, tuple))
    op_for = partial(_function_op, kernel, len(args), tuple(kwargs), tuples, autocast)
    with THREAD.having(running=(*THREAD.running, kernel)):
        plan = checker.plan_backward(op_for(tuple(inputs.values())), values) if inputs else None
        follower = plan and GradientFollower(plan, values, inputs)
        returned = checker.check_call(op_for(()), values, run, dispatched)
    if follower:
        follower.attach(values, returned)
    return returned


def _are_plain(args: Args, kwargs: Kwargs) -> bool:
    """Returns whether a call is on tensors that have values, and not on those of a tracer or on a subclass."""
    tensors = list(tensors_among([*args, *kwargs.values()]))
    if not tensors or compat.in_functorch() or torch.jit.is_tracing():
        return False
    with compat.without_function_modes():
        return all(type(one) in (Tensor, nn.Parameter) and is_dense(one) and not one.is_meta for one in tensors)


@lru_cache(maxsize=1024)
def _function_op(
    kernel: Kernel, positional: int, keywords: tuple[str, ...], tuples: tuple[int, ...], autocast: Any, gradients: Any
) -> FunctionOp:
    declared = [name for name in positional_names(kernel.reference) if name not in (*keywords, UPSTREAM, "output")]
    names = (*(declared[at] if at < len(declared) else f"argument{at}" for at in range(positional)), *keywords)
    return FunctionOp(kernel, names, positional, tuple(names[at] for at in tuples), autocast, gradients)
