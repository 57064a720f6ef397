"""Follows the backward pass of one call of a kernel, through hooks on the autograd nodes that the call has made.

The graph stays as it is, and the kernel's backward is not run a second time. What flows into those nodes is the
upstream gradient, and what leaves them for the call's inputs is the result to be checked. A hook must not hold its own
node or a later one, as the garbage collector cannot free such a cycle.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, map_arguments, tensors_among
from runner.worker.verify.op import copy_with_layout
from runner.worker.verify.references import Kernel

Edge = tuple[Any, int]  # It has an autograd node, and the number of one of the gradients which that node takes.
Gradients = Sequence[Tensor | None]


@dataclass(frozen=True, eq=False)
class BackwardPlan:
    """What a checker wants of a call's backward pass."""

    # If the call is to be checked, this gets the arguments of the backward op, and the gradients.
    judge: Callable[[Args, Gradients], object] | None = None
    # This is called before each node runs, and what it returns is called afterwards.
    around_node: Callable[[], Callable[[], object]] = lambda: bool


def edges_of(tensors: Sequence[Any]) -> dict[Edge, tuple[int, ...]]:
    """Returns the edge of each tensor that has a gradient, with the positions at which that tensor is listed."""
    edges: dict[Edge, tuple[int, ...]] = {}
    for at, tensor in enumerate(tensors):
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            with compat.plain_torch(), torch.enable_grad():
                edge = get_gradient_edge(tensor)[:2]
            edges[edge] = (*edges.get(edge, ()), at)
    return edges


class GradientFollower:
    """Create it before the kernel runs, and call `attach` afterwards. `inputs` is what `edges_of` gave."""

    def __init__(self, plan: BackwardPlan, args: Args, inputs: dict[Edge, tuple[int, ...]]) -> None:
        self._plan, self._inputs = plan, list(inputs)
        self._positions = [first for first, *_ in inputs.values()]
        self._earlier = compat.last_node_number()
        self._args: list[Any] | None = None  # This is None once there is nothing more to check.
        if plan.judge:
            with compat.plain_torch():
                self._args = map_arguments(copy_with_layout, args)
        self._upstream: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}
        self._needed: list[bool] = []  # This says which inputs the running backward pass wants a gradient for.
        self._nodes_left = 0
        self._end_node: Callable[[], object] = bool

    def attach(self, args: Args, returned: Any) -> None:
        ends = edges_of([*compat.tree_leaves(returned), *tensors_among(args)])
        outputs = {edge: positions[0] for edge, positions in ends.items() if self._is_new(edge[0])}
        if any(node.name().endswith("CopySlices") for node, _ in outputs):
            self._args = None  # A view was overwritten, and these nodes carry the gradient of its whole base.
        nodes = list(dict.fromkeys(node for node, _ in outputs))
        for node in nodes:
            following = list(node.next_functions)
            nodes += [other for other in dict(following) if self._is_new(other) and other not in nodes]
            node.metadata[Kernel] = True
            entering = {number: at for (owner, number), at in outputs.items() if owner is node}
            to_inputs = {at: self._inputs.index(edge) for at, edge in enumerate(following) if edge in self._inputs}
            to_outputs = {at: outputs[edge] for at, edge in enumerate(following) if edge in outputs}
            node.register_prehook(partial(self._before_node, entering))
            node.register_hook(partial(self._after_node, to_inputs, to_outputs))
        self._nodes_left = len(nodes)

    def _is_new(self, node: Any) -> bool:
        return node is not None and not hasattr(node, "variable") and node._sequence_nr() > self._earlier

    def _before_node(self, entering: dict[int, int], gradients: Gradients) -> None:
        if self._args is not None:
            if not self._needed:
                self._needed = [_is_needed(node) for node, _ in self._inputs]
                # A node is left out if nothing uses its output.
                torch.autograd.Variable._execution_engine.queue_callback(self._finish)
            for number, at in entering.items():
                _add(self._upstream, at, gradients[number])
        self._end_node = self._plan.around_node()

    def _after_node(self, to_inputs: dict[int, int], to_outputs: dict[int, int], sent: Gradients, _: Gradients) -> None:
        self._end_node()
        if self._args is None:
            return
        for number, at in to_inputs.items():
            _add(self._gradients, at, sent[number])
        for number, at in to_outputs.items():  # The kernel has computed one output from another.
            _add(self._upstream, at, sent[number], negated=True)
        self._nodes_left -= 1
        if not self._nodes_left:
            self._finish()

    def _finish(self) -> None:
        args, upstream, gradients = self._args, self._upstream, self._gradients
        self._args, self._upstream, self._gradients = None, {}, {}
        if args is None or not upstream or not self._plan.judge:
            return
        tensors = list(tensors_among(args))
        with compat.plain_torch():  # An input that is sent no gradient has one of zeros.
            found = [
                gradients[at] if at in gradients else torch.zeros_like(tensors[position])
                for at, position in enumerate(self._positions)
            ]
        args.append([upstream.get(at) for at in range(max(upstream) + 1)])
        self._plan.judge(args, [one if needed else None for one, needed in zip(found, self._needed, strict=True)])


def _is_needed(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # torch refuses to answer for a leaf whose gradient `autograd.grad` is to return.
        return True


def _add(totals: dict[int, Tensor], at: int, gradient: Tensor | None, negated: bool = False) -> None:
    if gradient is not None:
        with compat.plain_torch():
            term = -gradient.to_dense() if negated else gradient.to_dense()
            totals[at] = totals[at] + term if at in totals else copy_with_layout(term)
