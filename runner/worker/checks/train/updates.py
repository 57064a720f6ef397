"""Did each parameter move as Adam's formula says, given the gradient that the target computed?

Weights cannot be compared with a reference run's: Adam takes a full step even where a gradient is only rounding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from runner.core.contract import Failure
from runner.core.trusted import trusted
from runner.worker.checks.train.trainer import Trainer
from runner.worker.models.model import Model
from runner.worker.models.on_host import on_host
from runner.worker.verify.compare import Comparison, measure, same_bits

OF_A_STEP, OF_A_WEIGHT = 1e-3, 2.0**-22  # the error allowed: a share of the learning rate, and two float32 roundings
MAX_NAMED = 5


@dataclass(frozen=True)
class State:
    """A parameter and what Adam remembers of it."""

    weight: Tensor
    mean: Tensor | float = 0.0
    square: Tensor | float = 0.0
    steps: float = 0.0


def states(trainer: Trainer) -> dict[str, State]:
    """Copies on the CPU."""
    trainer.backend.synchronize()
    found = {}
    for name, parameter in trainer.parameters.items():
        state = trainer.optimizer.state.get(parameter)
        past = (_copy(state["exp_avg"]), _copy(state["exp_avg_sq"]), float(state["step"])) if state else ()
        found[name] = State(_copy(parameter), *past)
    return found


@contextmanager
def noting_writes(trainer: Trainer, before: dict[str, State]) -> Iterator[dict[str, Tensor]]:
    """Gives the weights that a step has changed by the time it comes to its update."""
    written: dict[str, Tensor] = {}

    def note() -> None:
        weights = ((name, _copy(parameter)) for name, parameter in trainer.parameters.items())
        written.update((name, weight) for name, weight in weights if not same_bits(weight, before[name].weight))

    idle, trainer.before_update = trainer.before_update, note
    try:
        yield written
    finally:
        trainer.before_update = idle


@trusted()
def after_own_writes(
    trainer: Trainer, model: Model, before: dict[str, State], written: dict[str, Tensor]
) -> dict[str, State]:
    """A model may write its weights itself, as an embedding with `max_norm` does. Then it does so on the CPU too."""
    if not written:
        return before
    module = model.copy()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for name, state in before.items():
            _real(module.get_parameter(name)).copy_(state.weight)
        with on_host():
            for batch in trainer.batches(0):
                trainer.task.loss(module, batch)
    own = (name for name in written if not same_bits(_copy(module.get_parameter(name)), before[name].weight))
    return before | {name: replace(before[name], weight=written[name]) for name in own}


@trusted()
@torch.no_grad()
def put_back(trainer: Trainer, start: dict[str, State]) -> None:
    for name, parameter in trainer.parameters.items():
        if not same_bits(_copy(parameter), weight := start[name].weight):
            _real(parameter).copy_(weight)


def require_update(trainer: Trainer, before: dict[str, State], which: str) -> None:
    """A parameter may stay still only if its step is too small for float32, as when its gradient is zero."""
    tolerance = {"rtol": OF_A_WEIGHT, "atol": OF_A_STEP * trainer.rate}
    measures, still = [], []
    for name, parameter in trainer.parameters.items():
        weight, expected = _copy(parameter), before[name].weight
        if parameter.grad is not None:
            expected = _adam(before[name], _copy(parameter.grad), trainer.optimizer.defaults)
        measures.append(measure(name, weight, expected, tolerance))
        if not measures[-1].ok and same_bits(weight, before[name].weight):
            still.append(name)
    if still:
        more = f" and {len(still) - MAX_NAMED} more" if len(still) > MAX_NAMED else ""
        raise Failure(f"the {which} step did not move {', '.join(still[:MAX_NAMED])}{more}, despite their gradients")
    Comparison(tuple(measures)).require_match(f"the {which} step is not Adam's update for its gradients:\n")


def unmoved(trainer: Trainer, start: dict[str, State]) -> list[str]:
    return [name for name, parameter in trainer.parameters.items() if same_bits(_copy(parameter), start[name].weight)]


@trusted()
def _adam(state: State, gradient: Tensor, settings: dict[str, Any]) -> Tensor:
    (first, second), steps, gradient = settings["betas"], state.steps + 1, gradient.double()
    mean = (first * state.mean + (1 - first) * gradient) / (1 - first**steps)
    square = (second * state.square + (1 - second) * gradient**2) / (1 - second**steps)
    return state.weight.double() - settings["lr"] * mean / (square.sqrt() + settings["eps"])


@trusted()
def _copy(tensor: Tensor) -> Tensor:
    return _real(tensor.detach().to("cpu", copy=True).resolve_conj())


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
