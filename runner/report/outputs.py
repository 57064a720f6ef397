"""The one rule for every file that a command writes.

An existing file is replaced only if it is empty, is an earlier file of the same kind, or `--overwrite` was given.
A file that someone else writes while a command runs is not replaced: the command's own gets a numbered name.
A command claims all its outputs before it writes any. A new kind of file needs only a `Kind` in `kinds.py`.
"""

import errno
import os
import re
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path

from runner.report.kinds import HEAD, METRICS, Kind
from runner.report.streams import Outlet, Stopped, write_all

STDOUT = "-"
DESCRIPTOR = re.compile(r"(?:/dev|/proc/\d+(?:/task/\d+)?)/fd/(\d+)")
MAX_LINKS = 40
CANNOT_SWAP = (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM, errno.EROFS)  # a mount point, or a closed folder


class DestinationError(Exception):
    pass


class Output:
    def __init__(self, path: str, kind: Kind) -> None:
        self.path, self.kind = path, kind
        self._expected: bytes | None = None  # the start of the file as this command last saw it, once it is reserved
        self._written: bytes | None = None
        self._writing = threading.RLock()

    @cached_property
    def descriptor(self) -> int | None:
        """The number that `-`, `/dev/stdout` or `/dev/fd/3` stands for. A file behind it is the shell's business."""
        if self.path == STDOUT:
            return 1
        path = Path(self.path)
        with suppress(OSError):
            for _ in range(MAX_LINKS):
                if match := DESCRIPTOR.fullmatch(os.path.join(os.path.realpath(path.parent), path.name)):  # noqa: PTH118
                    return int(match[1])
                path = path.parent / path.readlink()
        return None

    @cached_property
    def is_stream(self) -> bool:
        """Whether it is a descriptor, a device or a pipe, which can be written only once."""
        with suppress(OSError):
            return self.descriptor is not None or stat.S_IFMT(Path(self.path).stat().st_mode) not in (
                stat.S_IFREG,
                stat.S_IFDIR,
            )
        return False

    def is_at(self, other: str) -> bool:
        """Returns whether `other` is the same place under any name."""
        if (descriptor := Output(other, self.kind).descriptor) is not None or self.descriptor is not None:
            return descriptor == self.descriptor
        with suppress(OSError):
            return os.path.realpath(self.path) == os.path.realpath(other) or Path(self.path).samefile(other)
        return False

    def head(self) -> bytes:
        """Returns the start of the file that is there; nothing for a stream. Raises OSError."""
        if self.is_stream or not Path(self.path).exists():
            return b""
        with Path(self.path).open("rb") as file:
            return file.read(HEAD)

    def claim(self, overwrite: bool = False, inputs: Iterable[str] = ()) -> None:
        """Raises DestinationError, with nothing touched, if the place holds something else or cannot be written."""
        if not self.path:
            raise DestinationError("cannot write to an empty path; is a variable of the shell not set?")
        if self.path.endswith(("/", os.sep)):
            raise DestinationError(f"{self.path} is a folder; name the report's file")
        if not self.is_stream and any(map(self.is_at, inputs)):
            raise DestinationError(f"a report would overwrite {self.path}, which this command reads; give another name")
        try:
            self._require_writable()
            foreign = not overwrite and (head := self.head()) and not self.kind.recognises(head)
        except OSError as error:
            raise self._refusal(error) from error
        if foreign:
            raise DestinationError(
                f"this would overwrite {self.path}, which is not {self.kind.noun}; give another name, or --overwrite"
            )

    def reserve(self) -> None:
        """From now on, replace only the file that is there now, or one that this object has written."""
        with suppress(OSError):
            self._expected = self.head()

    def restore(self) -> None:
        """Writes the last contents again under a new name, if another command has put its own file in their place."""
        with self._writing, suppress(OSError):
            if self._written is not None and self._is_taken():
                self._store(self._written)

    def write(self, text: str | bytes, stopped: Stopped = bool) -> None:
        """Writes a file whole or not at all. For a stream, it waits for the reader until `stopped()` holds."""
        try:
            if not self.is_stream:
                self._store(text.encode() if isinstance(text, str) else text)
            elif isinstance(text, str):
                self._pour(text, stopped)
            else:
                raise OSError(errno.EINVAL, "it is not a file")
        except OSError as error:
            raise self._refusal(error) from error

    def discard(self) -> None:
        """Takes away an earlier file of this kind, so that nobody reads it as new. Anything else stays."""
        with suppress(OSError):
            if self.kind.recognises(self.head()) and not self._is_taken():
                try:
                    Path(self.path).resolve().unlink()
                except OSError:
                    os.truncate(self.path, 0)

    def _is_taken(self) -> bool:
        return self._expected is not None and self.head() not in (b"", self._expected)

    def _store(self, data: bytes) -> None:
        with self._writing:
            if self._is_taken():
                # node_exporter reads every *.prom file, and refuses a series that two of them hold.
                self.path = _create_beside(f"{self.path}.other" if self.kind is METRICS else self.path)
            _replace(Path(os.path.realpath(self.path)), data)
            if self._expected is not None:
                self._expected, self._written = data[:HEAD], data

    def _pour(self, text: str, stopped: Stopped) -> None:
        if (descriptor := self.descriptor) is None:
            outlet = Outlet(lambda text: Path(self.path).write_bytes(text.encode()))  # opening a pipe can block too
        elif descriptor in (1, 2):
            outlet = Outlet.of(sys.stdout if descriptor == 1 else sys.stderr)
        else:
            outlet = Outlet(lambda text: write_all(descriptor, text.encode()))
        outlet.write(text)
        outlet.drain(stopped)
        if error := outlet.error:
            outlet.error = None  # the caller says it, so nobody else need
            raise error

    def _require_writable(self) -> None:
        if self.descriptor is not None:
            os.fstat(self.descriptor)
            return
        path = Path(self.path if self.is_stream else os.path.realpath(self.path))
        if path.is_dir():
            raise OSError(errno.EISDIR, "it is a folder")
        if not os.access(path, os.W_OK):
            folder = next(parent for parent in path.parents if parent.exists())
            if not folder.is_dir():
                raise OSError(errno.ENOTDIR, f"{folder} is not a folder")
            if self.is_stream or not os.access(folder, os.W_OK | os.X_OK):
                raise OSError(errno.EACCES, f"{path if self.is_stream else folder} is not writable")

    def _refusal(self, error: OSError) -> DestinationError:
        return DestinationError(f"cannot write {'standard output' if self.path == STDOUT else self.path}: {why(error)}")


def why(error: OSError) -> str:
    """Returns an error of the system in words. Where the working folder has gone, its own words would mislead."""
    try:
        Path.cwd()
    except FileNotFoundError:
        if error.errno == errno.ENOENT:
            return "the working folder has been deleted; change to one that exists"
    return error.strerror or str(error)


def write_new(path: str, data: bytes) -> str:
    """Writes a file that replaces none, and returns its name. A file with the same contents is used as it is."""
    for name in takewhile(os.path.lexists, _numbered(path)):
        with suppress(OSError):
            if Path(name).stat().st_size == len(data) and Path(name).read_bytes() == data:
                return name
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    name = _create_beside(path)
    _replace(Path(name), data)
    return name


def _numbered(path: str) -> Iterator[str]:
    """Yields `a.xml`, `a-2.xml`, `a-3.xml` and so on."""
    stem, suffix = os.path.splitext(path)  # noqa: PTH122  # keeps the path as it was typed
    yield path
    yield from (f"{stem}-{number}{suffix}" for number in count(2))


def _create_beside(path: str) -> str:
    """Creates an empty file under the first of the numbered names that is free, so that nobody else can take it."""
    names = _numbered(path)
    while True:
        with suppress(FileExistsError):
            Path(name := next(names)).touch(exist_ok=False)
            return name


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    old = path.stat() if path.exists() else None
    draft = path.with_name(f".runner-{os.urandom(8).hex()}.tmp")
    try:
        draft.touch(0o600 if old else 0o666, exist_ok=False)
        draft.write_bytes(data)
        if old:
            _take_on(draft, old)
        draft.replace(path)
    except OSError as error:
        if not old or error.errno not in CANNOT_SWAP:
            raise
        path.write_bytes(data)
    finally:
        with suppress(OSError):
            draft.unlink()


def _take_on(path: Path, old: os.stat_result) -> None:
    """Keep the owner and the mode, where this user and this file system can."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(path, old.st_uid, old.st_gid)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode))
