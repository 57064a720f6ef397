"""Compares tensors with their references within a tolerance, on the CPU and a chunk at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from runner.core.contract import Tolerance
from runner.core.reasons.excuses import ErrorSize
from runner.core.trusted import trusted
from runner.worker.pytorch.tensors import as_real, position
from runner.worker.verify.compare.exact import differing, unequal
from runner.worker.verify.compare.measures import Comparison, Measure, defect, error_ratio, within, worst
from runner.worker.verify.compare.sizes import FLOAT64_MASK, INHERITED_ERROR_FACTOR, Size, chunks_of, size_of, sizes_of

# A limit that would accept a result with this relative error proves nothing.
USELESS_LIMIT = 0.1
# No limit is widened past this, so that a result which is 10% off fails whatever its own rounding adds.
MAX_LIMIT = 0.8 * USELESS_LIMIT
# An element is garbage if its error is this many times the largest reference value. The value is empirical.
GARBAGE_RATIO = 10
# The `finfo.max` of every dtype from fp16 up is over this, even after a score has been added to it.
SMALLEST_DTYPE_MASK = 2.0**15
# `measure` judges small elements by themselves only if they reach this many times their allowed absolute error.
ABOVE_NOISE = 1000


def compare(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: Tolerance) -> Comparison:
    """Compares the tensors of the same name with `measure`. A tensor that one side lacks is a mismatch."""
    names = dict.fromkeys([*expected, *actual])
    return Comparison(tuple(measure(name, actual.get(name), expected.get(name), tolerance) for name in names))


def measure(name: str, actual: Tensor | None, expected: Tensor | None, tolerance: Tolerance) -> Measure:
    """Compares one tensor with its reference, whole and without its outliers, and returns the worst measure.

    This function cannot know how far rounding moves the small elements, so it skips those that are near the noise.
    """
    sizes = [] if expected is None or isinstance(tolerance, dict) else sizes_of(expected)
    apart = [size for size in sizes[1:] if size.bulk and size.peak > ABOVE_NOISE * size.allowed]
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
    """Returns one measure for each of `sizes`, from one pass over the data. A defect, or `rtol` and `atol`, gives one.

    The pass stops once all relative errors are over `enough`, so the true errors may be larger than those returned.
    """
    if actual is None or expected is None:
        return [Measure(name, 0, defect="missing" if actual is None else "the reference has no such tensor")]
    if actual.shape != expected.shape:
        return [Measure(name, 0, defect=f"shape {list(actual.shape)}, expected {list(expected.shape)}")]
    actual, expected = as_real(actual), as_real(expected)
    if not actual.numel():
        return [Measure(name, 0)]
    tallies: Sequence[_Relative | _Elementwise]
    if isinstance(tolerance, dict):
        tallies = [_Elementwise(tolerance)]
    else:
        tallies = [_Relative(size, tolerance) for size in sizes]
    for start, (found, wanted) in chunks_of(actual, expected):
        errors = (found - wanted).abs_()
        if not errors.sum() < FLOAT64_MASK:
            errors[_same_extreme(found, wanted)] = 0
            if not errors.isfinite().all():
                return [_not_finite(name, actual, expected, tolerance)]
        for tally in tallies:
            tally.add(start, found, wanted, errors)
        if all(tally.is_over(enough) for tally in tallies):
            break
    return [tally.measure(name, actual) for tally in tallies]


def _same_extreme(found: Tensor, wanted: Tensor) -> Tensor:
    """Marks the elements that are equal, infinite or not, and those where each is the end of its own dtype's range."""
    masks = (wanted.abs() > FLOAT64_MASK) & wanted.isfinite()
    return (found == wanted) | (masks & (found * wanted.sign() >= SMALLEST_DTYPE_MASK))


@dataclass
class _WorstElement:
    """The element with the highest score in the chunks so far."""

    score: float = -1.0
    at: int = 0
    found: float = 0.0
    wanted: float = 0.0

    def update(self, start: int, found: Tensor, wanted: Tensor, scores: Tensor) -> None:
        score = float(scores.amax())
        if score > self.score:
            index = int(scores.argmax())
            self.score = score
            self.at = start + index
            self.found, self.wanted = float(found[index]), float(wanted[index])

    def describe(self, tensor: Tensor) -> str:
        return f"worst at {position(self.at, tensor)}: {self.found:.7g}, expected {self.wanted:.7g}"


class _Relative:
    """Adds up the L2 error and the largest error of a tensor's chunks, relative to one `Size`."""

    def __init__(self, size: Size, limit: float) -> None:
        self._size = size
        self._limit = limit if size.bulk else limit * INHERITED_ERROR_FACTOR
        self._squares = 0.0
        self._worst = _WorstElement()

    def add(self, start: int, found: Tensor, wanted: Tensor, errors: Tensor) -> None:
        if self._size.below < math.inf:
            # Multiplying by ones and zeros is many times faster than selecting.
            errors = wanted.abs().lt_(self._size.below).mul_(errors).sub_(self._size.allowed).clamp_min_(0)
        self._squares += float(errors.dot(errors))
        self._worst.update(start, found, wanted, errors)

    def is_over(self, error: float) -> bool:
        return math.sqrt(self._squares) > error * self._size.norm and self._worst.score > error * self._size.peak

    def measure(self, name: str, tensor: Tensor) -> Measure:
        l2 = error_ratio(math.sqrt(self._squares), self._size.norm)
        peak = error_ratio(self._worst.score, self._size.peak)
        measure = Measure(name, tensor.numel(), l2, peak, self._limit, self._limit, self._worst.describe(tensor))
        return measure.apart_from_outliers() if self._size.below < math.inf else measure


class _Elementwise:
    """Counts the elements of a tensor's chunks that are outside `rtol` and `atol`."""

    def __init__(self, tolerance: dict[str, float]) -> None:
        self._rtol, self._atol = tolerance.get("rtol", 0), tolerance.get("atol", 0)
        self._outside = 0
        self._worst = _WorstElement()

    def add(self, start: int, found: Tensor, wanted: Tensor, errors: Tensor) -> None:
        allowance = wanted.abs().nan_to_num_(posinf=0) * self._rtol + self._atol
        scores = (errors / allowance).nan_to_num_(nan=0, posinf=math.inf)
        self._outside += int((scores > 1).sum())
        self._worst.update(start, found, wanted, scores)

    def is_over(self, error: float) -> bool:
        return False  # The count needs every chunk.

    def measure(self, name: str, tensor: Tensor) -> Measure:
        found, wanted = self._worst.found, self._worst.wanted
        error = 0.0 if found == wanted else abs(found - wanted)
        allowed = self._atol + (abs(wanted) * self._rtol if math.isfinite(wanted) else 0)
        outside = f"{self._outside:,} of {tensor.numel():,} elements are outside rtol and atol"
        where = f"{outside}; {self._worst.describe(tensor)}"
        return Measure(name, tensor.numel(), peak=error, peak_limit=allowed, where=where)


@trusted()
def error_size(actual: Tensor, expected: Tensor) -> ErrorSize:
    """Returns how wrong a result of the right shape is: the worst of its errors with and without its outliers."""
    errors = actual.double() - expected.double()
    garbage = garbage_among(actual, expected, errors, size_of(expected).peak)
    ignored = garbage | ~errors.isfinite()
    actual, expected = (tensor.double().masked_fill(ignored, 0) for tensor in (actual, expected))
    measures = measure_each("", actual, expected, math.inf, sizes_of(expected))
    return ErrorSize(float(garbage.double().mean()), max(m.l2 for m in measures), max(m.peak for m in measures))


def garbage_among(actual: Tensor, expected: Tensor, errors: Tensor, peak: float) -> Tensor:
    """Marks the elements that are wrongly NaN or infinite, or whose error dwarfs `peak`, the largest right value."""
    return ~(errors.abs() <= GARBAGE_RATIO * peak) & differing(actual, expected.to(actual.dtype))


def _not_finite(name: str, actual: Tensor, expected: Tensor, tolerance: Tolerance) -> Measure:
    count = 0
    first = _WorstElement()  # Every bad element scores 1, so the first one stays.
    for start, (found, wanted) in chunks_of(actual, expected):
        bad = ~(found - wanted).isfinite() & ~_same_extreme(found, wanted)
        first.update(start, found, wanted, bad.byte())
        count += int(bad.sum())
    words = (
        f"{count:,} of {actual.numel():,} elements are NaN or wrongly infinite; "
        f"first at {position(first.at, actual)}: {first.found:.7g}, expected {first.wanted:.7g}"
    )
    limit = math.inf if isinstance(tolerance, dict) else tolerance
    return Measure(name, actual.numel(), l2_limit=limit, peak_limit=limit, defect=words)


def measure_exactly(actual: Tensor, expected: Tensor, context: str = "", left_out: Tensor | None = None) -> Measure:
    """Checks that a result equals its reference, rounded to the result's dtype. `context` starts the message."""
    if actual.shape != expected.shape:
        return defect(f"shape {list(actual.shape)}, expected {list(expected.shape)}", "shape")
    expected = expected.to(actual.dtype)
    wrong = unequal(actual, expected if left_out is None else actual.where(left_out, expected))
    return defect(context + wrong.describe()) if wrong else within("exact", 0, 0)
