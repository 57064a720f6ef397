"""A model in float64 on the CPU: a copy that takes little memory, and the modes in which it runs."""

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
from runner.worker.backends.refusal import is_out_of_memory
from runner.worker.models.computation import Computation
from runner.worker.models.copies import on_copies
from runner.worker.models.footprint import within_host_memory
from runner.worker.models.graphs import is_scripted
from runner.worker.models.lending import is_large
from runner.worker.models.on_host import fetched, on_host
from runner.worker.models.quantised import dequantised, is_quantised
from runner.worker.pytorch.compat import in_backward, storage_key, without_function_modes
from runner.worker.pytorch.flags import preserved_flags
from runner.worker.pytorch.modes import Ops, Run, name_of, unchanged
from runner.worker.verify.float64.cache import cache_of
from runner.worker.verify.float64.gradcheck import GradientCheck
from runner.worker.verify.float64.heap import trim_heap
from runner.worker.verify.float64.lazy import Deferred, Lazy, LazyUpcast, Overwritten, deferred_gradient, run_lazily
from runner.worker.verify.float64.requested_dtypes import RequestedDtypes
from runner.worker.verify.float64.rounding import Rounding
from runner.worker.verify.references import is_quantised_op, run_in_float64, run_quantised

WIDER = dict.fromkeys([torch.float32, torch.bfloat16, torch.float16], torch.float64) | {
    torch.complex64: torch.complex128
}
NARROWING = (Tensor.float, Tensor.half, Tensor.bfloat16)
LEGACY_TYPE = re.compile(r"\.(Float|Half|BFloat16)Tensor")
TRIM_EVERY = 100  # ops
NOT_THE_MODEL = (str(PACKAGE), str(Path(torch.__file__).parent), contextlib.__file__)
Result = TypeVar("Result")


def with_float64_copy(
    model: Computation, work: Callable[[nn.Module], Result], rounding: Rounding | None = None
) -> Result:
    """Hand `work` a float64 copy of the model. It should call that within `float64_ops` and `float64_functions`.

    The copy's large weights take no memory. If the model cannot run so, as when it writes to them, `work` starts again.
    """
    large = {storage_key(parameter) for parameter in model.held.parameters() if is_large(parameter)}

    def lazily(tensor: Tensor) -> Tensor:
        if not (is_large(tensor) and storage_key(tensor) in large):
            return float64_copy_of(rounding, tensor)
        return rounding.stored(LazyUpcast(tensor)) if rounding else LazyUpcast(tensor)

    with nullcontext() if model.builtin else within_host_memory(model.name, "the float64 reference"):
        first = None
        if large and not cache_of(model).needs_full_copy:
            trim_heap()
            try:
                return work(model.converted(lazily).double())
            except Overwritten:
                pass
            except Exception as error:
                if isinstance(error, CannotCheck) or is_out_of_memory(error):
                    raise
                first = _in_one_sentence(model, error)
        try:
            result = work(model.converted(partial(float64_copy_of, rounding)).double())
        except Exception as error:
            if isinstance(error, CannotCheck) or (is_out_of_memory(error) and not first):
                raise
            raise first if first and is_out_of_memory(error) else _in_one_sentence(model, error) from None
    cache_of(model).needs_full_copy = bool(large)
    return result


def _in_one_sentence(model: Computation, error: Exception) -> CannotCheck:
    reason, place = str(error).strip().splitlines() or [""], traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(place) if not f.filename.startswith(NOT_THE_MODEL)), None)
    where = f", at {Path(frame.filename).name}:{frame.lineno}" if frame else ""
    words = reason[-1] if "TorchScript" in reason[0] else reason[0]
    what = f"{type(error).__name__}: {words[:200]}".rstrip(": .")
    return CannotCheck(
        f"the CPU reference of model {model.name!r} raised {what}{where}. That says nothing of the target: "
        "to be checked, a model must also run on the CPU, in float64"
    )


@contextmanager
def float64_ops(
    model: Computation,
    module: nn.Module,
    rounding: Rounding | None = None,
    check: GradientCheck | None = None,
    follow: Run = unchanged,
    asked: RequestedDtypes | None = None,
) -> Iterator[None]:
    """Within it every op has a float64 result, and the gradients of the large weights of `module` are deferred."""
    shapes = {tuple(sorted(p.shape)) for p in module.parameters() if isinstance(p, Lazy)}
    calls, scripted, backward = itertools.count(), is_scripted(module), torch.is_grad_enabled()
    narrowed = check.narrowed if check else lambda op: None

    def wide(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_quantised_op(op):
            return run_quantised(op, args, kwargs, rounding.coarseness if rounding else 0)
        if op.namespace == "quantized" or name_of(op).startswith("quantize_per"):
            raise CannotCheck(
                f"model {model.name!r} cannot be checked, as {op.overloadpacket} has no exact reference; of torch's "
                "own quantisation, that exists for dynamic linear, recurrent and 8-bit embedding layers"
            )
        return run_in_float64(op, args, kwargs, narrowed)

    def compute(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not shapes:
            return wide(op, args, kwargs)
        if in_backward() and (deferred := deferred_gradient(op, args, shapes)) is not None:
            return deferred
        return run_lazily(op, args, kwargs, wide)

    def run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        progress.step()
        if shapes and next(calls) % TRIM_EVERY == 0:
            trim_heap(backward)
        with without_function_modes():
            if scripted and not op.is_view:  # `float64_functions` sees none of its calls
                if asked:
                    asked.note_values(kwargs.values())
                args, kwargs = upcast(args), {key: upcast(value) for key, value in kwargs.items()}
            return rounding.run(compute, op, args, kwargs) if rounding else compute(op, args, kwargs)

    with ExitStack() as stack:
        if rounding:
            from torch.nn.attention import SDPBackend, sdpa_kernel

            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # so that attention's inner products are rounded too
            stack.enter_context(rounding.saving_narrow() if shapes else nullcontext())
        if rounding or shapes or not model.builtin:
            stack.enter_context(Ops(run))
        if follow is not unchanged:
            stack.enter_context(Ops(torch.no_grad()(follow)))
        if scripted:
            stack.enter_context(torch.jit.optimized_execution(False))
        yield


def float64_copy_of(rounding: Rounding | None, tensor: Tensor) -> Tensor:
    if is_quantised(tensor):
        return Deferred(tensor.shape, lambda index: dequantised(tensor)[index])
    tensor = tensor.cpu()
    wide = upcast(tensor) if tensor.dtype in WIDER else tensor.clone()
    return rounding.stored(wide) if rounding else wide


@contextmanager
def float64_functions(run: Run = unchanged, asked: RequestedDtypes | None = None) -> Iterator[None]:
    """Keep everything in float64, even in a model that asks for float32 by name. `asked` is told what it asks for.

    A tensor that the model keeps elsewhere, as in a global, stays as it is, and is widened each time that it is read.
    """

    def promoted(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is Tensor.view or getattr(function, "__name__", "") == "__set__":
            return on_copies(unchanged, function, args, kwargs, fetched)
        if function is Tensor.type and args[1:] and (legacy := LEGACY_TYPE.search(str(args[1]))):
            args = (args[0], getattr(torch, legacy[1].lower()), *args[2:])
        if asked:
            asked.note_call(function, args, kwargs)
        return on_copies(wide, Tensor.double if function in NARROWING else function, args, kwargs, wide_on_host)

    def wide_on_host(value: Any) -> Any:
        return upcast(fetched(value))

    def wide(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return upcast(run(function, args, kwargs))

    with trusted(), preserved_flags():
        torch.set_default_dtype(torch.float64)
        with on_host(promoted):
            yield


def upcast(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(WIDER[value.dtype]) if value.dtype in WIDER else value
    if isinstance(value, torch.dtype):
        return WIDER.get(value, value)
    return type(value)(map(upcast, value)) if type(value) in (tuple, list) else value
