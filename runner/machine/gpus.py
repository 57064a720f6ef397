"""The GPUs of AMD, Intel and Apple, and the accelerators whose support is not part of torch."""

import re
import subprocess
import sys
from pathlib import Path

from runner.accelerators.hardware import tables
from runner.machine import files
from runner.machine.device import Device

KFD_NODES = "sys/class/kfd/kfd/topology/nodes"
INTEL = "0x8086"
INTEL_INTEGRATED = "0000:00:02."  # always at this address; most of them are too old for torch
AMD_INTEGRATED = re.compile(r"gfx(?:90[29c]|1013|103[3567]|1103|115\d)")


def amd() -> list[Device]:
    nodes = {node: _properties(node) for node in files.glob(f"{KFD_NODES}/*")}
    return [_amd_gpu(node, found) for node, found in nodes.items() if found.get("simd_count")]


def _amd_gpu(node: Path, found: dict[str, int]) -> Device:
    version = found.get("gfx_target_version", 0)  # 90010 is gfx90a
    gfx = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None
    banks = [_properties(bank).get("size_in_bytes", 0) for bank in files.glob(f"{KFD_NODES}/{node.name}/mem_banks/*")]
    return Device(
        "rocm",
        f"AMD GPU {gfx or hex(found.get('device_id', 0))}",
        memory=max(banks, default=0) or None,
        architecture=gfx,
        driver=files.read("sys/module/amdgpu/version") or None,
        uuid=f"GPU-{found['unique_id']:016x}" if found.get("unique_id") else None,
        integrated=bool(AMD_INTEGRATED.fullmatch(gfx or "") or found.get("cpu_cores_count")),
        withheld=not (files.exists("dev/kfd") and files.exists(f"dev/dri/renderD{found.get('drm_render_minor')}")),
    )


def _properties(folder: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in files.read(folder / "properties").splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdigit()}


def intel() -> list[Device]:
    return [
        Device("xpu", f"Intel GPU {device.id} at {device.address}", withheld=not files.exists("dev/dri"))
        for device in files.pci_devices(INTEL)
        if device.display and device.driver in ("i915", "xe") and not device.address.startswith(INTEL_INTEGRATED)
    ]


def out_of_tree() -> list[Device]:
    """Finds other vendors' devices by their files under /dev, which a container has only if it was given them."""
    rows = [(family, row) for family, row in tables()["out_of_tree"].items() if "files" in row]
    return [Device(family, row["name"]) for family, row in rows for _ in files.glob(f"dev/{row['files']}")]


def apple() -> list[Device]:
    """Finds an Apple GPU by its chip's name, because a Python that runs under Rosetta calls the machine x86_64."""
    if sys.platform != "darwin":
        return []
    command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string", "hw.memsize"]
    try:
        chip, memory = subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.splitlines()
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return []
    return [Device("mps", chip, int(memory), integrated=True)] if "Apple" in chip else []
