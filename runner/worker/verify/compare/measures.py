"""The result of a comparison, as data. A mismatch only becomes a failure in `Comparison.require_match`."""

import math
from dataclasses import dataclass, replace

from runner.core.contract import Failure
from runner.core.reasons.excuses import ErrorSize, WhyNot

MAX_NAMED = 3


@dataclass(frozen=True)
class Excused:
    """A mismatch that was measured, and why it is no fault."""

    why: WhyNot
    mismatch: str
    share: float  # of the result's elements, which were left out for it

    def __str__(self) -> str:
        return f"{self.why}: {self.mismatch}"


@dataclass(frozen=True)
class Measure:
    """One tensor against its reference. `defect` is what no limit excuses: a wrong shape, a NaN, an infinity."""

    name: str
    elements: int
    l2: float = 0.0
    peak: float = 0.0  # the largest error over the largest reference value, or over its own element's allowance
    l2_limit: float | None = math.inf  # None where `peak` is the only error, and `where` says what it is
    peak_limit: float = math.inf
    where: str = ""
    defect: str = ""
    inconclusive: bool = False  # it is within limits that would accept a result 10% off
    flaw: str = ""  # `shape` or `dtype`, if that is the defect
    size: ErrorSize | None = None  # of an op's mismatch, for the excuses that explain an error up to some size
    excused: tuple[Excused, ...] = ()

    def named(self, name: str) -> "Measure":
        return replace(self, name=name) if name != self.name else self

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
        return math.inf if self.defect else error_ratio(*self.closest)

    @property
    def ok(self) -> bool:
        return self.severity <= 1

    def __str__(self) -> str:
        error, limit = self.closest
        if self.l2_limit is None:
            words = self.defect or (f"{self.where}; error {error:.1e}, limit {limit:.1e}" if limit else self.where)
            return f"{self.name}: {words}".removeprefix(": ")
        kind = "error" if self.l2_limit == math.inf else "relative error"
        return f"{self.name}: {self.defect or f'{kind} {error:.1e}, limit {limit:.1e}; {self.where}'}"


def within(what: str, error: float, limit: float) -> Measure:
    """One error against its limit. `what` says what is wrong if it is over."""
    return Measure("", 1, l2_limit=None, peak=error, peak_limit=limit, where=what)


def defect(what: str, flaw: str = "") -> Measure:
    return Measure("", 1, l2_limit=None, peak_limit=0, defect=what, flaw=flaw)


def worst(*measures: Measure) -> Measure:
    return max(measures, key=lambda measure: measure.severity, default=Measure("nothing", 0))


@dataclass(frozen=True)
class Comparison:
    """The measures of several tensors."""

    measures: tuple[Measure, ...]
    precision: str = ""  # of a whole pass: whose limits it was held to, which the model's own casts may have lowered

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
        """The first mismatch, then the worst of the rest."""
        bad = self.mismatches
        named = bad[:1] + sorted(bad[1:], key=lambda measure: -measure.severity)[: MAX_NAMED - 1]
        more = [f"and {len(bad) - len(named)} more of {len(self.measures)} tensors"] if len(bad) > len(named) else []
        return "\n".join([*map(str, named), *more]) or ("all match" if self.ok else "there is nothing to compare")

    def require_match(self, context: str = "") -> None:
        if not self.ok:
            raise Failure(f"{context}{self}")


def error_ratio(error: float, scale: float) -> float:
    if math.isnan(error):
        return math.inf
    return error / scale if scale else math.inf if error else 0.0
