"""A recorded op trace: graph capture for devices that have none of their own.

Like a CUDA graph it keeps every buffer of the captured run. A replay runs no model code: it reruns each op on
the buffers that it read then, and writes to those that it wrote.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch.compat import tree_leaves, tree_map_only
from runner.worker.pytorch.modes import Ops

Work = Callable[[], dict[str, Tensor]]  # reads tensors that stay where they are, and returns its results by name


class OpTrace:
    mechanism = "op-trace"

    def __init__(self, work: Work) -> None:
        self._work = work
        self._steps: list[tuple[Any, Any, Any, list[Any]]] = []
        with Ops(self._record):
            self._results = work()

    def replay(self) -> dict[str, Tensor]:
        for op, grad_mode, (args, kwargs), buffers in self._steps:
            with torch.set_grad_enabled(grad_mode):  # some kernels keep a workspace for backward only then
                results = tree_leaves(op(*args, **kwargs))
            for buffer, result in zip(buffers, results, strict=True):
                if isinstance(buffer, Tensor) and not buffer.is_set_to(result):
                    buffer.copy_(result)
        return self._results

    def eager(self) -> dict[str, Tensor]:
        with Ops():  # torch picks some kernels differently while it is being watched
            return self._work()

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = _aliases((args, kwargs))
        result = op(*args, **kwargs)
        if op is torch.ops.aten.lift_fresh.default:  # a constant from Python, which later ops may overwrite
            op, arguments = torch.clone, ((result.clone(),), {})
        elif op.is_view or torch.Tag.inplace_view in op.tags:
            return result
        self._steps.append((op, torch.is_grad_enabled(), arguments, tree_leaves(_aliases(result))))
        return result


def _aliases(tree: Any) -> Any:
    """Returns the same memory, under shapes that no later op can change."""
    return tree_map_only(Tensor, Tensor.detach, tree)
