"""Tools that several groups of definitions share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch.compat import with_autograd
from runner.worker.verify.references.definitions.registry import NoReference

# This is the type of an op's results. Each is a tensor, a list of tensors, or None if it is private to the kernel.
Outputs = tuple[Any, ...]
# An intermediate value that is far larger than the operands is computed in blocks of about this many elements.
BLOCK = 2**21
# This is true inside `in_float32`. The code that perturbs a reference reads it.
IN_FLOAT32 = ContextVar("in_float32", default=False)


def blocks(length: int, each: int) -> list[slice]:
    """Cuts an axis into slices, so that an intermediate value with `each` elements for each index fits in `BLOCK`."""
    step = max(1, BLOCK // max(each, 1))
    return [slice(start, min(start + step, length)) for start in range(0, max(length, 1), step)]


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    """Concatenates blocks, without a copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def require_no_dropout(rate: float) -> None:
    if rate:
        raise NoReference("its dropout is random")


def vjp(function: Callable[..., Any], inputs: Sequence[Tensor], grads: Sequence[Tensor | None]) -> Outputs:
    """Returns the gradients of a function's inputs, given those of its outputs."""
    with with_autograd():
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        outputs = function(*leaves)
        pairs = zip(outputs if isinstance(outputs, tuple) else [outputs], grads, strict=False)
        # Handing autograd the gradients themselves would make it import sympy.
        terms = [(output * grad.detach().clone()).sum() for output, grad in pairs if grad is not None]
        if not terms:
            raise NoReference("it was given no gradient")
        return torch.autograd.grad(terms, leaves, materialize_grads=True)


def mark_ambiguous(result: Tensor, where: Tensor) -> Tensor:
    """Marks the elements that have several right values, as where rounding decides on which side of a step they fall.

    In a plain run this changes nothing. In a perturbed run it adds a large jump to the marked elements, so that they
    count as ill-conditioned and are not judged.
    """
    if not result.is_floating_point() or not _is_perturbed() or not result.numel():
        return result
    return result.where(~where, result + (result.nan_to_num(0, 0, 0).abs().max() + 1))


def _is_perturbed() -> bool:
    """Returns whether the outputs of ops are being perturbed, in which case even a new 1.0 is not exactly 1."""
    return bool(torch.ones((), dtype=torch.float64) != 1)


@contextmanager
def in_float32() -> Iterator[None]:
    """Marks steps that kernels of every dtype do in float32, such as coordinates. They are perturbed that much less."""
    token = IN_FLOAT32.set(True)
    try:
        yield
    finally:
        IN_FLOAT32.reset(token)
