"""Tests a device's memory: writes a pattern, leaves it there while the device is under load, and reads it back."""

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
WORKING_BLOCKS = 3  # This many blocks' worth of memory is left for the random words and for checking a block.
KEY_STEP = 0x9E3779B1  # The keys are the multiples of this. It is odd, so no two blocks get the same key.


class BadMemory(Failure):
    """The device's memory is at fault, and not its arithmetic."""


class MemoryPatterns:
    """Each block holds the same random words XOR a key of its own, so that a write to a wrong address shows too."""

    def __init__(self, backend: Backend, size: int, seed: int) -> None:
        # A block is at most a sixteenth of the memory, and a word has 4 bytes.
        words = max(1, min(BLOCK_BYTES, size // 16) // 4)
        with trusted():
            generator = torch.Generator().manual_seed(seed)
            self._words = torch.randint(-(2**31), 2**31, (words,), generator=generator, dtype=torch.int32)
        self._backend = backend
        self._words_on_device = self._words.to(backend.device, copy=True)
        count = max(1, size // self._words.nbytes - WORKING_BLOCKS)
        self._blocks = [torch.empty_like(self._words_on_device) for _ in range(count)]
        self.bytes = count * self._words.nbytes

    @contextmanager
    def held(self, inverted: bool) -> Iterator[None]:
        """Writes the pattern or its inverse, and checks it on exit. The two together test each bit as 0 and as 1."""
        keys = [(index + 1) * KEY_STEP % 2**31 for index in range(len(self._blocks))]
        if inverted:
            keys = [~key for key in keys]
        for block, key in zip(self._blocks, keys, strict=True):
            torch.bitwise_xor(self._words_on_device, key, out=block)
            submit(self._backend)  # A lazy device must write each block now.
        self._backend.synchronize()
        yield
        for index, (block, key) in enumerate(zip(self._blocks, keys, strict=True)):
            # The CPU always checks the first block, since the device's copy of the words may be wrong as well.
            if index == 0 or not ((block ^ key) == self._words_on_device).all():
                self._require_intact(index, block.cpu(), key)

    def free(self) -> None:
        """Frees the blocks now, even if a traceback still refers to this object."""
        self._blocks.clear()

    @trusted()
    def _require_intact(self, index: int, block: Tensor, key: int) -> None:
        where = f"block {index + 1} of {len(self._blocks)}"
        if wrong := unequal(block ^ key, self._words):
            raise BadMemory(
                f"the memory pattern changed in {wrong.count:,} of {wrong.total:,} words of {where}; "
                f"first at byte {4 * wrong.at:,}, bits {(wrong.found ^ wrong.expected) % 2**32:#010x}"
            )
        if index:  # Any block but the first comes here only if the device has found a difference.
            raise BadMemory(f"the memory pattern in {where} was read wrongly on the device, and rightly a moment later")
