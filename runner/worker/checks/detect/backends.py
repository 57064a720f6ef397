"""Finds the state of every backend, and the hardware behind the target.

torch and the backends are imported inside the functions, since `detect` must also report when torch does not import.
"""

import os
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from runner.accelerators.hardware import Hardware, identify, tables
from runner.accelerators.targets import families
from runner.core.contract import Failure, Values
from runner.machine.device import devices_of
from runner.machine.reconcile import DeviceGap, Gap
from runner.machine.tpu import tpu_chips

if TYPE_CHECKING:
    from runner.worker.backends import Backend

IMPORT_TIMEOUT = 60  # in seconds
PACKAGE_OF_FAMILY = {"cpu": "torch", "xla": "torch_xla"}
DEVICE_FACTS = ("device", "name", "count", "memory", "capability", "driver")
IMPORT_SCRIPT = "import os, sys; sys.path[:] = sys.argv[2:]; __import__(sys.argv[1]); os._exit(0)"


def device_counts() -> dict[str, int]:
    """Returns how many devices torch offers in each family, with the best family first. It opens none of them."""
    from runner.worker.backends import BACKENDS

    found = {}
    for family, kind in BACKENDS.items():
        try:
            if kind.offered():
                found[family] = kind.count()
        except Exception:  # The family is then reported as broken, and `_why_broken` gives the reason.
            found[family] = 0
    if "rocm" in found:  # torch offers the same devices as `cuda` too.
        del found["cuda"]
    if "xla" in found and not _can_import("torch_xla"):
        return {family: count for family, count in found.items() if "xla" not in BACKENDS[family].families}
    return found


def _why_broken(family: str) -> str:
    """Returns the error that a backend raises when it is asked whether it is present, if it raises one."""
    from runner.worker.backends import BACKENDS

    try:
        BACKENDS[family].offered()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def untested_backends(backend: "Backend", counts: dict[str, int], target: str) -> Iterator[str]:
    """Yields a warning for each other backend that a target for the whole machine leaves untested."""
    from runner.worker.backends import BACKENDS
    from runner.worker.backends.accelerator import registered_types

    for family in counts.keys() - {"cpu", "xla", backend.family}:
        error = _why_broken(family)
        is_alias = BACKENDS[family].device_type == backend.device.type  # It is another name for the target's devices.
        if error or not is_alias:
            why = error or "name it as a target to verify it"
            yield f"torch also has the backend {family}, which target {target} leaves untested; {why}"
    if backend.family != "cpu":
        return
    # The inventory cannot see the hardware of these device types, so a broken driver looks like a missing device.
    for kind in registered_types():
        if kind not in counts and kind != "tpu" and "files" not in tables()["out_of_tree"].get(kind, {}):
            yield f"torch has a package for {kind}, but finds no {kind} device; check its driver, or target cpu"


def device_counts_after_failure(target: str) -> dict[str, int]:
    """Returns the device counts, with 0 for the family of a target that failed to open."""
    if "runner.worker.backends" not in sys.modules:  # The target killed an earlier worker, so no driver is touched.
        return {"cpu": 1} if _can_import("torch") else {}
    from runner.worker.backends import BACKENDS

    family, _, index = target.partition(":")
    counts = device_counts()
    failed = next((name for name in counts if family in ("auto", *BACKENDS[name].families)), None)
    number = int(index) if index.isdigit() else 0
    if failed and number < counts[failed]:  # A device that does not exist says nothing about its family.
        counts[failed] = 0
    return counts


def backend_states(counts: dict[str, int], gaps: list[DeviceGap]) -> dict[str, str]:
    """Returns each family's state. It is `broken` if its hardware or package is here, and torch cannot use it."""
    broken = {gap.family for gap in gaps if gap.gap is Gap.BROKEN}
    broken |= {family for family, count in counts.items() if not count}
    broken |= {family for family, module in PACKAGE_OF_FAMILY.items() if family not in counts and find_spec(module)}

    def state(family: str) -> str:
        if family in broken:
            return "broken"
        return "available" if family in counts else "absent"

    return {family: state(family) for family in ["cpu", *families(), *counts]}


def explain_gap(gap: DeviceGap, counts: dict[str, int]) -> str:
    """Describes a gap, and adds torch's own reason if torch offers no device of that family."""
    from runner.worker.backends import BACKENDS

    kind = BACKENDS[gap.family]
    if error := _why_broken(gap.family):
        return f"{gap.text}\n{error}"
    return gap.text if gap.family in counts or kind.offered() else f"{gap.text}\n{kind.why_absent()}"


def _can_import(module: str) -> bool:
    """Tries the import in another process, since it may crash, and importing torch-xla changes how torch behaves."""
    if module in sys.modules:
        return True
    if not find_spec(module):
        return False
    # Without this variable, torch-xla may wait for a cloud's metadata server on a machine that has no TPU.
    defaults = {} if tpu_chips() else {"TPU_SKIP_MDS_QUERY": "1"}
    with suppress(subprocess.TimeoutExpired):
        command = [sys.executable, "-c", IMPORT_SCRIPT, module, *sys.path]
        return subprocess.run(command, env=defaults | dict(os.environ), timeout=IMPORT_TIMEOUT).returncode == 0
    return False


def describe_hardware(backend: "Backend", machine: dict[str, Any], broken: Collection[str]) -> tuple[Hardware, Values]:
    """Returns the target's hardware without its `broken` devices, and the values that describe it."""
    import torch

    # torch does not know the driver's version, but the machine's inventory does.
    driver = next((device.driver for device in devices_of(machine, backend.family) if device.driver), None)
    own = backend.facts()
    working = [name for name in map(backend.name_of, range(backend.indexable())) if name not in broken]

    def values(facts: Values) -> Values:
        found = {key: facts.get(key) for key in DEVICE_FACTS}
        return found | {"driver": facts.get("driver") or driver, "count": len(working)}

    devices = [values(backend.facts(torch.device(name))) for name in working]
    hardware = Hardware("cpu")
    if "accelerator" in backend.families:
        same_model = sum(device["name"] == own["name"] for device in devices)
        count = own["slice"] - len(broken) if "slice" in own else same_model
        hardware = identify(own["name"], own.get("memory"), count)
    return hardware, {"accelerator": str(hardware), **values(own), "devices": devices}


def bf16_support(backend: "Backend") -> str:
    """Returns `native`, `emulated`, `absent` or `unknown`. torch's `is_bf16_supported` counts emulation as support."""
    if native := backend.native("bf16"):
        return "native"
    import torch

    try:
        ones = torch.ones(2, 2, dtype=torch.bfloat16, device=backend.device)
        found = (ones @ ones).float().cpu().tolist()
    except (RuntimeError, TypeError):
        return "absent"
    if found != [[2, 2], [2, 2]]:
        raise Failure(f"a 2x2 matrix product in bf16 on {backend.device} is wrong: got {found}, expected all twos")
    return "unknown" if native is None else "emulated"
