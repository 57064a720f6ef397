"""The private names of torch through which the ranks' collectives, steps and DTensor ops are seen."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable
from enum import Enum, auto
from types import FunctionType
from typing import Any

import torch
from torch import _C, Tensor, distributed

from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Kwargs
from runner.worker.pytorch.wrapping import around
from runner.worker.watch.hook.modes import past_the_modes

# Every thread includes this dispatch key, which lies beneath all modes and subclasses. c10d has no kernels under it.
KEY = _C.DispatchKey.BackendSelect
KEYS = _C.DispatchKeySet(KEY)
# DistributedDataParallel calls its C++ code from these files, which waits for each collective before it returns.
BLOCKING_FILES = ("nn/parallel/distributed.py", "distributed/utils.py")
FSDP_FOLDERS = ("distributed/fsdp/", "distributed/_composable/fsdp/")
C10D_FILES = ("distributed/distributed_c10d.py", "distributed/c10d_logger.py")
# These are the reductions in the order of c10d's enum.
REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")

# torch wraps the `step` of every class of optimizer in this code, which calls the hooks.
_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__

Handler = Callable[[Any, Args, Kwargs], Any]


class Caller(Enum):
    """The code that has called a collective."""

    DDP_SETUP = auto()  # It is DDP outside of a backward pass, as when it broadcasts buffers.
    BACKWARD = auto()  # It is C++ code in a backward pass, such as DDP's reducer.
    FSDP = auto()
    OTHER = auto()


def intercept(name: str, handle: Callable[[Kwargs, Callable[[], Any]], Any]) -> None:
    """Passes every call of an op to `handle`, from any thread, from C++ and from compiled code.

    It gets the arguments by name, and a function that runs the op.
    """
    namespace, _, packet = name.partition("::")
    op = getattr(getattr(torch.ops, namespace), packet).default
    names = [argument.name for argument in op._schema.arguments]

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(op.redispatch, keys - KEYS, *args, **kwargs)
        return compat.without_compiler(handle, dict(zip(names, args, strict=False), **kwargs), run)

    library: Any = _C._dispatch_library("IMPL", namespace, "")
    library.impl(name, KEY, kernel, True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # A thread may call the op while Python shuts down.


def around_default_group(handle: Callable[..., Any]) -> None:
    """Wraps the function by which torch sets the default process group, or sets it to None."""
    around(distributed.distributed_c10d, "_update_default_pg", handle)


def around_coalescing(start: Callable[..., Any], end: Callable[..., Any]) -> None:
    """Wraps the two calls between which a backend only gathers collectives. The second launches them."""
    around(distributed.ProcessGroup, "_start_coalescing", start)
    around(distributed.ProcessGroup, "_end_coalescing", end)


def around_backward(handle: Callable[..., Any]) -> None:
    around(torch.autograd, "_engine_run_backward", handle)


def hide_thread_from_profiler() -> None:
    _C._autograd._enable_record_function(False)


def is_view_of_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor._base, torch.nn.Parameter)


def default_store() -> Any:
    return distributed.distributed_c10d._get_default_store()


def process_group_of(call: Kwargs) -> Any:
    return distributed.ProcessGroup.unbox(call["process_group"])


def work_of(returned: Any) -> Any:
    """Returns the `Work` that a c10d op returned. NCCL has none for a call that it has put in the caller's stream."""
    return distributed.Work.unbox(returned[-1] if isinstance(returned, tuple) else returned)


def is_completed(work: Any) -> bool:
    """Asks a `Work` whether it has ended, without passing our own hook."""
    return distributed.Work.is_completed.__wrapped__(work)  # type: ignore[attr-defined]


def versions_of(tensors: Iterable[Tensor]) -> list[int]:
    """Returns how often each tensor has been written to. torch does not count that under `inference_mode`."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def has_ended(work: Any) -> bool:
    """Returns whether a collective on the CPU has ended. `is_completed` says so only a moment after its future does."""
    return is_completed(work) or distributed.Work.get_future.__wrapped__(work).done()  # type: ignore[attr-defined]


def reductions_of(call: Kwargs) -> tuple[str, ...]:
    """Returns the reduction of a call if it has one, or the usual ones if this torch does not tell which it is."""
    if (reduce_op := call.get("reduce_op")) is None:
        return ()
    return (REDUCTIONS[reduce_op.op()],) if reduce_op._has_method("op") else ("SUM", "AVG", "MAX", "MIN", "PRODUCT")


def caller() -> Caller:
    """Returns which code has called the op that `intercept` is handling."""
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "kernel" or frame.f_globals is not globals():
        frame = frame.f_back
    files: list[str] = []
    while (frame := frame.f_back) and (not files or files[-1] in C10D_FILES):
        if frame.f_code.co_name == "_engine_run_backward":
            return Caller.BACKWARD
        files.append(frame.f_code.co_filename.replace("\\", "/").rpartition("/torch/")[2])
    if not files:
        return Caller.BACKWARD if compat.in_backward() else Caller.OTHER
    if files[0] in BLOCKING_FILES and not compat.in_backward():
        return Caller.DDP_SETUP
    return Caller.FSDP if files[-1].startswith(FSDP_FOLDERS) else Caller.OTHER


def untraced(hook: Callable[[Any], None]) -> Callable[..., None]:
    """Returns an optimizer's hook that torch.compile traces as doing nothing.

    It would break its graph at a function in our folder, which it is told to skip. So this one claims to lie elsewhere.
    """

    def stepping(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            hook(optimizer)

    return FunctionType(
        stepping.__code__.replace(co_filename="<frozen runner>"), globals(), closure=stepping.__closure__
    )


def is_outermost_step() -> bool:
    """Returns whether the step whose hook is running is not part of another, as that of ZeRO's inner optimizer is."""
    frame: Any = sys._getframe()
    steps = 0
    while frame := frame.f_back:
        steps += frame.f_code is _STEP_WRAPPER
    return steps <= 1


def members_of(module: Any) -> list[tuple[str, Any]]:
    """Returns a module's own children and parameters by name. It may be half built, or changing in another thread."""
    return [item for table in ("_modules", "_parameters") for item in list(vars(module).get(table, {}).items())]


def is_the_compilers(module: Any) -> bool:
    return issubclass(type(module), torch.fx.GraphModule) or type(module).__module__ == "torch._dynamo.output_graph"


def replicated_by(ddp: Any) -> list[Tensor]:
    """Returns the parameters that DDP keeps equal."""
    return [one for name, one in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]


def joins(ddp: Any) -> bool:
    """Returns whether DDP has run under `Join`, where the ranks take different numbers of steps."""
    return bool(ddp._join_config.enable)


def means_to_drift(ddp: Any) -> bool:
    """Returns whether DDP is set up for local SGD: by its hook, or by a step that is taken within `no_sync`."""
    hooks = [getattr(hook, "__name__", "") for hook, _ in getattr(ddp, "_comm_hooks", ())]
    return not ddp.require_backward_grad_sync or "post_localSGD_hook" in hooks


def skipped_sync(ddp: Any) -> bool:
    """Returns whether DDP's latest forward pass was one whose gradients are not averaged."""
    return not ddp.require_forward_param_sync


def local_of(dtensor: Any) -> Tensor:
    """Returns this rank's shard. That is a wrapper with no values while a collective is still writing it."""
    local = dtensor._local_tensor
    return local.elem if getattr(local, "completed", False) is True else local


def mask_of(placement: Any) -> Tensor | None:
    """Returns which of this rank's terms count as zero. An embedding that is sharded by rows has such a placement."""
    return getattr(getattr(placement, "mask_buffer", None), "data", None)


class DTensorHooks:
    """DTensor looks each op up in a table of special handlers. An op that is not in the table costs nothing."""

    def __init__(self, module: Any, handle: Handler) -> None:
        self.kind, self._handle = module.DTensor, handle
        self._module, self._dispatcher = module, module.DTensor._op_dispatcher
        self._builtin = dict(self._dispatcher._custom_op_handlers)

    def ops(self) -> Iterable[Any]:
        """Returns the ops for which DTensor has a rule."""
        tables = ("op_strategy_funcs", "op_single_dim_strategy_funcs", "op_to_rules")
        return {op for table in tables for op in getattr(self._dispatcher.sharding_propagator, table, ())}

    def show(self, op: Any) -> None:
        """Passes the op's calls to the handler, unless `loss_parallel` or the like has given it another meaning."""
        handlers = self._dispatcher._custom_op_handlers
        if handlers.get(op) is self._builtin.get(op):
            handlers[op] = self._handle

    def hide(self, op: Any) -> None:
        handlers = self._dispatcher._custom_op_handlers
        if handlers.get(op) is self._handle and op in self._builtin:
            handlers[op] = self._builtin[op]
        elif handlers.get(op) is self._handle:
            handlers.pop(op, None)

    def run(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        """Runs an op that is hidden, so that no profiler, mode or `__torch_function__` gets it a second time."""
        with _C.DisableTorchFunction():
            return past_the_modes(functools.partial(op._op_dk, _C.DispatchKey.Python, *args, **kwargs))

    def after_from_local(self, then: Callable[[Any], None]) -> None:
        """Calls a function with each DTensor that is made from its shards, as `from_local` and `local_map` do."""
        function = self._module._api._FromTorchTensor
        forward = function.forward

        @functools.wraps(forward)
        def followed(*args: Any, **kwargs: Any) -> Any:
            then(made := forward(*args, **kwargs))
            return made

        function.forward = staticmethod(followed)
