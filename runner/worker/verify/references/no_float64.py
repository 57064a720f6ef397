"""The one answer to an op that has no float64 kernel, in the reference of a whole pass and in that of one op."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch import compat
from runner.worker.pytorch.modes import tensors_in
from runner.worker.verify.references.definitions import NoReference, definition_of
from runner.worker.verify.references.definitions.registry import written_by

NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
WIDER = {narrow: wide for wide, narrow in NARROWER.items()}


def run_in_float64(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], narrowed: Callable[[Any], None]) -> Any:
    """By its own kernel, by its definition, by torch's decomposition or, last of all, in float32.

    `narrowed` is told of an op that has come to float32.
    """
    try:
        return op(*args, **kwargs)
    except Exception as refusal:
        if not hasattr(op, "overloadpacket") or not any(t.dtype in NARROWER for t in tensors_in((args, kwargs))):
            raise
        if definition := definition_of(op):
            with suppress(NoReference):
                return definition(args, kwargs, "cpu")
        try:
            result = _in_float32(op, args, kwargs)
        except Exception:
            raise refusal from None  # so it is not for want of float64
    if (decomposition := compat.decomposition_of(op)) and not written_by(op, args, kwargs):
        with suppress(Exception):
            if (decomposed := decomposition(*args, **kwargs)) is not NotImplemented:
                return decomposed
    narrowed(op)
    return result


def _in_float32(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = {id(tensor): tensor for tensor in tensors_in((args, kwargs))}
    narrow = {key: tensor.to(NARROWER.get(tensor.dtype, tensor.dtype)) for key, tensor in given.items()}
    operands = compat.tree_map_only(Tensor, lambda tensor: narrow[id(tensor)], (args, kwargs))
    operands = compat.tree_map_only(torch.dtype, lambda dtype: NARROWER.get(dtype, dtype), operands)
    result = op(*operands[0], **operands[1])
    written = {id(narrow[id(tensor)]): tensor.copy_(narrow[id(tensor)]) for tensor in written_by(op, args, kwargs)}

    def wide(tensor: Tensor) -> Tensor:
        return written[id(tensor)] if id(tensor) in written else tensor.to(WIDER.get(tensor.dtype, tensor.dtype))

    return compat.tree_map_only(Tensor, wide, result)
