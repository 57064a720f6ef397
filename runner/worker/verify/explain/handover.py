"""Saving a wrong call, so that a process like this one can make a reproducer of it."""

import json
import os
import sys
from pathlib import Path

from runner.core.watching import KEY, cipher
from runner.worker.verify.explain.blame import saved_call_of
from runner.worker.verify.explain.saved_call import save_calls, saved_piece_of
from runner.worker.verify.op import CallCheck


def save_call(check: CallCheck, folder: Path, number: int) -> Path:
    path = folder / f"{os.getpid()}-{number}.pt"
    save_calls([saved_call_of(check), saved_piece_of(check)], path)
    # Any variable may matter to the fault, and any may hold a secret. Only the command that watches can read them.
    if key := os.environ.get(KEY):
        surroundings = json.dumps({"python": sys.executable, "folder": str(Path.cwd()), "env": dict(os.environ)})
        encrypted = path.with_suffix(".process")
        encrypted.write_bytes(cipher(surroundings.encode(), key, encrypted))
    return path
