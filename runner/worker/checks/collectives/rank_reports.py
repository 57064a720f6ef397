"""What each rank saw in a round of collectives, and which ranks that points to. Pure functions, with no torch."""

import re
from dataclasses import dataclass, field

from runner.core.results.rank_names import named

# An error that says no more than that somebody else stopped.
WAITING = re.compile(r"timed? ?out|by peer|remote process|connection (closed|reset|refused)|broken pipe", re.I)
LISTED = 8


@dataclass
class RankReport:
    rank: int
    wrong: dict[str, str] = field(default_factory=dict)  # step -> the first wrong result of that step
    senders: list[int] = field(default_factory=list)  # whose parts of an all-gather were wrong, if only a few
    own_fault: str = ""  # a wrong result in which no other rank had a part
    error: str = ""
    bus_bandwidth: float | None = None


@dataclass(frozen=True)
class Verdict:
    culprits: dict[int, str]  # rank -> what it did; empty if all is well
    errored: bool = False  # an exception, a crash or a hang rather than a wrong value

    def __str__(self) -> str:
        alike: dict[str, list[int]] = {}
        for rank, text in self.culprits.items():
            alike.setdefault(text, []).append(rank)
        return "\n".join(f"{named(ranks)}: {text}" for text, ranks in list(alike.items())[:LISTED])


def blame(heard: list[RankReport], absent: list[int]) -> Verdict:
    """The fewest ranks that explain what went wrong. The surest evidence is weighed first."""
    silent = dict.fromkeys(absent, "stopped answering the other ranks; it crashed or hangs")
    if broken := {t.rank: t.error for t in heard if t.error and not WAITING.search(t.error)} | silent:
        return Verdict(broken, errored=True)
    if faulty := {t.rank: t.own_fault for t in heard if t.own_fault} or _wrong_senders(heard) or _witnesses(heard):
        return Verdict(faulty)
    return Verdict({t.rank: t.error for t in heard if t.error}, errored=any(t.error for t in heard))


def _wrong_senders(heard: list[RankReport]) -> dict[int, str]:
    """The ranks whose part arrived wrong everywhere. One rank's word against another's is not enough."""
    found = {}
    for sender in {sender for t in heard for sender in t.senders}:
        accusers = {t.rank for t in heard if sender in t.senders}
        if len(accusers) > 1 and accusers >= {t.rank for t in heard} - {sender}:
            found[sender] = "its part of an all-gather reached every other rank changed"
    return found if len(found) < len(heard) else {}


def _witnesses(heard: list[RankReport]) -> dict[int, str]:
    """A sum spreads one rank's fault to all, so the ranks that got wrong values in every bad step come first."""
    steps = {step for t in heard for step in t.wrong}
    witnesses = [t for t in heard if t.wrong]
    suspects = [t for t in witnesses if t.wrong.keys() == steps] or witnesses
    doubt = "; every rank got wrong values, so the faulty one cannot be told" if len(suspects) == len(heard) else ""
    return {t.rank: next(iter(t.wrong.values())) + doubt for t in suspects}
