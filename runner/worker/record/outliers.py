"""Finds the sizes at which a tensor's outliers end and its other elements begin.

An outlier, such as a mask of -1e9, makes up nearly all of a tensor's norm, so a sketch of the whole tensor cannot see
the other elements move. A record therefore keeps one more sketch for each cutoff, of the elements under it.
"""

import math

import torch
from torch import Tensor

from runner.worker.record.sketch import HUGE, pieces_of

DROWNED = 100  # elements are hard to see if the sum of all squares is this many times the sum of theirs
GAP = 8  # they are a group of their own if the cutoff is this many times their RMS; without outliers it is under 2
CHANCE = 1e-6  # a few elements may lie under a gap by chance, so fewer of them need a wider one
NOISE = 1e-6  # of the tensor's RMS, or of 1 if that is less: smaller elements may be zero but for rounding
LOWEST, HIGHEST = -150, 70  # the powers of two that float32's least number and `HUGE` lie between


def cutoffs_of(tensor: Tensor) -> list[float]:
    """Returns the cutoffs from the largest down. Most tensors have none."""
    counts, squares = _histogram(tensor)
    if not counts:
        return []
    visible = sum(squares.values())  # the sum of squares in the last sketch
    noise = NOISE * min(1.0, math.sqrt(visible / sum(counts.values())))
    counts = {power: count for power, count in counts.items() if 2.0**power > noise}
    cutoffs = []
    for power in range(max(counts), min(counts), -1):
        under = [other for other in counts if other < power]
        count, hidden = sum(counts[other] for other in under), sum(squares[other] for other in under)
        gap = 2.0 ** (power - 1) / math.sqrt(hidden / count)
        if visible > DROWNED * hidden and gap > max(GAP, CHANCE ** (-1 / count)):
            # Well under the outliers, and no further above the others than it need be.
            cutoff = 2.0 ** min(power - 2, max(under) + 2)
            cutoffs.append(float(f"{cutoff:.3g}"))  # as a record writes it
            visible = hidden
    return cutoffs


def _histogram(tensor: Tensor) -> tuple[dict[int, int], dict[int, float]]:
    """Counts the nonzero elements and sums their squares, by the least power of two that is over their size."""
    bins = HIGHEST - LOWEST
    counts, squares = torch.zeros(bins, dtype=torch.int64), torch.zeros(bins, dtype=torch.float64)
    for piece in pieces_of(tensor):
        sizes = piece.double().abs().nan_to_num(0).clamp(max=HUGE)
        sizes = sizes[sizes > 2.0**LOWEST]
        places = sizes.frexp().exponent - LOWEST
        counts += places.bincount(minlength=bins)
        squares += places.bincount(sizes.square(), minlength=bins)
    filled = counts.nonzero().flatten().tolist()
    return {n + LOWEST: int(counts[n]) for n in filled}, {n + LOWEST: float(squares[n]) for n in filled}
