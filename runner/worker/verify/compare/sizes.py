"""Measures the size of a tensor, whole and without its outliers. Errors are relative to that size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from runner.core.trusted import trusted
from runner.worker.pytorch.tensors import CHUNK, as_real
from runner.worker.verify.compare import outliers

# A large tensor is read in groups of rows of about this many elements, as a `LazyUpcast` computes them on demand.
ROWS = 2**18
# Functions such as GELU have an absolute error of about this in float32, however small their result is. It is allowed
# for where a tensor is judged without its outliers, and shrinks with a tensor whose values are all under 1.
SMALL_VALUE_ERROR = 2.0**-20
# A model's `finfo(x.dtype).min` is beyond this magnitude in the float64 reference. Such a value is a mask, and matches
# the mask of any other dtype.
FLOAT64_MASK = 1e150
# Small elements inherit error from larger ones. Unless they are a tensor's bulk, their limit is this many times wider.
INHERITED_ERROR_FACTOR = 4


@dataclass(frozen=True)
class Size:
    """The L2 norm and the largest magnitude of a tensor, or of the elements under its outliers.

    Without the outliers, both are estimated from a histogram of exponents.
    """

    norm: float
    peak: float
    below: float = math.inf  # Only the elements whose right value is smaller than this are compared.
    allowed: float = 0.0  # An absolute error up to this does not count.
    bulk: bool = True  # These are the whole tensor, or most of its unmasked elements, which its outliers dwarf.


@trusted()
def sizes_of(tensor: Tensor) -> list[Size]:
    """Returns the size of the whole tensor, and then the size of what is left each time that outliers are removed."""
    whole = Size(0, 0)
    counts = torch.zeros(outliers.EXPONENTS, dtype=torch.int64)
    for _, (chunk,) in chunks_of(as_real(tensor)):
        whole = _including(whole, chunk)
        counts += outliers.exponent_counts(chunk)
    bins = [each for each in outliers.bins_of(counts) if each.top < FLOAT64_MASK]
    return [whole, *_sizes_without_outliers(whole, bins)]


def _sizes_without_outliers(whole: Size, bins: list[outliers.Bin]) -> Iterator[Size]:
    if not bins:
        return
    unmasked = [each for each in bins if each.top <= outliers.MASK_SIZE] or bins
    allowed = SMALL_VALUE_ERROR * min(1, unmasked[-1].top)
    bins = [each for each in bins if each.top > allowed]  # Smaller values are as good as zero.
    unmasked_count = outliers.count_of([each for each in unmasked if each.top > allowed])
    for rest in outliers.without_outliers(bins):
        count, rms, top = outliers.count_of(rest), outliers.rms_of(rest), rest[-1].top
        bulk = 2 * count > unmasked_count and outliers.OUTLIER_RATIO * rms < outliers.rms_of(bins)
        norm = rms * math.sqrt(count)
        # A size is of use only if it makes a limit tighter than that of the whole tensor.
        if bulk or INHERITED_ERROR_FACTOR * norm < whole.norm or INHERITED_ERROR_FACTOR * top < whole.peak:
            yield Size(norm, peak=top, below=top, allowed=allowed, bulk=bulk)


@trusted()
def size_of(tensor: Tensor) -> Size:
    """Returns the size of a tensor's finite elements, without the masks that only float64 can hold."""
    size = Size(0, 0)
    for _, (chunk,) in chunks_of(as_real(tensor)):
        size = _including(size, chunk)
    return size


def _including(size: Size, chunk: Tensor) -> Size:
    square = float(chunk.dot(chunk))
    if not math.isfinite(square):
        chunk = chunk.where(chunk.abs() < FLOAT64_MASK, 0)
        square = float(chunk.dot(chunk))
    lowest, highest = chunk.aminmax()
    return Size(math.sqrt(size.norm**2 + square), max(size.peak, -float(lowest), float(highest)))


def chunks_of(*tensors: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
    """Yields the flat index at which each chunk starts, and that chunk of each tensor in float64."""
    count = tensors[0].numel()
    rows = len(tensors[0]) if count > ROWS else 1
    step = max(1, ROWS * rows // max(count, 1))
    for row in range(0, rows, step):
        flat = [(tensor[row : row + step] if rows > 1 else tensor).contiguous().view(-1) for tensor in tensors]
        for start in range(0, len(flat[0]), CHUNK):
            yield row * count // rows + start, [values[start : start + CHUNK].double() for values in flat]
