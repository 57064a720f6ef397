"""A program that prints what NVML says, as JSON. It runs in a process of its own, because a driver can hang."""

import ctypes
import faulthandler
import json
import signal
import sys
from collections.abc import Callable
from typing import Any

from runner.core.units import counted

# NVML's errors for what a card or a driver does not record: unsupported, no such call, no such version of it.
NOT_KEPT = (3, 13, 25)
RECOVERY_ACTION = 230  # a field that drivers have from 570
RECOVERIES = {1: "a reset", 2: "a reboot", 3: "its peer traffic stopped", 4: "a reset", 6: "a reset", 7: "a reboot"}


def survey(nvml: Any) -> dict[str, Any]:
    def optional(query: Callable[..., Any], *arguments: Any) -> Any:
        """Returns a query's answer, or None: many are refused on one card or another, or inside a container."""
        try:
            answer = query(*arguments)
        except (nvml.NVMLError, UnicodeError):  # under WSL, some drivers give a name that is no text
            return None
        return answer.decode() if isinstance(answer, bytes) else answer

    def instances(card: Any) -> int | None:
        mode = optional(nvml.nvmlDeviceGetMigMode, card)
        if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return None
        slots = range(optional(nvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0)
        return sum(optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot) is not None for slot in slots)

    def describe(card: Any) -> dict[str, Any]:
        memory = optional(nvml.nvmlDeviceGetMemoryInfo, card)
        capability = optional(nvml.nvmlDeviceGetCudaComputeCapability, card)
        return {
            "name": optional(nvml.nvmlDeviceGetName, card) or "NVIDIA GPU",
            "uuid": optional(nvml.nvmlDeviceGetUUID, card),
            "memory": memory.total if memory else None,
            "capability": "{}.{}".format(*capability) if capability else None,
            "architecture": "sm_{}{}".format(*capability) if capability else None,
            "mig": instances(card),
        }

    # pynvml's wording for a version mismatch is not the one that nvidia-smi prints and people search for.
    wording = {nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "Driver/library version mismatch"}
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        absent = error.value in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return {} if absent else {"error": wording.get(error.value, str(error))}
    found: dict[str, Any] = {"driver": optional(nvml.nvmlSystemGetDriverVersion), "cards": []}
    if cuda := optional(nvml.nvmlSystemGetCudaDriverVersion):
        found["cuda"] = f"{cuda // 1000}.{cuda % 1000 // 10}"
    for index in range(count):
        try:
            found["cards"].append(describe(nvml.nvmlDeviceGetHandleByIndex(index)))
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_NO_PERMISSION:  # which is how a scheduler keeps a card for another job
                found["cards"].append({"name": "NVIDIA GPU"})
                found["error"] = f"GPU {index}: {error}"
                found["lost"] = found.get("lost", False) or _is_lost(nvml, error)
    return found


def condition(nvml: Any) -> dict[str, Any]:
    """Returns what changes by the minute: each card's `fatal` errors, lesser `doubts`, and `processes`."""
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        return {"error": str(error)}
    cards = []
    for index in range(count):
        found: dict[str, Any] = {"index": index, "fatal": [], "doubts": []}
        try:
            _examine(nvml, nvml.nvmlDeviceGetHandleByIndex(index), found)
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_NO_PERMISSION:
                continue
            lost = "needs a reset" if error.value == nvml.NVML_ERROR_RESET_REQUIRED else "fell off the bus"
            kind, text = ("fatal", lost) if _is_lost(nvml, error) else ("doubts", f"cannot be read: {error}")
            found[kind].append(text)
        cards.append(found)
    return {"cards": cards}


def _is_lost(nvml: Any, error: Any) -> bool:
    """Returns whether a card's error, while NVML works, means that it is lost. Many drivers call that unknown."""
    return error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED, nvml.NVML_ERROR_UNKNOWN)


def _examine(nvml: Any, card: Any, found: dict[str, Any]) -> None:
    def ask(name: str, *arguments: Any) -> Any:
        try:
            return getattr(nvml, name)(card, *arguments) if hasattr(nvml, name) else None
        except nvml.NVMLError as error:
            if error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED):
                raise
            if error.value not in (*NOT_KEPT, nvml.NVML_ERROR_NO_PERMISSION):
                found["doubts"].append(f"does not answer {name}: {error}")
            return None

    uuid = ask("nvmlDeviceGetUUID")
    found["uuid"] = uuid.decode() if isinstance(uuid, bytes) else uuid
    found["processes"] = [process.pid for process in ask("nvmlDeviceGetComputeRunningProcesses") or ()]
    # The volatile count starts again at a reset, so an error that has been dealt with is not held against the card.
    uncorrected = ask("nvmlDeviceGetTotalEccErrors", nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    *_, remap_pending, remap_failed = ask("nvmlDeviceGetRemappedRows") or (0, 0)
    sram = getattr(nvml, "c_nvmlEccSramErrorStatus_v1_t", lambda: None)()
    if sram:
        ask("nvmlDeviceGetSramEccErrorStatus", ctypes.byref(sram))
    fields = ask("nvmlDeviceGetFieldValues", [RECOVERY_ACTION])
    action = fields[0].value.uiVal if fields and fields[0].nvmlReturn == nvml.NVML_SUCCESS else 0
    errors = {
        "failed to remap a memory row": remap_failed,
        "has too many SRAM errors": sram and sram.bThresholdExceeded,
        f"has {counted(uncorrected, 'uncorrected ECC error')}": uncorrected,
        "needs a reset to remap a memory row": remap_pending,
        "needs a reset to retire a memory page": ask("nvmlDeviceGetRetiredPagesPendingStatus"),
        f"needs {RECOVERIES.get(action)}": action in RECOVERIES,
    }
    found["fatal"] += [text for text, present in errors.items() if present]
    if action and action not in RECOVERIES:
        found["doubts"].append(f"asks for recovery action {action}")


def main() -> None:
    # Neither needs Python to be running, so both end a process that is stuck in the library.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.dump_traceback_later(float(sys.argv[1]), exit=True)
    import pynvml

    print(json.dumps({"survey": survey, "condition": condition}[sys.argv[2]](pynvml)), flush=True)
