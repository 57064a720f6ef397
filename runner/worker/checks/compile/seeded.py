"""Runs a random model under fixed seeds, and compares its gradients with finite differences.

For a random direction `d` in the space of the parameters, the gradient predicts the slope `gradient . d` of the loss.
The slope is then measured by moving the parameters a small step along `d`, forwards and backwards, under the same seed.
A kink, such as a ReLU's, within the step also spoils the measurement. But there the two one-sided slopes disagree with
each other, whereas with a wrong gradient they agree with each other and not with the prediction.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from runner.core.trusted import trusted
from runner.worker.checks.compile.calls import between_calls
from runner.worker.checks.compile.compiler import PlacedModel
from runner.worker.models.loss import loss_weights
from runner.worker.models.model import Model
from runner.worker.pytorch.tensors import as_real, finite
from runner.worker.verify.float64 import Pass

# These steps, relative to a parameter's RMS, are tried in turn until a slope's relative error is within the limit.
STEP_SIZES = (1e-3, 3e-4, 1e-4, 1e-2)
SLOPE_LIMIT = 1e-2
# An error is relative to the norm of its group's gradient, or to this share of the whole gradient's if that is larger.
MIN_GRADIENT_SHARE = 1e-3
MAX_SAMPLED = 2**16  # This many elements of an output are enough to tell one draw from another.


@dataclass(frozen=True)
class SlopeError:
    """How far the slope that a gradient predicts in one direction is from the measured slope."""

    error: float
    certain: bool  # No kink, jump or rounding can explain the error.


class SeededModel:
    """A model on the target whose every call starts from the same buffers and weights."""

    def __init__(self, placed: PlacedModel, model: Model) -> None:
        self._placed, self._model = placed, model
        self._buffers = {name: buffer.clone() for name, buffer in placed.module.named_buffers()}
        parameters = model.held.named_parameters()
        self.weights = {name: p.detach() for name, p in parameters if p.requires_grad and p.is_floating_point()}

    def run(self, seed: int | None, backward: bool = False) -> Pass:
        """Makes one call. Without a seed, the random generators go on from where they are."""
        between_calls(self._placed.module)
        with torch.no_grad():
            for name, buffer in self._placed.module.named_buffers():
                if name in self._buffers and buffer.shape == self._buffers[name].shape:
                    buffer.copy_(self._buffers[name])
        if seed is not None:
            self._placed.backend.synchronize()  # This comes first, since it advances the seed of a lazy device.
            self._placed.backend.seed(self._model.seed + seed)
            random.seed(self._model.seed + seed)
        return self._placed.run(self._model, scale=1.0 if backward else 0.0)

    def repeats(self) -> bool:
        """Returns whether two calls under one seed give the same loss."""
        first, second = self._loss_of(self.run(0)), self._loss_of(self.run(0))
        return abs(first - second) <= 1e-5 * max(abs(first), abs(second))

    def sample_outputs(self, calls: int) -> list[dict[str, Tensor]]:
        """Returns a sample of the outputs of each of several calls, of which only the first is seeded."""
        results = (self.run(0 if call == 0 else None) for call in range(calls))
        return [{name: _sample(output) for name, output in result.outputs.items()} for result in results]

    def slope_errors(self, names: list[str], seed: int) -> Iterator[SlopeError]:
        """Yields the error of the gradient of these parameters in one random direction after another, without end."""
        result = self.run(seed, backward=True)
        with trusted():
            rms = {name: float(weight.float().square().mean().sqrt()) or 0.1 for name, weight in self.weights.items()}
            gradients = {name: g.to_dense().double() for name, g in result.gradients.items() if name in names}
            norms = {name: rms[name] * float(g.norm()) for name, g in result.gradients.items() if name in rms}
        group_norm = math.hypot(*(norms.get(name, 0) for name in names))
        scale = max(group_norm, MIN_GRADIENT_SHARE * math.hypot(*norms.values()))
        generator = torch.Generator().manual_seed(self._model.seed + seed)
        loss = self._loss_of(result)
        while True:
            with trusted():
                direction = {n: torch.randn(self.weights[n].shape, generator=generator) * rms[n] for n in names}
                predicted = sum(float((gradient * direction[name]).sum()) for name, gradient in gradients.items())
            if math.isfinite(predicted):
                yield self._slope_error(direction, seed, loss, predicted, scale)
            else:
                yield SlopeError(math.inf, certain=True)

    def _slope_error(
        self, direction: dict[str, Tensor], seed: int, loss: float, predicted: float, scale: float
    ) -> SlopeError:
        errors = []
        smooth_steps = 0
        for step in STEP_SIZES:
            ahead, behind = ((self._perturbed_loss(direction, h, seed) - loss) / h for h in (step, -step))
            gap = abs((ahead + behind) / 2 - predicted)
            error = gap / (scale or gap) if gap else 0.0
            if error <= SLOPE_LIMIT:
                return SlopeError(error, certain=False)
            errors.append(error)
            if gap > 3 * abs(ahead - behind):  # At a kink or a jump, the two sides would differ by twice the gap.
                smooth_steps += 1
        return SlopeError(min(errors), certain=smooth_steps > 1)

    def _perturbed_loss(self, direction: dict[str, Tensor], step: float, seed: int) -> float:
        self._move_weights(direction, step)
        loss = self._loss_of(self.run(seed))
        self._move_weights(direction, 0)
        return loss

    def _move_weights(self, direction: dict[str, Tensor], step: float) -> None:
        with trusted(), torch.no_grad():
            for name, change in direction.items():
                self._placed.module.get_parameter(name).copy_(self.weights[name] + step * change)

    @trusted()
    def _loss_of(self, result: Pass) -> float:
        """Returns the loss that the backward pass starts from, summed in float64."""
        weights = loss_weights(result.outputs, self._model.seed)
        products = (output * weights[name].double() for name, output in result.outputs.items())
        return sum(float(finite(as_real(product)).sum()) for product in products)


@trusted()
def _sample(output: Tensor) -> Tensor:
    values = as_real(output).flatten()
    return finite(values[:: len(values) // MAX_SAMPLED + 1].double())
