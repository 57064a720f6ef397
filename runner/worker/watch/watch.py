"""One process of a watched job. It takes each call that reaches the hook, and starts the checks that are due for it.

This runs in the job's own threads. It changes torch's state only through the contexts of `hook/keys.py`, and its one
`except` lets a signal handler's error through.
"""

import threading
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from runner.core.process.signals import from_a_handler
from runner.core.reasons.excuses import Cause, WhyNot
from runner.core.watching import Settings
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Kwargs, tensors_among
from runner.worker.pytorch.queues import ASYNCHRONOUS, LAZY, readable
from runner.worker.pytorch.tensors import HOST
from runner.worker.verify.checker import call_signature
from runner.worker.verify.explain import CallSites
from runner.worker.verify.op import Role, row_of, traits_of, traits_on
from runner.worker.watch.budget import Account, Budget
from runner.worker.watch.calls import Call, Checker, Finish
from runner.worker.watch.hook import keys
from runner.worker.watch.hook.kernels import FIRST_CALLS, Run, tracing
from runner.worker.watch.hook.modes import in_a_tracing_mode
from runner.worker.watch.hook.regions import WHY_NOT
from runner.worker.watch.journal import Journal
from runner.worker.watch.judge import Judge
from runner.worker.watch.nonfinite.origins import in_shape_inference
from runner.worker.watch.nonfinite.scans import Scans
from runner.worker.watch.schedule import SHAPES, Reason, Schedule
from runner.worker.watch.screens import Screens
from runner.worker.watch.windows import Windows, is_regular
from runner.worker.watch.work import OUR_FAILURE, Group, Stopwatch, cpu_time

# An op that was not verified is awaited for one more call for each this many seconds that it takes. So a slow op is
# never missed, and a fast one costs little.
SLOW = 0.002
# The first call of a compiled graph may have had larger inputs than the second, so no more than this many of its
# seconds count as warm-up. Compiling itself is left out in any case.
COMPILED_WARM_UP = 0.05
# Under `inference_mode` a window may open inside a kernel, whose own calls look like the job's. So one of a window's
# first this many calls is not counted against the job if it cannot be verified.
INNER_CALLS = 32
NO_WORK = (Role.NOTHING, Role.COMPOSITE)
TRACING = "recording the job"


def wanted(name: str) -> bool:
    row = row_of(name)
    return not row.no_value or row.reads_scalar


class Watch:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self.settings, self._folder = settings, folder
        self.schedule = Schedule(Budget(settings.overhead), settings.every)
        self.chosen = keys.ChosenOps(is_regular)
        self.ended = False
        self.on_custom_op: Callable[[Call], Finish | None] = lambda _: None  # Compiled graphs want to know of these.
        self.on_call: Callable[[Call], None] = lambda _: None  # The checks between ranks look for the batch.
        self.before_call: Callable[[], None] = lambda: None  # Kernels that have a reference are looked for.
        self.capture: Any = None  # While the job captures a CUDA graph, this collects its ops.
        self._inherited: list[Any] = []
        self.begin()

    def begin(self, forked: bool = False) -> None:
        """Starts anew, also in a forked child. That need not check again what its parent has."""
        from runner.worker.watch.trace import Tracer  # It uses parts of `ranks`, which imports this module.

        if forked:  # The child must not free its parent's events and pinned memory, as it cannot use their device.
            self._inherited.append(vars(self).copy())
        self.budget = self.schedule.budget = Budget(self.settings.overhead)
        self.judge = Judge(lambda: self.windows.each_second(), lambda error, doing: self.journal.trouble(error, doing))
        self.journal = Journal(self._folder, self.judge.call)
        self._sites = CallSites(modules=False)
        self.checker = Checker(self.settings, self.budget, self.journal, self.judge, self._sites)
        self.scans = Scans(self.checker, self.journal, self.judge, self._sites)
        self.screens = Screens(self.checker, self.budget, self.journal, self.judge, self._sites)
        self.windows = Windows(self.schedule, self.chosen, self.journal, self.scans, self.settings.every)
        self.tracer = Tracer(self._folder, self.settings, self.windows.see_all)
        self._broken: set[Any] = set()  # Our own code has failed on these ops.
        self._unverified: set[str] = set()
        self._computed = 0  # This many of the calls that were seen did more than copy or fill.

    def call(self, op: Any, args: Args, kwargs: Kwargs, run: Run) -> Any:
        started, started_at = cpu_time(), perf_counter()
        window = self.journal.work.pause(started)
        with keys.plain():
            trace = None
            if self.tracer.in_detail and not self.journal.work.thread.regions:
                trace = self.guarded(TRACING, self.tracer.before_op, op, args, kwargs, _device_of(args, kwargs))
            call, steps, stopwatch = self.guarded(op, self._before, op, args, kwargs) or (None, (), None)
        before, before_at = cpu_time(), perf_counter()
        returned = run()
        after, after_at = cpu_time(), perf_counter()
        with keys.plain():
            if call:
                self.guarded(op, self._after, call, steps, stopwatch, returned, window)
            elif self.capture and not readable(_device_of(args, kwargs)):
                self.guarded("following a capture", self._add_to_capture, op, args, kwargs, returned)
            if trace:
                self.guarded(TRACING, trace, returned)
            ours = before - started + cpu_time() - after  # CPU time does not grow when the machine is loaded.
            delay = before_at - started_at + perf_counter() - after_at
            self.guarded(op, self._leave, op, call, window, ours, delay)
        return returned

    def composite(self, op: Any, args: Args, kwargs: Kwargs, run: Run) -> Any:
        """Runs a custom op that is registered as being made of other ops, whose calls are then seen in their turn.

        torch takes a kernel that was registered without a device for such an op too. So if it calls no op that
        computes, it has done the work itself, and that is not verified.
        """
        computed = self._computed
        self.passed_unseen()
        with keys.plain():
            device = _device_of(args, kwargs)
            stopwatch = None
            if readable(device) and not self.ended:
                stopwatch = Stopwatch(self.journal.work, device, call_signature(op, args, kwargs), opaque=True)
        returned = run()
        if stopwatch and computed == self._computed and keys.sees_all():
            with keys.plain():
                stopwatch.stop()
            self.scans.tracker.unbroken = False
            self._add(op, Group(stopwatch.device, str(op.overloadpacket), Role.FOREIGN.why_not), stopwatch, True)
            self.guarded(op, self.journal.flush_if_due)
            self.journal.work.resume(True)
        return returned

    def passed_unseen(self) -> None:
        """Notes that something runs whose ops do not all come to `call`."""
        if self.capture:
            self.capture.refusal = (
                "it has a custom op, a Triton kernel, compiled code or another call that was not seen"
            )

    def wrappers(self, tensors: list[Tensor]) -> None:
        self.guarded("finding weights", self.scans.weights.note, tensors, True)

    def trace(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a method of the tracer from outside of the hook. Signal handlers must already be postponed."""
        if self.tracer.is_on and threading.get_ident() != self.judge.thread and not in_a_tracing_mode():
            return compat.without_compiler(keys.run_plainly, self.guarded, TRACING, step, *arguments)
        return None

    def region(self, name: str, which: Any, group: Group | None = None) -> Callable[[], float]:
        """Starts timing something that is not timed op by op. Call the result at its end, to get its seconds.

        Without a `group`, it is something that cannot be looked into.
        """
        self.scans.tracker.unbroken = False
        self.passed_unseen()
        journal, work = self.journal, self.journal.work
        window = work.pause(cpu_time())
        counted = group or Group(journal.device, name, WhyNot(Cause.NO_REFERENCE, WHY_NOT[name]))
        stopwatch = Stopwatch(work, counted.device, (name, which), opaque=True)
        work.thread.regions += 1

        def ended() -> float:
            work.thread.regions -= 1
            work.add(counted, stopwatch.stop())
            work.thread.left_out += stopwatch.seconds
            work.refund(counted, min(stopwatch.warm_up, COMPILED_WARM_UP) if group else stopwatch.warm_up)
            self.scans.tracker.unbroken = False
            if counted.why_not:
                journal.unverified(counted.device, name)
            journal.flush_if_due()
            work.resume(keys.sees_all() if group else window)
            return stopwatch.seconds

        return ended

    def before_backward(self, outputs: Any) -> None:
        thread = threading.get_ident()
        if self.ended or thread == self.judge.thread or compat.in_backward():
            return
        self.checker.writes.differentiating = thread
        if self.tracer.is_on and not (tracing() or in_shape_inference()):
            self.trace(self.tracer.before_backward, outputs)
        eager = self.settings.every or self.budget.has(Account.OPENING)
        if not (eager or self.scans.is_due) or tracing() or in_shape_inference():
            return
        started = cpu_time()
        with keys.plain(), compat.without_function_modes():
            self.scans.before_backward(outputs, eager, self.settings.every or self.settings.fail_fast)
        self.budget.spend(None, cost := cpu_time() - started)
        self.journal.spent(cost, 0)
        if self.scans.alarm > 0:
            self.chosen.leave_hook(window=True)

    def end(self) -> None:
        """Finishes the checks that are under way, as the process exits."""
        self.ended = self.windows.ended = True
        keys.include(all_ops=False, chosen_ops=False)
        self.journal.work.pause(cpu_time())
        self.trace(self.tracer.end)
        with keys.plain(), compat.without_function_modes():
            self.scans.weights.note_replaced()
            self.guarded("scanning weights", self.scans.scan_weights)
            self.judge.drain()
            self.checker.faults.catch_up(readable)
        self.windows.count_unseen_products()
        self.journal.flush()

    def guarded(self, doing: Any, step: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a step of ours, for an op or for what `doing` says. An error in it must not stop the job."""
        try:
            return step(*arguments)
        except Exception as error:
            if from_a_handler(error):
                raise
            self.journal.trouble(error, doing if isinstance(doing, str) else f"checking {doing}")
            # After running out of memory, the next call may find room.
            if not isinstance(doing, str) and not isinstance(error, (torch.cuda.OutOfMemoryError, MemoryError)):
                self._broken.add(doing)
                self.journal.work.failed.add(str(doing.overloadpacket))
            return None

    def _add_to_capture(self, op: Any, args: Args, kwargs: Kwargs, returned: Any) -> None:
        if traits_of(op).role not in NO_WORK:
            self.capture.add(op, args, kwargs, returned)

    def _before(self, op: Any, args: Args, kwargs: Kwargs) -> tuple[Call, list[Finish], Stopwatch | None] | None:
        """Returns the call, the steps that are to follow it, and a stopwatch if it counts as work."""
        self.before_call()
        device = _device_of(args, kwargs)
        traits = traits_on(op, device)
        if self.ended or (traits.role in NO_WORK and not traits.reads_scalar):
            return None
        call = Call(traits, args, kwargs, device)
        steps: list[Finish] = []
        if device is not HOST and device.type != "meta":
            self.journal.device = device
        if readable(device):
            if op not in self._broken:
                steps = self.guarded(op, self._start_checks, call) or []
        elif device.type not in LAZY:  # Nothing runs on `meta`, or while a graph is captured.
            return None
        if traits.role in NO_WORK or traits.returns_bool:
            return call, steps, None
        foreign = traits.custom or traits.role is Role.FOREIGN
        distinct = call.known or (call_signature(op, args, kwargs) if foreign else op)
        return call, steps, Stopwatch(self.journal.work, device, distinct, opaque=foreign)

    def _start_checks(self, call: Call) -> list[Finish]:
        traits, device, settings, scans = call.traits, call.device, self.settings, self.scans
        if self.budget.has(Account.OPENING) and torch.utils.data.get_worker_info():  # It may start anew in each epoch.
            self.budget.forgo_advances()
            self.windows.length = 0
        call.may_wait = device.type not in ASYNCHRONOUS or settings.every or settings.fail_fast
        steps: list[Finish | None] = []
        self.on_call(call)
        if traits.written:
            self.checker.writes.note(traits.written_tensors(call.args, call.kwargs))
        if traits.role is Role.COMPUTES:
            call.known, first = self.schedule.find(traits, call.args, call.kwargs)
            self.journal.saw(device, first)
            used = not traits.overwrites and (not traits.copies or torch.is_grad_enabled())
            if first or self.windows.is_unbroken:
                scans.weights.note(tensors_among(call.args) if first else call.args, used)
            if not self.checker.faults.known(traits.packet, device):
                call.reason = self.schedule.reason(call.known, self.windows.was_sought(call))
            if first:
                call.may_wait |= call.known.number < SHAPES
                steps.append(lambda returned: self.checker.learn(call, returned))
            if call.reason:
                steps.append(self.checker.start(call))
            elif not first and not self.checker.faults.known(traits.packet, device):
                steps.append(self.screens.start(call))
        else:
            scans.weights.note(call.args, used=False)
        if traits.custom or traits.role is Role.FOREIGN:
            steps.append(self.on_custom_op(call))
        if self.journal.work.thread.regions:  # A NaN cannot be followed through the kernels of a compiled graph.
            return [step for step in steps if step]
        opening = self.budget.has(Account.OPENING)
        scanning = settings.every or scans.alarm > 0 or (call.may_wait and opening)
        scans.tracker.unbroken &= scanning
        sampled = call.reason or traits.chooses_token
        if scanning or (sampled and call.may_wait):
            steps.append(scans.start(call))
        elif opening or sampled:
            steps.append(scans.start_later(call))
        return [step for step in steps if step]

    def _after(self, call: Call, steps: list[Finish], stopwatch: Stopwatch | None, returned: Any, window: bool) -> None:
        traits, known = call.traits, call.known
        if stopwatch:
            stopwatch.stop()
        if window:
            self._sites.note_forward()
        for step in steps:
            self.guarded(traits.op, step, returned)
        if not stopwatch:
            return
        self._computed += not traits.copies
        if call.reason is Reason.TURN:
            self.chosen.stop_awaiting(traits.op.name())
        if known and known.flops:
            self.windows.count_product(call, stopwatch.seconds)
        group = _group_of(call)
        maybe_inner = self.windows.calls < INNER_CALLS and torch.is_inference_mode_enabled()
        if not (maybe_inner and group.unverified and traits.op.namespace == "aten"):
            self._add(traits.op, group, stopwatch, window)

    def _add(self, op: Any, group: Group, stopwatch: Stopwatch, window: bool) -> None:
        """Adds a call's time to the job's work, now that the outcome of its check is known."""
        work, name = self.journal.work, op.name()
        if why_not := group.unverified:
            self.journal.unverified(group.device, group.name)
            if why_not.cause is not Cause.RANDOM:
                calls = self.chosen.awaited.get(name, 0) if name in self._unverified else FIRST_CALLS
                self.chosen.await_calls(name, calls + stopwatch.seconds / SLOW)
                self._unverified.add(name)
        if work.thread.regions:  # It is part of a compiled graph, whose time counts as a whole.
            if why_not and op.namespace != "aten":
                work.add(group, stopwatch.seconds)
                work.thread.left_out += stopwatch.seconds
        elif not window or (name in self.chosen.awaited and not is_regular(name)):
            work.add(group, stopwatch.seconds)
        else:
            work.add_sampled(group, stopwatch.seconds)
        if stopwatch.warm_up:
            work.refund(group, stopwatch.warm_up)

    def _leave(self, op: Any, call: Call | None, window: bool, cpu_seconds: float, delay: float) -> None:
        self.checker.faults.catch_up(readable)
        self.windows.leave_hook(op.name(), call, window, cpu_seconds, delay)


def _group_of(call: Call) -> Group:
    device, traits = call.device, call.traits
    if device is not HOST and device.type in LAZY:
        return Group(device, "lazy ops", WhyNot(Cause.NO_REFERENCE, WHY_NOT["lazy ops"]))
    if call.known:
        return Group(device, traits.packet, call.known.uncheckable, call.known.kind)
    return Group(device, traits.packet, OUR_FAILURE if traits.role is Role.COMPUTES else traits.role.why_not)


def _device_of(args: Args, kwargs: Kwargs) -> torch.device:
    """Returns the accelerator that a call uses, if it uses one."""
    device = kwargs.get("device") or HOST
    for tensor in tensors_among(args):
        if not tensor.is_cpu and (device.type == "cpu" or tensor.is_meta):
            device = tensor.device
    if device.type == "cpu":
        return HOST
    return device if device.index is not None else torch.empty(0, device=device).device
