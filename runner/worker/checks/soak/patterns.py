"""A pattern test of device memory: write, leave it there under load, and read it back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from runner.core.contract import Failure
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.checks.shared.pacing import submit
from runner.worker.verify.compare import unequal

BLOCK_BYTES = 2**26
WORKING_BLOCKS = 3  # the random words, and what reading a block takes
KEY_STEP = 0x9E3779B1  # odd, so no two blocks get the same key


class BadMemory(Failure):
    pass


class Patterns:
    """Every block holds the same random words under a key of its own, so a write to a wrong address shows too."""

    def __init__(self, backend: Backend, size: int, seed: int) -> None:
        words = max(1, min(BLOCK_BYTES, size // 16) // 4)
        with trusted():
            generator = torch.Generator().manual_seed(seed)
            self._words = torch.randint(-(2**31), 2**31, (words,), generator=generator, dtype=torch.int32)
        self._backend, self._placed = backend, self._words.to(backend.device, copy=True)
        count = max(1, size // self._words.nbytes - WORKING_BLOCKS)
        self._blocks = [torch.empty_like(self._placed) for _ in range(count)]
        self.bytes = count * self._words.nbytes

    @contextmanager
    def held(self, inverted: bool) -> Iterator[None]:
        """Hold the pattern, or its inverse, during the block. The two put each bit in both of its states."""
        keys = [(index + 1) * KEY_STEP % 2**31 ^ -inverted for index in range(len(self._blocks))]
        for block, key in zip(self._blocks, keys, strict=True):
            torch.bitwise_xor(self._placed, key, out=block)
            submit(self._backend)
        self._backend.synchronize()
        yield
        for index, (block, key) in enumerate(zip(self._blocks, keys, strict=True)):
            # The CPU reads the first block in any case: the device's copy of the words may be wrong as well.
            if index == 0 or not ((block ^ key) == self._placed).all():
                self._require_intact(index, block.cpu(), key)

    def free(self) -> None:
        """Now, even if a traceback still holds this object."""
        self._blocks.clear()

    @trusted()
    def _require_intact(self, index: int, block: Tensor, key: int) -> None:
        where = f"block {index + 1} of {len(self._blocks)}"
        if wrong := unequal(block ^ key, self._words):
            raise BadMemory(
                f"the memory pattern changed in {wrong.count:,} of {wrong.total:,} words of {where}; "
                f"first at byte {4 * wrong.at:,}, bits {(wrong.found ^ wrong.expected) % 2**32:#010x}"
            )
        if index:
            raise BadMemory(f"the memory pattern in {where} was read wrongly on the device, and rightly a moment later")
