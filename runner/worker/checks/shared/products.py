"""Large matrix products, every one of which is verified.

The operands repeat a few random rows and columns, so the CPU knows every element of a huge product from a small one.
Later products are compared with that first result on the device. The inner dimension is long, which keeps the
output, and so the cost of comparing it, small beside the work.
"""

import math

import torch
from torch import Tensor

from runner.core.contract import Failure
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.checks.shared.pacing import room, submit, timed
from runner.worker.pytorch.dtypes import PRECISIONS, Precision
from runner.worker.verify.compare import compare

ROWS, COLUMNS = 127, 131  # primes, so that no tile of a kernel looks like its neighbours
DEPTH = 4  # the inner dimension over the outer ones
BURST = 4  # outputs, and so products that can run back to back before one must be compared
SQUARES = 3 * DEPTH + BURST + 3  # the memory held, in outputs
SMALLEST, LARGEST = 64, 8192
LONG_ENOUGH = 0.01  # seconds for one product, beside which launching it costs nothing
MAX_NAMED = 5


def chosen_precision(backend: Backend, dtype: str | None) -> Precision:
    """By default the one that loads the device most."""
    if dtype == "tf32":
        backend.require_tf32()
    return PRECISIONS[dtype or (backend.half() if backend.native(backend.half()) else "fp32")]


def fitted(backend: Backend, precision: Precision, seed: int) -> "Products":
    """Products of the smallest size that keeps this device busy."""
    largest = min(LARGEST, math.isqrt(room(backend, 1 / 3) // (SQUARES * precision.dtype.itemsize)))
    size = SMALLEST
    while True:
        products = Products(backend, precision, size, seed)
        if min(products.bare(), products.bare()) >= LONG_ENOUGH * BURST or 2 * size > largest:
            return products
        size *= 2
        del products


class Products:
    """Each output takes two different products by turns, so a kernel that does nothing leaves the wrong one."""

    def __init__(self, backend: Backend, precision: Precision, size: int, seed: int) -> None:
        self.shape = (size, DEPTH * size, size)
        self.count = 0  # verified since the first results
        self._backend, device = backend, backend.device
        with trusted():
            generator = torch.Generator().manual_seed(seed)
            left = torch.randn(ROWS, DEPTH * size, generator=generator).to(precision.dtype)
            right = torch.randn(DEPTH * size, COLUMNS, generator=generator).to(precision.dtype)
            rows, columns = [(torch.arange(size) + shift) % ROWS for shift in (0, 1)], torch.arange(size) % COLUMNS
            exact = (left.double() @ right.double()).float()[:, columns]
        self._lefts = [left.to(device).index_select(0, chosen.to(device)) for chosen in rows]
        self._right = right.to(device).index_select(1, columns.to(device))
        self._outputs = [torch.zeros(size, size, dtype=precision.dtype, device=device) for _ in range(BURST)]
        self._turns = [1] * BURST
        self._matches = torch.zeros(size, dtype=torch.int32, device=device)  # for each row, the products that agreed
        self._pending = 0
        submit(backend)

        limit = max(precision.layer_limit, 8 * math.sqrt(DEPTH * size) * PRECISIONS["fp32"].roundoff)  # a long sum
        self._firsts: list[Tensor] = []
        for chosen in rows:
            self._multiply(0)
            self._firsts.append(self._outputs[0].clone())
            fetched, name = self._firsts[-1].to("cpu", copy=True), f"{precision.name} {list(self.shape)}"
            self.comparison = compare({name: fetched}, {name: exact[chosen]}, limit)
            self.comparison.require_match("the first product is wrong, against float64 on the CPU\n")
        with trusted():
            fetched.view(torch.uint8)[-1, 0] ^= 1
        self._decoy = fetched.to(device)

    def tflops(self, count: int, seconds: float) -> float:
        return 2 * math.prod(self.shape) * count / seconds / 1e12

    def bare(self) -> float:
        """The seconds for `BURST` products with nothing between them. They are verified off the clock."""
        seconds = timed(self._backend, self._burst)
        for slot in range(BURST):
            self._compare(slot)
        self.require_match()
        return seconds

    def enqueue(self, count: int) -> None:
        """Multiply and compare without waiting for the device. `require_match` has the verdict."""
        for _ in range(count):
            self._multiply(0)
            self._compare(0)

    def require_match(self) -> None:
        """Agreements are counted, not differences: a count that does not move fails."""
        seen = self._same_rows(self._decoy, self._firsts[-1]).cpu()
        matches = self._matches.to("cpu", copy=True)
        self._matches.zero_()
        pending, self._pending = self._pending, 0
        with trusted():
            if seen[-1] or not seen[:-1].all():
                raise Failure("the comparison on the device is wrong: it does not find the one bit that was changed")
            if rows := (matches != pending).nonzero().flatten().tolist():
                named = ", ".join(map(str, rows[:MAX_NAMED])) + ", ..." * (len(rows) > MAX_NAMED)
                raise Failure(
                    f"at least {max(1, pending - int(matches.min()))} of products {self.count + 1:,} to "
                    f"{self.count + pending:,} differ from the first result, which the CPU confirmed: "
                    f"in {len(rows):,} of {len(matches):,} rows ({named})"
                )
        self.count += pending

    def _burst(self) -> None:
        for slot in range(BURST):
            self._multiply(slot)

    def _multiply(self, slot: int) -> None:
        self._turns[slot] ^= 1
        torch.mm(self._lefts[self._turns[slot]], self._right, out=self._outputs[slot])
        submit(self._backend)

    def _compare(self, slot: int) -> None:
        self._matches += self._same_rows(self._outputs[slot], self._firsts[self._turns[slot]])
        self._pending += 1
        submit(self._backend)

    def _same_rows(self, first: Tensor, second: Tensor) -> Tensor:
        """Eight bytes at a time. A lazy device would reinterpret bits on the host, so it compares the values."""
        if not self._backend.compiles_each_shape:
            first, second = first.view(torch.int64), second.view(torch.int64)
        return (first == second).all(dim=1)
