"""One process of a watched job: it takes each call that is intercepted, and decides whether the next one will be."""

import re
import threading
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from runner.core.reasons.excuses import Cause, WhyNot
from runner.core.watching import Settings
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import tensors_among
from runner.worker.pytorch.tensors import HOST
from runner.worker.verify.checker import call_signature
from runner.worker.verify.explain import CallSites
from runner.worker.verify.op import OpTraits, Role, row_of, traits_of
from runner.worker.watch.budget import Budget
from runner.worker.watch.calls import Call
from runner.worker.watch.faults import Faults
from runner.worker.watch.hooks import Lookouts, Sight, hidden, sees_all, tracing
from runner.worker.watch.journal import Journal
from runner.worker.watch.knock import Knocker
from runner.worker.watch.nonfinite import Origin, Trails, local_tensors
from runner.worker.watch.regions import COMPILED
from runner.worker.watch.schedule import Reason, Schedule
from runner.worker.watch.work import LAZY, OUR_FAILURE, Account, Stopwatch, readable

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
# The first call of a compiled function may have had larger inputs than the second, so no more than this many of its
# seconds count as warm-up. Compiling itself is left out in any case.
COMPILED_WARM_UP = 0.05
NO_WORK = (Role.NOTHING, Role.COMPOSITE)
WHY_NOT = {
    COMPILED: "compiled code has no single ops to compare; the `compile` check covers it",
    "CUDA graphs": "a graph's ops cannot be looked at as it replays; the `graph-replay` check covers it",
    "torch.func gradients": "their ops run on tensors that cannot be handed over",
    "Triton kernels": "there is no reference for them",
    "lazy ops": "reading a result would change the graphs that this device compiles; `runner run` checks its models",
}


def wanted(name: str) -> bool:
    row = row_of(name)
    return not row.no_value or row.reads_scalar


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
        self.trails = Trails(self.faults, self._fate_changed)
        self.sources = CallSites(modules=False)
        self.judging = threading.RLock()
        self._knocker = Knocker(self._knocked)
        self._main = threading.main_thread().ident
        self._busy: set[int] = set()  # the threads that are in here
        self._returning: set[int] = set()  # the other threads that have met a lookout, so may leave
        self._broken: set[Any] = set()  # the ops on which our own code has failed
        self._computed = 0  # the calls seen so far that did more than copy or fill
        self._quiet = QUIET
        self._alert = self._curious = self._alarm = 0  # calls to see: come what may, if there is time, and for NaN
        self._last: float | None = None  # when the last call ended, if none has gone unseen since
        self._largest_loss = self._next_look = 0.0

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        started, thread = perf_counter(), threading.get_ident()
        self._busy.add(thread)
        try:
            self.journal.work.pause()
            call = None
            if op not in self._broken and not self.ended:
                call = self._guarded(self._before, op, args, kwargs)
            stopwatch = self._guarded(self._start_timing, op, args, kwargs, call)
            begun = perf_counter()
            returned = op(*args, **kwargs)
            running = perf_counter() - begun
            if stopwatch:
                self._guarded(self._stop_timing, op, stopwatch)
            if call:
                self._guarded(self._finish, op, call, returned)
            if stopwatch:
                self._guarded(self._count, op, call, stopwatch)
            self._guarded(self._after, op, call, thread, started, running)
            return returned
        finally:
            self._busy.discard(thread)

    def region(self, name: str, which: int) -> Callable[[], None]:
        """Start timing something that cannot be looked into. Call the result at its end."""
        self.trails.unbroken = False
        journal, work = self.journal, self.journal.work
        work.pause()
        account = Account(journal.device, name, WhyNot(Cause.NO_REFERENCE, WHY_NOT[name]))
        stopwatch = Stopwatch(work, account.device, (name, which), opaque=True)

        def ended() -> None:
            stopwatch.stop()
            work.add(account, stopwatch.seconds)
            work.refund(account, min(stopwatch.warm_up, COMPILED_WARM_UP) if name == COMPILED else stopwatch.warm_up)
            journal.unverified(account.device, name)
            journal.tick(perf_counter())
            work.resume(sees_all())

        return ended

    def composite(self, op: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Run a custom op that is registered as being made of other ops, whose calls are then seen in their turn.

        torch takes a kernel that was registered without a device for such an op too. So if it calls no op that
        computes, it has done the work itself, and that is not verified.
        """
        computed = self._computed
        stopwatch = self._guarded(self._start_composite, op, args, kwargs)
        returned = run()
        if stopwatch and computed == self._computed and sees_all():
            self._guarded(self._count_composite, op, stopwatch)
        return returned

    def _start_composite(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Stopwatch | None:
        with hidden():
            device = _device_of(args, kwargs)
            if self.ended or not sees_all() or device.type == "meta" or not readable(device):
                return None
            return Stopwatch(self.journal.work, device, call_signature(op, args, kwargs), opaque=True)

    def _count_composite(self, op: Any, stopwatch: Stopwatch) -> None:
        with hidden():
            stopwatch.stop()
        self.trails.unbroken = False
        self._add(op, Account(stopwatch.device, str(op.overloadpacket), Role.FOREIGN.why_not), stopwatch)
        self.journal.tick(perf_counter())
        self.journal.work.resume(True)

    def _guarded(self, step: Callable[..., Any], op: Any, *arguments: Any) -> Any:
        """Run one of our own steps for a call of this op. An error in it must not stop the job."""
        try:
            return step(op, *arguments)
        except Exception as error:
            self.journal.trouble(error, f"checking {op}")
            if not isinstance(error, (torch.cuda.OutOfMemoryError, MemoryError)):  # the next call may find room
                self._broken.add(op)
                self.journal.work.failed.add(str(op.overloadpacket))
            return None

    def _before(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
        traits, device = traits_of(op), _device_of(args, kwargs)
        if device is not HOST:
            if device.type == "meta":
                return None
            self.journal.device = device
            if not readable(device):
                return None
        if self.budget.opening and torch.utils.data.get_worker_info():  # these may start anew in every epoch
            self.budget.without_advance()
            self._quiet = 0
        call = Call(self, traits, args, kwargs, device)
        if traits.role is Role.COMPUTES:
            call.seen, first = self.schedule.seen(traits, args, kwargs)
            self.journal.saw(device, first)
            if not self.faults.known(traits.packet, device):
                call.reason = self.schedule.reason(traits, call.seen)
        elif traits.role in NO_WORK and not traits.reads_scalar:
            return None
        scanning = self.settings.every or self.budget.opening or self._alarm > 0
        self.trails.unbroken &= scanning
        if scanning or call.reason:
            call.prepare(scanning)
        return call

    def _start_timing(self, op: Any, args: Any, kwargs: dict[str, Any], call: Call | None) -> Stopwatch | None:
        traits = call.traits if call else traits_of(op)
        if self.ended or traits.role in NO_WORK or traits.returns_bool:
            return None
        device = call.device if call else _device_of(args, kwargs)
        if device is not HOST and device.type not in LAZY and (device.type == "meta" or not readable(device)):
            return None  # nothing runs on `meta`, or while a graph is captured
        if device is not HOST and not sees_all() and not (call and call.reason):
            return None  # between two looks its time is estimated, so there is no need to wait for the device
        foreign = traits.role is Role.FOREIGN
        distinct = call.seen if call and call.seen else call_signature(op, args, kwargs) if foreign else op
        return Stopwatch(self.journal.work, device, distinct, opaque=foreign)

    def _stop_timing(self, _: Any, stopwatch: Stopwatch) -> None:
        stopwatch.stop()

    def _finish(self, _: Any, call: Call, returned: Any) -> None:
        self.sources.note_forward()
        call.finish(returned)

    def _count(self, op: Any, call: Call | None, stopwatch: Stopwatch) -> None:
        """Add a call's time to the job's work, now that the outcome of its check is known."""
        traits = call.traits if call else traits_of(op)
        self._computed += not traits.copies
        self._add(op, _account_of(traits, call, stopwatch.device), stopwatch)

    def _add(self, op: Any, account: Account, stopwatch: Stopwatch) -> None:
        work, name = self.journal.work, op.name()
        if why_not := account.unverified:
            self.journal.unverified(account.device, account.name)
            if why_not.cause is not Cause.RANDOM:
                self.lookouts.await_again(name, stopwatch.seconds)
        if self.lookouts.always_sees(name):
            work.add(account, stopwatch.seconds)
        else:
            work.add_sampled(account, stopwatch.seconds, sees_all())
        if stopwatch.warm_up:
            work.refund(account, stopwatch.warm_up)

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
        if thread != self._main and call and LOOKOUTS.fullmatch(call.traits.name) and not compat.in_backward():
            self._returning.add(thread)
            self.lookouts.unmute()
        sight = self._sight(thread, None if seeing else op)
        self._last = now if sight is Sight.ALL else None
        if sight is not Sight.ALL or not seeing:
            sight.take()
        self.journal.work.resume(sight is Sight.ALL)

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
            if self.journal.work.thread.since is not None:  # it is None within a region
                self.journal.work.pause()
                self.journal.work.resume(sees_all())

    def before_backward(self, outputs: Any) -> None:
        """Look at the scalars that the job differentiates, which are its losses."""
        started = perf_counter()
        eager = self.settings.every or self.budget.opening or self._alarm > 0 or self.faults.doubtful
        ours = threading.get_ident() in self._busy  # a reference may use autograd too
        if not (eager or started >= self._next_look) or ours or self.ended or compat.in_backward() or tracing():
            return
        with compat.plain_torch():
            for loss in tensors_among([outputs]):
                for local in local_tensors(loss) if loss.numel() == 1 else ():
                    if local.numel() == 1 and not local.is_meta and readable(local.device):
                        self._look_at_loss(local, scaled="Mul" in type(loss.grad_fn).__name__)
        self._next_look = started + SELDOM * (perf_counter() - started)
        if self._alarm > 0:
            Sight.ALL.take()

    def _look_at_loss(self, loss: Tensor, scaled: bool) -> None:
        def origin(what: str, made: bool) -> Origin:
            source = self.sources.here().detached()
            return Origin("backward", "backward()", what, source, _device_of([loss], {}), made, backward=False)

        size = self.trails.of_loss(loss, scaled, origin)
        if size > GROWTH * self._largest_loss or self.budget.opening:
            self._alarm = self._alarm if self.budget.opening else self._quiet
            self._largest_loss = max(size, self._largest_loss)
        if self.faults.doubtful:  # see whether it reaches a weight
            self._alarm = QUIET

    def _fate_changed(self, origin: Origin) -> None:
        if self.faults.provisional(origin):  # the job may yet handle it, which must not go unseen
            self._alarm = QUIET


def _account_of(traits: OpTraits, call: Call | None, device: torch.device) -> Account:
    if device is not HOST and device.type in LAZY:
        return Account(device, "lazy ops", WhyNot(Cause.NO_REFERENCE, WHY_NOT["lazy ops"]))
    if call and call.seen:
        return Account(device, traits.packet, call.seen.uncheckable, call.seen.kind)
    return Account(device, traits.packet, OUR_FAILURE if traits.role is Role.COMPUTES else traits.role.why_not)


def _device_of(args: Any, kwargs: dict[str, Any]) -> torch.device:
    """The accelerator that it uses, if it uses one."""
    device = kwargs.get("device") or HOST
    for tensor in tensors_among(args):
        if not tensor.is_cpu and (device.type == "cpu" or tensor.is_meta):
            device = tensor.device
    if device.type == "cpu":
        return HOST
    return device if device.index is not None else torch.empty(0, device=device).device
