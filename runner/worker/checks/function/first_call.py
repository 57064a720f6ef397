"""Learns from a first call of the function and of its reference what can be compared, and whether that would prove
anything."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor

from runner.core.contract import Skip
from runner.core.resources import PACKAGE
from runner.worker.checks.function.inputs import Sizes
from runner.worker.checks.function.subject import Function, Subject
from runner.worker.checks.kernels.layouts import place
from runner.worker.checks.kernels.values import OperandGenerator
from runner.worker.pytorch.compat import TORCH_FOLDER
from runner.worker.pytorch.modes import Ops
from runner.worker.pytorch.tensors import HOST
from runner.worker.verify.float64 import float64_functions

TORCH_NAMESPACES = ("aten", "prim", "prims", "profiler")
NOT_THE_USERS = (TORCH_FOLDER, str(PACKAGE))
# torch gives these nodes to the results of a custom op that has no backward formula.
NO_BACKWARD = ("WarnNotImplemented", "NotImplemented")
NO_FORMULA = "no autograd formula was registered"


@dataclass
class Calls:
    """What some code has run that is not torch's own."""

    wanted: Function | None = None
    ran_wanted: bool = False
    kernels: dict[object, str] = field(default_factory=dict)  # autograd Functions and native functions, with names
    triton: str = ""  # the name of a Triton kernel
    interpreted: bool = False
    compiled: bool = False

    @contextmanager
    def noting(self) -> Iterator[None]:
        before = sys.getprofile()
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(before)

    def _note(self, frame: FrameType, event: str, called: Any) -> None:
        code = frame.f_code
        # These are the code of an FX graph, and what AOTAutograd puts around a compiled one.
        self.compiled |= code.co_filename.startswith("<eval_with_key>") or code.co_name == "runtime_wrapper"
        self.ran_wanted |= event == "call" and _is_frame_of(self.wanted, frame)
        if event == "c_call":
            package = str(called.__module__ or "torch").partition(".")[0]
            if package not in sys.stdlib_module_names and package not in ("torch", "numpy"):
                self.kernels[called] = f"{called.__module__}.{called.__name__}"
            elif called.__name__ in ("numpy", "data_ptr") and not code.co_filename.startswith(NOT_THE_USERS):
                self.kernels[code] = f"{code.co_name}, which computes outside of torch"
        elif event == "call" and not code.co_filename.startswith(NOT_THE_USERS):
            module = str(frame.f_globals.get("__name__"))
            if code.co_name == "run" and module in ("triton.runtime.jit", "triton.runtime.interpreter"):
                self.triton = getattr(frame.f_locals.get("self"), "__name__", "unnamed")
                self.interpreted |= module.endswith("interpreter")
            elif code.co_name == "forward" and code.co_argcount:
                context = frame.f_locals.get(code.co_varnames[0])
                if isinstance(context, torch.autograd.function.FunctionCtx):
                    self.kernels[code] = f"the autograd Function {type(context).__name__.removesuffix('Backward')}"


def operands_on(device: torch.device, subject: Subject, sizes: Sizes, seed: int, grad: bool) -> list[Tensor]:
    """Returns plain operands in the dtype of the case. They are not those of any trial."""
    dtype, operands = subject.precision.dtype, []
    generator = OperandGenerator(seed, "first call", dtype)
    for tensor in subject.inputs.tensors:
        operand, values = tensor.operand(sizes), tensor.draw(generator, sizes, "unit", dtype)
        placed = place(values, "guarded", 0, operand.dtype or dtype, HOST if operand.host else device)
        operands.append(placed.view(placed.buffer).detach().requires_grad_(grad and operand.gradient))
    return operands


def differentiable_outputs(subject: Subject, operands: Sequence[Tensor], sizes: Sizes) -> set[str]:
    """Calls the function, and returns the outputs through which it can be differentiated."""
    outputs = subject.outputs_of(subject.function, operands, sizes)
    found = {
        name: output
        for name, output in outputs.items()
        if output.grad_fn is not None and not output.grad_fn.name().endswith(NO_BACKWARD)
    }
    if found:
        try:
            torch.autograd.backward(list(found.values()), [torch.ones_like(output) for output in found.values()])
        except Exception as error:  # The trials meet any other error again, and report it.
            if NO_FORMULA in str(error):
                return set()
    return set(found)


def native_dtypes(subject: Subject, device: torch.device, sizes: Sizes, seed: int) -> dict[str, torch.dtype]:
    """Returns the dtypes of the reference's outputs in the dtype of the case, or nothing if it cannot run so."""
    with suppress(Exception):
        outputs = subject.outputs_of(subject.reference, operands_on(device, subject, sizes, seed, grad=False), sizes)
        return {name: output.dtype for name, output in outputs.items()}
    return {}


def require_independent(subject: Subject, of_function: Calls, sizes: Sizes, seed: int) -> None:
    """Raises Skip if the reference runs the very code that is under test, or another kernel than torch's own.

    It does so too if the reference gives nothing to compare with.
    """
    calls, shared = Calls(subject.function), []

    def note_op(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.namespace not in TORCH_NAMESPACES:
            shared.append(f"the custom op {op.name()}")
        return op(*args, **kwargs)

    operands = operands_on(HOST, subject, sizes, seed, grad=False)
    operands = [operand.double() if operand.is_floating_point() else operand for operand in operands]
    outputs, before = None, [operand.clone() for operand in operands]
    with suppress(Exception), Ops(note_op), float64_functions(), calls.noting():  # The trials report its errors.
        outputs = subject.outputs_of(subject.reference, operands, sizes)
    if outputs == {} and not subject.mutable and all(map(torch.equal, before, operands)):
        raise Skip("inconclusive: the reference returns no tensor, and writes no input")
    if subject.function == subject.reference or calls.ran_wanted:
        shared.append(subject.name)
    if calls.triton:
        shared.append(f"the Triton kernel {calls.triton}")
    shared += [name for kernel, name in calls.kernels.items() if kernel in of_function.kernels]
    if shared:
        raise Skip(
            f"inconclusive: the reference itself runs {shared[0]}, so it would share a fault of the function; "
            "write the `reference` in plain torch"
        )


def _is_frame_of(function: Function | None, frame: FrameType) -> bool:
    """All the functions that one decorator has made share their code, and differ only in their closures."""
    if not isinstance(function, FunctionType) or frame.f_code is not function.__code__:
        return False
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return all(frame.f_locals.get(name) is cell.cell_contents for name, cell in cells)
