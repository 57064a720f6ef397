"""The excuses that follow from a call's own inputs. Each marks the elements that it explains, and no others."""

import math
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from runner.core.reasons.excuses import Cause, WhyNot
from runner.worker.verify.compare import OUTLIER_RATIO, Excuse, differing, finite
from runner.worker.verify.op.arguments import WRITE_ONLY, tensors_among
from runner.worker.verify.op.call import Mismatch
from runner.worker.verify.op.limits.formula import ALGORITHM, FLOAT32, MARGIN
from runner.worker.verify.op.limits.sensitivity import Kind
from runner.worker.verify.op.pieces.axes import EVERY, Axes, splits_of
from runner.worker.verify.references import NoReference

Marks = Callable[[Tensor], Tensor]  # given an input, it is true for the elements in question

SQUARABLE = 1e15  # beyond this, or under its reciprocal, float32 cannot hold a long sum of squares
SQUARING = re.compile("norm|var|std|dist|adam|adagrad")  # the names of the ops that square their inputs
# These ops have a rule for NaN and infinity that every device keeps, so such an input excuses nothing.
WITH_A_RULE = re.compile(r"nan.*|is(nan|finite|\w*inf)|fm(ax|in)|eq|ne|[lg][te]|logical.*|any|all|count_.*|_amp.*")
ORDERING = re.compile("max|min|sort|topk|relu|threshold")  # of the ops that only move values, these have no such rule
PROBES = (math.nan, 1e30, -1e30, 0.25)  # put in the place of an input, to see which results depend on it
HUGE_LOGIT = 2.0**20  # float32 holds a larger one no better than to a tenth, which is then an exponent
OUTLIER = 32  # times the median of its image: a value whose rounding error shows in its neighbours


def excuses_from_inputs(mismatch: Mismatch) -> Iterator[Excuse]:
    found, expected = mismatch.found, mismatch.expected
    if not _has_a_rule_for_nan(mismatch):
        if explained := _by_nan_or_infinity(mismatch):
            yield explained
        yield Excuse(WhyNot(Cause.UNDEFINED), expected.isnan() & differing(found, expected))
    if mismatch.call.traits.kind is not Kind.EXACT and found.is_floating_point():
        yield Excuse(WhyNot(Cause.OUT_OF_RANGE), _by_overflow(mismatch))
        yield Excuse(WhyNot(Cause.ILL_CONDITIONED), mismatch.discontinuous() | _by_huge_logits(mismatch))
        yield Excuse(WhyNot(Cause.FAST_CONVOLUTION), _by_fast_convolution(mismatch))


def _has_a_rule_for_nan(mismatch: Mismatch) -> bool:
    traits, dtype = mismatch.call.traits, mismatch.found.dtype
    if traits.kind is Kind.EXACT:  # a copy keeps a NaN, unless it is to a dtype that cannot hold one
        return not ORDERING.search(traits.name) and dtype.is_floating_point and dtype.itemsize > 1
    return bool(WITH_A_RULE.fullmatch(traits.name))


def _by_nan_or_infinity(mismatch: Mismatch) -> Excuse | None:
    """An earlier op or the model made these inputs, and devices differ in what they make of them.

    What depends on a NaN may be anything. An infinity has rules, but a kernel's formula may turn it into a NaN. A
    kernel may also spread either through the part of the call that holds it, as by multiplying it with a mask's zero.
    """

    def unusual(values: Tensor) -> Tensor:
        if SQUARING.search(mismatch.call.traits.name):
            return ~values.isfinite()
        return values.isnan() | values.isposinf()  # a negative infinity is a mask, which these must handle

    if not any(unusual(tensor).any() for tensor in _inputs(mismatch).values()):
        return None
    found, expected = mismatch.found, mismatch.expected
    explained = _depending_on(mismatch, Tensor.isnan if found.is_floating_point() else unusual)
    if mismatch.call.traits.kind is Kind.POINTWISE:
        explained |= _in_a_part_with(mismatch, Tensor.isnan)
    if found.is_floating_point():
        spread = ~found.double().isfinite() & _in_a_part_with(mismatch, unusual)
        saturated = expected.isinf() & (found.double() * expected.sign() >= torch.finfo(found.dtype).max)
        explained |= spread | saturated
    return Excuse(WhyNot(Cause.NOT_FINITE_INPUT), explained & differing(found, expected.to(found.dtype)))


def _by_overflow(mismatch: Mismatch) -> Tensor:
    """A model that has diverged or vanished overflows float32 inside a healthy kernel, which gives NaN or infinity.

    An op that squares its inputs may also lose a term, as in a division by that infinity, so its results may be off by
    twice their own size.
    """
    found, expected = mismatch.found.double(), mismatch.expected
    if mismatch.call.dtype not in (torch.float32, torch.bfloat16):
        return torch.zeros_like(found, dtype=torch.bool)
    squares = SQUARING.search(mismatch.call.traits.name)

    def out_of_range(values: Tensor) -> Tensor:
        if not squares:
            return finite(values) > SQUARABLE  # masks are negative, and do not count
        sizes = finite(values).abs()
        return (sizes > SQUARABLE) | bool(0 < sizes.max() < 1 / SQUARABLE)

    reached = _depending_on(mismatch, out_of_range)
    if not squares:
        return reached & ~found.isfinite()
    largest = finite(expected).abs().mul_(reached).max()
    return reached & (~found.isfinite() | ((found - expected).abs() <= 2 * largest))


def _by_huge_logits(mismatch: Mismatch) -> Tensor:
    """Attention's backward pass takes its weights from a rounded logsumexp, which in a diverged head means nothing."""
    inputs = _inputs(mismatch)

    def huge(values: Tensor) -> Tensor:
        if values is inputs.get(("logsumexp", 0)):  # a negative one comes from a mask
            return finite(values) > HUGE_LOGIT
        return (finite(values).abs() > HUGE_LOGIT) & any(values is inputs.get((name, 0)) for name in ("query", "key"))

    if ("logsumexp", 0) not in inputs:
        return torch.zeros_like(mismatch.expected, dtype=torch.bool)
    return _in_a_part_with(mismatch, huge)


def _by_fast_convolution(mismatch: Mismatch) -> Tensor:
    """Winograd and FFT convolutions mix a channel's pixels, so each may be off by some roundings of the largest."""
    call, found, sizes = mismatch.call, mismatch.found, finite(mismatch.expected).abs()
    direct = call.device_type == "cpu" and torch.backends.mkldnn.enabled and platform.machine() in ("x86_64", "AMD64")
    if "convolution" not in call.traits.name or direct or sizes.ndim < 3:
        return torch.zeros_like(found, dtype=torch.bool)
    pixels, each_channel = sizes.flatten(2), (*sizes.shape[:2], *[1] * (sizes.ndim - 2))
    largest, median = pixels.amax(2).view(each_channel), pixels.median(2).values.view(each_channel)
    unit = torch.finfo(found.dtype).eps / 2 + FLOAT32 * ALGORITHM + mismatch.arithmetic.products
    beside_an_outlier = (largest > OUTLIER * median) & (OUTLIER_RATIO * sizes < largest)
    return beside_an_outlier & ((found.double() - mismatch.expected).abs() <= MARGIN * unit * largest)


def _inputs(mismatch: Mismatch) -> dict[tuple[str, int], Tensor]:
    """The float tensors that the op reads, by their argument and their place in its list."""
    call = mismatch.call
    bound = call.traits.bind(call.args, call.kwargs)
    unread = {"out"} & call.kwargs.keys()
    if call.traits.name in WRITE_ONLY or bound.get("beta") == 0:
        unread |= {"self"}
    return {
        (name, at): tensor
        for name, value in bound.items()
        for at, tensor in enumerate(tensors_among([value]))
        if name not in unread and tensor.is_floating_point() and tensor.numel() and not tensor.is_nested
    }


def _depending_on(mismatch: Mismatch, marks: Marks) -> Tensor:
    """The elements of the result whose right value changes if the marked elements of the inputs do."""
    marked = {id(tensor): found for tensor in _inputs(mismatch).values() if (found := marks(tensor)).any()}
    depending = torch.zeros_like(mismatch.expected, dtype=torch.bool)
    if not marked:
        return depending
    before = mismatch.expected_if(lambda value: value)
    for probe in PROBES:

        def probed(value: Any, probe: float = probe) -> Any:
            return value.masked_fill(marked[id(value)], probe) if id(value) in marked else value

        with suppress(NoReference):  # an op may refuse such a value
            if (after := mismatch.expected_if(probed)).shape == depending.shape:
                depending |= differing(after, before)
    return depending


def _in_a_part_with(mismatch: Mismatch, marks: Marks) -> Tensor:
    """The elements of the result in each independent part of the call, such as a row or a head, with a marked input."""
    call, shape = mismatch.call, mismatch.expected.shape
    splits = splits_of(call.traits, call.traits.bind(call.args, call.kwargs))
    split = next((split for split in splits if split.results.keys() & {mismatch.name, EVERY}), None)
    if split is None:  # the call has no independent parts that are known
        anywhere = call.traits.kind is not Kind.EXACT and any(marks(t).any() for t in _inputs(mismatch).values())
        return _depending_on(mismatch, marks) | anywhere
    result_axes = split.results.get(mismatch.name, split.results.get(EVERY, {}))
    item = re.search(r"\[(\d+)\]$", mismatch.name)  # an op on lists treats each tensor by itself
    reached = torch.zeros(shape, dtype=torch.bool)
    for (name, at), tensor in _inputs(mismatch).items():
        if not item or at == int(item[1]):
            reached |= _projected(marks(tensor), split.arguments.get(name, {}), shape, result_axes, split.lengths)
    return reached


def _projected(marked: Tensor, axes: Axes, shape: torch.Size, result_axes: Axes, lengths: dict[Any, int]) -> Tensor:
    """Carries an input's marks over to the result, along the axes that the two share. It broadcasts to `shape`."""
    own = {label: dim % marked.ndim for dim, label in axes.items() if -marked.ndim <= dim < marked.ndim}
    theirs = {dim % len(shape): label for dim, label in result_axes.items() if -len(shape) <= dim < len(shape)}
    shared = sorted(dim for dim, label in theirs.items() if label in own)
    marked = marked.movedim([own[theirs[dim]] for dim in shared], list(range(len(shared))))
    marked = marked.reshape(*marked.shape[: len(shared)], -1).any(-1)
    for at, dim in enumerate(shared):  # an axis may count groups, each of several elements
        groups = math.gcd(marked.shape[at], shape[dim], lengths.get(theirs[dim], 0))
        marked = marked.unflatten(at, (groups, -1)).any(at + 1).repeat_interleave(shape[dim] // groups, at)
    return marked.view([size if dim in shared else 1 for dim, size in enumerate(shape)])
