"""Ends a float64 pass that is about to run the very kernel under test, which would then be its own reference.

That is a Triton launch, a custom op whose CPU kernel is the target's, or code that torch does not see at all. The last
shows only by its effect: memory that torch allocated has changed, though no op wrote it, or values that left for NumPy
come back as a tensor.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
from runner.worker.pytorch.modes import Run, name_of, tensors_in
from runner.worker.verify.op import OpTraits, Role, traits_of, traits_on
from runner.worker.verify.references import THREAD, is_custom, replacing_kernels

# This is the device of the case that is running. Without a case, no CPU kernel is known to differ from the target's.
TARGET: ContextVar[torch.device] = ContextVar("target", default=torch.device("cpu"))  # noqa: B039
ALLOCATES = re.compile(r"(new_)?empty(_like|_strided|_permuted)?")
MAKES_BUFFER = re.compile(r"(new_)?(empty|zeros|ones|full)(_like|_strided|_permuted)?|clone|zero|fill")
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

    def __init__(self, is_exact: bool, is_other_model: bool) -> None:
        """Only the exact pass looks for writes. Simulated rounding writes to results itself."""
        # By storage, this has the checksum that an op left, and the function that is likely to write there next.
        self._unread: WeakKeyDictionary[Any, tuple[object, str]] = WeakKeyDictionary()
        self._is_exact, self._is_other_model = is_exact, is_other_model
        self._exported = self._is_literal = False

    @contextmanager
    def refusing_triton(self) -> Iterator[None]:
        def refuse(kernel: str) -> None:
            raise KernelIsItsOwnReference(f"the Triton kernel {kernel}", _calling_function())

        with replacing_kernels(refuse):
            yield

    def around(self, inner: Run) -> Run:
        """Wraps `inner`, which runs torch functions, to notice values and addresses that leave torch."""

        def run(function: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
            name = name_of(function)
            self._exported |= name in ("numpy", "array") and args[0].is_floating_point()
            if name in ("numpy", "array", "data_ptr", "dlpack"):
                with compat.plain_torch():
                    self.require_no_foreign_write(args[:1])
                    self.note(args[:1], _calling_function())
            elif not torch._C._len_torch_dispatch_stack():  # Our own code hides its ops, and they may write.
                for tensor in filter(_is_plain, args):
                    self._unread.pop(tensor.untyped_storage(), None)
            self._is_literal = name in ("tensor", "as_tensor", "new_tensor") and isinstance(
                args[-1:] and args[-1], list
            )
            try:
                return inner(function, args, kwargs)
            finally:
                self._is_literal = False

        return run

    def before_op(self, op: Any, args: Args, kwargs: Kwargs) -> None:
        if not isinstance(op, compat.OpOverload):
            return
        if is_custom(op) and _is_own_reference(traits_on(op, TARGET.get())):
            raise KernelIsItsOwnReference(f"the custom op {op.name()}", op.name().partition(".")[0])
        if self._exported and not self._is_literal and name_of(op) == "lift_fresh" and args[0].ndim:
            is_reference = THREAD.replaced or self._is_other_model  # That may use NumPy, if it stays in float64.
            if args[0].dtype is torch.float32 or (args[0].is_floating_point() and not is_reference):
                raise KernelIsItsOwnReference("code outside of torch, on NumPy arrays", _calling_function())
        if self._unread and (traits_of(op).role is not Role.NOTHING or traits_of(op).written):
            self.require_no_foreign_write(list(tensors_of_call(args, kwargs)))

    def after_op(self, op: Any, result: Any) -> None:
        if not self._is_exact or getattr(op, "is_view", True) or op.namespace != "aten":
            return
        if ALLOCATES.fullmatch(name_of(op)) and _is_plain(result) and result.dtype is torch.float64:
            with _hidden():
                _memory_of(result, torch.float64).fill_(UNWRITTEN)
        self.note(tensors_in(result), _calling_function() if MAKES_BUFFER.fullmatch(name_of(op)) else "")

    def note(self, tensors: Iterable[Tensor], function: str = "") -> None:
        """Takes the checksums of these tensors. `function` is named if one changes before an op uses it."""
        for tensor in filter(_is_plain, tensors if self._is_exact and not THREAD.replaced else ()):
            if tensor.dtype is torch.float64:
                self._unread[tensor.untyped_storage()] = _checksum(tensor), function

    def require_no_foreign_write(self, tensors: Iterable[Tensor]) -> None:
        """Looks at each new tensor once, when it is first used."""
        for tensor in filter(_is_plain, tensors):
            checksum, function = self._unread.pop(tensor.untyped_storage(), (None, ""))
            if checksum is not None and checksum != _checksum(tensor):
                what = f"code that {function or 'the model'} calls without torch's dispatcher"
                raise KernelIsItsOwnReference(what, function or "MODULE:KERNEL")


def _is_own_reference(traits: OpTraits) -> bool:
    """An op that returns nothing and writes nothing, as one that logs, has no part in the result."""
    return traits.role is Role.FOREIGN and bool(traits.fresh or traits.written)


def _is_plain(value: Any) -> bool:
    if type(value) is not Tensor or value.layout is not torch.strided or value.is_nested:
        return False
    # The gradient of `sign` is a tensor of zeros that has no memory.
    return value.is_cpu and not compat.is_transformed(value) and not value._is_zerotensor()


def _hidden() -> AbstractContextManager[None]:
    """Hides our own ops from any mode around the pass, which would take them for the model's."""
    return compat.plain_torch() if torch._C._len_torch_dispatch_stack() else nullcontext()


def _memory_of(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype).set_(tensor.untyped_storage())


def _checksum(tensor: Tensor) -> tuple[int, str]:
    """The sum of the bits misses signs that change in pairs, and that of the values misses what a huge one swamps."""
    with _hidden():
        return int(_memory_of(tensor, torch.int64).sum()), float(_memory_of(tensor, torch.float64).nansum()).hex()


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
