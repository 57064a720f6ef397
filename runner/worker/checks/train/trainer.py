"""The training loop, as a user of Accelerate writes it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from runner.core.contract import Failure
from runner.core.reasons.blame import Blame
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.checks.train.accelerator import require_on_target
from runner.worker.checks.train.tasks import Task
from runner.worker.models.inputs import Arguments
from runner.worker.verify.model import unrepeated_nan

MAX_SKIPS = 30  # each halves fp16's loss scale, which starts at 2**16
Watcher = Callable[[int], AbstractContextManager[Any]]  # entered around each forward pass, given its place in the step


class Trainer:
    def __init__(self, accelerator: Any, backend: Backend, task: Task, module: nn.Module, rate: float) -> None:
        self.accelerator, self.backend, self.task, self.rate = accelerator, backend, task, rate
        self.module = accelerator.prepare(module)
        require_on_target(backend, self.module)
        self.parameters = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        self.optimizer = accelerator.prepare(torch.optim.Adam(self.parameters.values(), rate))  # no weight decay
        self.skipped = 0
        self.before_update: Callable[[], None] = lambda: None

    def step(self, number: int, watch: Watcher = lambda place: nullcontext()) -> float:
        """One update, repeated with a lower loss scale while fp16 overflows. Its gradients stay in place."""
        for _ in range(MAX_SKIPS):
            scale = self.loss_scale
            loss = self._attempt(number, watch)
            if not (self.optimizer.step_was_skipped and math.isfinite(loss)):
                break
            self._require_overflow(number, scale)
            self.skipped += 1
        return loss

    def _attempt(self, number: int, watch: Watcher) -> float:
        restore = self.keep_state()
        self.optimizer.zero_grad()
        losses = [self._accumulate(batch, watch(place)) for place, batch in enumerate(self.batches(number))]
        self.backend.synchronize()
        if self.optimizer.step_was_skipped:
            restore()
        return _mean(losses)

    def _require_overflow(self, number: int, scale: float) -> None:
        """A real overflow is there at twice the scale too. A NaN that a device makes now and then is not."""
        scaler, lowered = self.accelerator.scaler, self.loss_scale
        scaler.load_state_dict(scaler.state_dict() | {"scale": 2 * scale})
        self._attempt(number, lambda place: nullcontext())
        if not self.optimizer.step_was_skipped:
            raise Failure(unrepeated_nan(self.backend, scale), blame=Blame.TRANSIENT)
        scaler.load_state_dict(scaler.state_dict() | {"scale": lowered})

    @trusted()
    def keep_state(self) -> Callable[[], None]:
        """Returns a function that puts buffers and attributes back, so that a pass which is no step leaves no trace."""
        kept = [(buffer, buffer.clone()) for buffer in self.module.buffers()]
        parts = [(part, dict(vars(part)), dict(part.named_buffers(recurse=False))) for part in self.module.modules()]

        @trusted()
        @torch.no_grad()
        def restore() -> None:
            for part, attributes, buffers in parts:
                vars(part).clear()
                vars(part).update(attributes)
                for name, buffer in buffers.items():
                    setattr(part, name, buffer)
            for buffer, values in kept:
                buffer.copy_(values)

        return restore

    def batches(self, step: int) -> list[Arguments]:
        """On the CPU."""
        count = self.accelerator.gradient_accumulation_steps
        return [self.task.batch(step * count * self.task.distinct + place) for place in range(count)]

    @torch.no_grad()
    def evaluate(self, steps: int) -> float:
        """The loss over an epoch's batches in float32, where a small fall is not lost in rounding."""
        mixed, restore = self.module.forward, self.keep_state()
        self.module.forward = getattr(self.module, "_original_forward", mixed)
        losses = []
        for number in range(steps if self.task.distinct else 1):
            losses += [self.task.loss(self.module, self._placed(batch)) for batch in self.batches(number)]
            self.backend.synchronize()
        self.module.forward = mixed
        restore()
        return _mean(losses)

    @property
    def loss_scale(self) -> float:
        return float(self.accelerator.scaler.get_scale()) if self.accelerator.scaler else 1.0

    def _accumulate(self, batch: Arguments, watching: AbstractContextManager[Any]) -> Tensor:
        batch = self._placed(batch)
        with self.accelerator.accumulate(self.module):
            with watching:
                loss = self.task.loss(self.module, batch)
            if loss.requires_grad:
                self.accelerator.backward(loss)
                for parameter in self.parameters.values():
                    if parameter.grad is not None and parameter.grad.is_sparse:  # Adam refuses those
                        parameter.grad = parameter.grad.to_dense()
                self.before_update()
                self.optimizer.step()
        return loss.detach()

    def _placed(self, batch: Arguments) -> Arguments:
        return batch.to(self.backend.device)


def _mean(losses: list[Tensor]) -> float:
    return sum(map(float, losses)) / len(losses)
