"""Redirects every call of a custom op or a function, until that is undone."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch

from runner.worker.pytorch import compat
from runner.worker.pytorch.compat import OpOverload
from runner.worker.verify.references import TRAMPOLINE_FILE, is_op

Function = Callable[..., Any]
Handler = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]  # It gets the original, and the call's arguments.
# This code takes the place of a function's own, so it needs the same free variables. Dynamo traces through it to the
# original, so that compiled graphs stay as they were.
TRAMPOLINE = """
def outer({free}):
    def trampoline(*args, runner_targets, **kwargs):
        if False:
            [{free}]
        is_tracing, original, redirected = runner_targets
        return original(*args, **kwargs) if is_tracing() else redirected(*args, **kwargs)
    return trampoline
"""


def overloads_of(packet: Any) -> list[OpOverload]:
    return [getattr(packet, name) for name in packet.overloads()]


def overload_for(packet: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpOverload:
    first, *others = overloads_of(packet)
    return (
        getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs)) if others else first
    )


class Redirect:
    """Hands the calls of a function to a handler."""

    def __init__(self, original: Function, handle: Handler, owner: object = None) -> None:
        """With an `owner`, only the calls of the method on that object or class are redirected."""
        self._original, self._handle, self._owner = original, handle, owner
        self.active = True

    def __deepcopy__(self, memo: Any) -> "Redirect":
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.active or (self._owner is not None and not (args and args[0] is self._owner)):
            return self._original(*args, **kwargs)
        compiler = compat.set_eval_frame(None)  # After a graph break, dynamo would compile the handler's own code.
        try:
            original = partial(_with_compiler, compiler, self._original)
            if self._owner is None:
                return self._handle(original, args, kwargs)
            return self._handle(partial(original, self._owner), args[1:], kwargs)
        finally:
            compat.set_eval_frame(compiler)


def _with_compiler(compiler: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    before = compat.set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        compat.set_eval_frame(before)


def redirect(found: Any, handle: Handler, undo: ExitStack) -> None:
    """Hands each call of the op or the function to `handle`, however its caller has imported it."""
    function, owner = (found.__func__, found.__self__) if isinstance(found, MethodType) else (found, None)
    _never_compile_alone(Redirect.__call__.__code__)
    if is_op(found):
        for op in (found, *overloads_of(found)):
            replace_item(vars(op), "_op", Redirect(op._op, handle), undo)
    elif isinstance(function, FunctionType):
        _replace_code(function, handle, owner, undo)
    else:
        _replace_names(found, handle, undo)


def _replace_code(function: FunctionType, handle: Handler, owner: object, undo: ExitStack) -> None:
    """The function stays the same object, so no earlier reference to it escapes."""
    code = function.__code__
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = function.__kwdefaults__
    vars(original).update(vars(function))
    trampoline = _trampoline(code.co_freevars, original, Redirect(original, handle, owner))
    for name in ("__code__", "__defaults__", "__kwdefaults__"):
        undo.callback(setattr, function, name, getattr(function, name))
        setattr(function, name, getattr(trampoline, name))
    replace_item(vars(function), "__wrapped__", original, undo)  # `inspect` finds the signature there.


def _trampoline(free: tuple[str, ...], original: Function, redirected: Redirect) -> Any:
    scope: dict[str, Any] = {"__name__": __name__}
    # With this file name it is no line of the user's, and yet dynamo does not take it for code of ours and skip it.
    exec(compile(TRAMPOLINE.format(free=", ".join(free)), TRAMPOLINE_FILE, "exec"), scope)
    trampoline = scope["outer"](*free)
    trampoline.__kwdefaults__ = {"runner_targets": (torch.compiler.is_dynamo_compiling, original, redirected)}
    _never_compile_alone(trampoline.__code__)
    return trampoline


def _replace_names(found: Any, handle: Handler, undo: ExitStack) -> None:
    """Replaces a callable that has no Python code, such as an extension's, in its class and in every module."""
    redirected = Redirect(found, handle)
    undo.callback(setattr, redirected, "active", False)
    replacement, owner = _trampoline((), found, redirected), getattr(found, "__self__", None)
    if isinstance(owner, type):
        undo.callback(setattr, owner, found.__name__, vars(owner).get(found.__name__, found))
        setattr(owner, found.__name__, staticmethod(replacement))
    for module in list(sys.modules.values()):
        scope = object.__getattribute__(module, "__dict__") if module is not None else {}  # It may be lazy.
        for key, value in list(scope.items()):
            if value is found or (inspect.isbuiltin(found) and type(value) is type(found) and value == found):
                replace_item(scope, key, replacement, undo)


def replace_item(items: dict[str, Any], key: str, value: Any, undo: ExitStack) -> None:
    undo.callback(partial(items.__setitem__, key, items[key]) if key in items else partial(items.pop, key))
    items[key] = value


def _never_compile_alone(code: Any) -> None:
    """Makes dynamo run this code as it is, unless it is inlined into a graph. This does not import dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):  # before torch 2.7
        frames.skip_code(code)
    else:
        actions = frames._FrameAction
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
