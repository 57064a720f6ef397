"""Counts the ECC errors that a card has during a soak, from sensor readings of which any may have failed."""

from collections import Counter

from runner.machine.telemetry import Reading

COUNTERS = ("ecc_corrected", "ecc_uncorrected")


class EccCounter:
    def __init__(self, first: Reading) -> None:
        self.new_errors: Counter[str] = Counter()  # It has a key for each counter that was ever read.
        self._totals: dict[str, int] = {}
        self._first = self._last = first
        self.add(first)

    def add(self, reading: Reading) -> None:
        """A reading has running totals, so a good reading makes up for any that failed before it."""
        self._last = reading
        for name in COUNTERS:
            if (count := getattr(reading, name)) is not None:
                before = self._totals.get(name, count)
                self.new_errors[name] += count - before if count >= before else count  # A reset zeroes the total.
                self._totals[name] = count

    def why_incomplete(self) -> str:
        """Returns why errors may have been missed, which is so if the first or the last reading lacks a counter."""
        for reading in (self._last, self._first):
            if reading.ecc_error or any(getattr(reading, name) is None for name in self._totals):
                return reading.ecc_error or "Not Supported"
        return ""
