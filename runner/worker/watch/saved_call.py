"""Saving a wrong call, so that a process like this one can make a reproducer of it."""

import json
import os
import sys
from pathlib import Path

from runner.worker.verify import example
from runner.worker.verify.blame import example as whole_example
from runner.worker.verify.op_check import Check


def save_call(check: Check, folder: Path, number: int) -> Path:
    path = folder / f"{os.getpid()}-{number}.pt"
    example.save([whole_example(check), example.piece_of(check)], path)
    surroundings = {"python": sys.executable, "folder": str(Path.cwd()), "env": dict(os.environ)}
    path.with_suffix(".json").write_text(json.dumps(surroundings))
    return path
