"""Makes a model compute in float64 on the CPU, without changing its code.

That takes three things. `with_float64_copy` upcasts its weights. `float64_functions` intercepts its calls of torch
functions, and overrides any dtype or device that they name. `float64_ops` intercepts the ATen ops beneath those, and
steps in where an op has no float64 kernel or rounding is to be simulated.
"""

import contextlib
import itertools
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from runner.core.contract import CannotCheck
from runner.core.process import progress
from runner.core.resources import PACKAGE
from runner.core.trusted import trusted
from runner.worker.models.computation import Computation
from runner.worker.models.copies import on_copies
from runner.worker.models.graphs import is_scripted
from runner.worker.models.heap import trim_heap
from runner.worker.models.lending import is_large
from runner.worker.models.on_host import fetched, on_host
from runner.worker.models.quantised import dequantised, is_quantised
from runner.worker.pytorch.compat import TORCH_FOLDER, OpOverload, in_backward, storage_key, without_function_modes
from runner.worker.pytorch.flags import preserved_flags
from runner.worker.pytorch.modes import Ops, Run, name_of, unchanged
from runner.worker.verify.float64.cache import cache_of
from runner.worker.verify.float64.gradcheck import GradientCheck
from runner.worker.verify.float64.lazy import Deferred, Lazy, LazyUpcast, Overwritten, deferred_gradient, run_lazily
from runner.worker.verify.float64.own_kernels import OwnKernels
from runner.worker.verify.float64.requested_dtypes import RequestedDtypes
from runner.worker.verify.float64.rounding import Rounding
from runner.worker.verify.references import is_quantised_op, is_scaled_product, run_in_float64

UPCAST = {
    torch.float32: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float16: torch.float64,
    torch.complex64: torch.complex128,
}
DOWNCASTING_METHODS = (Tensor.float, Tensor.half, Tensor.bfloat16)
# This matches the old spelling of a cast, as in `x.type(torch.FloatTensor)`.
LEGACY_TYPE = re.compile(r"\.(Float|Half|BFloat16)Tensor")
# With lazy weights, the heap's free pages are handed back after every so many ops.
TRIM_EVERY = 100
# A traceback's frames in these places are not the model's own code.
NOT_THE_MODEL = (str(PACKAGE), TORCH_FOLDER, contextlib.__file__)

Result = TypeVar("Result")


def with_float64_copy(
    model: Computation, work: Callable[[nn.Module], Result], rounding: Rounding | None = None
) -> Result:
    """Calls `work` with a float64 copy of the model, and returns its result.

    The large weights of the copy are lazy, so that they take no memory. If the model cannot run that way, for example
    because it writes to its weights, `work` is called again with a full copy. Raises CannotCheck if that fails too.
    """
    # A watched job imports this module. Its Python may lack the packages that the backends need.
    from runner.worker.backends.refusal import is_out_of_memory
    from runner.worker.models.footprint import within_host_memory

    large = {storage_key(parameter) for parameter in model.held.parameters() if is_large(parameter)}
    cache = cache_of(model)

    def lazy_if_large(tensor: Tensor) -> Tensor:
        if not (is_large(tensor) and storage_key(tensor) in large):
            return float64_copy_of(rounding, tensor)
        return rounding.stored(LazyUpcast(tensor)) if rounding else LazyUpcast(tensor)

    with nullcontext() if model.builtin else within_host_memory(model.name, "the float64 reference"):
        lazy_error = None
        if large and not cache.needs_full_copy:
            trim_heap()
            try:
                return work(model.converted(lazy_if_large).double())
            except Overwritten:
                pass
            except Exception as error:
                if isinstance(error, CannotCheck) or is_out_of_memory(error):
                    raise
                lazy_error = _cannot_check(model, error)
        try:
            result = work(model.converted(partial(float64_copy_of, rounding)).double())
        except CannotCheck:
            raise
        except Exception as error:
            if not is_out_of_memory(error):
                raise _cannot_check(model, error) from None
            if lazy_error:  # that error is why we tried a copy that does not fit
                raise lazy_error from None
            raise
    cache.needs_full_copy = bool(large)
    return result


def _cannot_check(model: Computation, error: Exception) -> CannotCheck:
    """Describes an error of the reference in one sentence, with the line of the model's code that raised it."""
    lines = str(error).strip().splitlines() or [""]
    message = lines[-1] if "TorchScript" in lines[0] else lines[0]  # TorchScript puts its own traceback first
    what = f"{type(error).__name__}: {message[:200]}".rstrip(": .")
    frames = reversed(traceback.extract_tb(error.__traceback__))
    frame = next((frame for frame in frames if not frame.filename.startswith(NOT_THE_MODEL)), None)
    where = f", at {Path(frame.filename).name}:{frame.lineno}" if frame else ""
    return CannotCheck(
        f"the CPU reference of model {model.name!r} raised {what}{where}. That says nothing of the target: "
        "to be checked, a model must also run on the CPU, in float64"
    )


@contextmanager
def float64_ops(
    model: Computation,
    module: nn.Module,
    rounding: Rounding | None,
    check: GradientCheck | None,
    follow: Run,
    requested: RequestedDtypes,
    own_kernels: OwnKernels,
) -> Iterator[None]:
    """Within this context every ATen op has a float64 result, and the gradients of lazy weights are deferred.

    `module` is the model's float64 copy. `follow` runs each op so that it takes the target's discrete decisions.
    """
    lazy_shapes = {tuple(sorted(p.shape)) for p in module.parameters() if isinstance(p, Lazy)}
    scripted = is_scripted(module)
    has_backward = torch.is_grad_enabled()
    op_count = itertools.count()
    on_float32 = check.refuse_float32 if check else lambda op: None

    def run_on_plain_tensors(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (op.namespace == "quantized" or name_of(op).startswith("quantize_per")) and not is_quantised_op(op):
            raise CannotCheck(
                f"model {model.name!r} cannot be checked, as {op.overloadpacket} has no exact reference; of torch's "
                "own quantisation, that exists for dynamic linear, recurrent and 8-bit embedding layers"
            )
        if is_scaled_product(op):  # A card may add fp8 products with few bits, even where the result is float32.
            requested.dtypes.add(torch.bfloat16)
        return run_in_float64(op, args, kwargs, on_float32, rounding.coarseness if rounding else 0)

    def run_exactly(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not lazy_shapes:
            return run_on_plain_tensors(op, args, kwargs)
        if in_backward() and (deferred := deferred_gradient(op, args, lazy_shapes)) is not None:
            return deferred
        return run_lazily(op, args, kwargs, run_on_plain_tensors)

    def run(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        progress.step()
        if lazy_shapes and next(op_count) % TRIM_EVERY == 0:
            trim_heap(has_backward)
        with without_function_modes():
            if not model.builtin:
                own_kernels.before_op(op, args, kwargs)
            # TorchScript makes no calls in Python, so `float64_functions` cannot override the dtypes that it names.
            if scripted and not op.is_view:
                requested.note_values(kwargs.values())
                args = upcast(args)
                kwargs = {key: upcast(value) for key, value in kwargs.items()}
            result = rounding.run(run_exactly, op, args, kwargs) if rounding else run_exactly(op, args, kwargs)
            if not model.builtin:
                own_kernels.after_op(op, result)
            return result

    with ExitStack() as stack:
        if rounding:
            from torch.nn.attention import SDPBackend, sdpa_kernel

            # Attention is split into simple ops, so that the products inside it are rounded too.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if rounding and lazy_shapes:
            stack.enter_context(rounding.saving_activations_compactly())
        if rounding or lazy_shapes or not model.builtin:  # every op of a built-in model has a float64 kernel
            stack.enter_context(Ops(run))
        if follow is not unchanged:
            stack.enter_context(Ops(torch.no_grad()(follow)))
        if scripted:
            stack.enter_context(torch.jit.optimized_execution(False))
        yield


def float64_copy_of(rounding: Rounding | None, tensor: Tensor) -> Tensor:
    """Returns a weight or an input in float64 on the CPU. With `rounding`, it has the values that the device stores."""
    if is_quantised(tensor):
        return Deferred(tensor.shape, lambda index: dequantised(tensor)[index])
    tensor = tensor.cpu()
    copy = upcast(tensor) if tensor.dtype in UPCAST else tensor.clone()
    return rounding.stored(copy) if rounding else copy


@contextmanager
def float64_functions(run: Run = unchanged, requested: RequestedDtypes | None = None) -> Iterator[None]:
    """Within this context torch functions compute in float64 on the CPU, whatever dtype or device the caller names.

    `run` makes each call, and `requested` notes the dtypes that were named. A tensor that the model keeps outside its
    modules, as in a global variable, stays as it is, and is upcast each time that it is read.
    """

    def intercept(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # `view(dtype)` reinterprets bits, and a property's setter must reach the tensor itself. Neither is upcast.
        if function is Tensor.view or getattr(function, "__name__", "") == "__set__":
            return on_copies(unchanged, function, args, kwargs, fetched)
        if function is Tensor.type and args[1:] and (legacy := LEGACY_TYPE.search(str(args[1]))):
            args = (args[0], getattr(torch, legacy[1].lower()), *args[2:])
        if requested:
            requested.note_call(function, args, kwargs)
        if function in DOWNCASTING_METHODS:
            function = Tensor.double
        return on_copies(run_and_upcast, function, args, kwargs, upcast_on_host)

    def upcast_on_host(value: Any) -> Any:
        return upcast(fetched(value))

    def run_and_upcast(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return upcast(run(function, args, kwargs))

    with trusted(), preserved_flags():
        torch.set_default_dtype(torch.float64)
        with on_host(intercept):
            yield


def upcast(value: Any) -> Any:
    """Returns a tensor, a dtype, or a list or tuple of them, in float64 or complex128. Other values are unchanged."""
    if isinstance(value, Tensor):
        return value.to(UPCAST[value.dtype]) if value.dtype in UPCAST else value
    if isinstance(value, torch.dtype):
        return UPCAST.get(value, value)
    if type(value) in (tuple, list):
        return type(value)(map(upcast, value))
    return value
