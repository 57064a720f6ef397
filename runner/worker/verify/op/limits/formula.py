"""One rule for the error of every op, from the dtype, the length of its sums and the size of their terms."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from runner.worker.verify.compare import (
    USELESS_LIMIT,
    WITHOUT_OUTLIERS,
    Measure,
    Unequal,
    bins_of,
    defect,
    differing,
    exponent_counts,
    finite,
    measure_exactly,
    median_of,
    within,
    without_outliers,
    worst,
)
from runner.worker.verify.op.limits.sensitivity import Kind, OpReference, Sensitivity

MARGIN = 3  # how many times the modelled error a healthy kernel may have
FLOAT32 = 2.0**-24  # kernels of every dtype compute in float32
ALGORITHM = 48  # roundings of float32 for fast transcendentals and for Winograd and FFT convolutions; TF32 costs 5,000
TRUNCATION = 32  # tensor cores truncate as they add, which loses a rounding of float32 for about this many terms
TAIL = 2  # the worst error of a chain of roundings lies further out than the worst of a few even nudges
SPLIT = 256  # a longer sum may be split into parts, each of which is rounded to the dtype
SCALE = 1.75  # roundings that may all err the same way, such as that of a constant; 1% is 2.56 roundings of bf16
SIGMAS = 6  # standard deviations that chance may add to the scale
HOPELESS, MANY = 2, 4096  # two draws settle it for a result that is so many times its limit and has so many elements
ORDINARY = 3  # how far an op with no cancellation moves when its operands and its result all move by 1
LONGEST_CHAIN = 2.5  # roundings of error that adding term by term may cost
LARGE = 2**15  # elements, from which it pays to ask first whether each is rounded correctly
STEEP = 8  # an element that moves so many times as far as the op's operands must not set the limit of the others
FINE = 1e-3  # of an ordinary element: outliers that leave it so tight a limit, as in float32, do no harm
CLEAR = 0.8  # an error under this share of a limit needs no better estimate of that limit


def measure_op(reference: OpReference, name: str, actual: Tensor, left_out: Tensor | None = None) -> Measure:
    """Compare the result of this name, which has been read back from the device, but for the marked elements."""
    expected = reference.results[name]
    if actual.shape != expected.shape or not expected.is_floating_point() or not expected.numel():
        return measure_exactly(actual, expected, left_out=left_out)
    large = expected.numel() > LARGE and actual.itemsize > 1  # float8 cannot be subtracted
    if large and not any_nonzero(expected.to(actual.dtype, copy=True).sub_(actual)):
        return within("exact", 0, 0)  # no result could be nearer
    rounded = _Rounded(reference, actual, expected, left_out)
    measure = rounded.defect or _judged(reference, name, rounded)
    if measure.ok and measure.error and reference.is_single_op:  # with no error at all, no outlier can hide one
        for _ in rounded.ever_fewer_outliers():
            if not (rest := _judged(reference, name, rounded, steepest=STEEP)).ok:
                return replace(rest, where=f"{WITHOUT_OUTLIERS}, {rest.where}")
    return measure


def _judged(reference: OpReference, name: str, rounded: "_Rounded", steepest: float = math.inf) -> Measure:
    """Sensitivity only widens the limit, and costs more references, so it is measured only while it could matter."""
    measure = rounded.within(None)
    if measure.severity <= CLEAR:
        return measure
    for draw, sensitivity in enumerate(reference.sensitivities(name, rounded.roundoff, rounded.left_out, steepest)):
        widened = rounded.within(sensitivity)
        if steepest == math.inf and widened.ok and sensitivity.mostly_ill_conditioned:
            widened = replace(within("rounding swamps it", 0, 0), inconclusive=True)
        measure = measure if measure.ok and widened.inconclusive else widened
        # Where some elements are swamped, the next draw may find more.
        hopeless = draw and widened.severity > HOPELESS and rounded.count > MANY and not sensitivity.furthest
        if widened.severity <= CLEAR or hopeless:
            break
    return measure


def any_nonzero(tensor: Tensor) -> bool:
    """As `any`, which takes four times as long for floats. A NaN counts."""
    return any(tensor.aminmax()) if tensor.numel() and tensor.itemsize > 1 else bool(tensor.any())


def any_ordinary(tensor: Tensor) -> bool:
    """Whether it holds a finite value other than zero."""
    if not tensor.numel() or tensor.itemsize == 1:
        return any_nonzero(tensor)
    ends = [float(end) for end in tensor.aminmax()]
    return any(ends) if math.isfinite(sum(ends)) else any_nonzero(finite(tensor))


class _Rounded:
    """A result that rounding may have moved. It is judged element by element, as a whole, and by its scale."""

    def __init__(self, reference: OpReference, actual: Tensor, expected: Tensor, left_out: Tensor | None) -> None:
        self._reference, self._format = reference, torch.finfo(actual.dtype)
        self._shown = actual, expected
        self.roundoff = max(self._format.eps / 2, reference.inner_roundoff)
        self.defect: Measure | None = None
        self._kept: Tensor | None = None  # 0 where an element is rightly infinite, excused, or an outlier
        self._tail: Tensor | None = None  # an absolute error that is allowed once outliers no longer cover it
        self._widened = False  # whether sensitivity was needed
        self._errors = actual.to(torch.float64, copy=True).sub_(expected)
        if left_out is not None:
            self._errors.masked_fill_(left_out, math.nan)
        if not math.isfinite(self._errors.sum()):
            found = actual.double()
            # What is too large for the dtype is rightly infinite, and what is nearly so may be.
            top = self._format.max
            overflows = found.isinf() & (expected * found.sign() > top * (1 - MARGIN * self._format.eps))
            bad = ~self._errors.isfinite() & differing(found, expected) & ~overflows
            if (bad := bad if left_out is None else bad & ~left_out).any():
                self.defect = defect(
                    Unequal.among(bad, found, expected).describe("are wrongly NaN, infinite or finite")
                )
            self._kept = (kept := self._errors.isfinite()).double()
            expected, self._errors = expected.where(kept, 0), finite(self._errors)
        self._expected, self.count = expected, expected.numel()
        self._norm = float(torch.linalg.vector_norm(expected))

    @property
    def left_out(self) -> Tensor | None:
        return None if self._kept is None else self._kept == 0

    def ever_fewer_outliers(self) -> Iterator[None]:
        """Yields each time that what is left should be judged again, with its steepest elements set apart.

        A mask, a huge channel or one ill-conditioned row sets limits that would let all other elements be anything.
        """
        if self._widened:
            yield
        bins = bins_of(exponent_counts(self._expected))
        rms = whole = self._norm / math.sqrt(self.count)
        for rest in without_outliers(bins):
            allowed = MARGIN * (self.roundoff + FLOAT32 * ALGORITHM + self._reference.approximation) * rms
            if allowed < FINE * median_of(rest):
                continue
            self._tail = None if self._reference.proportional else self._tail_error(whole)
            kept = self._expected.abs().lt_(rest[-1].top)  # as floats, since selecting is slower than multiplying
            self._expected, self._errors = self._expected * kept, self._errors.mul_(kept)
            self._kept = kept if self._kept is None else self._kept.mul_(kept)
            self._norm = float(torch.linalg.vector_norm(self._expected))
            rms = self._norm / math.sqrt(self.count)
            yield

    def _tail_error(self, rms: float) -> Tensor:
        """An approximation, such as GELU's, is off by some roundings of float32 of 1 or of that element's operands.

        A loss is worked out in steps of its own dtype, so its roundings are those.
        """
        reference, scale = self._reference, torch.ones((), dtype=torch.float64)
        for operand in reference.operands if reference.kind is Kind.POINTWISE or reference.rounds_each_step else ():
            if operand.is_floating_point() and operand.shape == self._expected.shape:
                scale = scale.maximum(finite(operand.abs()))
        if reference.rounds_each_step:
            return (self.roundoff + FLOAT32 * ALGORITHM + reference.approximation) * scale
        return (FLOAT32 * ALGORITHM + reference.approximation) * scale.clamp_max(rms)

    def within(self, sensitivity: Sensitivity | None) -> Measure:
        reference, expected, errors = self._reference, self._expected, self._errors
        count, norm = self.count, self._norm
        self._widened |= sensitivity is not None
        if self._tail is not None:
            errors = errors - errors.clamp(-MARGIN * self._tail, MARGIN * self._tail)
        shrinkage = max((tensor.numel() for tensor in reference.operands), default=0) // count
        pointwise = reference.kind is Kind.POINTWISE and shrinkage <= 1  # a broadcast operand's gradient is a sum
        length = 1 if pointwise else max(reference.length, shrinkage)
        roundoff, computed = self.roundoff, FLOAT32 * (ALGORITHM + math.sqrt(length) + length / TRUNCATION)
        computed += reference.approximation
        unit = roundoff * max(1, length / SPLIT) ** 0.125 + computed
        if reference.accumulates:
            unit = max(unit, roundoff * min(math.sqrt(length) / 4, LONGEST_CHAIN))
        quantum = max(self._format.tiny * self._format.eps, torch.finfo(torch.float32).tiny)  # underflow
        quantum += (absolute := reference.absolute + reference.absolute_roundings * roundoff)

        if sensitivity and sensitivity.ill_conditioned is not None and sensitivity.furthest:
            allowed = errors.new_tensor(MARGIN * (unit * TAIL * sensitivity.furthest + quantum)).expand_as(errors)
            if not (
                ill_conditioned := self._each(
                    errors.abs().mul_(sensitivity.ill_conditioned).div_(allowed), allowed, None
                )
            ).ok:
                return ill_conditioned
            expected, errors = (tensor.masked_fill(sensitivity.ill_conditioned, 0) for tensor in (expected, errors))
            norm = float(torch.linalg.vector_norm(expected))

        rms = norm / math.sqrt(count)
        typical = floor = rms
        sizes, whole, coherent = expected.abs(), rms, 0.0
        if sensitivity:
            typical = max(rms, sensitivity.typical)
            floor = max(typical, TAIL * float(sensitivity.each.max()))
            whole, coherent = typical + sensitivity.rms, sensitivity.scale
            if reference.normalises and rms:  # nudges cannot change its scale, but a kernel's rounded variance does
                coherent = max(coherent, sensitivity.rms / rms - ORDINARY)
        if pointwise:  # no element depends on the others, so the largest must not excuse the rest
            floor = min(floor, max(reference.magnitude, 1))
            sizes = sizes + sensitivity.each if sensitivity else sizes

        allowed = sizes.add_(floor).mul_(MARGIN * unit).add_(MARGIN * quantum)
        each = self._each(errors.div(allowed).abs_(), allowed, MARGIN * unit if reference.is_single_op else None)
        if not each.ok or not norm:
            return each
        limit = MARGIN * (unit * whole + quantum) / rms
        error, shares = float(torch.linalg.vector_norm(errors)) / norm, expected / norm
        gain = float(torch.dot(errors.flatten(), shares.flatten())) / norm
        # Independent errors average out of the scale, by the root of the number of elements that carry the result.
        # The fewer they are, the less the rest of the error says of that, until the scale is not judged at all.
        spread = SIGMAS * float(torch.linalg.vector_norm(shares.square_()))
        chance = spread * math.sqrt(max(error**2 - gain**2, 0)) + spread**2 * abs(gain)
        shared = math.hypot(SCALE * roundoff + chance, MARGIN * unit * coherent)
        gain_limit = shared + MARGIN * (computed + quantum / rms)
        gain_limit = gain_limit if spread < 1 else math.inf
        if reference.is_single_op and not reference.is_fused_layer:
            # However few its elements, one op is within a few roundings as a whole, unless its terms cancel.
            alone = unit if reference.accumulates and spread >= 1 else roundoff + computed
            gain_limit = min(gain_limit, MARGIN * (alone * max(1, 2 * (coherent - ORDINARY)) + quantum / rms))
        scale = within(f"it is {1 + gain:.6g} times what it should be", abs(gain), gain_limit)
        measure = worst(each, within("its relative L2 error is too large", error, limit), scale)
        blind = (
            reference.is_single_op
            and (sensitivity or absolute)
            and measure.ok
            and min(limit, gain_limit) >= USELESS_LIMIT
        )
        return replace(measure, inconclusive=True) if blind else measure

    def _each(self, scores: Tensor, allowed: Tensor, relative: float | None) -> Measure:
        """The limit is that of the worst element or, if given, `relative`: the same as a share of its size."""
        score, what = float(scores.amax()), "its worst element"
        at = 0 if relative and score <= 1 else int(scores.argmax())  # which is slow
        limit = relative or float(allowed.flatten()[at])
        if score > 1:
            what = Unequal.among(scores > 1, *self._shown, at).describe("are wrong", "worst")
        return within(what, score * limit, limit)
