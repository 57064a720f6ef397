"""64 numbers that stand for a tensor of any size: two sketches are about as far apart as their tensors are."""

import hashlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from runner.worker.verify.compare import as_real
from runner.worker.verify.float64 import Lazy

SIDE = 8
PIECE = 2**18  # elements that are read at a time
HUGE = 1e20  # anything larger is a mask, whose exact value means nothing
MASK, ORDINARY = -1e8, 1e4  # so is anything under the first, such as -1e9, among values within the second


def weights(label: str, *shape: int) -> Tensor:
    """Between -1 and 1, and never 0. From a hash, since torch's random numbers may change with its version."""
    count = torch.Size(shape).numel()
    stream = bytearray(hashlib.shake_128(label.encode()).digest(count + 1))
    return torch.frombuffer(stream, dtype=torch.int8)[:count].view(shape).double().add_(0.5).div_(128)


def sketch_of(tensor: Tensor, under: float = math.inf) -> Tensor:
    """Mixes its rows and its columns down to eight each. Elements as large as `under` are left out."""
    total = torch.zeros(SIDE, SIDE, dtype=torch.float64)
    tensor = torch.atleast_2d(as_real(tensor))
    if not tensor.numel():
        return total.flatten().float()
    width, start = tensor.shape[-1], 0
    columns, rows = weights("columns", width, SIDE), weights("rows", tensor.numel() // width, SIDE)
    for piece in pieces_of(tensor):
        values = piece.double().reshape(-1, width)
        values = _with_masks_as_ones(values) if under == math.inf else _faded(values, under)
        total += rows[start : start + len(values)].T @ (values @ columns)
        start += len(values)
    return total.flatten().float()


def checksum_of(tensor: Tensor) -> Tensor:
    """Hashes the values of an integer or boolean tensor, whatever its dtype. Each of the 64 numbers is one byte."""
    digest = hashlib.sha512()
    for piece in pieces_of(tensor):
        digest.update(piece.long().contiguous().numpy().astype("<i8").tobytes())
    return torch.tensor(list(digest.digest()), dtype=torch.float32)


def pieces_of(tensor: Tensor) -> Iterator[Tensor]:
    """Yields a few rows at a time, dense and real, so that a lazy tensor is never held whole."""
    tensor = torch.atleast_2d(as_real(tensor))
    if tensor.numel():
        step = max(1, PIECE * len(tensor) // tensor.numel())
        for start in range(0, len(tensor), step):
            piece = tensor[start : start + step]
            yield piece.whole() if isinstance(piece, Lazy) else piece


def _with_masks_as_ones(values: Tensor) -> Tensor:
    """Keeps only the place and the sign of a mask."""
    if not values.abs().max() < HUGE:
        values = values.where(values.abs() < HUGE, values.sign().nan_to_num())
    if values.min() < MASK and 0 < (rest := values.where(values >= MASK, 0)).abs().max() < ORDINARY:
        values = rest - (values < MASK).double()
    return values


def _faded(values: Tensor, cutoff: float) -> Tensor:
    """Fades elements out from half the cutoff on. At a sharp edge, rounding could move a whole element in or out."""
    values = values.nan_to_num(0, 0, 0)
    return values * (2 - 2 * values.abs() / cutoff).clamp(0, 1)
