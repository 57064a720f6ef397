"""Finding a tensor's outliers, so that they cannot set the limits of its other elements.

Errors are judged relative to the size of a tensor. One mask of -1e9, or one huge channel, makes that size so large that
every other element could be anything. So the elements under the outliers are judged again by themselves, and again if
they have outliers of their own. This module says where to cut, from a histogram of the values' binary exponents.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

EXPONENTS = 2048  # that a float64 can have. The first stands for zero, and the last for infinity and NaN.
# A tensor has outliers if its RMS is this many times the RMS of its small elements (those under half its RMS).
# For normally distributed values the ratio is about 3.5.
OUTLIER_RATIO = 8
HANDFUL = 16  # so few elements may all be small by chance, and need a wider gap
CHANCE = 1e-6  # that they are
MASK_SIZE = 2.0**13  # a value of this size among smaller ones is taken for a mask
MOST_GAPS = 4  # such as a mask, then a huge token, then a huge channel
# Outliers that leave no such gap show against the median. For normal values the RMS is 1.5 medians, and the peak 8.
RMS_IN_MEDIANS, PEAK_IN_MEDIANS, CUT_IN_MEDIANS = 4, 64, 4


class Bin(NamedTuple):
    """The elements whose magnitude is at least half of `top`, and under it."""

    top: float
    rms: float
    elements: int


def exponent_counts(values: Tensor) -> Tensor:
    """How many of these float64 values have each exponent. The counts of a tensor's chunks can be added up."""
    exponents = values.reshape(-1).view(torch.int64).bitwise_right_shift(52).bitwise_and_(EXPONENTS - 1)
    return torch.bincount(exponents, minlength=EXPONENTS)


def bins_of(counts: Tensor) -> list[Bin]:
    """The bins that hold a finite value other than zero, from the smallest up."""
    used = counts[:-2].nonzero().flatten()
    pairs = zip(used.tolist(), counts[used].tolist(), strict=True)
    return [Bin(2.0 ** (exponent - 1022), 2.0 ** (exponent - 1022.5), count) for exponent, count in pairs if exponent]


def without_outliers(bins: list[Bin]) -> Iterator[list[Bin]]:
    """Yields the bins that are left each time that the largest outliers are taken away."""
    for _ in range(MOST_GAPS):
        if not (small := _under_a_gap(bins)):
            break
        yield (bins := small)
    if count_of(bins) > 2 * HANDFUL:
        median = median_of(bins)
        if rms_of(bins) > RMS_IN_MEDIANS * median or bins[-1].rms > PEAK_IN_MEDIANS * median:
            yield [each for each in bins if each.rms < CUT_IN_MEDIANS * median]


def _under_a_gap(bins: list[Bin]) -> list[Bin]:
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
    """The gap under which so many elements are unlikely to lie by chance."""
    if (count := count_of(small)) > HANDFUL:
        return OUTLIER_RATIO
    return max(OUTLIER_RATIO, min((math.comb(count_of(bins), count) / CHANCE) ** (1 / count), widest))


def count_of(bins: list[Bin]) -> int:
    return sum([each.elements for each in bins])


def rms_of(bins: list[Bin]) -> float:
    return math.hypot(*[each.rms * each.elements**0.5 for each in bins]) / math.sqrt(count_of(bins) or 1)


def median_of(bins: list[Bin]) -> float:
    """Interpolated within its bin."""
    above = count_of(bins) / 2
    for each in reversed(bins):
        if above <= each.elements:
            return each.top * 0.5 ** (above / each.elements)
        above -= each.elements
    return 0.0
