"""What the comparison of one process with its record has found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from runner.core.stored.trace import Result
from runner.engine.watch.parting.causes import Origin

# In a step, a cause on one rank comes before its effect on the others, and the forward pass before the rest.
PHASES = ("forward", "backward", "optimizer", "received")


@dataclass(frozen=True)
class Parting:
    origin: Origin
    step: int
    order: int
    evidence: str = ""
    distance: float = 0.0


@dataclass
class Verdict:
    parting: Parting | None = None
    first_bits: Result | None = None
    doubt: str = ""  # This says why too little was compared for a pass.
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    received: list[Parting] = field(default_factory=list)
    sent: dict[int, float] = field(default_factory=dict)
    lined_up: float = 0.0
    not_lined_up: Counter[str] = field(default_factory=Counter)
    series: list[dict[str, Any]] = field(default_factory=list)
    losses: tuple[float, float] | None = None  # These are the last that both have, the record's first.
