"""The files of `--record`: two for each case of a model, and those of a job, under the rule of `outputs.py`."""

import hashlib
import re
from pathlib import Path
from typing import Any

from runner.core.stored.reading import Limits
from runner.report.kinds import Kind
from runner.report.outputs import Output

TENSORS_KEY = "runner record"  # in the metadata of the safetensors file
NAME_LENGTH = 80
DESCRIPTION_LIMITS = Limits(size=64 * 2**20, depth=16)
TENSORS_LIMITS = Limits(size=2**30)


class _Safetensors(Kind):
    def recognises(self, head: bytes) -> bool:
        return super().recognises(head[8:])  # after the length of its header


DESCRIPTION = Kind("a record of runner", r'\{ "format": \d+, "record": \{')
JOB = Kind("a record of a job", r'\{ "format": \d+, "kind": "job"')
TENSORS = _Safetensors("a record of runner", rf'\{{ "__metadata__": \{{ "{TENSORS_KEY}":')


def path_of(folder: str, case: str) -> str:
    """A name that any file system takes. The hash tells apart cases that differ only in signs or in capitals."""
    words = re.sub(r"[^a-z0-9]+", "-", case.lower())[:NAME_LENGTH].strip("-") or "case"
    return str(Path(folder, f"{words}.{hashlib.sha256(ascii(case).encode()).hexdigest()[:8]}.json").absolute())


def files_of(path: str) -> tuple[Output, Output]:
    return Output(path, DESCRIPTION), Output(str(Path(path).with_suffix(".safetensors")), TENSORS)


def read_description(path: str) -> Any:
    """Parses a record's JSON file, once both files are within their limits. Raises OSError, OverLimit or ValueError."""
    description = DESCRIPTION_LIMITS.parse(DESCRIPTION_LIMITS.read(path))
    TENSORS_LIMITS.check(files_of(path)[1].path)
    return description
