"""Checks the kernels for which `--reference` gives a reference.

The job imports its own modules, when it likes. So each name is looked for whenever a call is seen, until it is there.
A custom op's forward call then comes through the hook like any op's. The calls of a function, and the backward passes
of both, come here, and are timed as regions.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, map_arguments
from runner.worker.pytorch.queues import ASYNCHRONOUS, readable
from runner.worker.verify.checker import BackwardPlan, using_references
from runner.worker.verify.op import FunctionOp, copy_with_layout
from runner.worker.verify.references import THREAD
from runner.worker.watch.calls import Call, Finish
from runner.worker.watch.hook import keys
from runner.worker.watch.hook.kernels import tracing
from runner.worker.watch.hook.regions import is_aside
from runner.worker.watch.watch import Watch
from runner.worker.watch.watch import _device_of as device_of
from runner.worker.watch.work import Group, cpu_time

NEVER_CALLED = (
    "the job never called it, or only on tensor subclasses, or in compiled code that could not be run eagerly"
)
COPYABLE = (torch.Tensor, int, float, str, type(None), torch.dtype)
DOING = "checking a kernel against its reference"


class References:
    """`unnoticed` runs a step of ours in a thread of the job, and `region` starts to time a part of the job."""

    def __init__(self, watch: Watch, unnoticed: Callable[..., Any], region: Callable[..., Callable[[], None]]) -> None:
        self._watch, self._region = watch, region
        self._step = partial(unnoticed, DOING, keys.run_plainly)
        self._pending = dict(watch.settings.references)
        self._names: dict[Any, str] = {}  # Each kernel has the name that the user gave it.
        self._told: set[tuple[str, str]] = set()
        self._registered = ExitStack()  # It is never closed.
        self._finding = threading.Lock()

    def look_for_kernels(self) -> None:
        if self._pending and self._finding.acquire(blocking=False):
            try:
                for name, reference in list(self._pending.items()):
                    self._register(name, reference)
            finally:
                self._finding.release()

    def check_call(self, op: FunctionOp, args: Args, run: Callable[[], Any], dispatched: bool) -> Any:
        if self._is_in_eager_graph():
            self._check_on_copies(op, args)
            return run()
        if dispatched or THREAD.running[1:] or not tracing():  # The hook, or the check of an outer kernel, has it.
            self._tell(self._names[op.kernel], "")
        if dispatched or not (call := self._step(self._sight, op, args) if self._is_watching() else None):
            return run()
        finish = call.reason and self._step(self._start, call)
        end = self._time(call)
        try:
            # After a graph break dynamo compiles the parts of the function, and its guards must find the usual keys.
            with nullcontext() if keys.in_compiled_function() else keys.hidden():
                returned = run()
        finally:
            end()
        if finish:
            self._step(self._finish, call, finish, returned)
        return returned

    def plan_backward(self, op: FunctionOp, args: Args) -> BackwardPlan | None:
        if self._is_in_eager_graph():
            self._check_on_copies(op, args)
            return None
        if not (call := self._step(self._sight, op, args) if self._is_watching() else None):
            return None
        call.args = ()  # The plan lives as long as the graph, and must not keep the job's tensors.

        def judge(args: Args, gradients: Any) -> None:
            call.args = args
            if finish := self._step(self._start, call):
                self._step(self._finish, call, finish, gradients)
            call.args = ()

        def around_node() -> Callable[[], None]:
            end, before = self._time(call), keys.KeyState.now()
            keys.ASIDE.set()

            def leave() -> None:
                before.set()
                end()

            return leave

        return BackwardPlan(judge if call.reason else None, around_node)

    def _register(self, name: str, reference: str) -> None:
        """A name in the job's own script may not be defined yet, and is looked for again."""
        target, function = _in_this_job(name), _in_this_job(reference)
        if not _is_loaded(target):
            return
        try:
            with _importing_from(Path.cwd()):
                (kernel,) = self._registered.enter_context(using_references({target: function}, self))
            self._names[kernel] = name
            self._tell(name, NEVER_CALLED)
        except Exception as error:  # The reference's module may raise anything as it is imported.
            self._tell(name, str(error) if isinstance(error, ValueError) else f"{reference} raises {error!r}")
            if any(one.startswith("__main__:") for one in (target, function)):
                return
        del self._pending[name]

    def _tell(self, name: str, why_unchecked: str) -> None:
        if (name, why_unchecked) not in self._told:
            self._told.add((name, why_unchecked))
            self._watch.journal.send(reference=name, why_unchecked=why_unchecked)

    def _is_watching(self) -> bool:
        watch = self._watch
        return not (watch.ended or is_aside() or tracing() or threading.get_ident() == watch.judge.thread)

    def _is_in_eager_graph(self) -> bool:
        """Returns whether the check of a compiled graph is running that graph, or the user's function, eagerly."""
        return threading.get_ident() == self._watch.judge.thread and bool(torch._C._len_torch_dispatch_stack())

    def _check_on_copies(self, op: FunctionOp, args: Args) -> None:
        """Calls a kernel once more, as its calls in compiled code are not seen. Its upstream gradient is random."""
        with compat.plain_torch(), keys.hidden():
            if not (call := self._sight(op, args)) or not call.reason:
                return
            call.args, call.may_wait = map_arguments(copy_with_layout, args), True
            if op.gradients:
                call.args.append(op.random_upstream(call.args))
            if finish := self._watch.checker.start(call):
                finish(op(*call.args))
            if call.check and not op.gradients:
                self._tell(self._names[op.kernel], str(call.check.why_not or ""))

    def _sight(self, op: FunctionOp, args: Args) -> Call | None:
        """Counts a call, and decides whether it is to be checked."""
        watch, device = self._watch, device_of(args, {})
        if not readable(device):
            watch.passed_unseen()
            return None
        call = Call(op.traits, args, {}, device)
        call.known, first = watch.schedule.find(op.traits, args, {})
        call.may_wait = device.type not in ASYNCHRONOUS or watch.settings.every or watch.settings.fail_fast or first
        # An object such as a module cannot be copied, and may have changed by the time of a later check.
        call.may_wait |= not all(isinstance(leaf, COPYABLE) for leaf in compat.tree_leaves(args))
        watch.journal.saw(device, first)
        if not watch.checker.faults.known(op.traits.packet, device):
            call.reason = watch.schedule.reason(call.known)
        if call.reason:
            call.site = watch.checker.site_here(backward=bool(op.gradients))
        return call

    def _start(self, call: Call) -> Finish | None:
        with self._paying(call):
            return self._watch.checker.start(call)

    def _finish(self, call: Call, finish: Finish, returned: Any) -> None:
        with self._paying(call):
            finish(returned)
            self._watch.checker.faults.catch_up(readable)

    @contextmanager
    def _paying(self, call: Call) -> Iterator[None]:
        watch, started, waited = self._watch, perf_counter(), call.waited
        window = watch.journal.work.pause(cpu_time())
        yield
        seconds = perf_counter() - started
        cost = max(seconds - (call.waited - waited), 0)
        assert call.reason and call.known
        watch.schedule.pay(call.reason, call.known, cost)
        watch.windows.held_up(seconds)
        watch.journal.spent(cost, 0)
        watch.journal.work.resume(window)

    def _time(self, call: Call) -> Callable[[], None]:
        assert call.known
        name = call.traits.packet
        return self._region(name, call.known, Group(call.device, name, call.known.uncheckable, call.known.kind))


def _in_this_job(name: str) -> str:
    """Calls the job's own script `__main__`, as importing it by its other name would run it again."""
    module, _, function = name.partition(":")
    main = sys.modules["__main__"]
    own = getattr(main.__spec__, "name", None) or Path(getattr(main, "__file__", "")).stem
    return f"__main__:{function}" if module == own and module not in sys.modules and "::" not in name else name


def _is_loaded(name: str) -> bool:
    """Returns whether the job has defined a custom op, or has imported the module of a function."""
    if "::" in name:
        namespace, _, op = name.partition("::")
        return hasattr(getattr(torch.ops, namespace), op)
    module = sys.modules.get(name.partition(":")[0])
    return module is not None and not getattr(module.__spec__, "_initializing", False)


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(str(folder)))
