"""What can be compared between runs and between hosts: facts that should stay put, rates and errors."""

import re
from collections import defaultdict
from typing import Any

from runner.core.results import CaseResult, Host
from runner.report.text import RATES, flattened, quantity

# Facts that name one machine, device or launch, or that change by the minute. Matched against a name's last part.
INCIDENTAL = re.compile(
    r"(^|[._])(uuid|serial|(run|suite)_id|world_size|rank|free|shm_size|visible_(devices|chips)|affinity_mask"
    r"|process_addresses)$",
    re.I,
)
INDEX = re.compile(r"\.\d+(?=\.)")


def steady_facts(host: Host) -> dict[str, str]:
    """Returns the host's flat facts. A list of like things is told once: `gpus.name`, and `gpus.count`."""
    found: dict[str, set[str]] = defaultdict(set)
    counts: dict[str, int] = {}
    for key, value in flattened(host.facts).items():
        if index := INDEX.search(key):
            counts[f"{key[: index.start()]}.count"] = int(index[0][1:]) + 1
        if key.startswith("packages.") or not INCIDENTAL.search(key):
            found[INDEX.sub("", key)].add(quantity(key.rpartition(".")[2], value))
    if not found:  # as of a rank that died early: nothing is known, so nothing differs
        return {}
    facts = {"device": ", ".join(sorted(set(host.devices.values()) - {""}))} if any(host.devices.values()) else {}
    facts |= {key: ", ".join(sorted(values)) for key, values in found.items()}
    return facts | {key: str(count) for key, count in counts.items()}


def number(value: Any) -> float | None:
    """Returns a reported value as a float, or None if it is no ordinary number: a plugin can report anything."""
    return float(value) if type(value) in (int, float) and abs(value) < 1e300 else None


def rates(case: CaseResult) -> dict[str, float]:
    if RATES.keys().isdisjoint(case.values):
        return {}
    found = {key: number(case.values[key]) for key in RATES if key in case.values}
    return {key: rate for key, rate in found.items() if rate is not None and rate >= 0}
