"""Comparing tensors with what they should be, on the CPU. A mismatch is data until `require_match`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from runner.core.contract import Failure
from runner.core.trusted import trusted
from runner.worker.verify.exact import as_real, position

Tolerance = float | dict[str, float]  # a bound on both relative errors, or `rtol` and `atol` for each element
CHUNK = 2**15  # elements held in float64 at a time: few enough for the cache, and for torch to use one thread
ROWS = 2**18  # elements in the rows that are read together
MAX_NAMED = 3
CEILING = 0.1  # a limit that would accept a result this far off proves nothing
WIDEST = 0.8 * CEILING  # a limit that a result 10% off does not get under, whatever its rounding


@dataclass(frozen=True)
class Size:
    """What errors are relative to: an L2 norm and a largest magnitude."""

    norm: float
    peak: float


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


def defect(what: str) -> Measure:
    return Measure("", 1, l2_limit=None, peak_limit=0, defect=what)


def worst(*measures: Measure) -> Measure:
    return max(measures, key=lambda measure: measure.severity, default=Measure("nothing", 0))


@dataclass(frozen=True)
class Comparison:
    """The measures of several tensors."""

    measures: tuple[Measure, ...]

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
    """Compare tensors of the same names. One that only one side has is a mismatch."""
    names = dict.fromkeys([*expected, *actual])
    return Comparison(tuple(measure(name, actual.get(name), expected.get(name), tolerance) for name in names))


@trusted()
def measure(
    name: str,
    actual: Tensor | None,
    expected: Tensor | None,
    tolerance: Tolerance,
    size: Size | None = None,
    enough: float = math.inf,
) -> Measure:
    """`size` stands in for the reference's own, where that is zero but for rounding.

    Given that, it reads no further once both relative errors are over `enough`, so the true ones may be larger.
    """
    if actual is None or expected is None:
        return Measure(name, 0, defect="missing" if actual is None else "the reference has no such tensor")
    if actual.shape != expected.shape:
        return Measure(name, 0, defect=f"shape {list(actual.shape)}, expected {list(expected.shape)}")
    actual, expected = as_real(actual), as_real(expected)
    squares, highest, allowed, at = 0.0, -1.0, 0.0, 0
    outside, value, right = 0, 0.0, 0.0
    for start, found, wanted in _chunks(actual, expected):
        errors = (found - wanted).abs_()
        if not math.isfinite(square := float(errors.dot(errors))):
            errors[found == wanted] = 0  # the same infinity
            if not errors.isfinite().all():
                return _not_finite(name, actual, expected, tolerance)
            square = float(errors.dot(errors))
        squares += square
        scores = errors
        if isinstance(tolerance, dict):
            allowance = wanted.abs().nan_to_num_(posinf=0) * tolerance.get("rtol", 0) + tolerance.get("atol", 0)
            scores = (errors / allowance).nan_to_num_(nan=0, posinf=math.inf)
            outside += int((scores > 1).sum())
        if (score := float(scores.amax())) > highest:
            index = int(scores.argmax())
            highest, at, value, right = score, start + index, float(found[index]), float(wanted[index])
            allowed = float(allowance[index]) if isinstance(tolerance, dict) else 0.0
        if size and math.sqrt(squares) > enough * size.norm and highest > enough * size.peak:
            break
    if not actual.numel():
        return Measure(name, 0)
    where = f"worst at {position(at, actual)}: {value:.7g}, expected {right:.7g}"
    gap = 0.0 if value == right else abs(value - right)
    if isinstance(tolerance, dict):
        where = f"{outside:,} of {actual.numel():,} elements are outside rtol and atol; {where}"
        return Measure(name, actual.numel(), peak=gap, peak_limit=allowed, where=where)
    size = size or size_of(expected)
    l2, peak = _ratio(math.sqrt(squares), size.norm), _ratio(gap, size.peak)
    return Measure(name, actual.numel(), l2, peak, tolerance, tolerance, where)


@trusted()
def size_of(tensor: Tensor) -> Size:
    """Of its finite elements."""
    squares = peak = 0.0
    for _, chunk in _chunks(as_real(tensor)):
        if not math.isfinite(square := float(chunk.dot(chunk))):
            chunk = chunk.nan_to_num(nan=0, posinf=0, neginf=0)
            square = float(chunk.dot(chunk))
        lowest, highest = chunk.aminmax()
        squares, peak = squares + square, max(peak, -float(lowest), float(highest))
    return Size(math.sqrt(squares), peak)


def _chunks(*tensors: Tensor) -> Iterator[tuple[Any, ...]]:
    """Where each chunk starts, and that chunk of each tensor in float64. A lazy tensor is read some rows at a time."""
    count = tensors[0].numel()
    rows = len(tensors[0]) if count > ROWS else 1
    step = max(1, ROWS * rows // max(count, 1))
    for row in range(0, rows, step):
        flat = [(tensor[row : row + step] if rows > 1 else tensor).contiguous().view(-1) for tensor in tensors]
        for start in range(0, len(flat[0]), CHUNK):
            yield row * count // rows + start, *(values[start : start + CHUNK].double() for values in flat)


def _not_finite(name: str, actual: Tensor, expected: Tensor, tolerance: Tolerance) -> Measure:
    count, at, value, right = 0, 0, 0.0, 0.0
    for start, found, wanted in _chunks(actual, expected):
        bad = ~(found - wanted).isfinite() & (found != wanted)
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
