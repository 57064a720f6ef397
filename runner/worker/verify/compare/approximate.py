"""Comparing tensors with what they should be, on the CPU. A mismatch is data until `require_match`."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from runner.core.reasons.excuses import ErrorSize
from runner.core.trusted import trusted
from runner.worker.verify.compare.exact import as_real, differing, position, unequal
from runner.worker.verify.compare.measures import Comparison, Measure, defect, error_ratio, within, worst
from runner.worker.verify.compare.sizes import ENDLESS, INHERITED, Size, chunks_of, size_of, sizes_of

Tolerance = float | dict[str, float]  # a bound on both relative errors, or `rtol` and `atol` for each element
USELESS_LIMIT = 0.1  # a limit that would accept a result this far off proves nothing
MAX_LIMIT = 0.8 * USELESS_LIMIT  # a limit that a result 10% off does not get under, whatever its rounding
GARBAGE_RATIO = 10  # an element that is off by so many times the largest has nothing to do with its right value
FP16_MASK = 2.0**15  # the least that any dtype's `finfo.max` is, with room for what is added to it
WITHOUT_OUTLIERS = "apart from its largest values"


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
        l2, peak = error_ratio(math.sqrt(self._squares), self._size.norm), error_ratio(self.score, self._size.peak)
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
    garbage = ~(errors.abs() <= GARBAGE_RATIO * size_of(expected).peak) & differing(actual, expected.to(actual.dtype))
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


def measure_exactly(actual: Tensor, expected: Tensor, context: str = "", left_out: Tensor | None = None) -> Measure:
    """For a result that no rounding may move, but for the one to its own dtype."""
    if actual.shape != expected.shape:
        return defect(f"shape {list(actual.shape)}, expected {list(expected.shape)}", "shape")
    expected = expected.to(actual.dtype)
    wrong = unequal(actual, expected if left_out is None else actual.where(left_out, expected))
    return defect(context + wrong.describe()) if wrong else within("exact", 0, 0)
