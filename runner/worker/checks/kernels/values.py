"""Seeded operands, made in float64 on the CPU from values that the dtype under test holds exactly."""

import math
import random
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from runner.worker.checks.kernels.table import Operand

POOL = 2**17 - 1  # a prime, so that an operand larger than the pool repeats in step with no tile
DISTINCT = 2039  # a prime too; bf16 has 2,048 values of a magnitude between 2^-6 and 4
DEEP_LOGIT = 120  # exp(-120) is zero in float32, and exp(120) infinite
# A mean of this size magnifies rounding 512 times in a sound variance, and 512 squared times in one that is taken as
# the mean square less the squared mean. In float32 the second is then some percent off.
FAR_MEAN = 512
SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, 3.0, math.inf, -math.inf, math.nan)

# From draws that are uniform in (-1, 1).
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
}
# These keep their round values. In the ranges above every value is odd in its last bit, so none lies on a kink
# (0, 1/2, 1, 3, 6), where the gradient is a matter of convention.
ROUND_RANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "halves": lambda draws: (draws * 8).round() / 2 + 0.0,  # no -0.0, which devices sort differently
    "eighths": lambda draws: (draws * 5).floor() / 4 + 1 / 8,  # odd ones, up to 9/8
    "signs": lambda draws: (draws > 0) * 2 - 1,  # integers, as losses compare them with 1
    "special": lambda draws: draws.new_tensor(SPECIAL)[(draws.abs() * len(SPECIAL)).long()],
    "nan": lambda draws: torch.full_like(draws, math.nan),
    "ones": torch.ones_like,
}


def _heavy_ends(values: Tensor) -> Tensor:
    """A kernel that loses the last term of a long sum loses a visible share of the result."""
    axis = values.shape.index(length := max(values.shape))
    for end in (0, length - 1):
        values.select(axis, end).mul_(2 ** round(math.log2(length) / 4))
    return values


def _leading(sign: int) -> Callable[[Tensor], Tensor]:
    """The first features of a query and a key that together shift every logit by about -120."""

    def lead(values: Tensor) -> Tensor:
        values[..., 0] = sign * round(math.sqrt(DEEP_LOGIT * math.sqrt(values.shape[-1])))
        return values

    return lead


def _mask(values: Tensor) -> Tensor:
    """No row is all false: implementations disagree about attention to nothing."""
    kept = values > -0.5
    kept[..., 0] = True
    return kept


# From unit values of the operand's shape.
SHAPED_RANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "ends": _heavy_ends,
    "deep-query": _leading(1),
    "deep-key": _leading(-1),
    "mask": _mask,
    "gaps": lambda values: values.masked_fill(~_mask(values), math.nan),
    "holes": lambda values: values.masked_fill(~_mask(values), -math.inf),
}


class Source:
    """The same seed and key give the same operands, whatever else is swept."""

    def __init__(self, seed: int, key: str, dtype: torch.dtype) -> None:
        self._seed, self._dtype = seed, dtype
        self._random = random.Random(f"{seed} {key}")

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._random.getrandbits(32))

    def draw(self, operand: Operand, values: str = "unit") -> Tensor:
        values, count = operand.values or values, math.prod(operand.shape)
        if values == "unique":
            return torch.randperm(operand.below, generator=self.generator())[:count].reshape(operand.shape)
        if operand.below:
            drawn = torch.randint(operand.below, (count,), generator=self.generator())
            drawn[-1] = operand.below - 1
            return drawn.reshape(operand.shape)
        if values in SHAPED_RANGES:
            return SHAPED_RANGES[values](self.draw(Operand(operand.shape)).clone())
        pool = _pool(self._seed, values, self._dtype)
        start = self._random.randrange(len(pool))
        if start + count > len(pool):
            pool, start = pool.roll(-start).repeat(math.ceil(count / len(pool))), 0
        return pool[start : start + count].view(operand.shape)


@lru_cache(maxsize=64)
def _pool(seed: int, values: str, dtype: torch.dtype) -> Tensor:
    """Operands are cut from this, which is many times faster than drawing each."""
    generator = torch.Generator().manual_seed(seed)
    if values == "distinct":  # no two within DISTINCT places of each other are equal, so nothing ties
        order = torch.randperm(DISTINCT, generator=generator).double()
        return (1 + order % 128 / 128) * 2 ** (order // 128 % 8 - 6) * (1 - 2 * (order // 1024))
    draws = torch.rand(POOL, dtype=torch.float64, generator=generator) * 2 - 1
    if values in ROUND_RANGES:
        return ROUND_RANGES[values](draws)
    stored = RANGES[values](draws, torch.finfo(dtype)).to(dtype)
    return (stored.view(torch.int32 if dtype.itemsize == 4 else torch.int16) | 1).view(dtype).double()
