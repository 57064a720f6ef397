"""Judges the draws of a random op, which has no reference, by the distribution that they should follow.

The draws must lie in the distribution's support. Their mean, their standard deviation, their correlations and their
cumulative distribution must each be as close to the right one as chance allows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from runner.core.reasons.excuses import ErrorSize
from runner.worker.verify.compare import Measure, defect, within, worst

# This is log(2 / p), as it appears in the two-sided bounds below, for a probability p = 1e-12 of a false alarm.
LOG_ODDS = math.log(2e12)
# The cumulative distribution is compared at the edges of this many bins. The value is empirical.
BINS = 64


@dataclass(frozen=True)
class Distribution:
    low: float
    high: float  # an unbounded distribution is cut off where its tail has a probability under 1e-20
    mean: float
    deviation: float
    kurtosis: float
    cdf: Callable[[Tensor], Tensor]
    transform: Callable[[Tensor], Tensor] = torch.clone  # is applied to the draws before they are judged


def uniform(low: float, high: float) -> Distribution:
    width = high - low
    return Distribution(low, high, (low + high) / 2, width / math.sqrt(12), 1.8, lambda x: (x - low) / width)


def normal(mean: float, deviation: float) -> Distribution:
    low, high = mean - 10 * deviation, mean + 10 * deviation
    return Distribution(low, high, mean, deviation, 3, lambda x: torch.special.ndtr((x - mean) / deviation))


def exponential(rate: float) -> Distribution:
    return Distribution(0, 50 / rate, 1 / rate, 1 / rate, 9, lambda x: 1 - (-rate * x).exp())


def discrete(odds: dict[float, float]) -> Distribution:
    """Returns the distribution in which each key of `odds` has the given probability."""
    mean = sum(value * share for value, share in odds.items())
    variance = sum((value - mean) ** 2 * share for value, share in odds.items())
    fourth_moment = sum((value - mean) ** 4 * share for value, share in odds.items())

    def cdf(x: Tensor) -> Tensor:
        return torch.stack([(x >= value).double() * share for value, share in odds.items()]).sum(0)

    return Distribution(min(odds), max(odds), mean, math.sqrt(variance), fourth_moment / variance**2, cdf)


def measure_draws(distribution: Distribution, first: Tensor, second: Tensor) -> Measure:
    """Returns the worst test of two tensors of draws, which were made one after the other."""
    roundoff = torch.finfo(first.dtype).eps / 2 if first.is_floating_point() else 0.0
    pair = distribution.transform(torch.stack([first.double().flatten(), second.double().flatten()]))
    draws = pair.flatten()
    count = len(draws)
    inside = (draws >= distribution.low) & (draws <= distribution.high)
    if outside := count - int(inside.sum()):
        bounds = f"[{distribution.low:g}, {distribution.high:g}]"
        wrong = defect(f"{outside:,} of {count:,} draws are outside {bounds}, or were never written")
        return replace(wrong, size=ErrorSize(garbage=outside / count, error=0))
    scores = (pair - distribution.mean) / distribution.deviation

    def moment(what: str, terms: Tensor, expected: float, variance: float) -> Measure:
        # The limit is Bernstein's inequality, with room for a generator that truncates to the dtype and does not round.
        n = terms.numel()
        chance = math.sqrt(2 * LOG_ODDS * variance / n) + 2 * LOG_ODDS * distribution.kurtosis / n
        return within(what, abs(float(terms.mean()) - expected), chance + 4 * roundoff)

    # This is the Kolmogorov-Smirnov distance. Its limit is the Dvoretzky-Kiefer-Wolfowitz inequality.
    edges = torch.linspace(float(draws.min()), float(draws.max()), BINS, dtype=torch.float64)[:-1]
    shares = torch.bucketize(draws, edges).bincount(minlength=BINS).cumsum(0)[:-1].double() / count
    distance = float((shares - distribution.cdf(edges)).abs().max())
    wrong_deviation = f"the draws' deviation is {draws.std():.4g}, not {distribution.deviation:.4g}"
    return worst(
        moment(f"the draws' mean is {draws.mean():.4g}, not {distribution.mean:.4g}", scores, 0, 1),
        moment(wrong_deviation, scores**2, 1, distribution.kurtosis - 1),
        moment("two fills in a row are correlated", scores[0] * scores[1], 0, 1),
        moment("neighbouring draws are correlated", scores[:, 1:] * scores[:, :-1], 0, 1),
        within("the draws have another distribution", distance, math.sqrt(LOG_ODDS / 2 / count) + 4 * roundoff),
    )
