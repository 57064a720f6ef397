"""How far apart two runs' versions of one result may be.

    limit = SLACK * (the largest of gain * distance, over the op's inputs) + ROUNDINGS * (the op's own rounding)

An input's gain is what the op does to a relative difference in it. It is estimated from the sizes of the inputs and of
the result, so it is large where terms cancel. Where a result has been paired, its distance is measured, so the limit
follows the rounding that has really grown and never compounds. Where it has not, as within a fused kernel, the likely
distance is carried forward by the same gains to the next result that has been paired.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from runner.core.stored.trace import Growth, Result, Role
from runner.engine.watch.parting.run import FLOAT32, Run, elements

SLACK, ROUNDINGS = 10, 4
# Two healthy float32 kernels differ by at most the first, and usually by the second, if no terms cancel.
FLOAT32_KERNELS, USUAL_FLOAT32_KERNELS = 2.0**-17, 2.0**-22
LONG_SUM = 4096  # The rounding of a sum with more terms than this grows with their square root.
STEEP = 30  # This is the gain of an op that has a pole or a steep part which a few elements may be near.
# Two healthy runs take a ReLU, a maximum or a comparison differently where a value is within rounding of the boundary.
# Such flips move a tensor by up to about this much.
FLIPS = 0.05
TF32 = 2.0**-10
# A GPU shortens the float32 operands of these by default, so between two kinds of device that counts as rounding.
SHORTENED_BY_DEFAULT = re.compile("conv|rnn|graph")
# The backward op of one of these layers subtracts terms whose sizes no result shows, so its limit is this much wider.
LAYERS, LAYER_BACKWARD = re.compile("(norm|attention|rnn|lstm|convolution).*backward"), 4
# Values with a larger RMS than this hold a mask, such as -1e9, if they were made from far smaller ones in a few ops.
MASKED, MASKING_OPS = 1000, 4
NORMALISES = re.compile("(batch|layer|group)_norm")


@dataclass(frozen=True)
class Precision:
    """Which rounding is to be expected. A lower precision that only one of the runs has asked for is not."""

    two_devices: bool
    coarsest: float

    @classmethod
    def of(cls, *runs: Run) -> "Precision":
        used = [[run.results[number] for number in run.matters] for run in runs]
        devices = [{result.device for result in results if result.device} for results in used]
        lowest = (max((asked_for(result) for result in results), default=0) for results in used)
        return cls(devices[0] != devices[1], max(min(lowest), FLOAT32))

    def allowed(self, result: Result, other: Result | None = None) -> float:
        """Returns the unit roundoff by which a result is judged, alone or along with its counterpart."""
        both = (result, other or result)
        roundoff = (max if self.two_devices else min)(one.roundoff for one in both)
        roundoff = min(max(roundoff, min(one.shortened for one in both)), self.coarsest)
        if self.two_devices and SHORTENED_BY_DEFAULT.search(result.op):
            return max(roundoff, min(TF32, max(one.shortened for one in both)))
        return roundoff


def asked_for(result: Result) -> float:
    return max(result.roundoff, result.shortened)


def deciding_inputs(run: Run, number: int) -> Sequence[int]:
    """Returns a result's inputs. For a softmax, the scores before a mask stand in for those after it.

    The mask's large values would hide the scores' distance, and would seem to make the softmax's own gain huge.
    """
    result = run.results[number]
    if result.growth != Growth.EXPONENTIAL or not result.inputs or rms(run.results[result.inputs[0]]) < MASKED:
        return result.inputs
    masked = run.results[result.inputs[0]]
    for _ in range(MASKING_OPS):
        if not (masked.growth == Growth.ADDS or masked.role == Role.COPY or "masked_fill" in masked.op):
            break
        alike = (at for at in masked.inputs if run.results[at].norm and elements(run.results[at]) == elements(masked))
        if (scores := min(alike, key=lambda at: rms(run.results[at]), default=None)) is None:
            break
        masked = run.results[scores]
        if rms(masked) < MASKED / STEEP:
            return [scores, *result.inputs[1:]]
    return result.inputs


def limit(result: Result, inputs: list[tuple[Result, float]], roundoff: float) -> float:
    """Returns the largest distance that rounding explains. `inputs` has each input with its distance."""
    differs = any(apart for _, apart in inputs)
    if not result.roundoff or (differs and result.growth == Growth.UNBOUNDED):
        return math.inf if differs else 0.0
    gains = _gains(result, [one for one, _ in inputs])
    explained = max((gain * apart for gain, (_, apart) in zip(gains, inputs, strict=True)), default=0)
    if result.op == "aten.native_layer_norm_backward" and result.device == "cpu" and inputs:
        # Each thread sums the gradients of float32 parameters in the dtype of the activations.
        roundoff = max(roundoff, inputs[0][0].roundoff)
    own = max(roundoff, FLOAT32_KERNELS) * _cancellation(result, gains)
    if result.growth == Growth.JUMPS and differs:
        explained = max(explained, FLIPS, elements(result) ** -0.5)
    elif result.growth in (Growth.STEEP, Growth.UNBOUNDED):
        explained *= STEEP * max(1, _ratio(inputs[0][0], result) if inputs and result.role != Role.GRAPH else 1)
        own *= STEEP if result.role == Role.GRAPH or result.growth == Growth.UNBOUNDED else 1
    elif result.growth == Growth.PRODUCT:  # Training moves weights in the directions that their inputs have.
        explained *= _terms(result, [one for one, _ in inputs]) ** 0.25
    if inputs and result.growth != Growth.SCALES:
        own *= math.sqrt(max(1, _summed(result, inputs[0][0]) / LONG_SUM))
    total = (SLACK * explained + ROUNDINGS * own) * (LAYER_BACKWARD if LAYERS.search(result.op) else 1)
    return total if total < 1 else math.inf


def likely(result: Result, inputs: list[tuple[Result, float]], roundoff: float) -> float:
    """Returns the distance to expect of a result that has no counterpart to be measured against."""
    largest = max((apart for _, apart in inputs), default=0)
    if not result.roundoff:
        return max(largest, FLIPS) if largest else 0.0
    if largest and result.growth == Growth.UNBOUNDED:
        return 1.0
    gains = _gains(result, [one for one, _ in inputs])
    if result.growth != Growth.ADDS:  # A rough gain of a little over 1 must not compound along hundreds of ops.
        gains = [max(gain / 2, min(gain, 1)) for gain in gains]
    explained = max((gain * apart for gain, (_, apart) in zip(gains, inputs, strict=True)), default=0)
    if largest and result.growth == Growth.JUMPS:
        explained = max(explained, FLIPS)
    rounds = result.role in (Role.OP, Role.COPY, Role.GRAPH, Role.RANDOM)
    own = max(roundoff / 2, USUAL_FLOAT32_KERNELS) * _cancellation(result, gains) if rounds else 0
    return min(math.hypot(explained, own), 1.0)


def _gains(result: Result, inputs: list[Result]) -> list[float]:
    if not inputs:
        return []
    growth, first = result.growth, inputs[0]
    if result.role in (Role.PART, Role.RECEIVED):  # All of a source's difference may lie in this part.
        return [max(1, _ratio(one, result, by_norm=True)) for one in inputs]
    if result.role == Role.GRAPH:  # A small vector is a bias, which may be all noise and still change little.
        shares = (max(rms(one), _ratio(one, result)) if len(one.shape) == 1 else 1 for one in inputs)
        return [min(1, SLACK * share) for share in shares]
    if growth == Growth.STEEP and NORMALISES.search(result.op):  # The same holds for a norm's weight and bias.
        return [min(1, _ratio(one, result)) if at in (1, 2) else 1 for at, one in enumerate(inputs)]
    if growth == Growth.ADDS:
        alpha = result.options.get("alpha", 1)
        scale = max(1, abs(alpha)) if isinstance(alpha, (int, float)) else 1
        return [scale * _ratio(one, result) if one.roundoff else 1 for one in inputs]
    if growth == Growth.PRODUCT and len(factors := _factors(inputs)) == 2:
        usual = rms(factors[0]) * rms(factors[1]) * math.sqrt(_terms(result, inputs))
        gain = max(1, usual / rms(result)) if rms(result) else 1 + 1e12 * usual
        return [gain if any(one is factor for factor in factors) else _ratio(one, result) for one in inputs]
    gain = 1.0
    if growth == Growth.SCALES and len(inputs) == 2 and "mul" in result.op and rms(result):
        gain = rms(first) * rms(inputs[1]) / rms(result)  # One factor may be small just where the other is large.
    elif _is_filter_gradient(result) and rms(result):
        gain = rms(first) * rms(inputs[1]) * math.sqrt(_summed(result, first)) / rms(result)
    elif growth == Growth.SUMS:
        gain = _ratio(first, result, by_norm=True)
        gain *= max(1, rms(inputs[-1])) if "log_softmax" in result.op else 1  # Its backward op takes exponentials.
    elif growth == Growth.EXPONENTIAL:  # An absolute difference of the argument becomes a relative one.
        gain = rms(first)
    elif growth == Growth.ORDINARY:
        gain = _ratio(first, result)
    return [max(1, gain) if one.roundoff else 1 for one in inputs]


def _cancellation(result: Result, gains: list[float]) -> float:
    """Returns how much larger the terms are that the op rounds, than its result."""
    return 1 if result.growth == Growth.EXPONENTIAL else max([1, *gains])


def _factors(inputs: list[Result]) -> list[Result]:
    """Returns the inputs of a product without its bias, which a convolution has last and other products first."""
    if len(inputs) != 3:
        return inputs
    return inputs[:2] if len(inputs[2].shape) == 1 and len(inputs[0].shape) > 1 else inputs[1:]


def _terms(result: Result, inputs: list[Result]) -> float:
    """Estimates the length of a product's sums."""
    return max(1, math.sqrt(math.prod(map(elements, _factors(inputs)[:2])) / max(elements(result), 1)))


def _is_filter_gradient(result: Result) -> bool:
    return result.op == "aten.convolution_backward" and result.name == "output 1"


def _summed(result: Result, first: Result) -> float:
    """Returns how many elements of an op's first input go into one of its result."""
    return elements(first) / max(result.shape[0] if _is_filter_gradient(result) else elements(result), 1)


def rms(result: Result) -> float:
    return (result.norm or 0) / math.sqrt(max(elements(result), 1))


def _ratio(source: Result, result: Result, by_norm: bool = False) -> float:
    """Returns how much larger the source is than the result, or 1 if that is not known."""
    if source.norm is None or result.norm is None:
        return 1.0
    above, below = (source.norm, result.norm) if by_norm else (rms(source), rms(result))
    return above / below if below else 1e12 if above else 1.0
