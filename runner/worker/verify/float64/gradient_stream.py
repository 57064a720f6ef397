"""Handing over the gradients of a float64 pass one at a time, so that they never all take room at once."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from torch import Tensor

from runner.worker.pytorch.compat import without_dispatch_modes, without_function_modes
from runner.worker.verify.float64.lazy import Deferred
from runner.worker.verify.float64.upcast import float64_functions

Receiver = Callable[[str, Tensor], None]


class _Done(Exception):
    """The rest of a backward pass is not wanted."""


class GradientStream:
    """Takes each gradient from its parameter, and hands it to `receive` once it is complete.

    Some stay with their parameters to the end: those that the model's own forward makes, which it may read or clear,
    and those `in_parts`, as for a weight that reentrant checkpoints share, each with a backward pass of its own.
    """

    def __init__(self, receive: Receiver | None, scale: float, until: Collection[str], in_parts: set[str]) -> None:
        self._receive, self._scale, self._until, self._in_parts = receive, scale, set(until), in_parts
        self._in_backward = False
        self._handed: set[str] = set()
        self.too_soon: set[str] = set()  # handed over, and then there came another part

    @contextmanager
    def around_backward(self) -> Iterator[None]:
        self._in_backward = True
        with suppress(_Done), float64_functions():
            yield

    def take(self, name: str, leaf: Tensor) -> None:
        if self._in_backward and name not in self._in_parts:
            self._hand_over(name, leaf)
            if self._until and self._until <= self._handed:
                raise _Done

    def take_the_rest(self, leaves: dict[str, Tensor]) -> None:
        for name, leaf in leaves.items():
            self._hand_over(name, leaf)

    def _hand_over(self, name: str, leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        if gradient is None or self._receive is None:
            return
        if name in self._handed:
            self.too_soon.add(name)
            return
        self._handed.add(name)
        with without_dispatch_modes(), without_function_modes():
            self._receive(name, gradient if self._scale == 1 else _divided(gradient, self._scale))


def _divided(gradient: Tensor, scale: float) -> Tensor:
    if isinstance(gradient, Deferred):
        return Deferred(gradient.shape, lambda index: gradient.block(index) / scale, *gradient.factors)
    return gradient.div_(scale)
