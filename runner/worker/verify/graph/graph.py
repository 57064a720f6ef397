"""A copy of a graph that dynamo has traced, which can be run eagerly on other tensors."""

import copy
import linecache
import math
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from operator import attrgetter
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from runner.core.reasons.excuses import Cause, WhyNot
from runner.core.resources import PACKAGE
from runner.worker.pytorch.compat import TORCH_FOLDER, version_of
from runner.worker.pytorch.modes import name_of, tensors_in
from runner.worker.pytorch.tensors import HOST
from runner.worker.verify.graph import private
from runner.worker.verify.references import TRAMPOLINE_FILE

# These higher-order ops only say how their body is to be compiled, so the body is simply called.
PLAIN_CALLS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap"], lambda f, *a, **_: f(*a)),
    "invoke_subgraph": lambda body, _, *operands: body(*operands),
    "cond": lambda test, then, otherwise, operands: (then if test else otherwise)(*operands),
}
# These may be run again as they are. Any other higher-order op may print, or run Python code that has side effects.
REPEATABLE = re.compile(
    r"autograd_function_apply|wrap_with_\w+|hints_wrapper|flex_attention|while_loop|(associative_)?scan|map_impl"
    r"|register_hook|out_dtype|triton_kernel_wrapper_\w+"
)
# A call of one of these starts a transform of `torch.func` or forward-mode AD, or differentiates within the graph.
DIFFERENTIATES = re.compile(r"(grad|jvp|vmap)_increment_nesting|enter_dual_level|(autograd_)?grad")
# A forward pass that saves nothing is taken to hold this many tensors of its largest size at once.
LIVE_TENSORS = 4

# This has the names and the sizes of the inputs of each function's latest graph.
_latest_traces: WeakKeyDictionary[CodeType, tuple[list[str], list[private.TracedInput]]] = WeakKeyDictionary()


class NotCheckable(Exception):
    """A call of a graph cannot be checked. The message says why, and "it" is the graph."""

    def __init__(self, words: str, cause: Cause = Cause.NO_REFERENCE) -> None:
        super().__init__(words)
        self.why_not = WhyNot(cause, words)


@dataclass
class Learned:
    """What the earlier checks of a graph have shown, which makes the later ones cheaper."""

    generator: Any = None  # This says how the compiled code draws random numbers.
    seeds: dict[torch.device, int] = field(default_factory=dict)  # Inductor draws this many seeds for a call.
    writes_weights: bool = False
    uses_cuda_graphs: bool = False
    # A WeakSet would run Python code in the job's thread whenever the job frees one of these.
    output_storages: list[weakref.ref[Any]] = field(default_factory=list)
    # Float64 has shown that each of these results is healthy up to this multiple of its tolerance away from eager.
    slack: dict[str, float] = field(default_factory=dict)


class Graph:
    """Create it from dynamo's module and its record of the trace, before the compiler gets the module."""

    def __init__(self, module: fx.GraphModule, output: Any) -> None:
        self.code = output and private.traced_function(output)
        self.compiler = output and output.compiler_fn
        self.function_is_pure = bool(output) and private.can_be_called_again(output)
        self.module = _copy_of(module)
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        # Weights that dynamo has made part of the graph are treated as further inputs.
        constants = dict(_constants_of(self.module))
        self.constants = list(constants.values())
        names = [*(_readable(private.source_of(node)) for node in placeholders), *constants]
        self.input_names = [f"{name} (input {at})" if names.count(name) > 1 else name for at, name in enumerate(names)]
        self.numbers = [at for at, node in enumerate(placeholders) if private.is_number(node)]  # by position
        # To compile the graph again takes the settings and the sizes with which it was first compiled.
        self.settings = private.changed_settings() if output else {}
        self.traced_inputs = list(map(private.traced_input, placeholders)) if output else []
        self.traced_before: list[private.TracedInput] = []  # The function's previous graph had these, if any.
        if output:
            previous_names, previous = _latest_traces.get(self.code, ([], []))
            self.traced_before = previous if previous_names == self.input_names else []
            _latest_traces[self.code] = self.input_names, self.traced_inputs
        self._symbols = {at: private.symbolic(placeholders[at].meta["example_value"]) for at in self.numbers}

        parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
        nodes = [node for part in parts for node in part.graph.nodes if node.op.startswith("call_")]
        self._called = {_name_of_node(node) for node in nodes}
        self._higher_order = {name_of(n.target) for n in nodes if isinstance(n.target, private.HigherOrderOperator)}
        self._user_code = next((_name_of_node(node) for node in nodes if private.calls_user_code(node)), None)
        # A user's kernel runs in the eager graph too, so that comparison says nothing of it.
        redirected = [node for node in nodes if TRAMPOLINE_FILE in (node.meta.get("stack_trace") or "")]
        self.has_traced_kernel = bool(redirected)  # It has the code of a function that has a reference.
        launches = {node for node in nodes if _name_of_node(node).startswith("triton_kernel_wrapper")}
        self.has_triton_without_reference = bool(launches.difference(redirected))
        examples = [tensors_in(node.meta.get("example_value")) for node in nodes]
        self.devices = {tensor.device for tensors in examples for tensor in tensors}
        self.device = min((device for device in self.devices if device.type != "cpu"), key=str, default=HOST)
        self._sizes = [sum(map(_symbolic_bytes, tensors)) for tensors in examples]
        self.function_is_pure &= not self.calls("flex_attention")  # Uncompiled, it would warn that it is slow.
        self.differentiates = self.calls(DIFFERENTIATES)
        weights = (one for node in placeholders if isinstance(one := node.meta.get("example_value"), nn.Parameter))
        self.place = self._place() if output else ""  # Messages name the graph in this way.
        self.learned = Learned(
            writes_weights=self.calls(r"(foreach|fused)_\w+|set|shallow_copy_data") or any(map(version_of, weights))
        )

    def only_reads(self, position: int, value: Any) -> bool:
        """Returns whether an input is a weight that the graph is not expected to write."""
        return type(value) is nn.Parameter

    def calls(self, pattern: str | re.Pattern[str]) -> bool:
        return any(re.fullmatch(pattern, name) for name in self._called)

    def require_repeatable(self) -> None:
        if self._user_code is not None:
            raise NotCheckable(f"it calls `{self._user_code}`, which was not traced and may have side effects")
        for name in sorted(self._higher_order - PLAIN_CALLS.keys()):
            if not REPEATABLE.fullmatch(name):
                raise NotCheckable(f"it calls `{name}`, which may have side effects")

    def eager_bytes(self, values: list[Any], gradients: bool) -> int:
        """Estimates the memory that the results of its ops take when it is run eagerly on these inputs."""
        known = {symbol: values[at] for at, symbol in self._symbols.items() if isinstance(values[at], int)}
        sizes = {size: _evaluated(size, known) for size in set(self._sizes)}
        largest = LIVE_TENSORS * max(sizes.values(), default=0)
        return largest + (sum(map(sizes.__getitem__, self._sizes)) if gradients else 0)

    def line_of_output(self, index: int) -> str:
        """Returns the line of the user's code that computes an output, with its file and number, or ""."""
        return line_of([*self.module.graph.nodes][-1].args[0][index])

    def float_arguments(self) -> Iterator[tuple[str, str, int, dict[str, float]]]:
        """Yields the name, the file, the line and the floats of each call that has floats among its arguments."""
        parts = [part for part in self.module.modules() if isinstance(part, fx.GraphModule)]
        for node in (node for part in parts for node in part.graph.nodes if node.op.startswith("call_")):
            arguments = {f"argument {at}": value for at, value in enumerate(node.args, 1)} | dict(node.kwargs)
            if floats := {name: value for name, value in arguments.items() if type(value) is float}:
                yield _name_of_node(node), *_site_of(node), floats

    def run(self, values: list[Any], native_dropout: bool = False) -> Any:
        """Runs the graph eagerly. `values` has its inputs, followed by what is to stand for its constants."""
        count = len(values) - len(self.constants)
        replaced = dict(zip(map(id, self.constants), values[count:], strict=True))
        return _Interpreter(self.module, replaced, native_dropout).run(*values[:count])

    def _place(self) -> str:
        if self.code.co_filename.startswith((TORCH_FOLDER, str(PACKAGE / "worker" / "checks"))):
            first = next(filter(None, map(line_of, self.module.graph.nodes)), "").partition(": ")[0]
            if first or self.code.co_name == "inner":  # Dynamo wraps each of torch's own modules in such a function.
                return f"the graph that runs {first or 'a module of torch'}"
        name = re.sub(r"torch_dynamo_resume_in_(.*)_at_\d+", r"\1", self.code.co_name)
        return f"the graph of `{name}` at {self.code.co_filename}:{self.code.co_firstlineno}"


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, replaced: dict[int, Tensor], native_dropout: bool) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._replaced, self._native_dropout = replaced, native_dropout

    def run_node(self, node: fx.Node) -> Any:
        drops = self._native_dropout and re.search("dropout|attention|transformer", _name_of_node(node))
        context: AbstractContextManager[Any] = private.python_formulas() if drops else nullcontext()
        with context:  # The base class would also note the node for a compiler, which another thread may be running.
            return getattr(self, node.op)(node.target, *self.fetch_args_kwargs_from_env(node))

    def fetch_attr(self, target: str) -> Any:
        value = super().fetch_attr(target)
        if isinstance(value, nn.Module) and not isinstance(value, fx.GraphModule):
            return copy.deepcopy(value, dict(self._replaced))
        return self._replaced.get(id(value), value)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, private.HigherOrderOperator) and (call := PLAIN_CALLS.get(name_of(target))):
            return call(*map(self._interpreted, args), **kwargs)
        return target(*args, **kwargs)

    def _interpreted(self, value: Any) -> Any:
        is_body = isinstance(value, fx.GraphModule)
        return _Interpreter(value, self._replaced, self._native_dropout).run if is_body else value


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """Copies the nodes, since compilers rewrite them in place. The copy holds no fake tensor and no input."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    attributes = {}
    for node in graph.nodes:
        node.meta = {"stack_trace": node.meta.get("stack_trace")}
        if node.op in ("get_attr", "call_module"):
            value = attrgetter(node.target)(module)
            attributes[node.target] = _copy_of(value) if isinstance(value, fx.GraphModule) else value
    return fx.GraphModule(attributes, graph)


def line_of(node: Any) -> str:
    """Returns the line of the user's code that a node comes from, with its file and number, or ""."""
    file, line = _site_of(node)
    return f"{file}:{line}: {linecache.getline(file, line).strip()}" if file else ""


def _site_of(node: Any) -> tuple[str, int]:
    for file, line in reversed(re.findall(r'File "(.*)", line (\d+)', getattr(node, "stack_trace", None) or "")):
        if not file.startswith(TORCH_FOLDER):
            return file, int(line)
    return "", 0


def _constants_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()


def _name_of_node(node: fx.Node) -> str:
    if node.op == "call_module":
        return type(node.graph.owning_module.get_submodule(node.target)).__name__.lower()  # type: ignore
    return node.target.strip("_") if isinstance(node.target, str) else name_of(node.target)


def _readable(source: str) -> str:
    """Turns `L['self']._modules['fc']._parameters['weight']` into `self.fc.weight`."""
    source = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", source)
    return re.sub(r"\b[LG]\['([^']*)'\]", r"\1", source)


def _symbolic_bytes(example: Tensor) -> Any:
    if example.is_nested or private.base_of(example) is not None:
        return 0
    return math.prod(map(private.symbolic, example.shape)) * example.dtype.itemsize


def _evaluated(size: Any, known: dict[Any, int]) -> int:
    """A size that depends on the data is not known beforehand, and counts as 1."""
    if isinstance(size, int):
        return size
    return int(size.subs({symbol: known.get(symbol, 1) for symbol in size.free_symbols}))
