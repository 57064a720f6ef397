"""Ranks in the names of cases, and in sentences."""

from collections.abc import Iterable

LISTED = 8


def with_rank(name: str, rank: int) -> str:
    return f"{name[:-1]},rank{rank}]" if name.endswith("]") else f"{name}[rank{rank}]"


def without_rank(name: str) -> str:
    """Removes the rank that `with_rank` has added to a name."""
    start, mark, rank = name.rpartition("rank")
    if not (mark and rank.endswith("]") and rank[:-1].isdigit() and start[1:].endswith(("[", ","))):
        return name
    return f"{start[:-1]}]" if start.endswith(",") else start[:-1]


def named(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    more = f" and {len(ordered) - LISTED} more" if len(ordered) > LISTED else ""
    return f"{'ranks' if len(ordered) > 1 else 'rank'} {', '.join(map(str, ordered[:LISTED]))}{more}"
