"""Passes on the gradients of a float64 pass one at a time, so that they are never all in memory at once."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from torch import Tensor

from runner.worker.pytorch.compat import without_dispatch_modes, without_function_modes
from runner.worker.verify.float64.lazy import Deferred
from runner.worker.verify.float64.upcast import float64_functions

Receiver = Callable[[str, Tensor], None]  # is given a parameter's name and its gradient


class _StopBackward(Exception):
    """Ends a backward call whose remaining gradients are not wanted."""


class GradientStream:
    """Takes each gradient off its parameter as soon as autograd has written it, and sends it to `receive`.

    Two kinds of gradient stay on their parameters until the pass has ended. One is made by the model's own forward
    code, which may still read or clear it. The other, named in `in_parts`, is written several times, as when reentrant
    checkpoints share a weight and each runs a backward call of its own.

    If `until` names parameters, the backward call ends once their gradients have all been sent.
    """

    def __init__(self, receive: Receiver | None, loss_scale: float, until: Collection[str], in_parts: set[str]) -> None:
        self._receive = receive
        self._loss_scale = loss_scale
        self._until = set(until)
        self._in_parts = in_parts
        self._in_backward = False
        self._sent: set[str] = set()
        self.sent_too_soon: set[str] = set()  # the gradients of which another part came after they had been sent

    @contextmanager
    def around_backward(self) -> Iterator[None]:
        """The context in which to call `backward`."""
        self._in_backward = True
        with suppress(_StopBackward), float64_functions():
            yield

    def take(self, name: str, leaf: Tensor) -> None:
        """The hook for autograd to call after it has written the gradient of `leaf`."""
        if self._in_backward and name not in self._in_parts:
            self._send(name, leaf)
            if self._until and self._until <= self._sent:
                raise _StopBackward

    def take_the_rest(self, leaves: dict[str, Tensor]) -> None:
        """Sends the gradients that are still on their parameters at the end of the pass."""
        for name, leaf in leaves.items():
            self._send(name, leaf)

    def _send(self, name: str, leaf: Tensor) -> None:
        gradient = leaf.grad
        leaf.grad = None
        if gradient is None or self._receive is None:
            return
        if name in self._sent:
            self.sent_too_soon.add(name)
            return
        self._sent.add(name)
        with without_dispatch_modes(), without_function_modes():
            self._receive(name, self._unscaled(gradient))

    def _unscaled(self, gradient: Tensor) -> Tensor:
        scale = self._loss_scale
        if scale == 1:
            return gradient
        if isinstance(gradient, Deferred):
            return Deferred(gradient.shape, lambda index: gradient.block(index) / scale, *gradient.factors)
        return gradient.div_(scale)
