"""Handing over the gradients of a float64 pass one at a time, so that they never all take room at once."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from torch import Tensor

from runner.worker.compat import without_dispatch_modes, without_function_modes
from runner.worker.verify.lazy import Deferred
from runner.worker.verify.wide import float64

Receiver = Callable[[str, Tensor], None]


class _Done(Exception):
    """The rest of a backward pass is not wanted."""


class Delivery:
    """Takes each gradient from its parameter, and hands it to `receive` once it is complete.

    Each reentrant checkpoint runs a backward pass of its own, so a weight that several share gets it in parts.
    """

    def __init__(self, receive: Receiver | None, scale: float, until: Collection[str], in_parts: set[str]) -> None:
        self._receive, self._scale, self._until, self._in_parts = receive, scale, set(until), in_parts
        self._sums: dict[str, Tensor] = {}
        self._handed: set[str] = set()
        self.too_soon: set[str] = set()  # handed over, and then there came another part

    def take(self, name: str, leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        assert gradient is not None
        with without_dispatch_modes(), without_function_modes():
            if name in self._in_parts:
                self._sums[name] = self._sums[name] + gradient if name in self._sums else gradient
            elif name in self._handed:
                self.too_soon.add(name)
            else:
                self._hand_over(name, gradient)
        if self._until and self._until <= self._handed:
            raise _Done

    @contextmanager
    def around_backward(self) -> Iterator[None]:
        with suppress(_Done), float64():
            yield
        with without_dispatch_modes(), without_function_modes():
            for name, gradient in self._sums.items():
                self._hand_over(name, gradient)

    def _hand_over(self, name: str, gradient: Tensor) -> None:
        assert self._receive
        self._handed.add(name)
        self._receive(name, gradient if self._scale == 1 else _divided(gradient, self._scale))


def _divided(gradient: Tensor, scale: float) -> Tensor:
    if isinstance(gradient, Deferred):
        return Deferred(gradient.shape, lambda index: gradient.block(index) / scale, *gradient.factors)
    return gradient.div_(scale)
