"""The accelerators that the machine has, against those that torch can use."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from runner.machine.device import Device, devices_of
from runner.machine.visibility import visibility


class Gap(Enum):
    BROKEN = "broken"
    FAULTY = "faulty"  # usable, in spite of a fault
    HIDDEN = "hidden"  # on purpose
    INTEGRATED = "integrated"


@dataclass(frozen=True)
class DeviceGap:
    family: str
    gap: Gap
    text: str


def reconcile(machine: dict[str, Any], seen: Mapping[str, int], env: Mapping[str, str]) -> list[DeviceGap]:
    """Returns the gaps between the inventory and `seen`, which is how many devices torch offers by family."""
    return [
        DeviceGap(family, gap, text)
        for family in dict.fromkeys(device.family for device in devices_of(machine))
        for gap, text in _gaps(
            family, devices_of(machine, family), seen.get(family, 0), env, machine.get("nvidia", {}).get("error")
        )
    ]


def weigh(findings: list[DeviceGap], whole_machine: bool, family: str) -> tuple[list[DeviceGap], list[DeviceGap]]:
    """Failures and warnings, for a target that turned out to be of `family`."""
    failures, warnings = [], []
    for finding in findings:
        own, idle = finding.family == family, family in ("cpu", "xla")
        if not whole_machine:
            if own and finding.gap in (Gap.BROKEN, Gap.FAULTY):
                warnings.append(finding)
        elif finding.gap is Gap.BROKEN and (own or idle):  # beside another vendor's GPU it warns: a build serves one
            failures.append(finding)
        elif finding.gap is not Gap.INTEGRATED or idle:
            warnings.append(finding)
    return failures, warnings


def _gaps(
    family: str, devices: list[Device], seen: int, env: Mapping[str, str], nvml_error: str | None
) -> Iterator[tuple[Gap, str]]:
    given = [device for device in devices if not device.withheld]
    if not given:
        if not seen:
            gap = Gap.INTEGRATED if all(device.integrated for device in devices) else Gap.HIDDEN
            yield gap, f"the host has {named(devices)}, but this container or job was given none; ask for one"
        return
    view = visibility(family, given, env)
    # Only a driver knows which cards are this process's: the bus shows the host's. And CUDA shows one MIG instance.
    from_driver = any(device.architecture for device in given)
    uncountable = not from_driver or any(device.mig is not None for device in given)
    discrete = sum(not device.integrated for device in given)
    due = min(view.allowed, discrete, 1 if uncountable else discrete)
    fault = f"; {view.setting}: {view.fault}" if view.fault else ""
    if seen < due:
        share = f"can use only {seen} of" if seen else "cannot use"
        yield Gap.BROKEN, f"torch {share} this machine's {family} devices ({named(given)}){fault}"
    elif view.fault:
        yield Gap.FAULTY, fault.removeprefix("; ")
    elif view.setting and not (uncountable and seen):
        hidden = f"{len(given) - view.allowed} of {len(given)} {family} devices ({named(given)})"
        yield Gap.HIDDEN, f"{view.setting} hides {hidden}; unset it to verify them, or name a target"
    elif not seen:
        yield Gap.INTEGRATED, f"torch cannot use the integrated {named(given)}; use a {family} build, or target cpu"
    if family == "cuda" and nvml_error and seen >= due:
        yield Gap.FAULTY, f"NVML does not work ({nvml_error}), so the driver needs attention"


def named(devices: Sequence[Device]) -> str:
    counts = Counter(device.name for device in devices)
    return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in counts.items())
