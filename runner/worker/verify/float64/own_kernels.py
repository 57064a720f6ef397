"""Ends a float64 pass that is about to run the very kernel under test, which would then be its own reference.

That is a Triton launch, a custom op whose CPU kernel is the target's, or code that torch does not see at all. The last
shows only by its effect: memory that torch allocated has changed, though no op wrote it, or values that left for NumPy
come back in float32.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from runner.core.contract import Skip
from runner.core.resources import PACKAGE
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Kwargs, tensors_of_call
from runner.worker.pytorch.modes import Run, name_of
from runner.worker.verify.op import OpTraits, Role, traits_of, traits_on
from runner.worker.verify.references import THREAD, is_custom, replacing_kernels

# This is the device of the case that is running. Without a case, no CPU kernel is known to differ from the target's.
TARGET: ContextVar[torch.device] = ContextVar("target", default=torch.device("cpu"))  # noqa: B039
ALLOCATES = re.compile(r"(new_)?empty(_like|_strided|_permuted)?")
# New memory is filled with this arbitrary value, so that a write to it shows.
UNWRITTEN = 0.0123456789
PASSES = f"{__package__}.passes"  # This module calls the model.
NOT_THE_USERS = (str(PACKAGE), compat.TORCH_FOLDER)


class KernelIsItsOwnReference(Skip):
    def __init__(self, what: str, name: str) -> None:
        """`what` describes the kernel, and `name` is the function or the op that needs a reference."""
        advice = f'write it in plain torch, and add to the suite: references: {{"{name}": "MODULE:FUNCTION"}}'
        if THREAD.replaced:
            advice = f"the reference {THREAD.replaced[-1].reference_name} calls it, and must be plain torch"
        super().__init__(f"inconclusive: the float64 reference would run {what}, the very kernel under test; {advice}")


class OwnKernels:
    """Follows the functions and ops of one float64 pass."""

    def __init__(self) -> None:
        self._unwritten: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # By storage, the function that made it.
        self._exported = False

    @contextmanager
    def refusing_triton(self) -> Iterator[None]:
        def refuse(kernel: str) -> None:
            raise KernelIsItsOwnReference(f"the Triton kernel {kernel}", _calling_function())

        with replacing_kernels(refuse):
            yield

    def around(self, inner: Run) -> Run:
        """Wraps `inner`, which runs torch functions, to notice values that leave for NumPy."""

        def run(function: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
            self._exported |= name_of(function) in ("numpy", "array") and args[0].is_floating_point()
            return inner(function, args, kwargs)

        return run

    def before_op(self, op: Any, args: Args, kwargs: Kwargs) -> None:
        if not isinstance(op, compat.OpOverload):
            return
        if is_custom(op) and _is_own_reference(traits_on(op, TARGET.get())):
            raise KernelIsItsOwnReference(f"the custom op {op.name()}", op.name().partition(".")[0])
        if self._exported and name_of(op) == "lift_fresh" and args[0].dtype is torch.float32 and args[0].ndim:
            raise KernelIsItsOwnReference("code outside of torch that answers in float32", _calling_function())
        if self._unwritten and (traits_of(op).role is not Role.NOTHING or traits_of(op).written):
            self.require_no_foreign_write(list(tensors_of_call(args, kwargs)))

    def after_op(self, op: Any, result: Any) -> None:
        if ALLOCATES.fullmatch(name_of(op)) and _is_plain(result) and result.dtype is torch.float64:
            _memory_of(result).fill_(UNWRITTEN)
            self._unwritten[result.untyped_storage()] = _calling_function()

    def require_no_foreign_write(self, tensors: list[Tensor]) -> None:
        """Looks at each new tensor once, when it is first used."""
        for tensor in filter(_is_plain, tensors):
            function = self._unwritten.pop(tensor.untyped_storage(), None)
            if function and (_memory_of(tensor) != UNWRITTEN).any():
                raise KernelIsItsOwnReference(f"code that {function} calls without torch's dispatcher", function)


def _is_own_reference(traits: OpTraits) -> bool:
    """An op that returns nothing and writes nothing, as one that logs, has no part in the result."""
    return traits.role is Role.FOREIGN and bool(traits.fresh or traits.written)


def _is_plain(value: Any) -> bool:
    if type(value) is not Tensor or value.layout is not torch.strided or value.is_nested:
        return False
    return value.is_cpu and not compat.is_transformed(value)


def _memory_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.float64).set_(tensor.untyped_storage())


def _calling_function() -> str:
    """Names the user's function that is running. An `autograd.Function` around it is named in its place."""
    names = []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != compat.MODULE_CALL and frame.f_globals.get("__name__") != PASSES:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if not code.co_filename.startswith(NOT_THE_USERS) and not module.startswith("triton."):
            name = getattr(code, "co_qualname", code.co_name).partition(".<locals>")[0]
            owner = frame.f_globals.get(name.partition(".")[0])
            if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
                return f"{module}:{owner.__name__}.apply"
            names.append(f"{module}:{name}")
        frame = frame.f_back
    return names[0] if names else ""
