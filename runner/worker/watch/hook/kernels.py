"""The hook through which a job's ops pass. It uses private names of torch, which `selftest.py` tests at start-up.

A dispatch mode would not do. While one is active torch takes other paths, which give other bits; the compiler declines
to run; and a thread can leave one only where it entered. So the hook is a kernel under the two keys of `keys.py`.
"""

import ctypes
import functools
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import _C, Tensor, _ops
from torch._functorch import eager_transforms
from torch.autograd import forward_ad

from runner.core.process.signals import ignoring, postponing
from runner.worker.pytorch import compat, wrapping
from runner.worker.pytorch.arguments import Args, Kwargs, tensors_of_call
from runner.worker.watch.hook.keys import (
    ALL_OPS,
    CHOSEN_OPS,
    NAMES,
    OURS,
    ChosenOps,
    entry,
    hidden,
    include,
    key_set,
    only_chosen_ops_count,
    recording,
    sees_all,
)
from runner.worker.watch.hook.modes import Run as Run
from runner.worker.watch.hook.modes import beneath_the_modes, in_a_tracing_mode

# Values of these types pass from C++ to Python and back unchanged.
PLAIN_TYPES = re.compile(
    r"(Optional\[|List\[)*(Tensor|(Sym)?int|float|bool|str|number|Device|Generator|__torch__\.torch\.classes\.[\w.]+)\]*",
    re.I,
)
# These namespaces hold torch's own plumbing, and collectives, whose results are not there yet when they return.
UNTOUCHED = re.compile(r"prim|prims|profiler|inductor\w*|\w*c10d\w*|_dtensor|fsdp|symm_mem|export|debug\w*|rngprims")
NUMBERS = {bool, int, float, complex}
BACKENDS = ("CPU", "CUDA", "MPS", "XPU", "PrivateUse1")
# A custom op is awaited for this many calls once it is defined.
FIRST_CALLS = 64

TRACING = key_set("Tracer", "PreDispatch", "PythonDispatcher")
WRAPPING = key_set("FuncTorchDynamicLayerBackMode", "FuncTorchBatched", "FuncTorchGradWrapper", "Batched")
UNUSUAL = TRACING | WRAPPING | compat.AUTOCAST | key_set("Python")
# `torch.func` wraps even a number, which then cannot be handed to Python. So an op that takes a number for a tensor
# must reach the hook before that happens. These other spellings of such ops are therefore hooked, and never hidden.
ALIASES = ("subtract", "multiply", "divide", "true_divide")


class Handler(Protocol):
    def call(self, op: Any, args: Args, kwargs: Kwargs, run: Run) -> Any:
        """Gets a call on plain tensors, beneath all of the job's modes, and returns what `run` does."""

    def composite(self, op: Any, args: Args, kwargs: Kwargs, run: Run) -> Any:
        """Gets a call of a custom op that is registered as being made of other ops."""

    def passed_unseen(self) -> None:
        """Is told of a call that cannot be handed over."""

    def wrappers(self, tensors: list[Tensor]) -> None:
        """Gets the tensors of a call on a wrapper such as DTensor. `call` then gets the calls on what is inside."""


class Hook:
    """Hooks each ATen op whose name is `wanted`, and all ops of other libraries."""

    def __init__(self, handler: Handler, wanted: Callable[[str], bool], chosen: ChosenOps) -> None:
        self.handler, self._chosen = handler, chosen
        self._known: set[str] = set()  # These ops are hooked already, or are not to be.
        self._modules = 0  # This many modules had been imported when torch's ops were last listed.
        self._passing: dict[int, Callable[[], None]] = {}  # `_pass_on` keeps its calls here.
        self._libraries = [_C._dispatch_library("IMPL", "_", key) for key in NAMES]
        for library in self._libraries:
            library.fallback_fallthrough()
        _ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS += [ALL_OPS, CHOSEN_OPS]
        for higher_order in _ops._higher_order_ops.values():
            higher_order.fallthrough(ALL_OPS)
            higher_order.fallthrough(CHOSEN_OPS)
        # A thread may still call an op while Python shuts down, so the kernels must never be taken away.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

        registered = _C._dispatch_get_registrations_for_dispatch_key
        composite = set(registered("CompositeImplicitAutograd")).difference(*map(registered, BACKENDS))
        libraries = {key: self._library("aten", key) for key in NAMES}
        for name in _C._dispatch_get_all_op_names():
            packet = name.removeprefix("aten::").partition(".")[0]
            alias = packet.removesuffix("_") in ALIASES
            if name.startswith("aten::") and (alias or name not in composite) and wanted(packet) and _can_hook(name):
                kernel = functools.partial(self._kernel, name)
                for key, library in libraries.items():
                    library.impl(name, key, kernel, True)
                if not alias:
                    chosen.await_calls(name, 1)
        # This op exists only so that `_pass_on` can make its calls within a prim.
        prims: Any = _C._dispatch_library("FRAGMENT", "prims", "")
        self._libraries.append(prims)
        prims.define("_runner_call(int token) -> ()")
        prims.impl("_runner_call", NAMES[1], lambda token: self._passing.pop(token)(), False)
        self._hook_foreign_ops()
        self._follow_new_ops()

    def _library(self, namespace: str, key: str) -> Any:
        self._libraries.append(_C._dispatch_library("IMPL", namespace, key))
        return self._libraries[-1]

    def _hook_foreign_ops(self, names: Iterable[str] | None = None) -> None:
        """Hooks these ops, or all that are registered, apart from ATen's. TorchScript and C++ may call any of them."""
        if names is None:
            self._modules, names = len(sys.modules), _C._dispatch_get_all_op_names()
        for name in {name for name in names if not name.startswith("aten::")} - self._known:
            namespace = name.partition("::")[0]
            with ignoring(RuntimeError):  # An op may have a kernel before it has a schema.
                if not UNTOUCHED.fullmatch(namespace) and _can_hook(name):
                    for key in NAMES:
                        self._library(namespace, key).impl(name, key, functools.partial(self._kernel, name), True)
                    self._chosen.await_calls(name, FIRST_CALLS)
                self._known.add(name)

    def _follow_new_ops(self) -> None:
        """Hooks the ops that Python defines later, and those of a shared library that is loaded later.

        To list all ops takes milliseconds, which is too long for each import. So the ops of an extension module are
        hooked when Python first looks one of them up, or at the next call of any op that is seen.
        """

        def looked_up(namespace: Any, packet: Any) -> None:
            if namespace.name != "aten" and hasattr(packet, "overloads"):
                names = {f"{packet._qualified_op_name}.{one}".removesuffix(".default") for one in packet.overloads()}
                if any(map(_C._dispatch_has_kernel, names - self._known)):
                    self._hook_foreign_ops()

        wrapping.after(torch.library.Library, "define", lambda library, _: self._hook_foreign_ops(library._op_defs))
        wrapping.after(ctypes.CDLL, "__init__", lambda *_: self._hook_foreign_ops())  # `load_library` makes one.
        wrapping.after(_ops._OpNamespace, "__getattr__", looked_up)

    def _kernel(self, name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not only_chosen_ops_count():
            return self._take(name, keys, args, kwargs)
        compiler = compat.set_eval_frame(None)  # Within a compiled function, dynamo would compile what we call.
        outer, entry.compiled = entry.compiled, True
        try:
            return self._take(name, keys, args, kwargs)
        finally:
            entry.compiled = outer
            compat.set_eval_frame(compiler)

    def _take(self, name: str, keys: Any, args: Args, kwargs: Kwargs) -> Any:
        if (search := self._chosen.searches.get(name)) and search.calls > 0 and _is_small(args, search.size):
            search.calls -= 1
            return _aten(name)[0].redispatch(keys - OURS, *args, **kwargs)
        return postponing(True, self._dispatch, name, keys, args, kwargs)

    def _dispatch(self, name: str, keys: Any, args: Args, kwargs: Kwargs) -> Any:
        if len(sys.modules) != self._modules:
            self._hook_foreign_ops()
        op, composite, tensors = _aten(name) if name.startswith("aten::") else _resolved(name)
        try:
            if not sees_all():
                if _inside_a_kernel(name):
                    self._chosen.count_inner_call(name)
                    return self._pass_on(op, keys, args, kwargs)
                include(all_ops=True)  # The call may turn into others. The handler decides what is seen after that.
            for at in tensors:
                if at < len(args) and type(args[at]) in NUMBERS:
                    self.handler.passed_unseen()
                    return self._pass_on(op, keys, args, kwargs)
            if composite or _any(keys & UNUSUAL):
                return self._unusual(op, composite, keys, args, kwargs)
            return self._plain(op, keys, args, kwargs)
        finally:
            if name in self._chosen.awaited:
                self._chosen.count_call(name)
            elif not sees_all() and not self._chosen.regular(name):  # A window in a compiled function has shown it.
                self._chosen.hide(name)

    def _plain(self, op: Any, keys: Any, args: Args, kwargs: Kwargs) -> Any:
        """Takes a call on plain tensors that goes straight to its kernel."""
        if _C._autograd._profiler_enabled():
            run = functools.partial(self._pass_on, op, keys, args, kwargs)
        else:
            run = functools.partial(op, *args, **kwargs)
        with hidden():
            return _hand_over(self.handler.call, op, args, kwargs, run)

    def _pass_on(self, op: Any, keys: Any, args: Args, kwargs: Kwargs) -> Any:
        """Hands the call to the next dispatch key, so that no profiler or `__torch_function__` gets it a second time.

        C++ may give any op a number for a tensor. Python may do so only in calls that are made within a prim.
        """
        results: list[Any] = []
        self._passing[id(results)] = lambda: results.append(op.redispatch(keys - OURS, *args, **kwargs))
        with hidden(), _C.DisableTorchFunction() if _C._is_torch_function_mode_enabled() else nullcontext():
            torch.ops.prims._runner_call.default._op_dk(CHOSEN_OPS, id(results))
        return results.pop()

    def _unusual(self, op: Any, composite: bool, keys: Any, args: Args, kwargs: Kwargs) -> Any:
        """Takes a call that meets a mode, a subclass, autocast, a tracer or `torch.func` before it meets a kernel."""
        run: Run = functools.partial(self._pass_on, op, keys, args, kwargs)
        if _any(keys & TRACING) or in_a_tracing_mode():
            return run()
        tensors, in_python = list(tensors_of_call(args, kwargs)), keys.has(_C.DispatchKey.Python)
        if not (_any(keys & WRAPPING) or op.overloadpacket.__name__.removesuffix("_") in ALIASES):
            if _any(keys & compat.AUTOCAST) or (composite and not _has_own_kernel(op, tensors)):
                run = functools.partial(op.redispatch, keys - OURS, *args, **kwargs)  # Its calls come here in turn.
                custom = composite and op.namespace != "aten" and not in_python
                return _hand_over(self.handler.composite, op, args, kwargs, run) if custom else run()
            if not in_python:
                return self._plain(op, keys, args, kwargs)
        # One more mode would show in a profile, and would change the formulas of forward-mode AD on plain tensors.
        if _C._autograd._profiler_enabled() or (forward_ad._current_level >= 0 and not eager_transforms.JVP_NESTING):
            return run()
        with hidden(), _C.DisableTorchFunction():
            self.handler.wrappers(tensors)
        return beneath_the_modes(run)


def _is_small(args: Args, size: int) -> bool:
    """Returns whether a product is small, and can be passed on without being shown to the job a second time."""
    if sees_all() or _C._autograd._profiler_enabled() or _C._has_torch_function(args):
        return False
    return sum([arg.numel() for arg in args if isinstance(arg, Tensor)]) <= size


def _hand_over(handle: Callable[..., Any], op: Any, args: Args, kwargs: Kwargs, run: Run) -> Any:
    """Calls the handler so that the job's profiler records the op, and none of the handler's own."""
    if op.namespace != "aten":  # A custom op may be a long function in Python, which a signal must interrupt.
        run = functools.partial(postponing, False, run)
    with _C.DisableTorchFunction():  # The job's `__torch_function__` has already had this call.
        if _C._autograd._profiler_enabled():
            return recording(False, handle, op, args, kwargs, functools.partial(recording, True, run))
        return handle(op, args, kwargs, run)


def _any(keys: Any) -> bool:
    """Returns whether a set of keys has any. Older torch compares two sets by identity."""
    return keys.highestPriorityTypeId() != _C.DispatchKey.Undefined


def _inside_a_kernel(name: str) -> bool:
    """Returns whether a kernel makes this call, below autograd. Under `inference_mode` that cannot be told."""
    below_autograd = _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality)
    if not below_autograd or torch.is_inference_mode_enabled():
        return False
    # Python calls factories below autograd too. `backward` calls this one, which may be all that we see of a step.
    return name.startswith("aten::") and name != "aten::ones_like"


def tracing() -> bool:
    """Returns whether torch is recording this thread's ops, or we have stepped aside for compiled code."""
    recording = _any(_C._dispatch_tls_local_include_set() & TRACING) or in_a_tracing_mode()
    return recording or _C._dispatch_tls_is_dispatch_key_excluded(CHOSEN_OPS)


def _can_hook(name: str) -> bool:
    """Returns whether an op is no view, and all that it takes and gives passes through Python unchanged."""
    base, _, overload = name.partition(".")
    schema = _C._get_schema(base, overload)
    view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    text = str(schema)
    plain = name.startswith("aten::") or all(
        PLAIN_TYPES.fullmatch(str(a.type)) for a in [*schema.arguments, *schema.returns]
    )
    return plain and not view and not any(word in text for word in ("Dimname", "Storage", "Stream", "QScheme"))


def _resolved(name: str) -> tuple[Any, bool, list[int]]:
    """Returns the op, whether some devices compute it by other ops, and where Python must give it a real tensor."""
    namespace, packet, overload = [*re.split(r"::|\.", name), "default"][:3]
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    types = [] if _C._should_allow_numbers_as_tensors(packet) else [str(a.type) for a in op._schema.arguments]
    tensors = [at for at, kind in enumerate(types) if kind in ("Tensor", "Optional[Tensor]")]
    return op, _C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd"), tensors


_aten = functools.cache(_resolved)


def _has_own_kernel(op: Any, tensors: list[Tensor]) -> bool:
    """Returns whether the device of one of the tensors computes the op without calling other ops."""
    with _C.DisableTorchFunction():
        devices = {_C._dispatch_key_for_device(tensor.device.type) for tensor in tensors}
    return any(_C._dispatch_has_kernel_for_dispatch_key(op.name(), device) for device in devices)
