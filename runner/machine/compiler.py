"""What torch.compile needs of the machine: Python's headers, and a cache whose files are whole and may be run."""

import getpass
import os
import re
import struct
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

PATIENCE = 2.0  # seconds; a cache that a cluster shares can hold millions of files
ELF_HEADER = struct.Struct("<4sB35xQ10xHH2x")  # of a 64-bit file: its magic, its class and its table of sections


def lacks_python_headers() -> bool:
    folders = {sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")}
    return not any(folder and Path(folder, "Python.h").exists() for folder in folders)


def cache_folders(env: Mapping[str, str]) -> list[Path]:
    """Returns the cache folders of Inductor and Triton, found by their own rules."""
    folders = [env.get("TORCHINDUCTOR_CACHE_DIR"), env.get("TRITON_CACHE_DIR")]
    with suppress(OSError, KeyError, RuntimeError):  # there is no temporary folder, or the user has no name or home
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
        folders[0] = folders[0] or str(Path(env.get("TMPDIR") or tempfile.gettempdir(), f"torchinductor_{user}"))
        folders[1] = folders[1] or str(Path(env.get("TRITON_HOME") or Path.home(), ".triton", "cache"))
    return [Path(folder) for folder in folders if folder]


def noexec_cache(env: Mapping[str, str]) -> Path | None:
    if sys.platform == "linux":
        for folder in cache_folders(env):
            with suppress(OSError):
                if os.statvfs(folder).f_flag & os.ST_NOEXEC:
                    return folder
    return None


def truncated_in_cache(env: Mapping[str, str]) -> Path | None:
    """Finds a cached library that is cut short. torch may just crash on one, or think that the CPU has no SIMD."""
    deadline = time.monotonic() + PATIENCE
    for path in (path for folder in cache_folders(env) for path in _files(folder)):
        with suppress(OSError):
            if path.suffix == ".so" and _is_truncated(path):
                return path
        if time.monotonic() > deadline:
            break
    return None


def _files(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _is_truncated(library: Path) -> bool:
    """Returns whether a library ends before its table of sections, which comes last in it."""
    with library.open("rb") as file:
        header = file.read(ELF_HEADER.size)
    if len(header) < ELF_HEADER.size:
        return True
    magic, bits, start, size, count = ELF_HEADER.unpack(header)
    return bool(
        (magic, bits, sys.byteorder) == (b"\x7fELF", 2, "little") and library.stat().st_size < start + size * count
    )
