"""Saving a wrong call, so that a process like this one can make a reproducer of it."""

import json
import os
import sys
from pathlib import Path

from runner.core.watching import KEY, cipher
from runner.worker.verify import example
from runner.worker.verify.blame import example as whole_example
from runner.worker.verify.op_check import Check


def save_call(check: Check, folder: Path, number: int) -> Path:
    path = folder / f"{os.getpid()}-{number}.pt"
    example.save([whole_example(check), example.piece_of(check)], path)
    # Any variable may matter to the fault, and any may hold a secret. Only the command that watches can read them.
    if key := os.environ.get(KEY):
        surroundings = json.dumps({"python": sys.executable, "folder": str(Path.cwd()), "env": dict(os.environ)})
        encrypted = path.with_suffix(".process")
        encrypted.write_bytes(cipher(surroundings.encode(), key, encrypted))
    return path
