"""A worker's output stream, kept in a file: a pipe would fill, and grandchildren would hold it open."""

import os
from contextlib import suppress
from pathlib import Path

KEPT = 8192  # bytes from each end of a case's output
SPILL = 2**24  # the file is emptied at this size, so that a model that prints for ever cannot fill the disk


class Capture:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = path.open("a+b", buffering=0)
        self._reader = path.open("rb", buffering=0)  # the worker's writes move the position of `file`
        self._read = 0
        self._head = self._tail = b""
        self._total = 0

    def absorb(self) -> None:
        size = os.fstat(self.file.fileno()).st_size
        if size <= self._read:
            return
        file = self._reader
        file.seek(self._read)
        self._head += file.read(min(KEPT - len(self._head), size - self._read))
        file.seek(max(file.tell(), size - KEPT))
        self._tail = (self._tail + file.read(size - file.tell()))[-KEPT:]
        self._total += size - self._read
        self._read = size
        if size > SPILL:
            self.file.truncate(0)
            self._read = 0

    def take(self) -> str:
        """What was written since the last call, its middle left out if it is long."""
        self.absorb()
        left_out = self._total - len(self._head) - len(self._tail)
        gap = f"\n[... {left_out:,} bytes left out ...]\n".encode() if left_out else b""
        text = (self._head + gap + self._tail).decode(errors="replace")
        self._head, self._tail, self._total = b"", b"", 0
        return text

    def close(self) -> None:
        self.file.close()
        self._reader.close()


def unlink_while_open(path: Path) -> None:
    """Remove the name of a file that its writer has opened. A model may print a secret, which a kill must not leave."""
    with suppress(OSError):  # Windows cannot do this
        path.unlink()
