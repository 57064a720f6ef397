"""Reading the files that we have stored, within limits: workloads, records and saved results may come from anyone."""

import json
import os
import select
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.core.encoding import decode

CHUNK = 2**20
WRITER_WAIT = 3  # seconds for some process to open a named pipe for writing


class OverLimit(ValueError):
    """The file is too large, too deep, or no regular file. The message completes "the file is ..."."""


@dataclass(frozen=True)
class Limits:
    size: int  # in bytes
    depth: int = 0  # of nested lists and objects
    pipes: bool = False  # whether it may come from a pipe, which can be read only once

    @property
    def too_large(self) -> OverLimit:
        size = f"{self.size / 2**30:g} GiB" if self.size >= 2**30 else f"{self.size / 2**20:g} MiB"
        return OverLimit(f"too large: it may have at most {size}")

    def check(self, path: str | Path) -> None:
        """Raises OverLimit or OSError, without opening the file."""
        found = Path(path).stat()
        if not (stat.S_ISREG(found.st_mode) or (self.pipes and not stat.S_ISDIR(found.st_mode))):
            raise OverLimit("not a regular file")
        if found.st_size > self.size:
            raise self.too_large

    def read(self, path: str | Path) -> str:
        """Returns the file's text. Raises OverLimit, NotText or OSError."""
        self.check(path)
        data = bytearray()
        with open(path, "rb", opener=_open_pipe if Path(path).is_fifo() else None) as file:
            while chunk := file.read(CHUNK):
                data += chunk
                if len(data) > self.size:  # a device or a pipe has no size to ask for, and may have no end
                    raise self.too_large
                if len(data) == CHUNK and b"{" not in chunk:
                    break  # it is no JSON object, as parsing will say
        return decode(data)

    def parse(self, text: str) -> Any:
        """Parses JSON, with None for NaN and infinity. Raises OverLimit, or another ValueError if it is not JSON."""
        too_deep = OverLimit(f"nested more than {self.depth} levels deep")
        try:
            document = json.loads(text, parse_constant=lambda _: None)
        except RecursionError:
            raise too_deep from None
        level = [document] if type(document) in (dict, list) else []
        for _ in range(self.depth):
            contents = (value.values() if type(value) is dict else value for value in level)
            level = [item for items in contents for item in items if type(item) in (dict, list)]
        if level:
            raise too_deep
        return document


def _open_pipe(path: str, flags: int) -> int:
    """Opens a named pipe without waiting for ever. One that nobody writes to then reads as empty."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    select.select([descriptor], [], [], WRITER_WAIT)
    os.set_blocking(descriptor, True)
    return descriptor
