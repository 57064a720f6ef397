"""Records the discrete decisions of a compiled graph, such as which inputs of a ReLU are positive.

In eager mode, `Decisions` sees each function as it is called. A compiled graph calls none. So the graph is rewritten
before it is compiled, to return the inputs of its non-smooth functions and the indices that they pick as extra outputs.
After each run, those outputs are handed to `Decisions` as if the functions had just been called.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from runner.worker.pytorch import compat
from runner.worker.verify.float64.decisions import INDEX_FUNCTIONS, NON_SMOOTH, Decisions


@dataclass(frozen=True)
class _NonSmoothCall:
    name: str
    float_inputs: int
    picks_indices: bool


def recording_decisions(
    module: GraphModule, compile_: Callable[[GraphModule], Callable[..., Any]], decisions: Decisions
) -> Callable[..., Any]:
    """Compiles the graph, and returns a function that runs it and records its decisions in `decisions`."""
    graph = module.graph
    inputs, indices = _ExtraOutputs(graph), _ExtraOutputs(graph)
    calls = [call for node in list(graph.nodes) if (call := _expose(node, inputs, indices))]
    if not calls:
        return compile_(module)
    output = next(node for node in graph.nodes if node.op == "output")
    own_outputs = len(output.args[0])
    with graph.inserting_before(output):
        output.args = ((*output.args[0], *inputs.nodes(), *indices.nodes()),)
    module.recompile()
    compiled = compile_(module)

    def run(*arguments: Any) -> Any:
        results = compiled(*arguments)
        extra = iter(results[own_outputs:])
        seen_inputs = inputs.unpack(extra)
        seen_indices = indices.unpack(extra)
        for call in calls:
            function = _stand_in(call.name, next(seen_indices) if call.picks_indices else None)
            decisions.record(function, tuple(next(seen_inputs) for _ in range(call.float_inputs)), {})
        return results[:own_outputs]

    return run


def _expose(node: Node, inputs: "_ExtraOutputs", indices: "_ExtraOutputs") -> _NonSmoothCall | None:
    """If the node calls a non-smooth function, adds its float inputs and any picked indices to the extra outputs."""
    name = str(getattr(node.target, "__name__", node.target))
    if node.op not in ("call_function", "call_method") or name.strip("_") not in NON_SMOOTH:
        return None
    floats = [arg for arg in node.args if isinstance(arg, Node) and _is_float(_example(arg))]
    if not floats:
        return None
    with node.graph.inserting_before(node):
        for arg in floats:
            inputs.add(arg, _example(arg))
    result = _example(node)
    picked = result[-1] if isinstance(result, tuple) else result
    picks_indices = name in INDEX_FUNCTIONS and isinstance(picked, Tensor) and picked.dtype is torch.int64
    if picks_indices:
        with node.graph.inserting_before(node.next):
            source = node if picked is result else node.graph.call_function(operator.getitem, (node, 1))
            indices.add(source, picked)
    return _NonSmoothCall(name, len(floats), picks_indices)


class _ExtraOutputs:
    """Tensors that a graph returns concatenated into one, since openxla confuses the order of equal outputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._flat: list[Node] = []
        self._shapes: list[list[int | Node]] = []  # A symbolic size is a node, which the graph returns too.

    def add(self, node: Node, example: Tensor) -> None:
        call = self._graph.call_method
        copy = call("clone", (call("detach", (node,)),))  # The function may work in place.
        self._flat.append(call("flatten", (copy,)))
        self._shapes.append([n if type(n) is int else call("size", (copy, i)) for i, n in enumerate(example.shape)])

    def nodes(self) -> list[Node]:
        sizes = [size for shape in self._shapes for size in shape if isinstance(size, Node)]
        return [*sizes, self._graph.call_function(torch.cat, (self._flat,))] if self._flat else []

    def unpack(self, outputs: Iterator[Any]) -> Iterator[Tensor]:
        shapes = [[next(outputs) if isinstance(size, Node) else size for size in shape] for shape in self._shapes]
        pieces = next(outputs).split(list(map(math.prod, shapes))) if shapes else ()
        return (piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True))


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_float(value: Any) -> bool:
    """Tensors inside a `torch.func` transform do not count: they cannot leave it, and the reference ignores them."""
    return isinstance(value, Tensor) and value.is_floating_point() and not compat.is_transformed(value)


def _stand_in(name: str, result: Tensor | None) -> Callable[..., Any]:
    """Returns a function with this name that only returns `result`, which the graph has computed already."""

    def done(*_: Any) -> Tensor | None:
        return result

    done.__name__ = name
    return done
