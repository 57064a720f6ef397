"""The work that a graph captures, and changing what it reads between replays."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.checks.graph_replay.probes import PROBE, probing
from runner.worker.models.inputs import Arguments
from runner.worker.models.model import Model
from runner.worker.verify.compare import Comparison, compare, measure, size_of
from runner.worker.verify.float64 import Pass, PassOptions, loss_weights, weighted_loss
from runner.worker.verify.model import judge_with_decisions, skip_if_digits_are_lost
from runner.worker.verify.whole_pass import GRADIENT, Limits

NOISE = "random numbers"
UPDATED = "updated "
LEARNING_RATE = 0.01
WEIGHT_STEP = 0.02
RTOL, ATOL = 1e-5, 1e-6


class Workload:
    def __init__(self, backend: Backend, model: Model, module: nn.Module, inputs: Arguments, step: bool) -> None:
        self._backend, self._model, self._module, self._inputs, self._step = backend, model, module, inputs, step
        self._directions: dict[str, Tensor] = {}
        self.probes: list[str] = []

    def __call__(self) -> dict[str, Tensor]:
        """The outputs, the probes' tensors and a random draw; for a step, also the gradients and the new weights."""
        with torch.set_grad_enabled(self._step), probing(self._module, self.probes) as probed:
            outputs = self._model.outputs(self._module, self._inputs)
        before = {name: tensor.detach().clone() for name, tensor in outputs.items()}  # one may be a parameter
        trained = self._train(outputs) if self._step else {}
        results = before | probed | trained | {NOISE: torch.rand(16, device=self._backend.device)}
        return {name: tensor.detach() for name, tensor in results.items()}

    def variant(self, draw: int) -> Model:
        """The model with other inputs and, after the first draw, other weights."""
        if draw == 1:
            return replace(self._model, given=self._model.inputs(draw))
        module = self._model.copy()
        with trusted(), torch.no_grad():
            generator = torch.Generator().manual_seed(self._model.seed + draw)
            for parameter in module.parameters():
                parameter.mul_(1 + WEIGHT_STEP * (2 * float(torch.rand((), generator=generator)) - 1))
        return replace(self._model, held=module, given=self._model.inputs(draw))

    def load(self, variant: Model, draw: int) -> None:
        """Overwrite the inputs, weights and buffers where they lie, and reseed."""
        sources = [*variant.inputs().tensors(), *variant.module.parameters(), *variant.module.buffers()]
        places = [*self._inputs.tensors(), *self._module.parameters(), *self._module.buffers()]
        with torch.no_grad():
            for place, source in zip(places, sources, strict=False):  # a model may add buffers as it runs
                if place.shape == source.shape:
                    place.copy_(source.to(place.device))
        self._backend.synchronize()
        self._backend.seed(variant.seed + draw)

    def _train(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self._directions:  # during warm-up, as a graph cannot copy from the host
            weights = loss_weights(outputs, self._model.seed)
            self._directions = {name: weight.to(self._backend.device) for name, weight in weights.items()}
        parameters = {name: p for name, p in self._module.named_parameters() if p.requires_grad}
        loss = weighted_loss(outputs, self._directions)
        gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
        results = {}
        with torch.no_grad():
            for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True):
                if gradient is not None:
                    results[GRADIENT + name] = gradient
                    results[UPDATED + name] = parameter.sub_(gradient, alpha=LEARNING_RATE)
        return results


def against_eager(replayed: dict[str, Tensor], eager: dict[str, Tensor]) -> Comparison:
    """A GPU sums gradients in an order that varies, which moves even a small one by roundings of the large ones."""
    largest = max([1.0, *(size_of(tensor).peak for name, tensor in eager.items() if name.startswith(GRADIENT))])
    atols = {name: ATOL * largest if name.startswith(GRADIENT) else ATOL for name in [*eager, *replayed]}
    return Comparison(
        tuple(measure(n, replayed.get(n), eager.get(n), {"rtol": RTOL, "atol": atol}) for n, atol in atols.items())
    )


def require_right(backend: Backend, variant: Model, options: PassOptions, results: dict[str, Tensor]) -> None:
    """A replay and an eager run may be wrong alike, so a replay is also held against float64 on the CPU."""
    context = "the replay agrees with eager, but not with float64 on the CPU\n"
    outputs = {name: t for name, t in results.items() if not name.startswith((NOISE, PROBE, GRADIENT, UPDATED))}
    gradients = {name.removeprefix(GRADIENT): t for name, t in results.items() if name.startswith(GRADIENT)}
    options, actual = (
        replace(options, gradients=bool(gradients)),
        Pass(outputs, gradients, arithmetic=backend.arithmetic()),
    )
    comparison = judge_with_decisions(backend, variant, options, actual, Limits.for_model(variant, options))
    comparison.require_match(context)
    for name, weight in variant.module.named_parameters():
        if (key := UPDATED + name) in results:
            with trusted():
                expected = weight.detach().double() - LEARNING_RATE * results[GRADIENT + name].double()
            compare({key: results[key]}, {key: expected}, options.precision.layer_limit).require_match(context)
    skip_if_digits_are_lost(variant, options, actual, comparison)
