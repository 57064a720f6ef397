"""The result of a comparison, as data. A mismatch only becomes a failure in `Comparison.require_match`."""

import math
from dataclasses import dataclass, replace

from runner.core.contract import Failure
from runner.core.reasons.excuses import ErrorSize, WhyNot

MAX_NAMED = 3  # A message describes at most this many mismatches.


@dataclass(frozen=True)
class Excused:
    """A mismatch that was measured, and why it is no fault."""

    why: WhyNot
    mismatch: str
    share: float  # The fraction of the result's elements that were left out.

    def __str__(self) -> str:
        return f"{self.why}: {self.mismatch}"


@dataclass(frozen=True)
class Measure:
    """The errors of one tensor against its reference, and their limits."""

    name: str
    elements: int  # The number of elements that count as verified.
    l2: float = 0.0  # The relative L2 error.
    peak: float = 0.0  # The largest error over the largest reference value; under `rtol` and `atol`, an absolute error.
    l2_limit: float | None = math.inf  # If this is None, `peak` is the only error, and `where` says what it measures.
    peak_limit: float = math.inf
    where: str = ""  # Describes the worst element.
    defect: str = ""  # Describes a mismatch that fails under any limit, such as a wrong shape, a NaN or an infinity.
    inconclusive: bool = False  # The tensor is within its limits, but they would accept a result that is 10% off.
    flaw: str = ""  # This is `shape` or `dtype`, if that is the defect.
    size: ErrorSize | None = None  # How wrong an op's result is, for the excuses that explain an error up to some size.
    excused: tuple[Excused, ...] = ()

    def named(self, name: str) -> "Measure":
        return replace(self, name=name) if name != self.name else self

    def apart_from_outliers(self) -> "Measure":
        """Returns the measure with a description which says that the tensor's outliers were left out."""
        return replace(self, where=f"apart from its largest values, {self.where}")

    @property
    def closest(self) -> tuple[float, float]:
        """The error that comes closest to its limit, and that limit."""
        if self.l2_limit is None:
            return self.peak, self.peak_limit
        return max((self.peak, self.peak_limit), (self.l2, self.l2_limit), key=lambda pair: error_ratio(*pair))

    @property
    def error(self) -> float:
        return math.nan if self.defect else self.closest[0]

    @property
    def limit(self) -> float:
        return self.closest[1]

    @property
    def severity(self) -> float:
        """The error as a multiple of its limit."""
        return math.inf if self.defect else error_ratio(*self.closest)

    @property
    def ok(self) -> bool:
        return self.severity <= 1

    def __str__(self) -> str:
        error, limit = self.closest
        if self.defect:
            words = self.defect
        elif self.l2_limit is None:
            words = f"{self.where}; error {error:.1e}, limit {limit:.1e}" if limit else self.where
        else:
            kind = "error" if self.l2_limit == math.inf else "relative error"
            words = f"{kind} {error:.1e}, limit {limit:.1e}; {self.where}"
        if self.l2_limit is None and not self.name:
            return words
        return f"{self.name}: {words}"


def within(what: str, error: float, limit: float) -> Measure:
    """Returns the measure of one error against its limit. `what` says what is wrong if the error is over the limit."""
    return Measure("", 1, l2_limit=None, peak=error, peak_limit=limit, where=what)


def defect(what: str, flaw: str = "") -> Measure:
    """Returns a measure that fails under any limit."""
    return Measure("", 1, l2_limit=None, peak_limit=0, defect=what, flaw=flaw)


def worst(*measures: Measure) -> Measure:
    """Returns the measure whose error is the largest multiple of its limit."""
    return max(measures, key=lambda measure: measure.severity, default=Measure("nothing", 0))


@dataclass(frozen=True)
class Comparison:
    """The measures of several tensors."""

    measures: tuple[Measure, ...]
    precision: str = ""  # The precision whose limits a whole pass was held to. A model's own casts may lower it.

    @property
    def mismatches(self) -> list[Measure]:
        return [measure for measure in self.measures if not measure.ok]

    @property
    def ok(self) -> bool:
        return any(measure.elements for measure in self.measures) and not self.mismatches

    @property
    def worst(self) -> Measure:
        return worst(*self.measures)

    @property
    def error(self) -> float:
        return self.worst.error

    @property
    def limit(self) -> float:
        return self.worst.limit

    def __str__(self) -> str:
        """Describes the first mismatch, and then the worst of the rest."""
        bad = self.mismatches
        if not bad:
            return "all match" if self.ok else "there is nothing to compare"
        named = bad[:1] + sorted(bad[1:], key=lambda measure: -measure.severity)[: MAX_NAMED - 1]
        lines = [str(measure) for measure in named]
        if len(bad) > len(named):
            lines.append(f"and {len(bad) - len(named)} more of {len(self.measures)} tensors")
        return "\n".join(lines)

    def require_match(self, context: str = "") -> None:
        """Raises `Failure` if a tensor is wrong, or if no element was compared. `context` starts the message."""
        if not self.ok:
            raise Failure(f"{context}{self}")


def error_ratio(error: float, scale: float) -> float:
    """Returns `error / scale`, where a NaN error gives infinity and 0 / 0 gives 0."""
    if math.isnan(error):
        return math.inf
    if scale:
        return error / scale
    return math.inf if error else 0.0
