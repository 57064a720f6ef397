"""Captures a worker's output in a file. A pipe would fill up, and the worker's children would hold it open."""

import os
from contextlib import suppress
from pathlib import Path

# This many bytes are kept from the start of a case's output, and as many from its end.
KEPT_BYTES = 8192
# The file is emptied at this size, so that a model that prints for ever cannot fill the disk.
MAX_FILE_BYTES = 2**24


class Capture:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = path.open("a+b", buffering=0)
        self._reader = path.open("rb", buffering=0)  # the worker's writes move the position of `file`
        self._read = 0
        self._head = self._tail = b""
        self._total = 0

    def absorb(self) -> None:
        """Reads the new output, of which only the start and the end are kept in memory."""
        size = os.fstat(self.file.fileno()).st_size
        if size <= self._read:
            return
        file = self._reader
        file.seek(self._read)
        self._head += file.read(min(KEPT_BYTES - len(self._head), size - self._read))
        file.seek(max(file.tell(), size - KEPT_BYTES))
        self._tail = (self._tail + file.read(size - file.tell()))[-KEPT_BYTES:]
        self._total += size - self._read
        self._read = size
        if size > MAX_FILE_BYTES:
            self.file.truncate(0)
            self._read = 0

    def take(self) -> str:
        """Returns what was written since the last call, without its middle if it is long."""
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
    """Removes the name of a file that its writer has opened, so that a kill leaves no printed secret on disk."""
    with suppress(OSError):  # Windows cannot do this
        path.unlink()
