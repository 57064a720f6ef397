"""Comparing tensors with what they should be, on the CPU. A mismatch is data until `require_match`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from runner.core.contract import Failure
from runner.core.excuses import ErrorSize, WhyNot
from runner.core.trusted import trusted
from runner.worker.verify.exact import as_real, differing, position
from runner.worker.verify.sizes import ENDLESS, INHERITED, Size, chunks_of, size_of, sizes_of

Tolerance = float | dict[str, float]  # a bound on both relative errors, or `rtol` and `atol` for each element
MAX_NAMED = 3
CEILING = 0.1  # a limit that would accept a result this far off proves nothing
WIDEST = 0.8 * CEILING  # a limit that a result 10% off does not get under, whatever its rounding
GARBAGE = 10  # an element that is off by so many times the largest has nothing to do with its right value
FP16_MASK = 2.0**15  # the least that any dtype's `finfo.max` is, with room for what is added to it
WITHOUT_OUTLIERS = "apart from its largest values"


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
        return max((self.peak, self.peak_limit), (self.l2, self.l2_limit), key=lambda pair: _ratio(*pair))

    @property
    def error(self) -> float:
        return math.nan if self.defect else self.closest[0]

    @property
    def limit(self) -> float:
        return self.closest[1]

    @property
    def severity(self) -> float:
        return math.inf if self.defect else _ratio(*self.closest)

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


def compare(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: Tolerance) -> Comparison:
    """Compare tensors of the same names, whole and without their outliers. One that a side lacks is a mismatch."""
    names = dict.fromkeys([*expected, *actual])
    return Comparison(tuple(measure(name, actual.get(name), expected.get(name), tolerance) for name in names))


def measure(name: str, actual: Tensor | None, expected: Tensor | None, tolerance: Tolerance) -> Measure:
    """Compare one tensor, whole and without its outliers.

    Nothing here tells how far rounding moves the small elements, so only those far above its noise are judged apart.
    """
    sizes = [] if expected is None or isinstance(tolerance, dict) else sizes_of(expected)
    apart = [size for size in sizes[1:] if size.bulk and size.peak > 1000 * size.allowed]
    return worst(*measure_each(name, actual, expected, tolerance, sizes[:1] + apart))


@trusted()
def measure_each(
    name: str,
    actual: Tensor | None,
    expected: Tensor | None,
    tolerance: Tolerance,
    sizes: Sequence[Size],
    enough: float = math.inf,
) -> list[Measure]:
    """One measure for each of `sizes`, in one reading. A defect, or `rtol` and `atol`, give a single one.

    It reads no further once all relative errors are over `enough`, so the true ones may be larger.
    """
    if actual is None or expected is None:
        return [Measure(name, 0, defect="missing" if actual is None else "the reference has no such tensor")]
    if actual.shape != expected.shape:
        return [Measure(name, 0, defect=f"shape {list(actual.shape)}, expected {list(expected.shape)}")]
    actual, expected = as_real(actual), as_real(expected)
    if not actual.numel():
        return [Measure(name, 0)]
    tallies = [_Elementwise(tolerance)] if isinstance(tolerance, dict) else [_Relative(s, tolerance) for s in sizes]
    for start, found, wanted in chunks_of(actual, expected):
        errors = (found - wanted).abs_()
        if not errors.sum() < ENDLESS:
            errors[_same_extreme(found, wanted)] = 0
            if not errors.isfinite().all():
                return [_not_finite(name, actual, expected, tolerance)]
        for tally in tallies:
            tally.add(start, found, wanted, errors)
        if all(tally.is_over(enough) for tally in tallies):
            break
    return [tally.measure(name, actual) for tally in tallies]


def _same_extreme(found: Tensor, wanted: Tensor) -> Tensor:
    """Where both are equal, infinite or not, or each is the end of its own dtype's range."""
    endless = (wanted.abs() > ENDLESS) & wanted.isfinite()
    return (found == wanted) | (endless & (found * wanted.sign() >= FP16_MASK))


class _Tally:
    """Keeps the worst element of the chunks that it is given."""

    score, at, found, wanted = -1.0, 0, 0.0, 0.0

    def note_worst(self, start: int, found: Tensor, wanted: Tensor, scores: Tensor) -> None:
        if (score := float(scores.amax())) > self.score:
            index = int(scores.argmax())
            self.score, self.at, self.found, self.wanted = (
                score,
                start + index,
                float(found[index]),
                float(wanted[index]),
            )

    def worst_in(self, tensor: Tensor) -> str:
        return f"worst at {position(self.at, tensor)}: {self.found:.7g}, expected {self.wanted:.7g}"

    def is_over(self, error: float) -> bool:
        return False


class _Relative(_Tally):
    def __init__(self, size: Size, limit: float) -> None:
        self._size, self._limit, self._squares = size, limit * (1 if size.bulk else INHERITED), 0.0

    def add(self, start: int, found: Tensor, wanted: Tensor, errors: Tensor) -> None:
        if self._size.below < math.inf:
            # Multiplying by ones and zeros is many times faster than selecting.
            errors = wanted.abs().lt_(self._size.below).mul_(errors).sub_(self._size.allowed).clamp_min_(0)
        self._squares += float(errors.dot(errors))
        self.note_worst(start, found, wanted, errors)

    def is_over(self, error: float) -> bool:
        return math.sqrt(self._squares) > error * self._size.norm and self.score > error * self._size.peak

    def measure(self, name: str, tensor: Tensor) -> Measure:
        l2, peak = _ratio(math.sqrt(self._squares), self._size.norm), _ratio(self.score, self._size.peak)
        where = (
            self.worst_in(tensor) if self._size.below == math.inf else f"{WITHOUT_OUTLIERS}, {self.worst_in(tensor)}"
        )
        return Measure(name, tensor.numel(), l2, peak, self._limit, self._limit, where)


class _Elementwise(_Tally):
    def __init__(self, tolerance: dict[str, float]) -> None:
        self._rtol, self._atol, self._outside = tolerance.get("rtol", 0), tolerance.get("atol", 0), 0

    def add(self, start: int, found: Tensor, wanted: Tensor, errors: Tensor) -> None:
        allowance = wanted.abs().nan_to_num_(posinf=0) * self._rtol + self._atol
        scores = (errors / allowance).nan_to_num_(nan=0, posinf=math.inf)
        self._outside += int((scores > 1).sum())
        self.note_worst(start, found, wanted, scores)

    def measure(self, name: str, tensor: Tensor) -> Measure:
        gap = 0.0 if self.found == self.wanted else abs(self.found - self.wanted)
        allowed = self._atol + (abs(self.wanted) * self._rtol if math.isfinite(self.wanted) else 0)
        where = f"{self._outside:,} of {tensor.numel():,} elements are outside rtol and atol; {self.worst_in(tensor)}"
        return Measure(name, tensor.numel(), peak=gap, peak_limit=allowed, where=where)


@trusted()
def error_size(actual: Tensor, expected: Tensor) -> ErrorSize:
    """How wrong a result of the right shape is. Outliers excuse no other element here either."""
    errors = actual.double() - expected.double()
    garbage = ~(errors.abs() <= GARBAGE * size_of(expected).peak) & differing(actual, expected.to(actual.dtype))
    ignored = garbage | ~errors.isfinite()
    actual, expected = (tensor.double().masked_fill(ignored, 0) for tensor in (actual, expected))
    measures = measure_each("", actual, expected, math.inf, sizes_of(expected))
    return ErrorSize(float(garbage.double().mean()), max(m.l2 for m in measures), max(m.peak for m in measures))


def _not_finite(name: str, actual: Tensor, expected: Tensor, tolerance: Tolerance) -> Measure:
    count, at, value, right = 0, 0, 0.0, 0.0
    for start, found, wanted in chunks_of(actual, expected):
        bad = ~(found - wanted).isfinite() & ~_same_extreme(found, wanted)
        if not count and bad.any():
            index = int(bad.nonzero()[0])
            at, value, right = start + index, float(found[index]), float(wanted[index])
        count += int(bad.sum())
    words = (
        f"{count:,} of {actual.numel():,} elements are NaN or wrongly infinite; "
        f"first at {position(at, actual)}: {value:.7g}, expected {right:.7g}"
    )
    limit = math.inf if isinstance(tolerance, dict) else tolerance
    return Measure(name, actual.numel(), l2_limit=limit, peak_limit=limit, defect=words)


def _ratio(error: float, scale: float) -> float:
    if math.isnan(error):
        return math.inf
    return error / scale if scale else math.inf if error else 0.0
