"""Hooks into torch, and passes what the job does on to the checks of this package."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import distributed
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from runner.core.process import signals
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Kwargs
from runner.worker.pytorch.queues import readable
from runner.worker.pytorch.wrapping import around
from runner.worker.watch.calls import Call
from runner.worker.watch.hook import keys
from runner.worker.watch.judge import MAX_DRAIN
from runner.worker.watch.ranks import private, siblings
from runner.worker.watch.ranks.batches import STEPS, Batches
from runner.worker.watch.ranks.collectives import Collectives, Unread
from runner.worker.watch.ranks.dtensors import DTensors
from runner.worker.watch.ranks.exchange import Exchange
from runner.worker.watch.ranks.optimizers import Optimizers
from runner.worker.watch.ranks.peers import Peers
from runner.worker.watch.ranks.replicas import Replicas
from runner.worker.watch.ranks.stores import find_store
from runner.worker.watch.ranks.transfers import TRANSFERS
from runner.worker.watch.watch import Watch

COLLECTIVES, STEPPING, DTENSORS = "following collectives", "following an optimizer", "following DTensor"


@dataclass
class Checks:
    """The checks between ranks. They last as long as the default process group."""

    peers: Peers
    collectives: Collectives
    replicas: Replicas
    batches: Batches
    dtensors: DTensors


class Ranks:
    """Create one in each watched process. Until the job has a process group, it only follows the optimizers."""

    def __init__(self, watch: Watch, after_import: Callable[[str, Callable[[ModuleType], object]], None]) -> None:
        self._watch = watch
        self._checks: Checks | None = None
        self._optimizers = Optimizers(watch)
        self._hooked = False
        self._dtensor_hooks: private.DTensorHooks | None = None
        register_optimizer_step_pre_hook(private.untraced(partial(self._unnoticed, STEPPING, self._before_step)))
        register_optimizer_step_post_hook(private.untraced(partial(self._unnoticed, STEPPING, self._after_step)))
        private.around_backward(self._backward)
        watch.on_call = self._note_call
        if distributed.is_available():
            private.around_default_group(self._set_default_group)
            after_import("torch.distributed.tensor", partial(self._unnoticed, DTENSORS, self._hook_dtensor))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_the_parent)

    def end(self) -> None:
        self._unnoticed("leaving the other ranks", self._leave)
        self._unnoticed(STEPPING, self._optimizers.end)

    def _unnoticed(self, doing: str, step: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a step of ours so that the job's signals, profiler and modes do not meet it, nor do its errors."""
        guarded = partial(compat.without_compiler, self._watch.guarded, doing, step, *arguments)
        return signals.postponing(True, keys.run_plainly, keys.recording, False, guarded)

    def _forget_the_parent(self) -> None:
        # The child must not free what is its parent's, such as pinned memory and the connection to the store.
        self._inherited = vars(self).copy()
        self._checks, self._optimizers = None, Optimizers(self._watch)

    # --- The process group

    def _set_default_group(self, set_group: Callable[[Any], None], group: Any) -> None:
        self._unnoticed("leaving the other ranks", self._leave)
        set_group(group)
        if group is not None:
            self._unnoticed("joining the other ranks", self._join)

    def _join(self) -> None:
        rank, size = distributed.get_rank(), distributed.get_world_size()
        if size == 1 or distributed.get_backend() in ("fake", "threaded"):
            return
        if not self._hooked:
            self._hooked = True
            self._hook_collectives()
        exchange = Exchange(*find_store(private.default_store(), self._watch.journal.folder), rank, size)
        peers = Peers(self._watch, exchange, rank, size)
        exchange.on_question = partial(siblings.answer, peers)
        exchange.start()
        self._watch.checker.faults.second_opinion = partial(siblings.second_opinion, peers)
        collectives = Collectives(peers)
        replicas = Replicas(peers, collectives.counts)
        self._checks = Checks(peers, collectives, replicas, Batches(peers), DTensors(peers))
        self._show_dtensor_ops()

    def _leave(self) -> None:
        if checks := self._checks:
            self._checks = None
            if self._watch.judge.drain() >= MAX_DRAIN:  # The device hangs, and the job may be trying to recover.
                checks.peers.exchange.is_open = False
                return
            self._watch.checker.faults.catch_up(readable)  # The other ranks can still be asked about a fault.
            checks.collectives.end()
            checks.dtensors.end()
            if 0 < checks.batches.steps < STEPS:
                checks.batches.publish(checks.replicas.model)
            checks.peers.leave()

    # --- Collectives

    def _hook_collectives(self) -> None:
        for op in (*TRANSFERS, "recv_any_source_"):
            private.intercept(f"c10d::{op}", partial(self._collective, op))
        private.intercept("_c10d_functional::wait_tensor", self._wait_tensor)
        around(distributed.Work, "wait", self._wait)
        around(distributed.Work, "is_completed", self._is_completed)
        around(distributed.Work, "get_future", self._get_future)
        private.around_coalescing(self._start_coalescing, self._end_coalescing)
        around(torch.nn.parallel.DistributedDataParallel, "__init__", self._make_ddp)

    def _collective(self, op: str, call: Kwargs, run: Callable[[], Any]) -> Any:
        run = partial(_hidden, run)
        if not (checks := self._checks):
            return run()
        if self._watch.tracer.in_detail:
            self._unnoticed(COLLECTIVES, self._trace_collective, op, call)
        unread, take_back = self._unnoticed(COLLECTIVES, checks.collectives.before, op, call) or (None, bool)
        try:
            returned = run()
        except Exception:  # The other ranks have not made this call.
            take_back()
            raise
        if unread:
            self._unnoticed(COLLECTIVES, checks.collectives.launched, unread, returned)
        return returned

    def _trace_collective(self, op: str, call: Kwargs) -> None:
        sent = [value for name, value in call.items() if name.startswith(("input", "tensor"))]
        received = [value for name, value in call.items() if name.startswith(("output", "tensor"))]
        is_root = op == "broadcast_" and private.process_group_of(call).rank() == call["root_rank"]
        if is_root or op == "send":
            received = []
        elif op in ("broadcast_", "recv_", "recv_any_source_"):
            sent = []
        self._watch.trace(self._watch.tracer.collective, f"c10d.{op}", sent, received)

    def _wait(self, wait: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
        ended = wait(work, *args, **kwargs)
        if ended and (checks := self._checks):
            if checks.collectives.unread:
                self._unnoticed(COLLECTIVES, checks.collectives.after_wait, work)
            if future := checks.collectives.futures.get(work):  # On a GPU it reads the results in another stream.
                future.wait()
        return ended

    def _is_completed(self, is_completed: Callable[[Any], bool], work: Any) -> bool:
        """A job that polls may write to the results before it waits, so they are read as soon as it sees the end."""
        ended = is_completed(work)
        if ended and (checks := self._checks) and checks.collectives.awaits(work):
            with suppress(RuntimeError):  # The collective has failed, which the job learns when it waits.
                work.wait()
        return ended

    def _get_future(self, get_future: Callable[[Any], Any], work: Any) -> Any:
        future = get_future(work)
        if not (checks := self._checks):
            return future
        collectives = checks.collectives
        if not (own := [unread for unread in list(collectives.unread) if unread.work is work]):
            return collectives.futures.get(work, future)
        return collectives.futures.setdefault(work, future.then(partial(self._read_in_callback, collectives, own)))

    def _read_in_callback(self, collectives: Collectives, own: list[Unread], done: Any) -> Any:
        value = done.value()
        self._unnoticed(COLLECTIVES, collectives.read, own.__contains__)
        return value

    def _wait_tensor(self, call: Kwargs, run: Callable[[], Any]) -> Any:
        returned = run()
        if (checks := self._checks) and checks.collectives.unread:
            self._unnoticed(COLLECTIVES, checks.collectives.after_wait_tensor, call["tensor"])
        return returned

    def _start_coalescing(self, start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        start(*args, **kwargs)
        if self._checks:
            self._checks.collectives.coalescing[threading.get_ident()] = []

    def _end_coalescing(self, end: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        checks = self._checks
        gathered = checks and checks.collectives.coalescing.pop(threading.get_ident(), None)
        work = end(*args, **kwargs)
        if checks and gathered:
            self._unnoticed(COLLECTIVES, checks.collectives.await_work, gathered, work)
        return work

    # --- Training

    def _make_ddp(self, make: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
        make(ddp, *args, **kwargs)
        if self._checks:
            self._unnoticed(STEPPING, self._checks.replicas.add_ddp, ddp)

    def _backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if compat.in_backward():
            return run(*args, **kwargs)
        if checks := self._checks:
            checks.peers.backward_line = self._unnoticed(COLLECTIVES, checks.peers.line) or ""
            checks.replicas.before_backward()
        returned = run(*args, **kwargs)
        if checks and checks.collectives.unread:
            self._unnoticed(COLLECTIVES, checks.collectives.after_backward)
        if checks:
            self._unnoticed(STEPPING, checks.replicas.after_backward)
        if self._watch.tracer.is_on:
            self._unnoticed(STEPPING, self._watch.trace, self._watch.tracer.after_backward)
        if not self._optimizers.any_found:
            self._unnoticed(STEPPING, self._optimizers.after_backward)
        return returned

    def _note_call(self, call: Call) -> None:
        if (checks := self._checks) and checks.batches.steps < STEPS:
            self._watch.guarded(
                "looking at the batch", checks.batches.note, call.traits, call.args, call.kwargs, call.device
            )

    def _before_step(self, optimizer: Any) -> None:
        if private.is_outermost_step():
            self._watch.trace(self._watch.tracer.before_step, optimizer)
            self._optimizers.before_step(optimizer)
            if self._checks:
                self._checks.replicas.before_step(optimizer)

    def _after_step(self, optimizer: Any) -> None:
        if not private.is_outermost_step():
            return
        self._watch.trace(self._watch.tracer.after_step, optimizer)
        self._optimizers.after_step(optimizer)
        if checks := self._checks:
            checks.replicas.after_step(optimizer)
            checks.batches.steps += 1
            if checks.batches.steps == STEPS:
                checks.batches.publish(checks.replicas.model)
            for op in checks.dtensors.ops_to_see_again(checks.batches.steps):
                assert self._dtensor_hooks
                self._dtensor_hooks.show(op)

    # --- DTensor

    def _hook_dtensor(self, module: ModuleType) -> None:
        if hasattr(module, "DTensor"):  # torch has it here from 2.5 on.
            self._dtensor_hooks = private.DTensorHooks(module, self._dtensor_op)
            self._dtensor_hooks.after_from_local(self._made_dtensor)
            self._show_dtensor_ops()

    def _show_dtensor_ops(self) -> None:
        if self._checks and self._dtensor_hooks:
            for op in self._dtensor_hooks.ops():
                self._dtensor_hooks.show(op)

    def _dtensor_op(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        hooks, checks = self._dtensor_hooks, self._checks
        assert hooks
        finish = checks and self._is_the_jobs() and self._unnoticed(DTENSORS, checks.dtensors.before, op, args, kwargs)
        hooks.hide(op)
        try:
            returned = hooks.run(op, args, kwargs)
        finally:
            if checks and checks.dtensors.is_wanted(op):
                hooks.show(op)
        if finish:
            self._unnoticed(DTENSORS, finish, returned)
        return returned

    def _made_dtensor(self, dtensor: Any) -> None:
        if (checks := self._checks) and self._is_the_jobs():
            self._unnoticed(DTENSORS, checks.dtensors.made, dtensor)

    def _is_the_jobs(self) -> bool:
        return threading.get_ident() != self._watch.judge.thread


def _hidden(launch: Callable[[], Any]) -> Any:
    """Launches a collective so that the ops in the backend's own threads do not reach the hook.

    gloo gives its threads the caller's dispatch keys for each collective. They could never stay in a window, and so no
    op could be hidden while they are active.
    """
    with keys.hidden():
        return launch()
