"""Finds the sizes at which a tensor's outliers end and its other elements begin.

An outlier, such as a mask of -1e9, makes up nearly all of a tensor's norm, so a sketch of the whole tensor cannot see
the other elements move. A record therefore keeps one more sketch for each cutoff, of the elements under it.
A cutoff lies in an empty gap, so that rounding carries no element across it in a later run.
"""

from torch import Tensor

from runner.worker.record.sketch import HUGE, pieces_of
from runner.worker.verify.outliers import bins_of, count_of, exponent_counts, rms_of

DROWNED = 100  # elements are hard to see if the sum of all squares is this many times the sum of theirs
GAP = 8  # they are a group of their own if the cutoff is this many times their RMS; without outliers it is under 2
CHANCE = 1e-6  # a few elements may lie under a gap by chance, so fewer of them need a wider one
NOISE = 1e-6  # of the tensor's RMS, or of 1 if that is less: smaller elements may be zero but for rounding


def cutoffs_of(tensor: Tensor) -> list[float]:
    """Returns the cutoffs from the largest down. Most tensors have none."""
    if not tensor.numel():
        return []
    counts = (exponent_counts(piece.double().clamp(-HUGE, HUGE)) for piece in pieces_of(tensor))
    bins = bins_of(sum(counts, next(counts)))
    noise = NOISE * min(1.0, rms_of(bins))
    visible = bins = [each for each in bins if each.top > noise]  # what the last sketch holds
    cutoffs = []
    for cut in range(len(bins) - 1, 0, -1):
        under, least_outlier = bins[:cut], bins[cut].top / 2
        drowned = count_of(visible) * rms_of(visible) ** 2 > DROWNED * count_of(under) * rms_of(under) ** 2
        if drowned and least_outlier / rms_of(under) > max(GAP, CHANCE ** (-1 / count_of(under))):
            # Well under the outliers, and no further above the others than it need be.
            cutoff = min(least_outlier / 2, 4 * under[-1].top)
            cutoffs.append(float(f"{cutoff:.3g}"))  # as a record writes it
            visible = under
    return cutoffs
