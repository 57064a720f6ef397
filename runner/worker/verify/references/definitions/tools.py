"""What several groups of definitions need."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch.compat import with_autograd
from runner.worker.verify.references.definitions.registry import NoReference

Maybe = Tensor | None
Several = tuple[Any, ...]
BLOCK = 2**21  # elements of an intermediate value, where that is far larger than the operands


def blocks(length: int, each: int) -> list[slice]:
    """Slices of an axis, at each place of which an intermediate value has `each` elements."""
    step = max(1, BLOCK // max(each, 1))
    return [slice(start, min(start + step, length)) for start in range(0, max(length, 1), step)]


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def without_dropout(rate: float) -> None:
    if rate:
        raise NoReference("its dropout is random")


def vjp(function: Callable[..., Any], inputs: Sequence[Tensor], grads: Sequence[Maybe]) -> Several:
    """The gradients of a function's inputs, given those of its outputs."""
    with with_autograd():
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        outputs = function(*leaves)
        pairs = zip(outputs if isinstance(outputs, tuple) else [outputs], grads, strict=False)
        # Handing autograd the gradients themselves would make it import sympy.
        terms = [(output * grad.detach().clone()).sum() for output, grad in pairs if grad is not None]
        if not terms:
            raise NoReference("it was given no gradient")
        return torch.autograd.grad(terms, leaves, materialize_grads=True)


def unsure(result: Tensor, where: Tensor) -> Tensor:
    """Mark the elements that have several right values, as where rounding decides on which side of a step they fall.

    They stay as they are, but the slightest nudge throws them far, so they count as too ill-conditioned to judge.
    """
    if not result.is_floating_point() or torch.ones((), dtype=torch.float64) == 1 or not result.numel():
        return result
    return result.where(~where, result + (result.nan_to_num(0, 0, 0).abs().max() + 1))


IN_FLOAT32 = ContextVar("in_float32", default=False)


@contextmanager
def in_float32() -> Iterator[None]:
    """For what kernels of every dtype work out in float32, such as coordinates: it is nudged that much less."""
    token = IN_FLOAT32.set(True)
    try:
        yield
    finally:
        IN_FLOAT32.reset(token)
