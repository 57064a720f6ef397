"""Fused and composite ATen ops, defined in simple ones.

torch's float64 kernel shares every mistake in an algorithm with its float32 twin, and many fused ops have no float64
kernel at all. A definition shares nothing with the op. It takes the op's arguments, with floating tensors as contiguous
float64 on the CPU, and the type of the device that ran the op. It writes in place what the op writes, and returns what
the op returns, with None for each output that is private to the kernel.
"""

from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch.compat import tree_map_only
from runner.worker.verify.references.definitions import (  # noqa: F401
    activations,
    attention,
    indexed,
    layers,
    losses,
    norms,
    optimizers,
    pools,
    products,
    recurrent,
    resizing,
    softmax,
    statistics,
)
from runner.worker.verify.references.definitions.registry import Definition, NoReference, definition_of, written_by

__all__ = ["Definition", "NoReference", "by_definition", "definition_of"]


def by_definition(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an op on the CPU, and put its definition's values in place of its own. Layouts and workspaces stay."""
    definition = definition_of(op)
    if definition is None:
        return op(*args, **kwargs)
    written = written_by(op, args, kwargs)
    copies = {id(tensor): _widened(tensor.clone()) for tensor in written}
    operands = tree_map_only(Tensor, lambda t: copies[id(t)] if id(t) in copies else _widened(t), (args, kwargs))
    try:
        defined = definition(operands[0], operands[1], "cpu")
    except NoReference:
        return op(*args, **kwargs)
    returned = op(*args, **kwargs)
    _replace(returned, defined)
    _replace(written, [copies[id(tensor)] for tensor in written])
    return returned


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double().contiguous() if tensor.is_floating_point() and tensor.layout is torch.strided else tensor


def _replace(found: Any, defined: Any) -> None:
    if isinstance(defined, (tuple, list)):
        for pair in zip(found, defined, strict=True):
            _replace(*pair)
    elif defined is not None and found is not None and found.numel():
        found.copy_(defined if found.is_nested else defined.reshape(found.shape))
