"""Copies between the host and devices, and checks them. Each copy has new random bits, so stale data cannot pass."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from runner.core.contract import Failure
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.verify.compare import unequal

IN_FLIGHT = 4  # This many non-blocking copies are started before any is waited for.
TIMED_ROUNDS = 3  # A rate is that of the fastest of this many copies.


class Copier:
    def __init__(self, backend: Backend, size: int, seed: int) -> None:
        self._backend, self._words = backend, size // 4
        self._generator = torch.Generator().manual_seed(seed)

    def check_round_trip(self, device: torch.device) -> None:
        sent = self._random_words(self._words)
        _require_unchanged(sent.to(device, copy=True).to("cpu", copy=True), sent, f"host to {device} and back")

    def check_non_blocking(self, device: torch.device, keep_sources: bool = False) -> None:
        """Frees each source while its copy may still be running, and overwrites a new tensor of the same size.

        The allocator must not hand out the source's memory until the copy is done, or the copy reads the wrong data.
        """
        sent = [self._random_words(self._words // IN_FLIGHT) for _ in range(IN_FLIGHT)]
        on_device, kept = [], []
        for data in sent:
            source = self._staging(len(data)).copy_(data)
            on_device.append(source.to(device, non_blocking=True, copy=True))
            if keep_sources:
                kept.append(source)
            del source
            self._staging(len(data)).fill_(-1)
        received = []
        while on_device:
            count = len(on_device[0])
            received.append(self._staging(count).copy_(on_device.pop(0), non_blocking=True))
            torch.full((count,), -1, dtype=torch.int32, device=device)
        self._wait(device)
        for found, data in zip(received, sent, strict=True):
            _require_unchanged(found, data, f"host to {device} and back without blocking")

    def check_between(self, source: torch.device, destination: torch.device) -> None:
        sent = self._random_words(self._words)
        there = sent.to(source, copy=True)
        self._wait(source)
        arrived = there.to(destination, copy=True)
        # The destination must compute with the data, since XLA keeps such a copy on the host until something does.
        inverted = (~arrived).cpu()
        with trusted():
            _require_unchanged(~inverted, sent, f"{source} to {destination}")

    def rates(self, device: torch.device) -> tuple[float, float]:
        """Returns the rates of a copy to the device and of a copy back, in GB/s."""
        host = self._staging(self._words).copy_(self._random_words(self._words))
        copies: list[Tensor] = []
        up = self._rate(device, lambda: copies.append(host.to(device, non_blocking=True, copy=True)))
        down = self._rate(device, lambda: host.copy_(copies.pop(), non_blocking=True))
        return up, down

    def _rate(self, device: torch.device, copy: Callable[[], object]) -> float:
        fastest = float("inf")
        for _ in range(TIMED_ROUNDS):
            started = time.perf_counter()
            copy()
            self._wait(device)
            fastest = min(fastest, time.perf_counter() - started)
        return self._words * 4 / fastest / 1e9

    def _wait(self, device: torch.device) -> None:
        """`synchronize` waits only for the backend's own device. On any other, a blocking read waits for its queue."""
        self._backend.synchronize()
        if device != self._backend.device:
            torch.zeros(1, device=device).cpu()

    def _random_words(self, count: int) -> Tensor:
        with trusted():
            return torch.randint(-(2**31), 2**31, (count,), generator=self._generator, dtype=torch.int32)

    def _staging(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.int32, pin_memory=self._backend.pinned_memory)


def _require_unchanged(found: Tensor, sent: Tensor, route: str) -> None:
    if wrong := unequal(found, sent):
        got, expected = (f"{word & 0xFFFFFFFF:#010x}" for word in (wrong.found, wrong.expected))
        raise Failure(
            f"a copy from {route} arrived changed: {wrong.count:,} of {wrong.total:,} words differ; "
            f"the first, at byte {wrong.at * 4:,}, is {got}, expected {expected}"
        )
