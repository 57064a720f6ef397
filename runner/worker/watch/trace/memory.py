"""Remembers which result each part of a job's memory holds, so that an op's inputs need not be read again."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from runner.core.stored.trace import Result

# A storage that is written in more pieces than this remembers only the latest.
MAX_PIECES = 1024


class Span(NamedTuple):
    start: int  # Both ends are in bytes.
    end: int
    elements: int


@dataclass
class Storage:
    written: dict[Span, int] = field(default_factory=dict)  # This has the number of the result that each span holds.
    read: dict[Span, int] = field(default_factory=dict)  # So has this, for the other spans that were read since.
    unseen: Result | None = None  # If code that is not seen has written it, this describes that call.

    def holds(self, span: Span) -> int | None:
        return self.written.get(span, self.read.get(span))

    def sources(self, span: Span) -> list[int]:
        """Returns the results that the span's contents were taken or computed from."""
        overlapping = [at for other, at in self.written.items() if other.start < span.end and span.start < other.end]
        return overlapping + list(self.unseen.inputs if self.unseen else ())

    def write(self, span: Span, number: int) -> None:
        for other in list(self.written):
            if span.start <= other.start and other.end <= span.end and other.elements <= span.elements:
                del self.written[other]
            elif other.elements and other.start < span.end and span.start < other.end:
                # What is left of that result is still a source, but no span holds just that any more.
                self.written[other._replace(elements=0)] = self.written.pop(other)
        if len(self.written) >= MAX_PIECES:
            del self.written[next(iter(self.written))]
        self.written[span] = number
        self.read.clear()


class Memory:
    """It keeps no tensor alive. A weak reference keeps a freed storage's address from being used again."""

    def __init__(self) -> None:
        self._storages: dict[StorageWeakRef, Storage] = {}

    def find(self, tensor: Tensor) -> tuple[Storage, Span]:
        key = StorageWeakRef(tensor.untyped_storage())
        storage = self._storages.get(key) or self._storages.setdefault(key, Storage())
        elements = length = tensor.numel()
        if elements and not tensor.is_contiguous():
            elements = length = 1
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
                elements *= size if stride else 1
                length += (size - 1) * stride
        start = int(tensor.storage_offset()) * tensor.itemsize
        return storage, Span(start, start + length * tensor.itemsize, elements)

    def next_step(self) -> None:
        """Forgets freed storages, and those that no op has written, as the job may fill them anew by other means."""
        kept = (item for item in self._storages.items() if item[1].written or item[1].unseen)
        self._storages = {key: storage for key, storage in kept if not key.expired()}

    def clear(self) -> None:
        self._storages.clear()
