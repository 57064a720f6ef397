"""Random fills have no reference. They are held against their distribution, at odds of 1e-12 of a false alarm."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from runner.core.reasons.excuses import ErrorSize
from runner.worker.verify.compare import Measure, defect, within, worst

LOG_ODDS = math.log(2e12)
BINS = 64


@dataclass(frozen=True)
class Distribution:
    low: float
    high: float  # for an unbounded distribution, where its tail is under 1e-20
    mean: float
    deviation: float
    kurtosis: float
    cdf: Callable[[Tensor], Tensor]
    of: Callable[[Tensor], Tensor] = torch.clone  # the function of the draws that follows the distribution


def uniform(low: float, high: float) -> Distribution:
    return Distribution(
        low, high, (low + high) / 2, (high - low) / math.sqrt(12), 1.8, lambda x: (x - low) / (high - low)
    )


def normal(mean: float, deviation: float) -> Distribution:
    low, high = mean - 10 * deviation, mean + 10 * deviation
    return Distribution(low, high, mean, deviation, 3, lambda x: torch.special.ndtr((x - mean) / deviation))


def exponential(rate: float) -> Distribution:
    return Distribution(0, 50 / rate, 1 / rate, 1 / rate, 9, lambda x: 1 - (-rate * x).exp())


def discrete(odds: dict[float, float]) -> Distribution:
    mean = sum(value * share for value, share in odds.items())
    second, fourth = (sum((value - mean) ** power * share for value, share in odds.items()) for power in (2, 4))

    def cdf(x: Tensor) -> Tensor:
        return torch.stack([(x >= value).double() * share for value, share in odds.items()]).sum(0)

    return Distribution(min(odds), max(odds), mean, math.sqrt(second), fourth / second**2, cdf)


def follows(distribution: Distribution, first: Tensor, second: Tensor) -> Measure:
    """Judge two fills, made one after the other."""
    roundoff = torch.finfo(first.dtype).eps / 2 if first.is_floating_point() else 0.0
    pair = distribution.of(torch.stack([first.double().flatten(), second.double().flatten()]))
    draws, count = pair.flatten(), pair.numel()
    if outside := int((~((draws >= distribution.low) & (draws <= distribution.high))).sum()):
        bounds = f"[{distribution.low:g}, {distribution.high:g}]"
        wrong = defect(f"{outside:,} of {count:,} draws are outside {bounds}, or were never written")
        return replace(wrong, size=ErrorSize(garbage=outside / count, error=0))
    scores = (pair - distribution.mean) / distribution.deviation

    def moment(what: str, terms: Tensor, expected: float, variance: float) -> Measure:
        # Bernstein's inequality, with room for a generator that truncates to the dtype rather than rounds.
        chance = (
            math.sqrt(2 * LOG_ODDS * variance / terms.numel()) + 2 * LOG_ODDS * distribution.kurtosis / terms.numel()
        )
        return within(what, abs(float(terms.mean()) - expected), chance + 4 * roundoff)

    edges = torch.linspace(float(draws.min()), float(draws.max()), BINS, dtype=torch.float64)[:-1]
    shares = torch.bucketize(draws, edges).bincount(minlength=BINS).cumsum(0)[:-1].double() / count
    distance = float((shares - distribution.cdf(edges)).abs().max())
    return worst(
        moment(f"the draws' mean is {draws.mean():.4g}, not {distribution.mean:.4g}", scores, 0, 1),
        moment(
            f"the draws' deviation is {draws.std():.4g}, not {distribution.deviation:.4g}",
            scores**2,
            1,
            distribution.kurtosis - 1,
        ),
        moment("two fills in a row are correlated", scores[0] * scores[1], 0, 1),
        moment("neighbouring draws are correlated", scores[:, 1:] * scores[:, :-1], 0, 1),
        within("the draws have another distribution", distance, math.sqrt(LOG_ODDS / 2 / count) + 4 * roundoff),
    )
