"""One run from the model's first weights, judged as it goes."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

from runner.core.contract import Context, Failure, Values
from runner.core.reasons.trouble import Trouble
from runner.worker.checks.train.first_step import first_step
from runner.worker.checks.train.trainer import MAX_SKIPS, Trainer
from runner.worker.checks.train.updates import (
    State,
    after_own_writes,
    noting_writes,
    put_back,
    require_update,
    states,
    unmoved,
)
from runner.worker.models.model import Model
from runner.worker.verify.float64 import PassOptions
from runner.worker.verify.model import CheckOptions, PassObserver, missing_gradients, verify_pass


@dataclass
class Run:
    ctx: Context
    model: Model
    options: PassOptions
    trainer: Trainer
    unused: list[str]
    check_options: CheckOptions
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)

    def train(self, epochs: int, steps: int) -> Values:
        trainer, total = self.trainer, epochs * steps
        start, initial = states(trainer), trainer.evaluate(steps)
        put_back(trainer, start)  # the reference starts from weights that no pass has written
        rewind = trainer.keep_state()
        self.ctx.report(initial_loss=initial, learning_rate=trainer.rate)
        observer = self.check_options.observer(self.ctx, self.options)
        with self._checking_update(start, "first"):
            self._first_step(observer)
        for number in range(1, total):
            if number % steps == 0:
                self.ctx.progress(f"epoch {number // steps + 1} of {epochs}, loss {self.losses[-1]:.4g}")
            checking = self._checking_update(states(trainer), "last") if number == total - 1 else nullcontext()
            # The second step is the first in which the optimizer has a past.
            with (
                checking,
                observer if observer.compared and (number == 1 or self.check_options.ops == "all") else nullcontext(),
            ):
                self._later_step(number % steps)
        if faults := observer.report(self.ctx, self.model):
            raise Failure(f"a later step differs from float64 on the CPU:\n{faults}")
        idle, final = unmoved(trainer, start), trainer.evaluate(steps)
        if initial <= final < math.inf:  # the model's state, such as a queue, may have moved it more than the weights
            rewind()
            final = min(final, trainer.evaluate(steps))
        return {
            "initial_loss": initial,
            "final_loss": final,
            "losses": [sum(self.losses[first : first + steps]) / steps for first in range(0, total, steps)],
            "updates": total,
            "skipped_updates": trainer.skipped,
            "moved": len(start) - len(idle),
            "unmoved": idle,
            "seconds": self.seconds,
        }

    @contextmanager
    def _checking_update(self, before: dict[str, State], which: str) -> Iterator[None]:
        with noting_writes(self.trainer, before) as written:
            yield
        require_update(self.trainer, after_own_writes(self.trainer, self.model, before, written), which)

    def _first_step(self, observer: PassObserver) -> None:
        began = time.perf_counter()
        step, actual = first_step(self.trainer, self.model, self.options, observer)
        self.seconds += time.perf_counter() - began
        self.losses.append(float(actual.outputs["loss"]))
        precision = self.options.precision
        try:  # `ops` is settled here, since a step cannot be taken a second time with them checked
            verify_pass(
                self.ctx,
                step,
                self.options,
                actual,
                observer,
                replace(self.check_options, ops=self.check_options.ops or "distinct"),
            )
        except Failure as mismatch:
            raise Failure(f"the first step differs from float64 on the CPU:\n{mismatch}") from None
        if missing := missing_gradients(self.ctx, self.model, actual, self.unused):
            raise Failure(missing)
        lowered = self.ctx.backend.autocast_dtypes(self.model.held, precision.dtype)
        if self.options.autocast and actual.dtypes.isdisjoint(lowered):
            raise Failure(
                f"no op ran in {precision.name}: Accelerate's mixed precision has no effect on "
                f"{self.ctx.backend.device}, or model {self.model.name!r} has no op that it casts",
                trouble=Trouble.SETUP,
            )

    def _later_step(self, number: int) -> None:
        began = time.perf_counter()
        self.losses.append(self.trainer.step(number))
        self.seconds += time.perf_counter() - began
        where = f"in step {len(self.losses)}, at a learning rate of {self.trainer.rate:g}"
        if not math.isfinite(self.losses[-1]):
            raise Failure(f"the loss is {self.losses[-1]} {where}; before that it was {self.losses[-2]:.4g}")
        if self.trainer.optimizer.step_was_skipped:
            raise Failure(f"the gradients are not finite {where}, even after halving the loss scale {MAX_SKIPS} times")
