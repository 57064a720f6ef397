"""The training loop, written as a user of Accelerate would write it."""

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
from runner.worker.checks.shared.training import densify_gradients
from runner.worker.checks.train.accelerator import require_on_target
from runner.worker.checks.train.tasks import Task
from runner.worker.models.inputs import Arguments
from runner.worker.verify.model import unrepeated_nan

MAX_SKIPPED_STEPS = 30  # Each skipped step halves fp16's loss scale, which starts at 2**16.
# Given the index of a batch within a step, this returns a context to enter around that batch's forward pass.
AroundForward = Callable[[int], AbstractContextManager[object]]


class Trainer:
    """A model and its Adam optimizer, both prepared by Accelerate."""

    def __init__(self, accelerator: Any, backend: Backend, task: Task, module: nn.Module, rate: float) -> None:
        self.accelerator, self.backend, self.task, self.rate = accelerator, backend, task, rate
        self.module = accelerator.prepare(module)
        require_on_target(backend, self.module)
        self.parameters = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        self.optimizer = accelerator.prepare(torch.optim.Adam(self.parameters.values(), rate))  # no weight decay
        self.skipped = 0  # how many steps were repeated because fp16 overflowed
        self.before_update: Callable[[], None] = lambda: None  # a hook that runs before each `optimizer.step`

    def step(self, number: int, around_forward: AroundForward = lambda index: nullcontext()) -> float:
        """Makes one update and returns its loss, lowering the loss scale while fp16 overflows. The gradients stay."""
        for _ in range(MAX_SKIPPED_STEPS):
            scale = self.loss_scale
            loss = self._attempt(number, around_forward)
            if not (self.optimizer.step_was_skipped and math.isfinite(loss)):
                break
            self._require_overflow(number, scale)
            self.skipped += 1
        return loss

    def _attempt(self, number: int, around_forward: AroundForward) -> float:
        restore = self.save_state()
        self.optimizer.zero_grad()
        losses = [self._accumulate(batch, around_forward(index)) for index, batch in enumerate(self.batches(number))]
        self.backend.synchronize()
        if self.optimizer.step_was_skipped:
            restore()
        return _mean(losses)

    def _require_overflow(self, number: int, scale: float) -> None:
        """Repeats a skipped step at twice its loss scale, where a real overflow recurs and a transient NaN does not."""
        scaler, lowered = self.accelerator.scaler, self.loss_scale
        scaler.load_state_dict(scaler.state_dict() | {"scale": 2 * scale})
        self._attempt(number, lambda index: nullcontext())
        if not self.optimizer.step_was_skipped:
            raise Failure(unrepeated_nan(self.backend, scale), blame=Blame.TRANSIENT)
        scaler.load_state_dict(scaler.state_dict() | {"scale": lowered})

    @trusted()
    def save_state(self) -> Callable[[], None]:
        """Returns a function that restores the buffers and attributes, so that an extra pass leaves no trace."""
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
        """Returns the batches whose gradients this step accumulates, on the CPU."""
        count = self.accelerator.gradient_accumulation_steps
        first = step * count if self.task.distinct else 0
        return [self.task.batch(first + index) for index in range(count)]

    @torch.no_grad()
    def evaluate(self, steps: int) -> float:
        """Returns the mean loss of an epoch's batches, in float32 so that a small fall is not lost in rounding."""
        restore = self.save_state()
        mixed = self.module.forward  # Accelerate has wrapped it in autocast.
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

    def _accumulate(self, batch: Arguments, context: AbstractContextManager[object]) -> Tensor:
        batch = self._placed(batch)
        with self.accelerator.accumulate(self.module):
            with context:
                loss = self.task.loss(self.module, batch)
            if loss.requires_grad:
                self.accelerator.backward(loss)
                densify_gradients(self.parameters.values())
                self.before_update()
                self.optimizer.step()
        return loss.detach()

    def _placed(self, batch: Arguments) -> Arguments:
        return batch.to(self.backend.device)


def _mean(losses: list[Tensor]) -> float:
    return sum(map(float, losses)) / len(losses)
