"""Whether a case applies here: its `when`, and the backends that its check is for."""

from collections.abc import Callable
from typing import Any

from runner.engine.pool import Target
from runner.machine.packages import installed_version
from runner.suite.conditions import Condition, show
from runner.suite.plan import Case

# What a target is known to be from its name alone, should it fail to open.
FAMILIES = {"rocm": ["rocm", "cuda"], "tpu": ["tpu", "xla"]}
CHEAPEST_FIRST = ("platform", "installed", "torch", "target", "available", "capability")


def why_not_applicable(case: Case, machine: Callable[[], dict[str, Any]], target: Callable[[], Target]) -> str | None:
    """Returns the reason to skip the case, if there is one. The target is opened only where a fact needs it."""
    check, when = case.entry.check, case.entry.when
    for fact in filter(when.__contains__, CHEAPEST_FIRST):
        conditions: list[Condition] = when[fact]
        found = _found(fact, conditions, case, machine, target)
        if found is not None and not any(condition.holds(value) for condition in conditions for value in found):
            here = "" if fact == "installed" else f"; here: {', '.join(map(str, found)) or 'none'}"
            return f"not applicable: needs {fact} {' or '.join(map(show, conditions))}{here}"
    if check.backends and case.target:
        families = _families(case, target())
        if families is not None and not set(families) & set(check.backends):
            return f"not applicable: {check.name} runs on {' or '.join(check.backends)}, and this is {families[0]}"
    return None


def _found(
    fact: str,
    conditions: list[Condition],
    case: Case,
    machine: Callable[[], dict[str, Any]],
    target: Callable[[], Target],
) -> list[Any] | None:
    """Returns the values that a fact has here. None where a broken target hides them: that must fail, not skip."""
    if fact == "platform":
        return list(machine()["platforms"])
    if fact == "installed":
        return [condition.text for condition in conditions if _is_installed(condition.text)]
    if fact == "torch":
        return [version] if (version := installed_version("torch")) else None
    opened = target()
    if fact == "target":
        return _families(case, opened)
    if fact == "available":
        return opened.facts.get("available")
    capability = opened.facts.get("capability")
    if capability:
        return [capability]
    return [] if opened.usable else None


def _families(case: Case, target: Target) -> list[str] | None:
    if "families" in target.facts:
        return list(target.facts["families"])
    written = (case.target or "auto").partition(":")[0]
    return None if written in ("auto", "accelerator") else [*FAMILIES.get(written, [written]), "accelerator"]


def _is_installed(text: str) -> bool:
    from packaging.requirements import Requirement

    wanted = Requirement(text)
    version = installed_version(wanted.name)
    return version is not None and (not wanted.specifier or wanted.specifier.contains(version, prereleases=True))
