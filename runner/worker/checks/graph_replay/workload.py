"""The work that a graph captures, how its inputs and weights change between replays, and how its results are judged."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.checks.graph_replay.probes import PROBE, probing
from runner.worker.models.inputs import Arguments
from runner.worker.models.loss import loss_weights, weighted_loss
from runner.worker.models.model import Model
from runner.worker.verify.compare import Comparison, compare, measure, size_of
from runner.worker.verify.float64 import Pass, PassOptions
from runner.worker.verify.model import judge_with_decisions, skip_if_digits_are_lost
from runner.worker.verify.whole_pass import GRADIENT, Limits

# These name results of the work: a few random numbers that show whether a replay obeys its seed, and new weights.
RANDOM_DRAW = "random numbers"
UPDATED = "updated "
LEARNING_RATE = 0.01  # of the SGD step
WEIGHT_CHANGE = 0.02  # Between replays, each parameter is scaled by a random factor up to this far from 1.
RTOL, ATOL = 1e-5, 1e-6  # A replay is this close to the eager run, unless the suite gives a tolerance.


class CapturedWork:
    """A forward pass or, with `step`, a whole SGD step, on tensors whose addresses never change."""

    def __init__(self, backend: Backend, model: Model, module: nn.Module, inputs: Arguments, step: bool) -> None:
        self._backend, self._model, self._module, self._inputs, self._step = backend, model, module, inputs, step
        self._loss_weights: dict[str, Tensor] = {}
        self.probes: list[str] = []

    def __call__(self) -> dict[str, Tensor]:
        """Returns the outputs, the probes and a random draw. A step also returns its gradients and new weights."""
        with torch.set_grad_enabled(self._step), probing(self._module, self.probes) as probed:
            outputs = self._model.outputs(self._module, self._inputs)
        before = {name: tensor.detach().clone() for name, tensor in outputs.items()}  # One may be a parameter.
        trained = self._train(outputs) if self._step else {}
        results = before | probed | trained | {RANDOM_DRAW: torch.rand(16, device=self._backend.device)}
        return {name: tensor.detach() for name, tensor in results.items()}

    def variant(self, draw: int) -> Model:
        """Returns the model with other inputs and, after the first draw, other weights."""
        if draw == 1:
            return replace(self._model, given=self._model.inputs(draw))
        module = self._model.copy()
        with trusted(), torch.no_grad():
            generator = torch.Generator().manual_seed(self._model.seed + draw)
            for parameter in module.parameters():
                parameter.mul_(1 + WEIGHT_CHANGE * (2 * float(torch.rand((), generator=generator)) - 1))
        return replace(self._model, held=module, given=self._model.inputs(draw))

    def load(self, variant: Model, draw: int) -> None:
        """Copies the inputs, weights and buffers of `variant` into the captured tensors, and sets a new seed."""
        sources = [*variant.inputs().tensors(), *variant.module.parameters(), *variant.module.buffers()]
        destinations = [*self._inputs.tensors(), *self._module.parameters(), *self._module.buffers()]
        with torch.no_grad():
            for destination, source in zip(destinations, sources, strict=False):  # A model may add buffers as it runs.
                if destination.shape == source.shape:
                    destination.copy_(source.to(destination.device))
        self._backend.synchronize()
        self._backend.seed(variant.seed + draw)

    def _train(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self._loss_weights:  # They are made during the warm-up, since a graph cannot copy from the host.
            weights = loss_weights(outputs, self._model.seed)
            self._loss_weights = {name: weight.to(self._backend.device) for name, weight in weights.items()}
        parameters = {name: p for name, p in self._module.named_parameters() if p.requires_grad}
        loss = weighted_loss(outputs, self._loss_weights)
        gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
        results = {}
        with torch.no_grad():
            for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True):
                if gradient is not None:
                    results[GRADIENT + name] = gradient
                    results[UPDATED + name] = parameter.sub_(gradient, alpha=LEARNING_RATE)
        return results


def against_eager(replayed: dict[str, Tensor], eager: dict[str, Tensor]) -> Comparison:
    """Compares a replay with the eager run under the default tolerance.

    A GPU sums gradients in a varying order, so even a small gradient moves by the rounding error of the large ones.
    The absolute tolerance of all gradients therefore grows with the largest.
    """
    largest = max([1.0, *(size_of(tensor).peak for name, tensor in eager.items() if name.startswith(GRADIENT))])
    measures = []
    for name in eager | replayed:
        atol = ATOL * largest if name.startswith(GRADIENT) else ATOL
        measures.append(measure(name, replayed.get(name), eager.get(name), {"rtol": RTOL, "atol": atol}))
    return Comparison(tuple(measures))


def require_matches_float64(backend: Backend, variant: Model, options: PassOptions, results: dict[str, Tensor]) -> None:
    """Compares a replay with float64 on the CPU, since the replay and the eager run may be wrong in the same way."""
    context = "the replay agrees with eager, but not with float64 on the CPU\n"
    outputs = {name: t for name, t in results.items() if not name.startswith((RANDOM_DRAW, PROBE, GRADIENT, UPDATED))}
    gradients = {name.removeprefix(GRADIENT): t for name, t in results.items() if name.startswith(GRADIENT)}
    options = replace(options, gradients=bool(gradients))
    actual = Pass(outputs, gradients, arithmetic=backend.arithmetic())
    comparison = judge_with_decisions(backend, variant, options, actual, Limits.for_model(variant, options))
    comparison.require_match(context)
    for name, weight in variant.module.named_parameters():
        if (key := UPDATED + name) in results:
            with trusted():
                expected = weight.detach().double() - LEARNING_RATE * results[GRADIENT + name].double()
            compare({key: results[key]}, {key: expected}, options.precision.layer_limit).require_match(context)
    skip_if_digits_are_lost(variant, options, actual, comparison)
