"""Putting a fault into a worker, as a kernel in torch's dispatcher.

There it lies below all that a check can see. A dispatch mode would not: `torch.compile` declines to run under one.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from runner.core.process.faults import EXERCISED, SURVEY
from runner.core.trusted import is_trusted, trusted
from runner.worker.backends import BACKENDS, Backend, Graph
from runner.worker.backends.base import Work
from runner.worker.faults.effects import KERNEL_FAULTS, UPDATES, Kernel
from runner.worker.faults.one_op import spoiling
from runner.worker.pytorch import compat
from runner.worker.pytorch.compat import DispatchKey, DispatchKeySet

STALE = "stale-replay"


@contextmanager
def planted(name: str, backend: Callable[[], Backend | None], report: Callable[..., None]) -> Iterator[None]:
    """Within it the device has this fault. `backend` gives None until the target is open."""
    name, _, op_name = name.partition(":")
    plant = _Plant(name, backend, report)
    library = torch.library.Library("aten", "IMPL")
    with ExitStack() as stack:
        stack.callback(compat.remove_kernels, library)
        for op in _overloads({op for fault in plant.faults.values() for op in fault.ops}):
            # Just above the device's kernel. XLA has rewritten an in-place op by then, so those are met earlier.
            if op.overloadpacket.__name__ in UPDATES:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # that a kernel is overridden
                    library.impl(op, partial(plant.update, op), "ADInplaceOrView")
            else:
                library.impl(op, partial(plant.product, op), "BackendSelect", with_keyset=True)
        for kind in (Backend, *BACKENDS.values()):
            if capture := vars(kind).get("capture"):
                stack.enter_context(patch.object(kind, "capture", plant.capturing(capture)))
        if op_name:
            stack.enter_context(spoiling(None if name == SURVEY else op_name, backend, report))
        if name != SURVEY:  # only the verdict is wanted: on XLA each layer is compiled, and a new process has no fault
            stack.enter_context(patch("runner.worker.verify.model.layers.SEARCH_SECONDS", 0))
            stack.enter_context(patch("runner.worker.verify.explain.blame.right_in_a_new_process", return_value=None))
        yield


def _overloads(names: set[str]) -> list[Any]:
    packets = [getattr(torch.ops.aten, name) for name in sorted(names) if hasattr(torch.ops.aten, name)]
    ops = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [op for op in ops if compat.has_kernel(op)]


class _Plant:
    def __init__(self, name: str, backend: Callable[[], Backend | None], report: Callable[..., None]) -> None:
        self.faults = {known: fault for known, fault in KERNEL_FAULTS.items() if name in (known, SURVEY)}
        self._name, self._backend, self._report = name, backend, report
        self._calls: Counter[str] = Counter()
        self._exercised: list[str] = []
        self._captured: list[bool] | None = None  # for each op of a capture, whether it is part of a backward pass
        self._replaying: Iterator[bool] = iter(())

    def product(self, op: Any, keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        below = keys.remove(DispatchKey.BackendSelect)
        return self._run(op, partial(op.redispatch, below, **kwargs), args, args[0])

    def update(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """In place of the kernel that counts a tensor's versions for autograd, so it counts them too."""
        written = args[0] if isinstance(args[0], list) else [args[0]]
        for tensor in written:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)
        with compat.without_dispatch_key(DispatchKey.ADInplaceOrView):
            return self._run(op, partial(op, **kwargs), args, written[0])

    def capturing(self, capture: Callable[[Any, Work], Graph]) -> Callable[[Any, Work], Graph]:
        """Takes the place of a backend's `capture`."""

        def captured(backend: Backend, work: Work) -> Graph:
            phases = self._captured = []
            graph = capture(backend, work)
            self._captured = None
            replay, first = graph.replay, dict[str, Tensor]()

            def repeat() -> dict[str, Tensor]:
                if first and self._name in (STALE, SURVEY) and self._strikes(STALE):
                    return dict(first)
                self._replaying = iter(phases)
                results = replay()
                self._replaying = iter(())
                first.update({name: tensor.clone() for name, tensor in results.items()})
                return results

            graph.replay = repeat  # type: ignore[method-assign]
            return graph

        return captured

    def _run(self, op: Any, kernel: Kernel, args: tuple[Any, ...], first: Tensor) -> Any:
        with compat.without_function_modes():
            if not self._on_target(first):
                return kernel(*args)
            backward = self._in_backward()
            with trusted():  # what a kernel calls in its turn is not struck again
                for name, fault in self.faults.items():
                    own = op.overloadpacket.__name__ in fault.ops and (backward or not fault.backward_only)
                    if own and fault.applies(first):
                        self._calls[name] += 1
                        if self._calls[name] % fault.period == 0 and self._strikes(name):
                            return fault.strike(kernel, args)
                return kernel(*args)

    def _strikes(self, name: str) -> bool:
        """Note that the fault had its occasion, at once, since the case may not end well. A survey goes no further."""
        if name not in self._exercised:
            self._exercised.append(name)
            self._report(**{EXERCISED: self._exercised})
        return name == self._name

    def _in_backward(self) -> bool:
        """A replay has no autograd around it. Were it spared, it would differ from eager: a catch that is none."""
        backward = next(self._replaying, False) or compat.in_backward()
        if self._captured is not None:
            self._captured.append(backward)
        return backward

    def _on_target(self, tensor: Tensor) -> bool:
        """Whether the device under test computes with it. A compiler traces with subclasses, and caches the outcome."""
        backend = self._backend()
        real = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and tensor.is_floating_point()
        return real and backend is not None and tensor.device.type == backend.device.type and not is_trusted()
