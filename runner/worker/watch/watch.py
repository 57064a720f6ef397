"""One process of a watched job: it takes each call that is intercepted, and decides whether the next one will be."""

import re
import threading
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from runner.core.excuses import Cause, WhyNot
from runner.core.watching import Settings
from runner.worker import compat
from runner.worker.verify.op_call import tensors_among
from runner.worker.verify.op_info import WITHOUT_VALUE, OpInfo, Role, info_of
from runner.worker.verify.op_source import Sources
from runner.worker.watch.budget import Budget
from runner.worker.watch.calls import Call
from runner.worker.watch.faults import Faults
from runner.worker.watch.hooks import Lookouts, Sight, sees_all
from runner.worker.watch.journal import HOST, LAZY, Journal, readable
from runner.worker.watch.knock import Knocker
from runner.worker.watch.nonfinite import READING, Origin, Trails
from runner.worker.watch.schedule import Reason, Schedule

# Ops that come about once in a step, or take long anyway, and whose shapes are those of the batch. They are seen even
# between two looks, so a batch of a new shape starts one at once.
LOOKOUTS = re.compile(
    r"embedding|convolution|_scaled_dot_product_\w+(?<!backward)|\w+_loss(2d)?(_forward)?|binary_cross_entropy"
    r"(_with_logits)?|argmax|multinomial|ones_like"
)
QUIET = 4096  # calls that are seen after something new
# No clock here sees torch hand a call over and take it back, nor the cold caches that the job then finds. That was
# measured at twice the time that our own code takes to see a call, which is at most so many seconds.
TOLL, SEEING = 2, 30e-6
GROWTH = 16  # a loss that is so many times the largest before it may be about to overflow
SELDOM = 200  # reading the loss waits for the device, so it is done once in so many times that wait
WHY_NOT = {
    "torch.compile": "compiled code has no single ops to compare; the `compile` check covers it",
    "CUDA graphs": "a graph's ops cannot be looked at as it replays; the `graph-replay` check covers it",
    "torch.func gradients": "their ops run on tensors that cannot be handed over",
    "Triton kernels": "there is no reference for them",
    "lazy ops": "reading a result would change the graphs that this device compiles; `runner run` checks its models",
}


def wanted(name: str) -> bool:
    return name.removesuffix("_") not in WITHOUT_VALUE or name in READING


class Watch:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self.settings, self._folder = settings, folder
        self.schedule = Schedule(Budget(settings.overhead), settings.every)
        self.lookouts = Lookouts(LOOKOUTS.fullmatch)
        self.ended = False
        self.begin()

    def begin(self) -> None:
        """Also in a forked child, which need not check again what its parent has."""
        self.budget = self.schedule.budget = Budget(self.settings.overhead)
        self.journal = Journal(self._folder)
        self.faults = Faults(self.journal, self.settings)
        self.trails = Trails(self.faults.not_finite, self._loose)
        self.sources = Sources(modules=False)
        self.judging = threading.RLock()
        self._knocker = Knocker(self._knocked)
        self._main = threading.main_thread().ident
        self._busy: set[int] = set()  # the threads that are in here
        self._returning: set[int] = set()  # the other threads that have met a lookout, so may leave
        self._broken: set[Any] = set()  # the ops on which our own code has failed
        self._quiet = QUIET
        self._alert = self._curious = self._alarm = 0  # calls to see: come what may, if there is time, and for NaN
        self._last: float | None = None  # when the last call ended, if none has gone unseen since
        self._largest_loss = self._next_look = 0.0

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        started, thread = perf_counter(), threading.get_ident()
        call = end = None
        self._busy.add(thread)
        try:
            try:
                if op not in self._broken and not self.ended:
                    call, end = self._before(info_of(op), args, kwargs)
            except Exception as error:
                self._trouble(error, op)
            begun = perf_counter()
            returned = op(*args, **kwargs)
            running = perf_counter() - begun
            try:
                if end:
                    end()
                if call:
                    self.sources.note_forward()
                    call.finish(returned)
                self._after(op, call, thread, started, running)
            except Exception as error:
                self._trouble(error, op)
            return returned
        finally:
            self._busy.discard(thread)

    def region(self, name: str) -> Callable[[], None]:
        """Something that cannot be looked into starts now."""
        self.trails.unbroken = False
        end = self.journal.timing(self.journal.device, name, WhyNot(Cause.NO_REFERENCE, WHY_NOT[name]), region=True)

        def ended() -> None:
            end()
            self.journal.tick(perf_counter())

        return ended

    def _before(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> tuple[Call | None, Callable[[], None] | None]:
        device = _device_of(args, kwargs)
        if device is not HOST:
            if device.type == "meta":
                return None, None
            self.journal.device = device
            if device.type in LAZY:
                return None, self.journal.timing(device, "lazy ops", WhyNot(Cause.NO_REFERENCE, WHY_NOT["lazy ops"]))
            if not readable(device):
                return None, None
        if self.budget.opening and torch.utils.data.get_worker_info():  # these may start anew in every epoch
            self.budget.without_advance()
            self._quiet = 0
        call, why_not = Call(self, info, args, kwargs, device), None
        if info.role is Role.COMPUTES:
            call.seen, first = self.schedule.seen(info, args, kwargs)
            self.journal.saw(device, first)
            if not self.faults.known(info.packet, device):
                call.reason = self.schedule.reason(info, call.seen)
            why_not = None if call.reason else call.seen.why_not
            if info.name == "ones_like" and kwargs.get("memory_format"):  # this is how `backward` begins
                self._look_at_loss(call, args[0])
        elif info.role not in (Role.NOTHING, Role.COMPOSITE):
            why_not = info.role.why_not
        elif info.name not in READING:
            return None, None
        scanning = self.settings.every or self.budget.opening or self._alarm > 0
        self.trails.unbroken &= scanning
        if scanning or call.reason:
            call.prepare(scanning)
        return call, self.journal.timing(device, info.packet, why_not) if why_not else None

    def _after(self, op: Any, call: Call | None, thread: int, started: float, running: float) -> None:
        now, seeing, reason = perf_counter(), sees_all(), call and call.reason
        ours = now - started - running
        cost = ours + TOLL * min(ours, SEEING)
        watched = now - self._last if seeing and self._last else 0.0
        due = ours if self.budget.opening else cost  # the advance is for looking, so its toll is paid later
        self.budget.borrow(cost - due)
        if reason:
            self.schedule.pay(reason, due)
        elif not seeing:
            self.budget.rest(due)
        elif self.budget.opening or not (self._alert > 0 or self._curious > 0 or self._alarm > 0):
            self.budget.stay(due, watched)
        else:
            (self.budget.borrow if self._alert > 0 or self._alarm > 0 else self.budget.draw)(due)
        self.journal.spent(cost, max(watched - cost, 0), now)
        self._alert = self._quiet if reason is Reason.NEW_KIND else self._alert - 1
        self._curious = self._quiet if reason is Reason.NEW_SHAPE else (self._curious - 1) * self.budget.for_shapes
        self._alarm -= 1
        if thread != self._main and call and LOOKOUTS.fullmatch(call.info.name) and not compat.in_backward():
            self._returning.add(thread)
            self.lookouts.unmute()
        sight = self._sight(thread, None if seeing else op)
        self._last = now if sight is Sight.ALL else None
        if sight is not Sight.ALL or not seeing:
            sight.take()

    def _sight(self, thread: int, lookout: Any) -> Sight:
        if self.ended or self.journal.lost:
            return Sight.NONE
        if self.budget.watching or self.settings.every or max(self._alert, self._curious, self._alarm) > 0:
            return Sight.ALL
        if thread != self._main:
            return Sight.LOOKOUTS if thread in self._returning or compat.in_backward() else Sight.ALL
        self.call_main_thread()
        if lookout and not self.budget.for_lookouts:
            if self._returning:  # those come back through the lookouts, and may be calling this one
                return Sight.NONE
            self.lookouts.mute(lookout.name())
        return Sight.LOOKOUTS

    def call_main_thread(self) -> None:
        self._knocker.start()

    def _knocked(self) -> None:
        if self._main not in self._busy and not self.ended and not self.journal.lost:
            if self.budget.watching:
                Sight.ALL.take()
            if self.budget.for_lookouts:
                self.lookouts.unmute()

    def _look_at_loss(self, call: Call, loss: Tensor) -> None:
        started = perf_counter()
        eager = self.settings.every or self.budget.opening or self._alarm > 0
        if loss.numel() == 1 and loss.grad_fn and (eager or started >= self._next_look):
            size = self.trails.of_loss(loss, call.origin)
            self._next_look = started + SELDOM * (perf_counter() - started)
            if size > GROWTH * self._largest_loss or self.budget.opening:
                self._alarm = self._alarm if self.budget.opening else self._quiet
                self._largest_loss = max(size, self._largest_loss)

    def _loose(self, origin: Origin) -> None:
        if self.faults.loose(origin):  # it may yet be taken up, which must not go unseen
            self._alarm = QUIET

    def _trouble(self, error: Exception, op: Any) -> None:
        self.journal.trouble(error, f"checking {op}")
        if not isinstance(error, (torch.cuda.OutOfMemoryError, MemoryError)):  # the next call may find room
            self._broken.add(op)


def _device_of(args: Any, kwargs: dict[str, Any]) -> torch.device:
    """The accelerator that it uses, if it uses one."""
    device = kwargs.get("device") or HOST
    for tensor in tensors_among(args):
        if not tensor.is_cpu and (device.type == "cpu" or tensor.is_meta):
            device = tensor.device
    if device.type == "cpu":
        return HOST
    return device if device.index is not None else torch.empty(0, device=device).device
