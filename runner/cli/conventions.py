"""The exit codes that each caller of a health check understands. It imports nothing that could be broken."""

import os
from collections.abc import Sequence
from itertools import pairwise

# For OK, WARNING, CRITICAL and UNKNOWN.
CONVENTIONS = {"nagios": (0, 1, 2, 3), "npd": (0, 0, 1, 2), "slurm": (0, 0, 1, 0)}
DEFAULT = "nagios"


def asks_for_health(words: Sequence[str]) -> bool:
    """Returns whether the command is `health`, even misspelt or after a flag: exit code 2 would drain a node."""
    if not words or words[0][:1] in ("-", ""):
        return "health" in words
    return words[0] == "health" or (words[0][0] in "hH" and bool(_nearest(words[0], ["health"], cutoff=0.7)))


def meant(words: Sequence[str]) -> str:
    """Returns the convention of a command line that could not be read, even if the slip is in this very flag."""
    parts = [part for word in words for part in word.replace("=", " ").split()]
    for flag, value in reversed(list(pairwise(parts))):
        if _nearest(flag.lstrip("-"), ["convention", "conv"]) and (name := _nearest(value, list(CONVENTIONS))):
            return name
    if "slurm" in parts or "SLURM_SCRIPT_CONTEXT" in os.environ:  # Slurm sets that in a prolog
        return "slurm"
    return DEFAULT


def _nearest(word: str, choices: list[str], cutoff: float = 0.6) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word.lower()[:40], choices, n=1, cutoff=cutoff)), None)
