"""Copies between the host and devices. Every copy carries fresh random bits, so stale data cannot pass for it."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from runner.core.contract import Failure
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.verify.compare import unequal

IN_FLIGHT = 4
TIMED_ROUNDS = 3


class Copier:
    def __init__(self, backend: Backend, size: int, seed: int) -> None:
        self._backend, self._count = backend, size // 4
        self._generator = torch.Generator().manual_seed(seed)

    def there_and_back(self, device: torch.device) -> None:
        sent = self._fresh(self._count)
        _require(sent.to(device, copy=True).to("cpu", copy=True), sent, f"host to {device} and back")

    def without_blocking(self, device: torch.device, keep: bool = False) -> None:
        """Unless kept, each source is freed while its copy may be in flight, and the next asks for its memory."""
        sent = [self._fresh(self._count // IN_FLIGHT) for _ in range(IN_FLIGHT)]
        there, kept = [], []
        for data in sent:
            source = self._staging(len(data)).copy_(data)
            there.append(source.to(device, non_blocking=True, copy=True))
            kept += [source] * keep
            del source
            self._staging(len(data)).fill_(-1)
        back = []
        while there:
            count = len(there[0])
            back.append(self._staging(count).copy_(there.pop(0), non_blocking=True))
            torch.full((count,), -1, dtype=torch.int32, device=device)
        self._wait(device)
        for found, data in zip(back, sent, strict=True):
            _require(found, data, f"host to {device} and back without blocking")

    def across(self, source: torch.device, destination: torch.device) -> None:
        sent = self._fresh(self._count)
        there = sent.to(source, copy=True)
        self._wait(source)
        arrived = there.to(destination, copy=True)
        # The destination must compute with it: XLA keeps such a copy on the host until something does.
        inverted = (~arrived).cpu()
        with trusted():
            _require(~inverted, sent, f"{source} to {destination}")

    def rates(self, device: torch.device) -> tuple[float, float]:
        """To the device and back, in GB/s."""
        host = self._staging(self._count).copy_(self._fresh(self._count))
        copies: list[Tensor] = []
        up = self._rate(device, lambda: copies.append(host.to(device, non_blocking=True, copy=True)))
        return up, self._rate(device, lambda: host.copy_(copies.pop(), non_blocking=True))

    def _rate(self, device: torch.device, copy: Callable[[], object]) -> float:
        fastest = float("inf")
        for _ in range(TIMED_ROUNDS):
            started = time.perf_counter()
            copy()
            self._wait(device)
            fastest = min(fastest, time.perf_counter() - started)
        return self._count * 4 / fastest / 1e9

    def _wait(self, device: torch.device) -> None:
        """`synchronize` is for the backend's own device; on any other, a blocking read waits for what is queued."""
        self._backend.synchronize()
        if device != self._backend.device:
            torch.zeros(1, device=device).cpu()

    def _fresh(self, count: int) -> Tensor:
        with trusted():
            return torch.randint(-(2**31), 2**31, (count,), generator=self._generator, dtype=torch.int32)

    def _staging(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.int32, pin_memory=self._backend.pinned_memory)


def _require(found: Tensor, sent: Tensor, route: str) -> None:
    if wrong := unequal(found, sent):
        got, expected = (f"{word & 0xFFFFFFFF:#010x}" for word in (wrong.found, wrong.expected))
        raise Failure(
            f"a copy from {route} arrived changed: {wrong.count:,} of {wrong.total:,} words differ; "
            f"the first, at byte {wrong.at * 4:,}, is {got}, expected {expected}"
        )
