"""Decides which calls of the job's compiled graphs are checked, and has the judge check them while the job waits.

A graph is checked at its first calls, when a symbolic size or number has a new value, when another result of
`torch.compile` uses it, and then as its account allows.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from runner.core.reasons.excuses import Cause, WhyNot
from runner.core.reasons.origin import COMPILED
from runner.worker.pytorch import compat
from runner.worker.pytorch.queues import readable
from runner.worker.verify.graph import CapturedGraph, Graph, Modes, NotCheckable, after_each_compilation
from runner.worker.watch.budget import Account
from runner.worker.watch.calls import Call, Finish
from runner.worker.watch.graphs.check import DOING, GraphCheck
from runner.worker.watch.graphs.record import GraphRecord
from runner.worker.watch.hook import compiled, keys
from runner.worker.watch.hook.modes import in_a_tracing_mode
from runner.worker.watch.watch import Watch
from runner.worker.watch.work import Group, cpu_time

# This many first calls of a graph are checked whatever that costs. The first often has a state that is all zeros.
FIRST_CALLS = 2
# So are this many calls that have new sizes or numbers, or that come from another compiled function.
FIRST_VARIANTS = 3
# More of those are checked until the account is overdrawn by this many seconds of the whole income.
OVERDRAFT = 40
# At most this many are remembered for a graph.
REMEMBERED = 4096
# A graph that has not been called for this many seconds does not hold up the turns of the others.
IDLE = 10
AUTOCAST = ("cpu", "cuda", "xpu")  # Every supported torch can be asked about autocast on these.
UNSEEN = WhyNot(Cause.NO_REFERENCE, "runner did not see it being compiled, or could not check its forward pass")


class _Thread(threading.local):
    running: GraphRecord | None = None


class _Untimed:
    """The context of a call that passes without being timed or checked."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def __enter__(self) -> None:
        self._watch.journal.work.thread.regions += 1

    def __exit__(self, *_: object) -> None:
        self._watch.journal.work.thread.regions -= 1


class Graphs:
    """`unnoticed` and `region` are as in `start.py`."""

    def __init__(self, watch: Watch, unnoticed: Callable[..., Any], region: Callable[..., Callable[[], Any]]) -> None:
        self._watch, self._unnoticed, self._region = watch, unnoticed, region
        self._thread = _Thread()
        self._records: WeakSet[GraphRecord] = WeakSet()
        self._by_node: WeakKeyDictionary[type, GraphRecord] = WeakKeyDictionary()  # by the class of its backward node
        # A WeakSet would run Python code in the job's thread, where dynamo would see it, whenever a check is freed.
        self._checks: list[weakref.ref[GraphCheck]] = []
        self._untimed = _Untimed(watch)
        self._followed: set[str] = set()

    def follow_the_compiler(self) -> bool:
        """Returns True, unless it raises."""
        watch = self._watch
        watch.on_custom_op = self._on_custom_op
        compiled.in_compiled_functions(self._on_compiled_function)
        compiled.while_compiling(self._on_compiling)
        compiled.in_backward_nodes(self._around_backward)
        after_each_compilation(partial(watch.guarded, "copying a compiled graph", Graph), self._wrap)
        return True

    def before_backward(self) -> None:
        if compiled.compiles_backward_passes():
            for check in self._unfinished():
                check.give_up_gradients()

    def is_in_compiled_graph(self) -> bool:
        """Call this where a CUDA graph is used. If that is part of a compiled graph, it is checked along with it."""
        if record := self._thread.running:
            record.graph.learned.uses_cuda_graphs = True
        return bool(self._watch.journal.work.thread.regions)

    def replay(self, record: GraphRecord, native: Callable[[], None]) -> None:
        """Replays a CUDA graph that the job has captured itself."""
        graph, check = record.graph, self._watch.guarded(DOING, self._check_if_due, record)
        assert isinstance(graph, CapturedGraph)

        def start(check: GraphCheck) -> tuple[Any, Any] | None:
            try:
                inputs, outputs = graph.inputs(), graph.outputs()
            except NotCheckable as refusal:
                check.refuse(refusal)
                return None
            return (inputs, outputs) if check.start(inputs, Modes(False, False, {})) else None

        tensors = check and self._step(DOING, start, check)
        with self.timed(record, record.group(backward=False)):
            native()
        if check and tensors:
            self._step(DOING, check.finish_forward, *tensors)

    def _wrap(self, graph: Graph, function: Callable[..., Any]) -> Callable[..., Any]:
        record = GraphRecord(graph, function)
        self._records.add(record)
        if record.device.type == "cuda":
            self._follow("torch._inductor.cudagraph_trees", "CUDAGraphTreeManager", "run", self._around_cuda_graphs)
        return lambda *args: self._trace(record, args) if self._watch.tracer.follows_graphs else self._run(record, args)

    def _trace(self, record: GraphRecord, args: tuple[Any, ...]) -> Any:
        watch, kind = self._watch, record.device.type
        autocast = [torch.get_autocast_dtype(kind)] if kind in AUTOCAST and torch.is_autocast_enabled(kind) else []
        finish = self._unnoticed(DOING, watch.trace, watch.tracer.before_graph, record.graph, args, autocast)
        returned = self._run(record, args)
        if finish:
            self._unnoticed(DOING, watch.trace, finish, returned)
        return returned

    def _run(self, record: GraphRecord, args: tuple[Any, ...]) -> Any:
        record.variant = (compiled.running_function(), *_numbers(record.graph, args))
        if record.variants.get(record.variant, UNSEEN) is None and record.forward_pace.lets_pass():
            with self._untimed:
                return record.function(*args)
        if self._watch.ended or self._watch.judge.thread == threading.get_ident() or in_a_tracing_mode():
            return record.function(*args)
        check = self._watch.guarded(DOING, self._check_if_due, record)
        if check and not self._step(DOING, check.start, args, Modes.now(record.graph)):
            check = None
        with self.timed(record, record.group(backward=False)):
            returned = record.function(*args)
        if check:
            self._step(DOING, check.finish_forward, args, returned)
            self._by_node.update(dict.fromkeys(check.node_types, record))
        return returned

    def _step(self, doing: str, step: Callable[..., Any], *arguments: Any) -> Any:
        # A backward pass may run within a compiled function.
        return compat.without_compiler(self._unnoticed, doing, keys.run_plainly, step, *arguments)

    def _check_if_due(self, record: GraphRecord) -> GraphCheck | None:
        variant = record.variant
        record.calls += 1
        record.last_call = monotonic()
        if record.wrong or self._watch.ended or self._watch.journal.lost or not readable(record.device):
            return None
        must = self._must_check(record, variant)
        if not (must or self._may_check(record, variant)):
            return None
        new_function = all(variant[0] != other[0] for other in record.variants)
        if len(record.variants) >= REMEMBERED:
            record.variants.clear()
        record.variants.setdefault(variant, None)
        record.checks += 1
        watch = self._watch
        with_function = new_function or watch.settings.every or watch.budget.has(Account.GRAPHS)
        check = GraphCheck(watch, record, None if must else Account.GRAPHS, with_function, self._step)
        self._checks = [weakref.ref(one) for one in (*self._unfinished(), check)]
        return check

    def _unfinished(self) -> list[GraphCheck]:
        return [check for reference in self._checks if (check := reference())]

    def _must_check(self, record: GraphRecord, variant: tuple[Any, ...]) -> bool:
        # A CUDA graph is warmed up in its first call and recorded in its second.
        if self._watch.settings.every or record.calls <= FIRST_CALLS + record.graph.learned.uses_cuda_graphs:
            return True
        if variant not in record.variants and len(record.variants) < FIRST_VARIANTS:
            return True
        unproven = not record.forward.informative or (record.has_backward and not record.backward.informative)
        return unproven and (record.calls - FIRST_CALLS).bit_count() == 1

    def _may_check(self, record: GraphRecord, variant: tuple[Any, ...]) -> bool:
        left = self._watch.budget.left(Account.GRAPHS)
        if variant not in record.variants:
            return left > -OVERDRAFT * self._watch.settings.overhead
        if left <= 0:
            return False
        active = (other for other in self._records if other.last_call > record.last_call - IDLE and not other.wrong)
        return self._watch.budget.is_advanced(Account.GRAPHS) or all(record.checks <= o.checks + 1 for o in active)

    @contextmanager
    def timed(self, record: GraphRecord | None, group: Group) -> Iterator[None]:
        """The ops that compiled code hands to torch are seen, unless they work on the wrappers of `torch.func`."""
        outer, self._thread.running = self._thread.running, record
        pace = record and (record.forward_pace if group.kind is record.forward else record.backward_pace)
        end = self._region(group.name, (id(record), id(group.kind)), group)
        try:
            with compiled.hiding_ops() if record and record.graph.differentiates else nullcontext():
                yield
        finally:
            self._thread.running = outer
            seconds = end()
            if record and pace and seconds:
                passed = pace.restart(seconds, self._is_settled(record))
                self._watch.journal.work.add_unseen(group, seconds * passed)
                record.calls += passed if pace is record.forward_pace else 0

    def _is_settled(self, record: GraphRecord) -> bool:
        """Returns whether calls of the graph may pass without being timed or checked."""
        proven = record.forward.informative and (record.backward.informative or not record.has_backward)
        has_time = self._watch.settings.every or self._watch.budget.is_advanced(Account.GRAPHS)
        return proven and not (has_time or record.graph.differentiates or record.calls <= FIRST_CALLS + 1)

    def _around_backward(self, node: Any) -> Any:
        if self._watch.ended or self._watch.judge.thread == threading.get_ident():
            return None
        if not (record := self._by_node.get(type(node))):
            return self.timed(None, Group(self._watch.journal.device, COMPILED, UNSEEN))
        record.has_backward = True
        return self._untimed if record.backward_pace.lets_pass() else self.timed(record, record.group(backward=True))

    def _around_cuda_graphs(self, *_: Any) -> Any:
        """Nothing of ours may be allocated in the memory pool of Inductor's CUDA graphs."""
        self.is_in_compiled_graph()
        return compiled.hiding_ops()

    def _around_generated_code(self, *_: Any) -> Any:
        """Code that was loaded ready-made, as by `caching_precompile`, has no graph to be held against."""
        if self._watch.journal.work.thread.regions or self._watch.judge.thread == threading.get_ident():
            return None
        return self.timed(None, Group(self._watch.journal.device, COMPILED, UNSEEN))

    def _on_compiled_function(self) -> None:
        if keys.sees_all():
            self._watch.chosen.show_all()
        if "torch._inductor.output_code" in sys.modules:
            self._follow("torch._inductor.output_code", "CompiledFxGraph", "__call__", self._around_generated_code)

    def _follow(self, module: str, owner: str, method: str, around: Callable[..., Any]) -> None:
        if module not in self._followed:
            self._followed.add(module)
            compiled.within(getattr(import_module(module), owner), method, around)

    def _on_compiling(self) -> Callable[[], None]:
        work = self._watch.journal.work
        window = work.pause(cpu_time())

        def ended() -> None:
            work.warmed_up()
            work.resume(window)

        return ended

    def _on_custom_op(self, call: Call) -> Finish | None:
        steps = [check.record_custom_op(call) for check in self._unfinished() if check.is_running]
        return (lambda returned: [step(returned) for step in steps]) if steps else None


def _numbers(graph: Graph, args: tuple[Any, ...]) -> list[Any]:
    if not graph.numbers:
        return []
    with compat.without_function_modes():
        return [_value_of(args[at]) for at in graph.numbers]


def _value_of(number: Any) -> Any:
    """While torch traces, a number may be symbolic or fake, and then has no value."""
    if type(number) is Tensor:
        return number.tolist()
    return number if type(number) is int else None
