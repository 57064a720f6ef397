"""Tells an error of the device from an error of the software around it."""

import re
import sys

from runner.core.reasons.trouble import Trouble

# CUDA and HIP share these error codes. torch passes the code on only from 2.8, so each has the runtime's text too.
CODES = {
    2: (Trouble.MEMORY, "out of memory"),
    46: (Trouble.BUSY, "busy or unavailable"),
    214: (Trouble.DEVICE_ERROR, "uncorrectable ECC error"),
    220: (Trouble.DEVICE_ERROR, "uncorrectable NVLink error"),
    226: (Trouble.DEVICE_ERROR, "over nvlink or a hardware error"),
    700: (Trouble.DEVICE_ERROR, "an illegal memory access"),
    702: (Trouble.DEVICE_ERROR, "the launch timed out"),
    710: (Trouble.MODEL, "device-side assert"),
    714: (Trouble.DEVICE_ERROR, "hardware stack error"),
    715: (Trouble.DEVICE_ERROR, "an illegal instruction"),
    716: (Trouble.DEVICE_ERROR, "misaligned address"),
    718: (Trouble.DEVICE_ERROR, "invalid program counter"),
    719: (Trouble.DEVICE_ERROR, "unspecified launch failure"),
    999: (Trouble.DEVICE_ERROR, "unknown error"),
}
RUNTIME = re.compile(r"(?:CUDA|HIP) error: (.*)")
LEVEL_ZERO = re.compile(r".*\(UR_RESULT_ERROR_DEVICE_LOST\)")  # Intel's runtime, which torch gives no code
LIBRARY = re.compile(r"(CUDA|HIP|cuDNN|cuBLAS|MIOpen|rocBLAS|Triton|NCCL|XPU|MPS)\b.{,20}\berror\b", re.IGNORECASE)
MAX_CAUSES = 8


def trouble_of(error: BaseException) -> Trouble:
    """Returns the kind of trouble that the error shows or, where a check has wrapped it, that its cause shows."""
    cause: BaseException | None = error
    for _ in range(MAX_CAUSES):
        if cause and (trouble := _classify(cause)):
            return trouble
        cause = cause and cause.__cause__
    return Trouble.ERROR


def is_the_runtimes(error: BaseException) -> bool:
    """Returns whether the device's runtime or one of its libraries raised the error, whatever its code."""
    accelerator_error = getattr(sys.modules.get("torch"), "AcceleratorError", ())
    return isinstance(error, accelerator_error) or bool(LIBRARY.match(str(error)) or LEVEL_ZERO.match(str(error)))


def _classify(error: BaseException) -> Trouble | None:
    torch = sys.modules.get("torch")  # importing torch may be what failed
    if isinstance(error, (MemoryError, getattr(getattr(torch, "cuda", None), "OutOfMemoryError", MemoryError))):
        return Trouble.MEMORY
    if isinstance(error, ImportError):
        return Trouble.SETUP
    if not isinstance(error, RuntimeError):
        return None
    if isinstance(error, getattr(torch, "AcceleratorError", ())) and (code := getattr(error, "error_code", None)):
        return CODES[code][0] if code in CODES else None
    if said := RUNTIME.match(str(error)):
        return next((trouble for trouble, words in CODES.values() if words in said[1]), None)
    return Trouble.DEVICE_ERROR if LEVEL_ZERO.match(str(error)) else None
