"""Finds a tensor's outliers, so that they cannot set the limits of its other elements.

Errors are judged relative to the size of a tensor. One mask of -1e9, or one huge channel, makes that size so large that
every other element could be anything. So the elements under the outliers are judged again by themselves, and again if
they have outliers of their own. This module says where to cut, from a histogram of the values' binary exponents.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# A float64 can have this many exponents. The first stands for zero, and the last for infinity and NaN.
EXPONENTS = 2048
# A tensor has outliers if its RMS is this many times the RMS of its small elements (those under half its RMS).
# For normally distributed values the ratio is about 3.5.
OUTLIER_RATIO = 8
# A group of at most this many elements may be small by chance, so it needs a wider gap above it. The gap must be so
# wide that chance would make it with no more than this probability. Both values are empirical.
SMALL_GROUP, CHANCE_OF_GAP = 16, 1e-6
# A value of this magnitude among smaller ones is taken for a mask. The value is empirical.
MASK_SIZE = 2.0**13
# Outliers are removed at no more than this many gaps, such as under a mask, a huge token and a huge channel.
MAX_GAPS = 4
# Outliers that leave no gap show against the median. For normal values the RMS is 1.5 medians, and the peak 8. If the
# RMS or the peak is over its number of medians here, the tensor is cut at the third number.
RMS_IN_MEDIANS, PEAK_IN_MEDIANS, CUT_IN_MEDIANS = 4, 64, 4


class Bin(NamedTuple):
    """One bin of the histogram: the elements whose magnitude is at least `top / 2` and under `top`."""

    top: float
    rms: float
    elements: int


def outlier_cutoffs(values: Tensor) -> Iterator[tuple[float, float]]:
    """Yields each magnitude at which to cut a float64 tensor, largest first, and the median of the values under it."""
    for rest in without_outliers(bins_of(exponent_counts(values))):
        yield rest[-1].top, _median_of(rest)


def exponent_counts(values: Tensor) -> Tensor:
    """Counts how many of these float64 values have each exponent. The counts of a tensor's chunks can be added up."""
    exponents = values.reshape(-1).view(torch.int64).bitwise_right_shift(52).bitwise_and_(EXPONENTS - 1)
    return torch.bincount(exponents, minlength=EXPONENTS)


def bins_of(counts: Tensor) -> list[Bin]:
    """Returns the bins that hold a finite value other than zero, from the smallest up."""
    used = counts[:-2].nonzero().flatten()
    pairs = zip(used.tolist(), counts[used].tolist(), strict=True)
    return [Bin(2.0 ** (exponent - 1022), 2.0 ** (exponent - 1022.5), count) for exponent, count in pairs if exponent]


def without_outliers(bins: list[Bin]) -> Iterator[list[Bin]]:
    """Yields the bins that are left each time that the largest outliers are taken away."""
    for _ in range(MAX_GAPS):
        small = _under_a_gap(bins)
        if not small:
            break
        bins = small
        yield bins
    if count_of(bins) > 2 * SMALL_GROUP:
        median = _median_of(bins)
        if rms_of(bins) > RMS_IN_MEDIANS * median or bins[-1].rms > PEAK_IN_MEDIANS * median:
            yield [each for each in bins if each.rms < CUT_IN_MEDIANS * median]


def _under_a_gap(bins: list[Bin]) -> list[Bin]:
    """Returns the bins that lie under the highest gap in the histogram, or none if there is no gap."""
    rms = rms_of(bins)
    small = [each for each in bins if each.rms < rms / 2]
    if small and rms > rms_of(small) * _least_gap(small, bins, widest=OUTLIER_RATIO**3):
        return small
    # Outliers of many sizes leave no gap under the RMS, but one further down, between two neighbouring bins.
    for cut in range(len(bins) - 1, 0, -1):
        ratio = bins[cut].top / bins[cut - 1].top
        if ratio > OUTLIER_RATIO and ratio > _least_gap(bins[:cut], bins, widest=MASK_SIZE):
            return bins[:cut]
    return []


def _least_gap(small: list[Bin], bins: list[Bin], widest: float) -> float:
    """Returns the ratio of magnitudes under which the `small` elements are unlikely to lie by chance."""
    count = count_of(small)
    if count > SMALL_GROUP:
        return OUTLIER_RATIO
    unlikely = (math.comb(count_of(bins), count) / CHANCE_OF_GAP) ** (1 / count)
    return max(OUTLIER_RATIO, min(unlikely, widest))


def count_of(bins: list[Bin]) -> int:
    return sum([each.elements for each in bins])


def rms_of(bins: list[Bin]) -> float:
    return math.hypot(*[each.rms * each.elements**0.5 for each in bins]) / math.sqrt(count_of(bins) or 1)


def _median_of(bins: list[Bin]) -> float:
    """Returns the median magnitude, interpolated within its bin."""
    above = count_of(bins) / 2
    for each in reversed(bins):
        if above <= each.elements:
            return each.top * 0.5 ** (above / each.elements)
        above -= each.elements
    return 0.0
