"""NVIDIA GPUs: from NVML where it answers, else from the PCI bus."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from runner.core.process.command import python_command
from runner.machine import files
from runner.machine.device import Device

VENDOR = "0x10de"
DRIVER_FILES = ("dev/nvidiactl", "proc/driver/nvidia", "dev/dxg", "dev/nvgpu")  # the last two: WSL and Jetson
SEARCH_PATHS = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH")  # each can bring an NVML that needs no local driver
PATIENCE = 20.0  # seconds; without persistence mode, waking eight GPUs takes many


def nvidia() -> tuple[dict[str, Any], list[Device]]:
    """Returns the driver's facts (`driver`, `cuda`, `error`, `lost`), and the cards."""
    on_bus = _on_the_bus()
    answer = _ask_nvml("survey")
    if answer.pop("lost", False) or off_the_bus():
        answer["lost"] = True
    cards = [
        Device("cuda", driver=answer.get("driver"), integrated="nvgpu" in card["name"], **card)
        for card in answer.pop("cards", ())
    ]
    if cards:
        return answer, cards
    # The host's bus is visible from a container or a job that was given none of its cards.
    given = "error" in answer or ("driver" not in answer and bool(files.glob("dev/nvidia[0-9]*")))
    for device in on_bus:
        withheld = device.driver == "vfio-pci" or (device.driver == "nvidia" and not given)
        cards.append(Device("cuda", f"NVIDIA GPU {device.id} at {device.address}", withheld=withheld))
    if on_bus and all(device.driver in ("", "nouveau") for device in on_bus):
        answer.setdefault("error", "Driver Not Loaded")
    if not cards and ("error" in answer or given):
        cards.append(Device("cuda", "NVIDIA GPU"))
    return answer, cards


def condition() -> dict[str, Any]:
    """Returns the `cards` with their errors and processes as they are now, or NVML's `error`."""
    return _ask_nvml("condition")


def users() -> dict[str, str]:
    """Who computes on each card that is in use, by its UUID. A container sees the host's process numbers, or none."""
    found = {}
    for card in condition().get("cards", ()):
        if pids := card.get("processes"):
            more = f" and {len(pids) - 1} more" if len(pids) > 1 else ""
            found[card["uuid"]] = f"in use by process {pids[0]}{more}"
    return found


def off_the_bus() -> list[str]:
    """Returns the addresses of the driver's cards that the kernel once found, and that no longer answer."""
    return [device.address for device in _on_the_bus() if device.driver == "nvidia" and files.pci_silent(device)]


def _on_the_bus() -> list[files.PciDevice]:
    return [device for device in files.pci_devices(VENDOR) if device.display]


def _might_answer() -> bool:
    """Returns False on a Linux machine with no trace of a driver, which saves starting a process to ask NVML."""
    if sys.platform != "linux":
        return sys.platform != "darwin"
    return any(map(files.exists, DRIVER_FILES)) or any(map(os.environ.get, SEARCH_PATHS)) or bool(_on_the_bus())


def _ask_nvml(question: str) -> dict[str, Any]:
    if not (_might_answer() and find_spec("pynvml")):
        return {}
    command = python_command("from runner.machine.nvml import main; main()", PATIENCE + 5, question, flags=["-S"])
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        output = child.communicate(timeout=PATIENCE)[0]
    except OSError:  # no process can be started, which the first worker reports
        return {}
    except subprocess.TimeoutExpired:
        child.kill()
        with suppress(subprocess.TimeoutExpired):  # a process stuck in the kernel cannot die, so it is not waited for
            child.communicate(timeout=1)
        return {"error": f"no answer in {PATIENCE:g} s"}
    with suppress(ValueError, IndexError):
        return dict(json.loads(output.splitlines()[-1]))
    # A Python error, such as a broken pynvml, says nothing about the hardware. A crash in the library does.
    crashed = child.returncode not in (0, 1, -2, -15)
    return {"error": f"it crashed with status {child.returncode}"} if crashed else {}
