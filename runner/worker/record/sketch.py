"""Reduces a tensor of any size to a sketch of 64 numbers.

The tensor is viewed as a matrix `X`, and its sketch is `R.T @ X @ C`, where `R` and `C` are fixed random matrices with
eight columns. This random projection is linear, so the relative distance of two sketches is about that of their
tensors. Every element has a part in it, and unlike a sum it also changes when elements change places.
"""

import hashlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from runner.worker.pytorch.tensors import as_real
from runner.worker.verify.float64 import Lazy

SIDE = 8  # A sketch is a square matrix of this size, flattened.
PIECE_ELEMENTS = 2**18  # About this many elements are read at a time.
# The exact value of a mask means nothing. An element counts as a mask if its magnitude is `ALWAYS_MASK` or more. So
# does one below `NEGATIVE_MASK`, such as -1e9, if all the other elements are smaller than `MAX_UNMASKED`.
ALWAYS_MASK = 1e20
NEGATIVE_MASK, MAX_UNMASKED = -1e8, 1e4


def hashed_weights(label: str, *shape: int) -> Tensor:
    """Returns nonzero numbers between -1 and 1. They come from a hash, as torch's generator may change with its
    version.
    """
    count = torch.Size(shape).numel()
    stream = bytearray(hashlib.shake_128(label.encode()).digest(count + 1))
    return torch.frombuffer(stream, dtype=torch.int8)[:count].view(shape).double().add_(0.5).div_(128)


def sketch_of(tensor: Tensor, under: float = math.inf) -> Tensor:
    """Returns the tensor's sketch. Elements whose magnitude is `under` or more are left out."""
    total = torch.zeros(SIDE, SIDE, dtype=torch.float64)
    tensor = torch.atleast_2d(as_real(tensor))
    if not tensor.numel():
        return total.flatten().float()
    width = tensor.shape[-1]
    columns = hashed_weights("columns", width, SIDE)
    rows = hashed_weights("rows", tensor.numel() // width, SIDE)
    start = 0
    for piece in _pieces_of(tensor):
        values = piece.double().reshape(-1, width)
        values = _with_masks_as_ones(values) if under == math.inf else _faded(values, under)
        total += rows[start : start + len(values)].T @ (values @ columns)
        start += len(values)
    return total.flatten().float()


def checksum_of(tensor: Tensor) -> Tensor:
    """Hashes the values of an integer or boolean tensor, whatever its dtype. Each of the 64 numbers is one byte."""
    digest = hashlib.sha512()
    for piece in _pieces_of(tensor):
        digest.update(piece.long().contiguous().numpy().astype("<i8").tobytes())
    return torch.tensor(list(digest.digest()), dtype=torch.float32)


def _pieces_of(tensor: Tensor) -> Iterator[Tensor]:
    """Yields a few rows at a time, dense and real, so that a lazy tensor is never held whole."""
    tensor = torch.atleast_2d(as_real(tensor))
    if tensor.numel():
        step = max(1, PIECE_ELEMENTS * len(tensor) // tensor.numel())
        for start in range(0, len(tensor), step):
            piece = tensor[start : start + step]
            yield piece.whole() if isinstance(piece, Lazy) else piece


def _with_masks_as_ones(values: Tensor) -> Tensor:
    """Replaces each mask by 1 or -1, which keeps its position and its sign."""
    if not values.abs().max() < ALWAYS_MASK:  # This is also true of NaN, which becomes 0.
        values = values.where(values.abs() < ALWAYS_MASK, values.sign().nan_to_num())
    if values.min() < NEGATIVE_MASK:
        unmasked = values.where(values >= NEGATIVE_MASK, 0)
        if 0 < unmasked.abs().max() < MAX_UNMASKED:
            return unmasked - (values < NEGATIVE_MASK).double()
    return values


def _faded(values: Tensor, cutoff: float) -> Tensor:
    """Fades elements out from half the cutoff on. At a sharp edge, rounding could move a whole element in or out."""
    values = values.nan_to_num(0, 0, 0)
    return values * (2 - 2 * values.abs() / cutoff).clamp(0, 1)
