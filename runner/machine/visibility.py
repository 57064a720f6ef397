"""What the variables that hide devices say, checked against the devices that are there."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from runner.machine.device import Device

DEVICE_LISTS = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
}
# Settings that choose among a family's devices in some other way, with the values that choose them all.
SELECTORS = {
    "tpu": {"PJRT_DEVICE": "TPU"},
    "xpu": {"ZE_AFFINITY_MASK": "", "ONEAPI_DEVICE_SELECTOR": ""},
}
NO_DEVICE = re.compile(r"-\d+|none|null|void|nodevfiles|cpu|no|off|false", re.I)  # how people and Slurm say so
ENTRY = re.compile(r"\d{1,6}|GPU-[0-9a-fA-F-]+|MIG-[\w/-]+")


@dataclass(frozen=True)
class Visibility:
    allowed: int  # how many devices the settings mean torch to see
    setting: str = ""  # NAME=VALUE, where one hides devices or is faulty
    fault: str = ""  # what is wrong with it
    corrected: str = ""  # for a malformed list: one that names the same devices and no other


def visibility(family: str, devices: Sequence[Device], env: Mapping[str, str]) -> Visibility:
    for name, everything in SELECTORS.get(family, {}).items():
        if env.get(name, everything) != everything:
            return Visibility(0, f"{name}={env[name]}")
    lists = [_read(name, env[name], devices) for name in DEVICE_LISTS.get(family, ()) if name in env]
    # One list that hides everything on purpose outranks a fault in another.
    return min(
        lists,
        key=lambda one: (bool(one.allowed or one.fault), not one.fault, one.allowed),
        default=Visibility(len(devices)),
    )


def _read(name: str, value: str, devices: Sequence[Device]) -> Visibility:
    setting = f"{name}={value}" if re.fullmatch(r"[\w,/-]+", value) else f"{name}={value!r}"
    typed = re.findall(r"[^\s,;'\"\[\]()]+", value.replace("cuda:", ""))
    meant = list(dict.fromkeys(takewhile(lambda entry: not NO_DEVICE.fullmatch(entry), typed)))
    if unreadable := [entry for entry in meant if not ENTRY.fullmatch(entry)]:
        return Visibility(len(devices), setting, f"{unreadable[0]!r} is neither an index nor a UUID")
    present = [entry for entry in meant if _exists(entry, devices)]
    if missing := [entry for entry in meant if entry not in present]:
        there = "only GPU 0" if len(devices) == 1 else f"GPUs 0 to {len(devices) - 1}"
        return Visibility(
            len(present) or len(devices), setting, f"there is no GPU {missing[0]}; this machine has {there}"
        )
    if meant and _as_the_driver_reads(value) != meant:
        return Visibility(len(meant), setting, "it is not a plain list of distinct devices", ",".join(meant))
    return Visibility(len(meant), setting if len(meant) < len(devices) else "")


def _exists(entry: str, devices: Sequence[Device]) -> bool:
    """Returns whether an entry of a device list names a device, or True if the inventory cannot tell."""
    if entry.isdigit():
        return int(entry) < len(devices) or not devices
    if entry.startswith("MIG-"):
        return not devices or any(device.mig is not None or not device.uuid for device in devices)
    return not devices or any(
        not device.uuid or device.uuid.startswith(entry.lower().replace("gpu", "GPU")) for device in devices
    )


def _as_the_driver_reads(value: str) -> list[str]:
    """Parses a list as the driver does: it stops at an unreadable entry, and a repeat hides everything."""
    entries = [match[0] for match in takewhile(bool, (ENTRY.match(part.strip()) for part in value.split(","))) if match]
    return entries if len(set(entries)) == len(entries) else []
