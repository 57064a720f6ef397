"""What every rank does with its link. All values are whole numbers below 2**24, so any order of summing is exact."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from runner.core.trusted import trusted
from runner.worker.checks.collectives.links import Link
from runner.worker.checks.collectives.rank_reports import LISTED, RankReport
from runner.worker.verify.compare import unequal

EXACT = 2**24
TIMED_ROUNDS = 8
BATCH, WIDTH = 8, 16
LEARNING_RATE = 1 / 16


@dataclass(frozen=True)
class GroupOptions:
    seed: int
    sizes: list[int]
    patience: float


def exercise(link: Link, options: GroupOptions, report: RankReport) -> None:
    """Fill in the report. A wrong value does not end the round, or the other ranks would wait for this one."""
    generator = torch.Generator().manual_seed(options.seed)
    for number, size in enumerate(options.sizes):
        _collectives(link, Payloads(link.size, size, generator), -number % link.size, report)
    _data_parallel_step(link, generator, report)
    report.bus_bandwidth = _bus_bandwidth(link, max(options.sizes))


class Payloads:
    """Rank r gives `base + r * slope`, so that each rank knows every other's data, and the sum, without making them."""

    def __init__(self, ranks: int, size: int, generator: torch.Generator) -> None:
        limit, shape = EXACT // ranks, (ranks, max(1, size // 4 // ranks))
        with trusted():
            self._base = torch.randint(limit // 2, shape, generator=generator, dtype=torch.float32)
            self._slope = torch.randint(1, 5, shape, generator=generator, dtype=torch.float32)
            self._steps = (torch.arange(ranks) % (limit // 8)).float()
            self.total = self._base * ranks + self._slope * self._steps.sum()
            self.parts = self._base + self._slope * self._steps[:, None]  # row r is what rank r gives to all-gather

    def of(self, rank: int) -> Tensor:
        with trusted():
            return (self._base + self._slope * self._steps[rank]).flatten()


def _collectives(link: Link, data: Payloads, root: int, report: RankReport) -> None:
    def judged(step: str, result: Tensor, expected: Tensor) -> Tensor:
        link.finish()
        found = result.cpu()
        if text := _difference(found, expected):
            report.wrong.setdefault(step, f"{step} of {data.total.numel() * 4:,} bytes: {text}")
        return found

    def mine() -> Tensor:
        return data.of(link.rank).to(link.device)

    judged("all-reduce", link.all_reduce(mine()), data.total)
    gathered = judged("all-gather", link.all_gather(data.parts[link.rank].to(link.device, copy=True)), data.parts)
    judged("reduce-scatter", link.reduce_scatter(mine()), data.total[link.rank])
    judged("broadcast", link.broadcast(mine(), root), data.of(root))
    if "all-gather" in report.wrong:
        with trusted():
            senders = (gathered.view_as(data.parts) != data.parts).any(1).nonzero().flatten().tolist()
        report.senders = report.senders or (senders if len(senders) <= LISTED else [])


def _data_parallel_step(link: Link, generator: torch.Generator, report: RankReport) -> None:
    """Least squares on a linear layer: each rank starts from its own weights, takes rank 0's, and has its own batch."""
    with trusted():
        starts, inputs, targets = (
            torch.randint(-1, 2, (link.size, rows, WIDTH), generator=generator, dtype=torch.float64)
            for rows in (WIDTH, BATCH, BATCH)
        )
        gradients = (inputs @ starts[0].T - targets).mT @ inputs
        expected = starts[0] - LEARNING_RATE * gradients.sum(0)
        start, batch, target = (tensor[link.rank].float() for tensor in (starts, inputs, targets))
    weight = link.broadcast(start.to(link.device), 0)
    link.finish()
    weight = weight.detach().requires_grad_()
    residual = batch.to(link.device) @ weight.T - target.to(link.device)
    (gradient,) = torch.autograd.grad((residual * residual).sum() / 2, weight)
    link.finish()
    if not _difference(weight.detach().cpu(), starts[0]) and (
        text := _difference(gradient.cpu(), gradients[link.rank])
    ):
        report.own_fault = f"its own gradient is wrong before any exchange: {text}"
    updated = weight.detach() - LEARNING_RATE * link.all_reduce(gradient)
    link.finish()
    if text := _difference(updated.cpu(), expected):
        report.wrong["step"] = f"the weights after a data-parallel step: {text}"


def _bus_bandwidth(link: Link, size: int) -> float:
    buffer = torch.zeros(size // 4).to(link.device)
    for rounds in (2, TIMED_ROUNDS):  # the first few compile, and bring the ranks into step
        started = time.perf_counter()
        for _ in range(rounds):
            buffer = link.all_reduce(buffer)
        link.finish()
    seconds = (time.perf_counter() - started) / TIMED_ROUNDS
    return buffer.numel() * 4 / seconds * 2 * (link.size - 1) / link.size / 1e9


def _difference(found: Tensor, expected: Tensor) -> str:
    if not (wrong := unequal(found.flatten(), expected.flatten())):
        return ""
    return (
        f"{wrong.count:,} of {wrong.total:,} values are wrong; "
        f"[{wrong.at}] is {wrong.found:.10g}, expected {wrong.expected:.10g}"
    )
