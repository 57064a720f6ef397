"""Reduces a tensor to a fingerprint and a sketch, in two stages.

The first runs on the tensor's device, and does not wait for it. It multiplies the elements by fixed random signs and
adds them into WIDTH sums (a CountSketch), and it adds their bits with fixed random weights. It uses no matrix product,
whose precision the job may have lowered. The second stage runs on the host, for many tensors at once.

A record must not give data away. So an integer tensor gets no sketch, a small one gets a short fingerprint that many
tensors share, and a sketch has at most a quarter as many numbers as its tensor, unless that is a single number.
"""

import base64
import hashlib
import math
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from runner.core.stored.trace import PROJECTIONS
from runner.worker.watch.ranks.sketches import from_bytes

WIDTH = 127  # It is prime, so that each column of a tensor is spread over all the sums.
BLOCK = WIDTH * 1024  # Each block of this many elements takes its weights from one place further on,
SHIFTS = 2**16  # and after this many blocks from the start again.
BLOCKS_AT_ONCE = 64  # An accelerator takes this many in one launch. The CPU takes one, which fits its cache.
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


class Fold(NamedTuple):
    """What the first stage leaves on the device."""

    elements: int
    bits: Tensor
    sums: Tensor | None


def fold(tensor: Tensor) -> Fold | None:
    """Returns None for a dtype whose values cannot be read. The order of the elements in memory does not matter."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if flat.is_complex():
        flat = torch.view_as_real(flat).reshape(-1)
    if flat.dtype in INTEGERS:
        return Fold(flat.numel(), _weighted_sums(flat.long(), torch.int64, 1), None)
    if str(flat.dtype).startswith("torch.float8"):
        flat = flat.float()
    if flat.dtype not in FLOATS:
        return None
    bits = _weighted_sums(_as_words(flat), torch.int64, 1)
    return Fold(flat.numel(), bits, _weighted_sums(flat, torch.float32, WIDTH).float())


def combined(folds: Sequence[Fold]) -> Fold:
    """Returns one fold that stands for several floating-point tensors, in any order."""
    device = folds[0].bits.device
    bits = torch.stack([one.bits.to(device) for one in folds]).sum(0)
    sums = torch.stack([one.sums.to(device) for one in folds if one.sums is not None]).sum(0)
    return Fold(sum(one.elements for one in folds), bits, sums)


def finish(folds: Sequence[Fold]) -> list[tuple[str, float | None, str]]:
    """Returns the fingerprint, the norm and the sketch of each of these folds of one device, which it waits for."""
    all_bits = torch.cat([one.bits for one in folds]).tolist()
    floats = [one.sums for one in folds if one.sums is not None]
    sums = torch.stack(floats).cpu().double() if floats else torch.zeros(0, WIDTH, dtype=torch.float64, device="cpu")
    measured = zip(sums.norm(dim=1).tolist(), (sums @ _projections()).float().tolist(), strict=True)
    finished: list[tuple[str, float | None, str]] = []
    for one, bits in zip(folds, all_bits, strict=True):
        digits = min(max(one.elements // 8, 2), 8) if one.sums is None else min(max(one.elements, 4), 16)
        fingerprint = hashlib.sha256(str(bits).encode()).hexdigest()[:digits]
        norm, projections = (math.nan, []) if one.sums is None else next(measured)
        kept = projections[: max(one.elements // 4, 1)]
        if math.isfinite(norm + sum(kept)):
            sketch = base64.b64encode(struct.pack(f"<{len(kept)}f", *kept)).decode()
            finished.append((fingerprint, float(f"{norm:.2g}"), sketch))
        else:
            finished.append((fingerprint, None, ""))
    return finished


def _as_words(flat: Tensor) -> Tensor:
    """Returns the bits of a contiguous vector as 64-bit integers, with zeros to fill the last."""
    per_word = 8 // flat.itemsize
    if (missing := -flat.numel() % per_word) or flat.storage_offset() % per_word or flat.numel() < 2:
        flat = torch.cat([flat, flat.new_zeros(missing or per_word)])
    return flat.view(torch.int64)


def _weighted_sums(flat: Tensor, dtype: torch.dtype, width: int) -> Tensor:
    whole, rest = divmod(flat.numel(), BLOCK)
    terms = (flat[whole * BLOCK :] if whole else flat) * _some_weights(flat.device, dtype, whole % SHIFTS, rest)
    if missing := -rest % width:
        terms = torch.constant_pad_nd(terms, (0, missing))
    total = terms.view(-1, width).sum(0)
    at_once = 1 if flat.is_cpu else BLOCKS_AT_ONCE
    for first in range(0, whole, at_once):
        shape = (min(at_once, whole - first), BLOCK)
        weights = _weights(flat.device, dtype).as_strided(shape, (1, 1), first % SHIFTS)
        total += (flat[first * BLOCK : (first + shape[0]) * BLOCK].view(shape) * weights).view(-1, width).sum(0)
    return total


@lru_cache(1024)
def _some_weights(device: torch.device, dtype: torch.dtype, start: int, count: int) -> Tensor:
    return _weights(device, dtype)[start : start + count]


@cache
def _weights(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns odd integers, or signs. They come from a hash, as torch's generator may change with its version."""
    odd = from_bytes(hashlib.shake_128(b"trace").digest(8 * (BLOCK + SHIFTS)), torch.int64) | 1
    return (odd if dtype is torch.int64 else (odd.sign() * odd[0].sign()).to(dtype)).to(device)


@cache
def _projections() -> Tensor:
    """Returns weights with an RMS of 1. The first is 1, so that the sketch of a single number is that number."""
    drawn = from_bytes(hashlib.shake_128(b"projections").digest(2 * WIDTH * PROJECTIONS), torch.int16).double()
    weights = (drawn / 2**15 + drawn.sign()) / math.sqrt(7 / 3)
    weights[0] = 1
    return weights.view(WIDTH, PROJECTIONS)
