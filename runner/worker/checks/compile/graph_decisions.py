"""Reading a compiled graph's discrete decisions, which `runner.worker.verify.decisions` cannot watch from outside."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from runner.worker.pytorch import compat
from runner.worker.verify.float64 import NON_SMOOTH, PICKING, Decisions


def recording_decisions(
    module: GraphModule, compile_: Callable[[GraphModule], Any], decisions: Decisions
) -> Callable[..., Any]:
    """Compile the graph so that it also returns the inputs and picks of its kinked functions, and record those."""
    graph = module.graph
    floats, picks = _Packed(graph), _Packed(graph)
    calls: list[tuple[str, int, bool]] = []  # the function, how many float inputs it has, and whether it picks
    for node in list(graph.nodes):
        name = str(getattr(node.target, "__name__", node.target))
        if node.op not in ("call_function", "call_method") or name.strip("_") not in NON_SMOOTH:
            continue
        given = [arg for arg in node.args if isinstance(arg, Node) and _is_float(_example(arg))]
        if not given:
            continue
        with graph.inserting_before(node):
            for arg in given:
                floats.add(arg, _example(arg))
        result = _example(node)
        indices = result[-1] if isinstance(result, tuple) else result
        picking = name in PICKING and isinstance(indices, Tensor) and indices.dtype is torch.int64
        if picking:
            with graph.inserting_before(node.next):
                picks.add(node if indices is result else graph.call_function(operator.getitem, (node, 1)), indices)
        calls.append((name, len(given), picking))
    if not calls:
        return compile_(module)
    output = next(node for node in graph.nodes if node.op == "output")
    own = len(output.args[0])
    with graph.inserting_before(output):
        output.args = ((*output.args[0], *floats.outputs(), *picks.outputs()),)
    module.recompile()
    compiled = compile_(module)

    def run(*arguments: Any) -> Any:
        results = compiled(*arguments)
        added = iter(results[own:])
        inputs, picked = floats.unpacked(added), picks.unpacked(added)
        for name, count, picking in calls:
            done = _named(name, next(picked) if picking else None)
            decisions.record(done, tuple(next(inputs) for _ in range(count)), {})
        return results[:own]

    return run


class _Packed:
    """Tensors that leave a graph as one, since openxla confuses the order of outputs that are equal."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._flat: list[Node] = []
        self._shapes: list[list[int | Node]] = []  # a size that is symbolic leaves the graph too

    def add(self, node: Node, example: Tensor) -> None:
        call = self._graph.call_method
        copy = call("clone", (call("detach", (node,)),))  # as the function may work in place
        self._flat.append(call("flatten", (copy,)))
        self._shapes.append([n if type(n) is int else call("size", (copy, i)) for i, n in enumerate(example.shape)])

    def outputs(self) -> list[Node]:
        sizes = [size for shape in self._shapes for size in shape if isinstance(size, Node)]
        return [*sizes, self._graph.call_function(torch.cat, (self._flat,))] if self._flat else []

    def unpacked(self, outputs: Iterator[Any]) -> Iterator[Tensor]:
        shapes = [[next(outputs) if isinstance(size, Node) else size for size in shape] for shape in self._shapes]
        pieces = next(outputs).split(list(map(math.prod, shapes))) if shapes else ()
        return (piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True))


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_float(value: Any) -> bool:
    """The reference follows no decision inside a transform of `torch.func`, whose tensors cannot leave it."""
    return isinstance(value, Tensor) and value.is_floating_point() and not compat.is_transformed(value)


def _named(name: str, result: Tensor | None) -> Callable[..., Any]:
    """Stands for a function that the graph has run already."""

    def done(*_: Any) -> Tensor | None:
        return result

    done.__name__ = name
    return done
