"""What `runner watch` and the processes of its job agree on.

They share a private folder. The job's processes read their settings there, and add lines of JSON to one journal, so
all that they have said outlives them. One that cannot write of a fault removes the settings, as a sign of that.
A kill leaves the folder behind, so nothing in it may show a secret.

The workers of `runner run` hand over wrong calls in the same way, so they share the names for saved calls.
"""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path

SESSION = "RUNNER_WATCH"  # the variable that names the folder; startup/ has the same word
KEY = "RUNNER_WATCH_KEY"  # the variable that holds the key for `cipher`; the key is never written to a file
SETTINGS, JOURNAL = "settings.json", "journal.jsonl"
PROCESS = ".process"  # a file with this suffix beside a saved call says how to start a process like its own
DECLINED = ".declined"  # a file with this suffix beside a saved call says that no reproducer can be made of it
STARTUP = Path(__file__).with_name("startup")  # goes on the job's PYTHONPATH
OVERHEAD = 0.05
KERNEL_NAME = re.compile(r"\w+::\w+|[\w.]+:[\w.]+")  # a custom op or a function that may have a reference


@dataclass(frozen=True)
class Settings:
    every: bool = False  # check every call, whatever that costs
    overhead: float = OVERHEAD
    fail_fast: bool = False
    keep_calls: bool = False
    references: dict[str, str] = field(default_factory=dict)  # by custom op or function, its reference
    fast_float32: dict[str, list[str]] = field(default_factory=dict)  # by device type, a vendor's switches for it
    traced_steps: int = 0  # for --record and --against: keep each result of this many first steps


def cipher(data: bytes, key: str, path: Path) -> bytes:
    """Encrypt the contents of a file in the folder, or decrypt them. Each file must be written only once.

    This is a stream cipher whose key stream is SHAKE-256 of the key and the file's name.
    """
    stream = hashlib.shake_256(f"{key} {path.name}".encode()).digest(len(data))
    return (int.from_bytes(data, "big") ^ int.from_bytes(stream, "big")).to_bytes(len(data), "big")


def in_any_python(python: str, module: str, *arguments: str) -> list[str]:
    """The command that runs `main` of one of our modules, in a Python that has torch but perhaps not this package."""
    return [python, str(STARTUP / "_runner_startup.py"), module, *arguments]
