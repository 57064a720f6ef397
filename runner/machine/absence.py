"""Why torch cannot use a device: because it is gone, or because of the software and settings around it.

Only the inventory is asked, which needs no torch. So a broken Python environment cannot pass for missing hardware.
"""

from collections.abc import Mapping
from typing import Any

from runner.accelerators.hardware import tables
from runner.accelerators.targets import WHOLE_MACHINE
from runner.machine.device import Device, devices_of
from runner.machine.visibility import DEVICE_LISTS, visibility

IN_THE_INVENTORY = ("cuda", "rocm", "tpu", "xpu", "mps")


def is_gone(machine: dict[str, Any], target: str, opened: Mapping[str, Any], env: Mapping[str, str]) -> bool:
    """Returns whether a device that the target lacks is really gone. `opened` is what torch reported."""
    family, _, index = target.partition(":")
    found = next(iter(opened.get("families", ())), "cpu")
    seen = 0 if found == "cpu" else opened.get("indexable", 0)
    if machine.get("nvidia", {}).get("lost") and family in (*WHOLE_MACHINE, "cuda"):
        return True
    if family in WHOLE_MACHINE:
        family = found if seen else next((device.family for device in _discrete(machine)), "")
    elif family == "cuda" and not devices_of(machine, "cuda") and devices_of(machine, "rocm"):
        family = "rocm"
    present = devices_of(machine, family)
    if is_hidden(machine, family, env, wanted=int(index) if index.isdigit() else seen):
        return False
    if seen:  # the software works, as it drives the others
        return True
    if not present:
        return not family or family in IN_THE_INVENTORY or "files" in tables()["out_of_tree"].get(family, {})
    unloaded = machine.get("nvidia", {}).get("error") == "Driver Not Loaded"
    return family == "cuda" and unloaded and machine.get("torch_build", "").startswith("cuda")


def is_hidden(machine: dict[str, Any], family: str, env: Mapping[str, str], wanted: int) -> bool:
    """Returns whether a setting, or the container, may be why this process has no device with that index."""
    present = devices_of(machine, family)
    given = [device for device in present if not device.withheld]
    if len(given) <= wanted < len(present) or any(device.mig is not None for device in given):
        return True
    if not given and env.keys().isdisjoint(DEVICE_LISTS.get(family or "cuda", ())):
        return False
    view = visibility(family or "cuda", given, env)
    return bool(view.fault) or (view.allowed <= wanted and (bool(view.setting) or not given))


def passed_over(machine: dict[str, Any], opened: Mapping[str, Any]) -> bool:
    """Returns whether torch computes on the CPU of a machine that has an accelerator."""
    return opened.get("device") == "cpu" and bool(_discrete(machine))


def _discrete(machine: dict[str, Any]) -> list[Device]:
    return [device for device in devices_of(machine) if not device.integrated]
