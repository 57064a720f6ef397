"""Measures how fast bytes move within a device's memory, and between the device and the host, in GB/s."""

from statistics import median

import torch
from torch import Tensor

from runner.core.contract import Failure
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.checks.shared.pacing import memory_budget, submit, timed
from runner.worker.verify.compare import unequal

STREAM_BYTES = 2**29  # This is far more than any cache holds.
TRANSFER_BYTES = 2**27
PASSES = 4  # A round has an even number of passes, so that its result ends up in the buffer where it began.
ROUNDS = 4  # The first round is a warm-up, and its time is left out.


def memory_bandwidth(backend: Backend, seed: int) -> float:
    """Each pass reads one buffer and writes it to the other plus one, so a lost or wrong pass shows in the result."""
    start = _random_words(min(STREAM_BYTES, memory_budget(backend, 0.5) // 4), seed)
    buffers = [start.to(backend.device, copy=True) for _ in range(2)]

    def stream() -> None:
        for turn in range(PASSES):
            torch.add(buffers[turn % 2], 1, out=buffers[1 - turn % 2])
            submit(backend)

    seconds = [timed(backend, stream) for _ in range(ROUNDS)]
    _require_sum(buffers[0].cpu(), start, ROUNDS * PASSES, f"streamed through the memory of {backend.device}")
    return 2 * PASSES * start.nbytes / median(seconds[1:]) / 1e9


def transfer_rates(backend: Backend, seed: int) -> dict[str, float]:
    """The device changes the data between the two copies, so that neither can be skipped or served from a cache."""
    sent = _random_words(min(TRANSFER_BYTES, memory_budget(backend, 0.5) // 4), seed)
    received, on_device = torch.zeros_like(sent), torch.zeros_like(sent, device=backend.device)
    if backend.pinned_memory:
        sent, received = sent.pin_memory(), received.pin_memory()
    seconds: dict[str, list[float]] = {"to_device": [], "to_host": []}
    for step in range(1, ROUNDS + 1):
        seconds["to_device"].append(timed(backend, lambda: on_device.copy_(sent)))
        on_device.add_(step)
        seconds["to_host"].append(timed(backend, lambda: received.copy_(on_device)))
        _require_sum(received, sent, step, f"copied to {backend.device} and back")
    return {name: sent.nbytes / median(times[1:]) / 1e9 for name, times in seconds.items()}


@trusted()
def _random_words(size: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-(2**31), 2**31 - ROUNDS * PASSES, (size // 4,), generator=generator, dtype=torch.int32)


@trusted()
def _require_sum(found: Tensor, start: Tensor, added: int, route: str) -> None:
    if wrong := unequal(found, start + added):
        words = f"{wrong.count:,} of {wrong.total:,} words"
        raise Failure(f"data {route} came back changed: {words}, first at byte {4 * wrong.at:,}")
