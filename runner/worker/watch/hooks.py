"""Standing in the way of a job's ops, and getting out of it again. These are the private names that only `watch` uses.

A dispatch mode would not do. While one is active torch takes other paths, which give other bits; the compiler declines
to run; and a thread can leave one only where it entered. So this registers kernels for two dispatch keys that torch
keeps for tests. They lie above autograd, and count only in a thread that includes them, and in its backward passes.
"""

import ctypes
import functools
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from typing import Any

import torch
from torch import _C, Tensor, _ops

from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import tensors_of_call

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # given an op and its arguments, it runs the op
Around = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]  # the same, by the function given

NAMES = "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"
EVERY_OP, LOOKOUT = map(_C._dispatch_key_parse, NAMES)
PLAIN_TYPES = re.compile(
    r"(Optional\[|List\[)*(Tensor|(Sym)?int|float|bool|str|number|Device|Generator|__torch__\.torch\.classes\.[\w.]+)\]*",
    re.I,
)
# torch's own plumbing, and collectives, whose results are not there yet when they return.
UNTOUCHED = re.compile(r"prim|prims|profiler|inductor\w*|\w*c10d\w*|_dtensor|fsdp|symm_mem|export|debug\w*|rngprims")
NUMBERS = {bool, int, float, complex}
# An op that was not verified is seen between two looks for this many more calls, and for one more for each
# `SLOW` seconds that it takes. So a slow op is never missed, and a fast one costs little.
ALLOWANCE, SLOW = 64, 0.002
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
    """The ops that reach the handler between two looks: the regular ones, and each other one while it is awaited.

    An op is awaited until its first call, and again after a call that was not verified.
    It is taken out by laying a fallthrough over its kernel, which stays, since another thread may be in it.
    """

    def __init__(self, regular: Callable[[str], object]) -> None:
        self.regular = regular
        self.awaited: dict[str, float] = {}  # by op, for how many more calls
        self._retired: dict[str, Any] = {}  # by op, a library, whose kernel goes when it does
        self._muted: Any = None  # another such library
        self._unverified: set[str] = set()
        self._may_await_aten = True

    def met(self, name: str) -> bool:
        """Whether this call of an awaited op is to be seen. Between two looks it may come from within another op."""
        self.awaited[name] = left = self.awaited.get(name, 0) - 1
        if left < 1:
            self.retire(name)
        if not sees_all() and _of_the_job(name):
            Sight.ALL.take()
        return sees_all()

    def await_again(self, name: str, seconds: float) -> None:
        """Follow up a call that was not verified, and that took so long."""
        calls = self.awaited.get(name, 0) + seconds / SLOW + (0 if name in self._unverified else ALLOWANCE)
        self._unverified.add(name)
        if calls >= 1 and (self._may_await_aten or not name.startswith("aten::")):
            self.awaited[name] = calls
            self._retired.pop(name, None)

    def always_sees(self, name: str) -> bool:
        """Whether a call such as the present one would be seen between two looks too."""
        return name in self.awaited and _of_the_job(name)

    def retire(self, name: str) -> None:
        self.awaited.pop(name, None)
        namespace, _, packet = name.partition(".")[0].partition("::")
        if name not in self._retired and not (namespace == "aten" and self.regular(packet)):
            self._retired[name] = library = _C._dispatch_library("IMPL", namespace, NAMES[1])
            _lay_over(library, name)

    def retire_aten(self) -> None:
        self._may_await_aten = False
        for name in list(self.awaited):
            if name.startswith("aten::"):
                self.retire(name)

    def mute(self, name: str) -> None:
        self._muted = self._muted or _C._dispatch_library("IMPL", "aten", NAMES[1])
        _lay_over(self._muted, name)

    def unmute(self) -> None:
        self._muted = None


def _of_the_job(name: str) -> bool:
    """Whether the job itself makes this call. The ATen calls that a kernel makes in turn run below autograd."""
    below_autograd = _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality)
    return not (below_autograd and name.startswith("aten::"))


def _lay_over(library: Any, name: str) -> None:
    always = torch.is_warn_always_enabled()
    torch.set_warn_always(False)
    library.impl(name, NAMES[1], torch.library.fallthrough_kernel, False)
    torch.set_warn_always(always)


class Interceptor:
    """`wanted` is asked of each ATen op's name. Other libraries' ops are all wanted.

    Those that are made of other ops go to `around` and not to `handler`. Of a call on a wrapper such as DTensor,
    `handler` gets the calls on the tensors inside, and `wrappers` gets the tensors that the job passed.
    """

    def __init__(
        self,
        handler: Handler,
        around: Around,
        wrappers: Callable[[list[Tensor]], None],
        wanted: Callable[[str], bool],
        lookouts: Lookouts,
    ) -> None:
        self._handler, self._around, self._wrappers, self._lookouts = handler, around, wrappers, lookouts
        self._known: set[str] = set()  # the ops that are hooked already, or are not to be
        self._modules = 0  # how many had been imported when torch's ops were last listed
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
                    lookouts.awaited[name] = 1
        with warnings.catch_warnings():  # torch warns of the first kernel that is laid over another
            warnings.simplefilter("ignore")
            lookouts.mute("aten::embedding")
            lookouts.unmute()
        prims: Any = _C._dispatch_library("FRAGMENT", "prims", "")
        self._libraries.append(prims)
        prims.define("_runner_call(int token) -> ()")
        prims.impl("_runner_call", NAMES[1], lambda token: self._postponed.pop(token)(), False)
        self._hook_foreign_ops()
        self._follow_new_ops()

    def _library(self, namespace: str, key: str) -> Any:
        self._libraries.append(_C._dispatch_library("IMPL", namespace, key))
        return self._libraries[-1]

    def _hook_foreign_ops(self, names: Iterable[str] | None = None) -> None:
        """Hook these ops, or all that are registered, apart from ATen's. TorchScript and C++ may call any of them."""
        if names is None:
            self._modules, names = len(sys.modules), _C._dispatch_get_all_op_names()
        for name in set(names) - self._known:
            namespace = name.partition("::")[0]
            with suppress(RuntimeError):  # an op may have a kernel before it has a schema
                if namespace != "aten" and not UNTOUCHED.fullmatch(namespace) and _fits(name):
                    for key in NAMES:
                        self._library(namespace, key).impl(name, key, functools.partial(self._kernel, name), True)
                    self._lookouts.await_again(name, 0)
                self._known.add(name)

    def _follow_new_ops(self) -> None:
        """Hook the ops that Python defines later, and those of a shared library that is loaded later.

        To list all ops takes milliseconds, which is too long for each import. So the ops of an extension module are
        hooked when Python first looks one of them up, or at the next call of any op that is seen.
        """

        def looked_up(namespace: Any, packet: Any) -> None:
            if namespace.name != "aten" and hasattr(packet, "overloads"):
                names = {f"{packet._qualified_op_name}.{one}".removesuffix(".default") for one in packet.overloads()}
                if any(map(_C._dispatch_has_kernel, names - self._known)):
                    self._hook_foreign_ops()

        _after(torch.library.Library, "define", lambda library, _: self._hook_foreign_ops(library._op_defs))
        _after(ctypes.CDLL, "__init__", lambda *_: self._hook_foreign_ops())  # as in `torch.ops.load_library`
        _after(_ops._OpNamespace, "__getattr__", looked_up)

    def _kernel(self, name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(sys.modules) != self._modules:
            self._hook_foreign_ops()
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
        traced = _any(keys & TRACING) or _in_a_tracing_mode()
        tensors = list(tensors_of_call(args, kwargs))
        wrapped = _any(keys & WRAPPING) or op.overloadpacket.__name__.removesuffix("_") in ALIASES
        rewritten = _any(keys & compat.AUTOCAST) or (composite and not any(_computes(op, t) for t in tensors))
        if rewritten and not (traced or wrapped):  # into other calls, which come here in their turn
            run = functools.partial(op.redispatch, keys - OURS, *args, **kwargs)
            plain = composite and op.namespace != "aten" and not keys.has(_C.DispatchKey.Python)
            return self._around(op, args, kwargs, run) if plain else run()
        with hidden():
            wrapped = wrapped or any(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python) for tensor in tensors)
            if not (traced or wrapped):
                return self._handler(op, args, kwargs)
            if traced or _C._len_torch_dispatch_stack():  # one more mode could hide the call from the job's own
                return op(*args, **kwargs)
            self._wrappers(tensors)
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


def _after(owner: type, name: str, then: Callable[[Any, Any], object]) -> None:
    """Call a function with the instance and the result of each call of a method."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(instance: object, /, *args: Any, **kwargs: Any) -> Any:
        result = method(instance, *args, **kwargs)
        then(instance, result)
        return result

    setattr(owner, name, followed)


def _in_a_tracing_mode() -> bool:
    """Whether torch's fake, proxy or functional mode is active, in which tensors have no values."""
    return any(map(_C._get_dispatch_mode, TRACING_MODES))


def tracing() -> bool:
    """Whether torch is recording this thread's ops, or we have stepped aside for compiled code."""
    recording = _any(_C._dispatch_tls_local_include_set() & TRACING) or _in_a_tracing_mode()
    return recording or _C._dispatch_tls_is_dispatch_key_excluded(LOOKOUT)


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
