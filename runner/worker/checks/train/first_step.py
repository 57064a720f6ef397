"""The first step's loss and gradients, in the form that `verify` judges against float64."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner.core.trusted import trusted
from runner.worker.checks.train.trainer import Trainer
from runner.worker.models.inputs import Arguments
from runner.worker.models.model import Model
from runner.worker.pytorch.modes import Calls
from runner.worker.verify.float64 import Pass, PassOptions, buffers_of, changed_buffers, loss_weights
from runner.worker.verify.model import PassObserver, arithmetic_of, copied_to_host


@dataclass(frozen=True, eq=False)
class Step(Model):
    """A model whose inputs are one step's batches and whose output is their mean loss, with no accumulation."""

    loss: Any = None

    def results(self, module: nn.Module, inputs: Arguments) -> dict[str, Tensor]:
        return {"loss": torch.stack([self.loss(module, Arguments(*batch)) for batch in inputs.args]).mean()}


def first_step(trainer: Trainer, model: Model, options: PassOptions, observer: PassObserver) -> tuple[Step, Pass]:
    decisions, before = options.decisions(), buffers_of(trainer.module)

    def watch(place: int) -> Calls:
        nonlocal decisions
        if place == 0:  # a step that fp16 skipped starts again
            decisions = options.decisions()
        return Calls(decisions.record)

    with observer:
        loss = trainer.step(0, watch)
    gradients = copied_to_host(
        trainer.backend, {n: p.grad for n, p in trainer.parameters.items() if p.grad is not None}
    )
    with trusted():
        outputs = {"loss": torch.tensor(loss, dtype=torch.float64)}
        weight = float(loss_weights(outputs, model.seed)["loss"])  # the reference weighs every output at random
        gradients = {name: gradient * weight for name, gradient in gradients.items()}
    batches = Arguments(tuple(map(tuple, trainer.batches(0))), {})
    step = Step(model.name, model.held, batches, None, model.seed, model.builtin, loss=trainer.task.loss)
    result = Pass(
        outputs,
        gradients,
        buffers=changed_buffers(trainer.module, before),
        decisions=decisions.fetched(),
        loss_scale=trainer.loss_scale / abs(weight),
        arithmetic=arithmetic_of(trainer.backend, options),
    )
    return step, observer.noted_in(result)
