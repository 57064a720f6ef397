"""What an NVIDIA card says of itself while it works: clock, temperature, power, throttling and ECC counts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pynvml

# The bits of NVML's reasons that hold a busy card back.
POWER_CAP = "power cap"
THROTTLES = {
    0x02: "clock setting",
    0x04: POWER_CAP,
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
# CUDA 14 drops the second name of each query, and older drivers and older releases of pynvml lack the first.
TEMPERATURE = ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature")
REASONS = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")
# These say that there is no NVIDIA driver, or that the card has no ECC. Any other error hides counts that do exist.
NOTHING_TO_READ = (
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
)


@dataclass(frozen=True)
class Reading:
    """None for what the card does not say. The ECC counts run since the driver was loaded."""

    clock: int | None = None  # MHz
    temperature: int | None = None  # degrees Celsius
    power: float | None = None  # watts
    throttles: tuple[str, ...] | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    ecc_error: str = ""  # NVML's error, where that is why a count is missing


@contextmanager
def sensors(uuid: str | None) -> Iterator[Callable[[], Reading]]:
    """Yields a function that reads the card with this UUID. Its readings are empty where NVML does not know the card.

    An index would not do: NVML numbers cards differently from CUDA, and ignores CUDA_VISIBLE_DEVICES.
    """
    with ExitStack() as stack:
        read: Callable[[], Reading] = Reading
        if uuid:
            try:
                pynvml.nvmlInit()
                stack.callback(_asked, pynvml.nvmlShutdown)
                read = partial(_read, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.removeprefix('GPU-')}"))
            except pynvml.NVMLError as error:
                read = partial(Reading, ecc_error=_trouble(error))
        yield read


def _read(card: Any) -> Reading:
    milliwatts = _asked(pynvml.nvmlDeviceGetPowerUsage, card)
    reasons = _first_answer(REASONS, card)
    corrected, why_not_corrected = _ecc_count(card, pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED)
    uncorrected, why_not_uncorrected = _ecc_count(card, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    return Reading(
        clock=_asked(pynvml.nvmlDeviceGetClockInfo, card, pynvml.NVML_CLOCK_SM),
        temperature=_first_answer(TEMPERATURE, card, pynvml.NVML_TEMPERATURE_GPU),
        power=None if milliwatts is None else milliwatts / 1000,
        throttles=None if reasons is None else tuple(name for bit, name in THROTTLES.items() if reasons & bit),
        ecc_corrected=corrected,
        ecc_uncorrected=uncorrected,
        ecc_error=why_not_uncorrected or why_not_corrected,
    )


def _ecc_count(card: Any, kind: int) -> tuple[int | None, str]:
    try:
        return pynvml.nvmlDeviceGetTotalEccErrors(card, kind, pynvml.NVML_VOLATILE_ECC), ""
    except pynvml.NVMLError as error:
        return None, _trouble(error)


def _trouble(error: pynvml.NVMLError) -> str:
    return "" if error.value in NOTHING_TO_READ else str(error)


def _first_answer(names: tuple[str, ...], *arguments: Any) -> Any:
    answers = (_asked(getattr(pynvml, name), *arguments) for name in names if hasattr(pynvml, name))
    return next((answer for answer in answers if answer is not None), None)


def _asked(query: Callable[..., Any], *arguments: Any) -> Any:
    with suppress(pynvml.NVMLError):  # a virtual card hides most sensors
        return query(*arguments)
