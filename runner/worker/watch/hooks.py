"""Standing in the way of a job's ops, and getting out of it again. These are the private names that only `watch` uses.

A dispatch mode would not do. While one is active torch takes other paths, which give other bits; the compiler declines
to run; and a thread can leave one only where it entered. So this registers kernels for two dispatch keys that torch
keeps for tests. They lie above autograd, and count only in a thread that includes them, and in its backward passes.
"""

import ctypes
import functools
import re
import warnings
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
from torch import _C, Tensor, _ops

from runner.worker import compat
from runner.worker.verify.op_call import tensors_among

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # given an op and its arguments, it runs the op

NAMES = "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"
EVERY_OP, LOOKOUT = map(_C._dispatch_key_parse, NAMES)
PLAIN_TYPES = re.compile(r"(Optional\[|List\[)*(Tensor|(Sym)?int|float|bool|str|number|Device|Generator)\]*", re.I)
# torch's own plumbing, and collectives, whose results are not there yet when they return.
UNTOUCHED = re.compile(r"prim|prims|profiler|inductor\w*|\w*c10d\w*|_dtensor|fsdp|symm_mem|export|debug\w*|rngprims")
NUMBERS = {bool, int, float, complex}
BACKENDS = ("CPU", "CUDA", "MPS", "XPU", "PrivateUse1")


def _keys(*names: str) -> Any:
    return functools.reduce(_C.DispatchKeySet.__or__, (_C.DispatchKeySet(_C._dispatch_key_parse(n)) for n in names))


def _any(keys: Any) -> bool:
    """Older torch compares two sets of keys by identity."""
    return keys.highestPriorityTypeId() != NO_KEY


OURS, NO_KEY = _keys(*NAMES), _C.DispatchKey.Undefined
TRACING = _keys("Tracer", "PreDispatch", "PythonDispatcher")
TRACING_MODES = tuple(_C._TorchDispatchModeKey.__members__.values())
WRAPPING = _keys("FuncTorchDynamicLayerBackMode", "Batched")
UNUSUAL = TRACING | WRAPPING | compat.AUTOCAST | _keys("Python")
# `torch.func` wraps even a number, which then cannot be handed to Python. So each op that takes a number for a tensor
# must be met before that, these other spellings too, and nothing may come here until the wrappers are off again.
ALIASES = ("subtract", "multiply", "divide", "true_divide")


class Sight(Enum):
    """Which of a thread's ops reach the handler."""

    ALL = True, True
    LOOKOUTS = False, True
    NONE = False, False

    def take(self) -> None:
        for key, included in zip((EVERY_OP, LOOKOUT), self.value, strict=True):
            _C._dispatch_tls_set_dispatch_key_included(key, included)


class Lookouts:
    """The ops that reach the handler between two looks: the regular ones, and each other until its first call.

    An op is taken out by laying a fallthrough over its kernel, which stays, since another thread may be in it.
    """

    def __init__(self, regular: Callable[[str], object]) -> None:
        self.regular = regular
        self.awaited: set[str] = set()
        self._retired = _C._dispatch_library("IMPL", "aten", NAMES[1])
        self._muted: Any = None  # a library, whose kernels go when it does

    def met(self, name: str) -> bool:
        """Whether its first call is one of the job's own. Between two looks it may come from within another op."""
        self.retire(name)
        if not (sees_all() or _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality)):
            Sight.ALL.take()
        return sees_all()

    def retire(self, name: str) -> None:
        self.awaited.discard(name)
        _lay_over(self._retired, name)

    def retire_all(self) -> None:
        for name in list(self.awaited):
            self.retire(name)

    def mute(self, name: str) -> None:
        self._muted = self._muted or _C._dispatch_library("IMPL", "aten", NAMES[1])
        _lay_over(self._muted, name)

    def unmute(self) -> None:
        self._muted = None


def _lay_over(library: Any, name: str) -> None:
    always = torch.is_warn_always_enabled()
    torch.set_warn_always(False)
    library.impl(name, NAMES[1], torch.library.fallthrough_kernel, False)
    torch.set_warn_always(always)


class Interceptor:
    """`wanted` is asked of each ATen op's name. Other libraries' ops are all wanted."""

    def __init__(self, handler: Handler, wanted: Callable[[str], bool], lookouts: Lookouts) -> None:
        self._handler, self._lookouts = handler, lookouts
        self._foreign: set[str] = set()
        self._postponed: dict[int, Callable[[], None]] = {}
        self._libraries = [_C._dispatch_library("IMPL", "_", key) for key in NAMES]
        for library in self._libraries:
            library.fallback_fallthrough()
        _ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS += [EVERY_OP, LOOKOUT]
        for higher_order in _ops._higher_order_ops.values():
            higher_order.fallthrough(EVERY_OP), higher_order.fallthrough(LOOKOUT)
        # A thread may still call an op while Python shuts down, so the kernels must never be taken away.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

        registered = _C._dispatch_get_registrations_for_dispatch_key
        composite = set(registered("CompositeImplicitAutograd")).difference(*map(registered, BACKENDS))
        libraries = {key: self._library("aten", key) for key in NAMES}
        for name in _C._dispatch_get_all_op_names():
            packet = name.removeprefix("aten::").partition(".")[0]
            whole = name not in composite or packet.removesuffix("_") in ALIASES
            if name.startswith("aten::") and whole and wanted(packet) and _fits(name):
                kernel = functools.partial(self._kernel, name)
                for key, library in libraries.items():
                    library.impl(name, key, kernel, True)
                if not lookouts.regular(packet):
                    lookouts.awaited.add(name)
        with warnings.catch_warnings():  # torch warns of the first kernel that is laid over another
            warnings.simplefilter("ignore")
            lookouts.mute("aten::embedding")
            lookouts.unmute()
        prims: Any = _C._dispatch_library("FRAGMENT", "prims", "")
        self._libraries.append(prims)
        prims.define("_runner_call(int token) -> ()")
        prims.impl("_runner_call", NAMES[1], lambda token: self._postponed.pop(token)(), False)
        self._follow_new_ops()

    def _library(self, namespace: str, key: str) -> Any:
        self._libraries.append(_C._dispatch_library("IMPL", namespace, key))
        return self._libraries[-1]

    def _follow_new_ops(self) -> None:
        """Python finds each custom op through this, the first time that it calls it."""
        find = _ops._OpNamespace.__getattr__

        def found(namespace: Any, name: str) -> Any:
            packet = find(namespace, name)
            if namespace.name != "aten" and not UNTOUCHED.fullmatch(namespace.name) and hasattr(packet, "overloads"):
                for overload in packet.overloads():
                    whole = f"{namespace.name}::{name}.{overload}".removesuffix(".default")
                    if whole not in self._foreign and _C._dispatch_has_kernel(whole) and _fits(whole):
                        self._foreign.add(whole)
                        kernel = functools.partial(self._kernel, whole)
                        self._library(namespace.name, NAMES[0]).impl(whole, NAMES[0], kernel, True)
            return packet

        _ops._OpNamespace.__getattr__ = found  # type: ignore[method-assign]

    def _kernel(self, name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        op, composite, tensors = _aten(name) if name.startswith("aten::") else _resolved(name)
        if name in self._lookouts.awaited and not self._lookouts.met(name):
            return self._unseen(op, args, kwargs)
        for at in tensors:
            if at < len(args) and type(args[at]) in NUMBERS:
                return self._unseen(op, args, kwargs)
        with _C.DisableTorchFunction():  # that has had its turn, above the dispatcher
            if composite or _any(keys & UNUSUAL):
                return self._unusual(op, composite, keys, args, kwargs)
            with _C._ExcludeDispatchKeyGuard(OURS):
                return self._handler(op, args, kwargs)

    def _unseen(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """C++ may give any op a number for a tensor. Python may do so only in calls that are made within a prim."""
        results: list[Any] = []
        self._postponed[id(results)] = lambda: results.append(_C._dispatch_call_boxed(op._handle, *args, **kwargs))
        with hidden(), _C.DisableTorchFunction():
            torch.ops.prims._runner_call.default._op_dk(LOOKOUT, id(results))
        return results.pop()

    def _unusual(self, op: Any, composite: bool, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tracing = _any(keys & TRACING) or _in_a_tracing_mode()
        tensors = list(tensors_among((*args, *kwargs.values())))
        wrapped = _any(keys & WRAPPING) or op.overloadpacket.__name__.removesuffix("_") in ALIASES
        rewritten = _any(keys & compat.AUTOCAST) or (composite and not any(_computes(op, t) for t in tensors))
        if rewritten and not (tracing or wrapped):  # into other calls, which come here in their turn
            return op.redispatch(keys - OURS, *args, **kwargs)
        with hidden():
            wrapped = wrapped or any(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python) for tensor in tensors)
            if not (tracing or wrapped):
                return self._handler(op, args, kwargs)
            if tracing or _C._len_torch_dispatch_stack():  # one more mode could hide the call from the job's own
                return op(*args, **kwargs)
            _C._push_on_torch_dispatch_stack(_DOOR)
            try:
                return op(*args, **kwargs)
            finally:
                _C._pop_torch_dispatch_stack(None)


class _Door(compat.DispatchMode):
    """Lets the plain calls back in that `torch.func`, or a subclass such as DTensor, makes of one call.

    Those tensors make torch take the same paths as a mode does, so here one changes nothing.
    """

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _in_a_tracing_mode():  # DTensor works out its shardings on fake tensors, which only their own mode can run
            return op(*args, **(kwargs or {}))
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        with _C._SetExcludeDispatchKeyGuard(EVERY_OP, False):
            return op(*args, **(kwargs or {}))


_DOOR = _Door()


def _in_a_tracing_mode() -> bool:
    """Whether torch's fake, proxy or functional mode is active, in which tensors have no values."""
    return any(map(_C._get_dispatch_mode, TRACING_MODES))


def sees_all() -> bool:
    return _C._dispatch_tls_is_dispatch_key_included(EVERY_OP)


def hidden() -> Any:
    """Within it, no op of this thread reaches the handler."""
    return _C._ExcludeDispatchKeyGuard(OURS)


def _fits(name: str) -> bool:
    """Whether it is no view, and all that it takes and gives passes through Python unchanged."""
    base, _, overload = name.partition(".")
    schema = _C._get_schema(base, overload)
    view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    text = str(schema)
    plain = name.startswith("aten::") or all(
        PLAIN_TYPES.fullmatch(str(a.type)) for a in [*schema.arguments, *schema.returns]
    )
    return plain and not view and not any(word in text for word in ("Dimname", "Storage", "Stream", "QScheme"))


def _resolved(name: str) -> tuple[Any, bool, list[int]]:
    """The op, whether some devices compute it by other ops, and where Python must give it a real tensor."""
    namespace, packet, overload = [*re.split(r"::|\.", name), "default"][:3]
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    types = [] if _C._should_allow_numbers_as_tensors(packet) else [str(a.type) for a in op._schema.arguments]
    tensors = [at for at, kind in enumerate(types) if kind in ("Tensor", "Optional[Tensor]")]
    return op, _C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd"), tensors


_aten = functools.cache(_resolved)


def _computes(op: Any, tensor: Tensor) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), _C._dispatch_key_for_device(tensor.device.type))


def rest_threads_of_torch() -> None:
    """GNU OpenMP hangs in a forked child if the parent had threads, and our checks may be what started them."""
    if pause := getattr(ctypes.CDLL(_C.__file__), "omp_pause_resource_all", None):
        pause(1)
