"""Keeps a device under full load for a length of time, and records its speed and its sensors.

The load runs in rounds. A round queues products without waiting, reads the sensors while the device is busy, and ends
with a timed burst of products that have no comparisons between them. That burst gives `bare_tflops`, under the same
heat and power cap as the other products, and tells how many products the next round should queue.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from runner.core.contract import Context, Values
from runner.machine.telemetry import POWER_CAP, Reading
from runner.worker.checks.shared.products import BURST, VerifiedProducts
from runner.worker.checks.soak.ecc import EccCounter
from runner.worker.checks.soak.patterns import BadMemory

ROUND_SECONDS = 0.5
MAX_SAMPLES = 200  # Rounds are merged into at most this many samples for the report, however long the soak is.
HARMLESS_THROTTLES = {POWER_CAP, "clock setting"}  # A healthy card at full load reaches its power cap.


@dataclass(frozen=True)
class Sample:
    """One or more consecutive rounds, and the last reading of the sensors in them."""

    end: float  # in seconds from the start of the load
    seconds: float
    products: int
    reading: Reading


class SustainedLoad:
    def __init__(self, ctx: Context, products: VerifiedProducts, read: Callable[[], Reading], duration: float) -> None:
        self._ctx, self._products, self._read, self._duration = ctx, products, read, duration
        self._reading = read()  # the latest
        self._ecc = EccCounter(self._reading)
        self._seconds, self._count = 0.0, 0  # of all the rounds
        self._burst_seconds, self._burst_count = 0.0, 0  # of their timed bursts alone
        self._seconds_per_product = products.time_burst() / BURST
        self._samples: list[Sample] = []
        self._extremes: dict[str, float] = {}
        self._throttles: list[str] | None = None  # None if the card does not say why it slows its clocks

    def run_until(self, seconds: float) -> None:
        """Runs at least one round. Values are reported along the way, so that they survive a failure or a crash."""
        origin = time.perf_counter() - self._seconds
        while True:
            sample = self._round(min(ROUND_SECONDS, seconds - self._seconds), origin)
            self._note_sensors(sample.reading)
            if self._add_sample(sample):
                self._ctx.report(**self.values())
            heat = "" if self._reading.temperature is None else f", {self._reading.temperature} C"
            self._ctx.progress(
                f"{self._seconds:.0f} of {self._duration:g} s, {self._count:,} products, "
                f"{self._products.tflops(sample.products, sample.seconds):.3g} TFLOP/s{heat}"
            )
            self._require_no_ecc_error()
            if self._seconds >= seconds:
                return

    def finish(self) -> Values:
        """Gives the warnings and returns the values. Call it after reading the memory back, which finds ECC errors."""
        self._take_reading()
        self._require_no_ecc_error()
        if corrected := self._ecc.new_errors["ecc_corrected"]:
            self._ctx.warn(f"ECC corrected {corrected:,} memory errors during the soak")
        if why := self._ecc.why_incomplete():
            self._ctx.warn(f"ECC errors were not counted for the whole soak, as NVML answered: {why}; see dmesg")
        if slowed := [reason for reason in self._throttles or () if reason not in HARMLESS_THROTTLES]:
            self._ctx.warn(f"the clocks were slowed by {', '.join(slowed)}")
        return self.values()

    def values(self) -> Values:
        tflops = self._products.tflops(self._count, self._seconds)
        bare_tflops = self._products.tflops(self._burst_count, self._burst_seconds)
        return _without_none(
            tflops=tflops,
            bare_tflops=bare_tflops,
            ratio=tflops / bare_tflops,
            products=self._count,
            seconds=self._seconds,
            samples=[self._values_of(sample) for sample in self._samples],
            throttles=self._throttles,
            **self._ecc.new_errors,
            **self._extremes,
        )

    def _round(self, seconds: float, origin: float) -> Sample:
        count_before = self._products.count
        self._products.enqueue(max(BURST, int(seconds / self._seconds_per_product) - BURST))
        self._take_reading()
        burst_seconds = self._products.time_burst()
        self._seconds_per_product = burst_seconds / BURST
        self._burst_seconds += burst_seconds
        self._burst_count += BURST
        took = time.perf_counter() - origin - self._seconds
        count = self._products.count - count_before
        self._seconds += took
        self._count += count
        return Sample(self._seconds, took, count, self._reading)

    def _note_sensors(self, reading: Reading) -> None:
        for name, pick, value in (
            ("min_clock", min, reading.clock),
            ("max_temperature", max, reading.temperature),
            ("max_power", max, reading.power),
        ):
            if value is not None:
                self._extremes[name] = pick(value, self._extremes.get(name, value))
        if reading.throttles is not None:
            self._throttles = list(dict.fromkeys([*(self._throttles or []), *reading.throttles]))

    def _add_sample(self, sample: Sample) -> bool:
        """Appends a round as a new sample and returns True, or merges it into the last sample."""
        last = self._samples[-1] if self._samples else None
        if last is None or (last.seconds >= self._duration / MAX_SAMPLES and len(self._samples) < MAX_SAMPLES):
            self._samples.append(sample)
            return True
        seconds, products = last.seconds + sample.seconds, last.products + sample.products
        self._samples[-1] = replace(sample, seconds=seconds, products=products)
        return False

    def _values_of(self, sample: Sample) -> Values:
        return _without_none(
            seconds=round(sample.end, 3),
            tflops=self._products.tflops(sample.products, sample.seconds),
            clock=sample.reading.clock,
            temperature=sample.reading.temperature,
            power=sample.reading.power,
        )

    def _take_reading(self) -> None:
        self._reading = self._read()
        self._ecc.add(self._reading)

    def _require_no_ecc_error(self) -> None:
        if count := self._ecc.new_errors["ecc_uncorrected"]:
            self._ctx.report(**self.values())
            errors = "errors" if count > 1 else "error"
            raise BadMemory(f"the card counted {count:,} uncorrected ECC {errors} during the soak")


def _without_none(**values: object) -> Values:
    return {name: value for name, value in values.items() if value is not None}
