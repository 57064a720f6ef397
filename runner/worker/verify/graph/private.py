"""The private names of torch's compiler and of autograd that this package uses. They hold in torch 2.4 to 2.14."""

import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.fx import Node

from runner.worker.pytorch.compat import TORCH_FOLDER, set_eval_frame
from runner.worker.pytorch.wrapping import around

__all__ = ["HigherOrderOperator"]

# Code that reads one of these names may take another path when it is not being traced.
ASKS_IF_COMPILING = re.compile(r"_?is_\w*(compiling|exporting)\w*")
# The functions of these packages have no side effects.
KNOWN_PACKAGES = ("torch", "_operator", "operator", "math", "builtins", "einops")
# These settings let dynamo drop or move calls that print or log.
LOGGING_SETTINGS = ("reorderable_logging_functions", "ignore_logger_methods", "ignore_logging_functions")
# Dynamo sets these itself while it compiles.
OWN_SETTINGS = ("assume_static_by_default", "automatic_dynamic_shapes", "fake_tensor_allow_unsafe_data_ptr_access")


class TracedInput(NamedTuple):
    """An input of a graph, as it was in the call that dynamo traced."""

    number: Any  # This is None for a tensor.
    shape: list[int]
    strides: list[int]
    static_dims: list[int]


class _Thread(threading.local):
    ran_user_code = False  # Since its last graph, dynamo has met a function that a second call would not leave alone.


_thread = _Thread()


# --- Dynamo


def after_each_compilation(copy: Callable[[Any, Any], Any], wrap: Callable[[Any, Any], Any]) -> Callable[[], None]:
    """Makes dynamo call `copy(module, output)` before it compiles a graph, and run `wrap(the copy, compiled)` for it.

    `output` is dynamo's record of the trace. Compilers and their caches see no change. The result undoes this.
    """
    dynamo = {name: import_module(f"torch._dynamo.{name}") for name in ("output_graph", "variables")}
    outputs = dynamo["output_graph"].OutputGraph

    def call_user_compiler(native: Callable[..., Any], output: Any, module: Any, *inputs: Any) -> Any:
        output.runner_copy = None if output.export else copy(module, output)
        _thread.ran_user_code = False
        return native(output, module, *inputs)

    def install(native: Callable[..., Any], output: Any, name: str, value: Any) -> Any:
        if name.startswith("__compiled_fn") and (copied := vars(output).pop("runner_copy", None)):
            value = _not_traced(wrap(copied, value))
        return native(output, name, value)

    def call_for_constant(native: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _thread.ran_user_code = True
        return native(*args, **kwargs)

    def call_wrapped(native: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        _thread.ran_user_code |= hasattr(wrapper.wrapper_obj, "cache_info")  # A second call would fill that cache.
        return native(wrapper, *args, **kwargs)

    undo = ExitStack()
    wrappers = getattr(dynamo["variables"].functions, "WrapperUserFunctionVariable", None)
    undo.callback(_replace(wrappers, "call_function", call_wrapped))
    undo.callback(_replace(outputs, "call_user_compiler", call_user_compiler))
    undo.callback(_replace(outputs, "install_global_unsafe", install))
    undo.callback(_replace(dynamo["variables"].functions, "invoke_and_store_as_constant", call_for_constant))
    return undo.close


def _not_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Does what `torch.compiler.disable` does, in a tenth of the time."""
    eval_frame = import_module("torch._dynamo.eval_frame")

    def call(*args: Any) -> Any:
        compiler = set_eval_frame(None)
        try:
            return function(*args)
        finally:
            set_eval_frame(compiler)

    eval_frame.skip_code(call.__code__)
    return call


def _replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Does what `around` does, if this version of torch has the function."""
    return around(owner, name, wrapper) if getattr(owner, name, None) else lambda: None


@contextmanager
def uncompiled() -> Iterator[None]:
    """Within this context, this thread runs compiled functions eagerly. Other threads go on as before."""
    thread = threading.get_ident()

    def callback(native: Callable[[Any], Any], asked: Any) -> Any:
        return None if threading.get_ident() == thread else native(asked)

    undo = _replace(sys.modules.get("torch._dynamo.eval_frame"), "_callback_from_stance", callback)
    try:
        yield
    finally:
        undo()


def traced_function(output: Any) -> CodeType:
    return output.root_tx.f_code


def can_be_called_again(output: Any) -> bool:
    """Returns whether the graph is all that the traced function does, so that a second call has no side effect."""
    traced = getattr(output.tracing_context, "traced_code", None)  # torch has this from 2.8 on.
    if traced is None or output.compile_subgraph_reason.graph_break or "resume" in traced_function(output).co_name:
        return False
    effects = output.side_effects
    changed = (type(variable.mutation_type).__name__ for variable in effects._get_modified_vars())
    if any(kind.endswith("Existing") for kind in changed) or effects.tensor_hooks or output.random_calls:
        return False
    if _thread.ran_user_code or any(getattr(torch._dynamo.config, name, None) for name in LOGGING_SETTINGS):
        return False
    if any(re.search(r"numpy|\.grad\b", source_of(node)) for node in output.placeholders):
        return False
    own = (code for code in traced if not code.co_filename.startswith(TORCH_FOLDER) or "optim" in code.co_filename)
    return not any(ASKS_IF_COMPILING.fullmatch(name) for code in own for name in code.co_names)


def calls_user_code(node: Node) -> bool:
    """Returns whether a node calls Python code that dynamo has not looked into, as `allow_in_graph` asks."""
    if node.op != "call_function":
        return False
    package = str(getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    name = str(getattr(node.target, "__name__", ""))
    return package not in KNOWN_PACKAGES or bool(re.search("trampoline|flat_apply", name))


def source_of(placeholder: Node) -> str:
    """Returns the expression from which dynamo takes an input, such as `L['self']._parameters['weight']`."""
    name = getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "name", placeholder.name)
    return str(name() if callable(name) else name)


def is_number(placeholder: Node) -> bool:
    """Returns whether an input is a Python number. Dynamo hands a symbolic float over as a tensor."""
    is_wrapped = getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return is_wrapped or isinstance(placeholder.meta.get("example_value"), (torch.SymInt, int))


def symbolic(size: Any) -> Any:
    """Returns a size as a number or as a sympy expression. Arithmetic on the size itself could add a guard."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def traced_input(placeholder: Node) -> TracedInput:
    def hint(size: Any) -> Any:
        return size.node.hint if isinstance(size, (torch.SymInt, torch.SymFloat)) else size

    example = placeholder.meta.get("example_value")
    if is_number(placeholder):
        given = getattr(placeholder.meta.get("grapharg"), "example", example)
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            return TracedInput(given.tolist() if type(given) is Tensor else hint(given), [], [], [])
    if not isinstance(example, Tensor) or example.layout is not torch.strided or example.is_nested:
        return TracedInput(None, [], [], [])
    static = [dim for dim, size in enumerate(example.shape) if isinstance(size, int)]
    return TracedInput(None, list(map(hint, example.shape)), list(map(hint, example.stride())), static)


def changed_settings() -> dict[str, Any]:
    """Returns each setting of the compiler that is not at its default, by its path. Each thread may have its own."""
    changed = {}
    for path in (f"torch._{part}.config" for part in ("dynamo", "functorch", "inductor")):
        config: Any = sys.modules.get(path)
        for name, entry in getattr(config, "_config", {}).items():
            has_entries = hasattr(entry, "default")  # torch 2.4 keeps the values themselves.
            if name in OWN_SETTINGS or name.startswith("_") or (has_entries and config._is_default(name)):
                continue
            if (value := getattr(config, name)) != (entry.default if has_entries else config._default[name]):
                changed[f"{path}.{name}"] = value
    return changed


def calling_frame() -> tuple[FrameType, CodeType] | None:
    """Returns the frame that has called the running graph, and the user's code from which dynamo made its code."""
    originals = import_module("torch._dynamo.utils").orig_code_map
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_code not in originals:
        frame = frame.f_back
    return frame and (frame, originals[frame.f_code])


def has_function_modes() -> bool:
    return bool(torch._C._len_torch_function_stack())


def in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def python_formulas() -> AbstractContextManager[Any]:
    """Returns the context in which compilers trace. In it, dropout calls `native_dropout` on every device."""
    return import_module("torch._dispatch.python").enable_python_dispatcher()


def inductor_formula(op: Any) -> Callable[..., Any] | None:
    return import_module("torch._inductor.decomposition").fast_random_decomps().get(op)


def inductor_is_loaded() -> bool:
    return "torch._inductor.compile_fx" in sys.modules


# --- Autograd


def has_own_saving_hooks() -> bool:
    """Returns whether the job has hooks on saved tensors. torch's own, as for checkpoints, keep every value."""
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # torch has this from 2.8 on.
    hooks = top(True) if top else None
    return bool(hooks) and not str(getattr(hooks[0], "__module__", "")).startswith("torch.")  # type: ignore[index]


def is_batched(tensor: Tensor) -> bool:
    return bool(torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor))


def number_of(node: Any) -> int:
    return node._sequence_nr()


def backward_pass() -> int:
    """Returns a number that tells the running backward pass from others."""
    return torch._C._current_graph_task_id()


def computes_all_gradients() -> bool:
    """Returns whether the running backward pass is for every leaf, unlike one by `torch.autograd.grad`."""
    return bool(torch.autograd._is_checkpoint_valid())


def after_backward_pass(then: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(then)


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


@contextmanager
def saving_nothing() -> Iterator[None]:
    """Within this context autograd keeps no activations, so no backward pass can follow."""
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
        yield
