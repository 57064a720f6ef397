"""Makes seeded operands in float64 on the CPU, in named ranges of values.

The dtype under test holds each value exactly, so the reference and the device get the very same inputs.
"""

import math
import random
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from runner.worker.checks.kernels.table import Operand

# Operands are cut from a pool of this many values. It is a prime, so a larger operand never repeats with a tile's size.
POOL_SIZE = 2**17 - 1
# The pool of the range `distinct` has this many values. It is a prime too, and bf16 has 2,048 values whose magnitude is
# between 2^-6 and 4.
DISTINCT_COUNT = 2039
# The `deep` ranges shift logits down by this much. In float32, exp(-120) is zero and exp(120) is infinite.
DEEP_LOGIT = 120
# The range `far` has this mean. It magnifies rounding error 512 times in a stable variance, and 512 squared times in
# one that is computed as mean(x^2) - mean(x)^2. In float32 the second is then some percent off.
FAR_MEAN = 512
SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, 3.0, math.inf, -math.inf, math.nan)

# Each range maps draws that are uniform in (-1, 1) to its values. The last bit of each value is then set, so that none
# lies on a kink (0, 1/2, 1, 3, 6), where the gradient is a matter of convention.
RANGES: dict[str, Callable[[Tensor, torch.finfo], Tensor]] = {
    "unit": lambda draws, _: draws * 2,
    "small": lambda draws, _: draws / 64,
    "weights": lambda draws, _: draws / 4,
    "tens": lambda draws, _: draws * 10,
    "hundreds": lambda draws, _: draws * 128,
    "tiny": lambda draws, dtype: draws * dtype.tiny**0.25,
    "vast": lambda draws, dtype: draws * dtype.max**0.25,
    "positive": lambda draws, _: draws + 1.25,
    "nonzero": lambda draws, _: draws + draws.sign() / 2,
    "near-one": lambda draws, _: 1 + draws / 8,
    "fraction": lambda draws, _: 0.5 + draws * 0.45,
    "spread": lambda draws, _: 2 ** (draws * 6),
    "shifted": lambda draws, _: draws * 2 + 8,
    "far": lambda draws, _: draws * 2 + FAR_MEAN,
    "deep": lambda draws, _: draws * 2 - DEEP_LOGIT,
    "negative": lambda draws, _: draws - 1.25,
    # Their variance is near a norm's epsilon. fp16 gets larger ones, as it could not hold their squares.
    "faint": lambda draws, dtype: draws * max(2**-9, dtype.tiny**0.25),
    # A running sum of such values is rounded the same way at each step, so its errors do not average out.
    # Neither 0.9 nor its square is near a power of two, whose multiples would be added exactly.
    "level": lambda draws, _: 0.9 + draws / 64,
}
# These ranges map the same draws to round values, whose last bit is left as it is.
ROUND_RANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "halves": lambda draws: (draws * 8).round() / 2 + 0.0,  # adding 0.0 removes -0.0, which devices sort differently
    "eighths": lambda draws: (draws * 5).floor() / 4 + 1 / 8,  # odd multiples of 1/8, up to 9/8
    "signs": lambda draws: (draws > 0) * 2 - 1,  # integers, since losses test them for equality with 1
    "special": lambda draws: draws.new_tensor(SPECIAL)[(draws.abs() * len(SPECIAL)).long()],
    "nan": lambda draws: torch.full_like(draws, math.nan),
    "ones": torch.ones_like,
    "zeros": torch.zeros_like,
}


def _heavy_ends(values: Tensor) -> Tensor:
    """Scales up both ends of the longest axis, so that losing the first or last term of a long sum shows."""
    length = max(values.shape)
    axis = values.shape.index(length)
    for end in (0, length - 1):
        values.select(axis, end).mul_(2 ** round(math.log2(length) / 4))
    return values


def _deep_logits(sign: int) -> Callable[[Tensor], Tensor]:
    """Returns a range for a query or a key. With opposite signs, their first features add about -120 to each logit."""

    def set_first_feature(values: Tensor) -> Tensor:
        values[..., 0] = sign * round(math.sqrt(DEEP_LOGIT * math.sqrt(values.shape[-1])))
        return values

    return set_first_feature


def _mask(values: Tensor) -> Tensor:
    """Returns a mask with no row that is all false, since attention kernels disagree about such a row."""
    kept = values > -0.5
    kept[..., 0] = True
    return kept


# These ranges depend on an element's position. Each takes an operand of `unit` values, which it may change in place.
SHAPED_RANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "ends": _heavy_ends,
    "deep-query": _deep_logits(1),
    "deep-key": _deep_logits(-1),
    "mask": _mask,
    "gaps": lambda values: values.masked_fill(~_mask(values), math.nan),
    "holes": lambda values: values.masked_fill(~_mask(values), -math.inf),
}


class OperandGenerator:
    """Draws the operands of one sample. The same seed and key give the same operands, whatever else is swept."""

    def __init__(self, seed: int, key: str, dtype: torch.dtype) -> None:
        self._seed, self._dtype = seed, dtype
        self._random = random.Random(f"{seed} {key}")

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._random.getrandbits(32))

    def draw(self, operand: Operand, values: str = "unit") -> Tensor:
        """Returns an operand in its own range if it has one, and otherwise in the range `values`."""
        values = operand.values or values
        count = math.prod(operand.shape)
        if values == "unique":  # These are indices without repeats. The range "distinct" is for floats.
            return torch.randperm(operand.below, generator=self.generator())[:count].reshape(operand.shape)
        if operand.below:  # The operand holds indices below this number.
            drawn = torch.randint(operand.below, (count,), generator=self.generator())
            drawn[-1] = operand.below - 1  # so that the largest index is always tested
            return drawn.reshape(operand.shape)
        if values in SHAPED_RANGES:
            return SHAPED_RANGES[values](self.draw(Operand(operand.shape, dtype=operand.dtype)).clone())
        pool = _pool(self._seed, values, operand.dtype or self._dtype)
        start = self._random.randrange(len(pool))
        if start + count > len(pool):
            pool = pool.roll(-start).repeat(math.ceil(count / len(pool)))
            start = 0
        return pool[start : start + count].view(operand.shape)


@lru_cache(maxsize=64)
def _pool(seed: int, values: str, dtype: torch.dtype) -> Tensor:
    """Returns the values from which operands are cut, which is many times faster than drawing each operand."""
    generator = torch.Generator().manual_seed(seed)
    if values == "distinct":
        # The bits of each number give a bf16 significand, an exponent and a sign. No two are equal, so nothing ties.
        order = torch.randperm(DISTINCT_COUNT, generator=generator).double()
        return (1 + order % 128 / 128) * 2 ** (order // 128 % 8 - 6) * (1 - 2 * (order // 1024))
    draws = torch.rand(POOL_SIZE, dtype=torch.float64, generator=generator) * 2 - 1
    if values in ROUND_RANGES:
        return ROUND_RANGES[values](draws)
    stored = RANGES[values](draws, torch.finfo(dtype)).to(dtype)
    bits = stored.view(torch.int32 if dtype.itemsize == 4 else torch.int16)
    return (bits | 1).view(dtype).double()
