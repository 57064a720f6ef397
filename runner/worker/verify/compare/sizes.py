"""The size of a tensor, whole and without its outliers, which is what its errors are relative to."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.core.trusted import trusted
from runner.worker.verify.compare import outliers
from runner.worker.verify.compare.exact import as_real

CHUNK = 2**15  # elements held in float64 at a time: few enough for the cache, and for torch to use one thread
ROWS = 2**18  # elements in the rows that are read together
# Functions such as GELU have an absolute error of about this in float32, however small their result is. It is allowed
# for where a tensor is judged without its outliers, and shrinks with a tensor whose values are all under 1.
TAIL_ERROR = 2.0**-20
# A model's `finfo(x.dtype).min` is past this in the reference. It is a mask, and matches that of any other dtype.
ENDLESS = 1e150
# Small elements inherit error from larger ones. Unless they are a tensor's bulk, their limit is this many times wider.
INHERITED = 4


@dataclass(frozen=True)
class Size:
    """What errors are relative to: an L2 norm and a largest magnitude, of a tensor or of its smaller elements."""

    norm: float
    peak: float
    below: float = math.inf  # only elements whose right value is smaller than this are compared
    allowed: float = 0.0  # an absolute error that does not count
    bulk: bool = True  # they are most of the elements, a mask aside, and would hardly count in the whole tensor


@trusted()
def sizes_of(tensor: Tensor) -> list[Size]:
    """The size of the whole tensor, and then that of what is left each time that its outliers are taken away."""
    whole, counts = Size(0, 0), torch.zeros(outliers.EXPONENTS, dtype=torch.int64)
    for _, chunk in chunks_of(as_real(tensor)):
        whole = _grown(whole, chunk)
        counts += outliers.exponent_counts(chunk)
    bins = [each for each in outliers.bins_of(counts) if each.top < ENDLESS]
    unmasked = [each for each in bins if each.top <= outliers.MASK_SIZE] or bins
    allowed = TAIL_ERROR * min(1, unmasked[-1].top) if bins else 0
    sizes, bins = [whole], [each for each in bins if each.top > allowed]  # smaller values are as good as zero
    ordinary = outliers.count_of([each for each in unmasked if each.top > allowed])
    for rest in outliers.without_outliers(bins):
        count, rms, top = outliers.count_of(rest), outliers.rms_of(rest), rest[-1].top
        bulk = 2 * count > ordinary and outliers.OUTLIER_RATIO * rms < outliers.rms_of(bins)
        size = Size(rms * math.sqrt(count), top, top, allowed, bulk)
        if bulk or INHERITED * size.norm < whole.norm or INHERITED * top < whole.peak:
            sizes.append(size)
    return sizes


@trusted()
def size_of(tensor: Tensor) -> Size:
    """Of its finite elements, but for the masks that only float64 holds."""
    size = Size(0, 0)
    for _, chunk in chunks_of(as_real(tensor)):
        size = _grown(size, chunk)
    return size


def _grown(size: Size, chunk: Tensor) -> Size:
    if not math.isfinite(square := float(chunk.dot(chunk))):
        chunk = chunk.where(chunk.abs() < ENDLESS, 0)
        square = float(chunk.dot(chunk))
    lowest, highest = chunk.aminmax()
    return Size(math.sqrt(size.norm**2 + square), max(size.peak, -float(lowest), float(highest)))


def chunks_of(*tensors: Tensor) -> Iterator[tuple[Any, ...]]:
    """Where each chunk starts, and that chunk of each tensor in float64. A lazy tensor is read some rows at a time."""
    count = tensors[0].numel()
    rows = len(tensors[0]) if count > ROWS else 1
    step = max(1, ROWS * rows // max(count, 1))
    for row in range(0, rows, step):
        flat = [(tensor[row : row + step] if rows > 1 else tensor).contiguous().view(-1) for tensor in tensors]
        for start in range(0, len(flat[0]), CHUNK):
            yield row * count // rows + start, *(values[start : start + CHUNK].double() for values in flat)
