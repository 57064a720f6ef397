"""Holds each call of a compiled graph against the same graph in eager mode, as `watch` does.

A whole pass says that a compiled model is wrong. This says which graph, at which lines, and saves that call so that
the engine can find the pass at fault and write a reproducer. It can also judge what a whole pass cannot: a graph that
draws random numbers, or one inside a model that rounding moves too far.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from runner.accelerators.arithmetic import Arithmetic
from runner.core.contract import Context
from runner.core.reasons.excuses import short_reason
from runner.core.trusted import trusted
from runner.worker.models.dynamo import uncompiled
from runner.worker.pytorch import compat
from runner.worker.verify.float64 import PassOptions
from runner.worker.verify.graph import (
    GradientHooks,
    Graph,
    GraphCall,
    Modes,
    NotCheckable,
    UserCall,
    Verdict,
    after_each_compilation,
    describe,
    judge_backward,
    judge_forward,
    judge_trace,
)
from runner.worker.verify.miscompile import note_right_trace, report_miscompile

PRODUCTS = ("matmul", "conv", "rnn")  # A model check asks for the same precision in each of these families.
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class _AwaitedBackward:
    call: GraphCall
    number: int  # This counts the calls of its graph.
    hooks: GradientHooks


class GraphChecks(ExitStack):
    """Enter it before the graphs are compiled. Their calls are judged only within `checking`.

    `arithmetic` returns a device's arithmetic for each family of products, at the time of a call. `on_wrong` is told of
    the first wrong call, and `select_device` is called in each thread that judges.
    """

    def __init__(
        self,
        arithmetic: Callable[[torch.device], dict[str, Arithmetic]],
        on_wrong: Callable[[GraphCall, Verdict, UserCall | None], object] = lambda *_: None,
        select_device: Callable[[], object] = bool,
    ) -> None:
        super().__init__()
        self._arithmetic, self._on_wrong, self._select_device = arithmetic, on_wrong, select_device
        self._is_checking = False
        self._awaited: WeakSet[_AwaitedBackward] = WeakSet()  # Each lives as long as the autograd nodes of its call.
        self._has_gradients = self._got_gradient = False
        self._reached: list[_AwaitedBackward] = []  # The backward pass has come through these calls.
        self._incomplete: list[GraphCall] = []  # A gradient of each of these could not be kept.
        self.verified = 0
        self._gap = ""
        self.with_own_kernels: set[str] = set()  # These graphs have run a user's kernel, which eager mode runs too.
        self.wrong = ""  # This describes the first wrong call.

    @classmethod
    def of_case(cls, ctx: Context, options: PassOptions) -> "GraphChecks":
        arithmetic = dict.fromkeys(PRODUCTS, ctx.backend.arithmetic_in(options.precision))
        return cls(lambda _: arithmetic, partial(report_miscompile, ctx), ctx.backend.select)

    def __enter__(self) -> "GraphChecks":
        self.callback(after_each_compilation(self._copy, self._wrap))
        return self

    @property
    def why_unverified(self) -> str:
        """Why not every call was found right, although none was wrong. It is empty if all were."""
        return self._gap or ("" if self.verified else "no compiled graph gave anything to compare")

    @contextmanager
    def checking(self, expects_backward: bool = True) -> Iterator[None]:
        """Judges the calls within this context, and their gradients if it has their backward pass too."""
        self._is_checking = True
        self._has_gradients = self._got_gradient = False
        try:
            yield
            self._judge_reached()
            if expects_backward and self._has_gradients and not self._got_gradient:
                self._gap = self._gap or "no gradient came through a compiled graph"
        except Exception as error:
            self._gap = self._gap or f"the pass raises {short_reason(str(error))}"
            raise
        finally:
            self._is_checking = False
            for backward in self._awaited:
                backward.hooks.remove()
            self._awaited, self._reached, self._incomplete = WeakSet(), [], []

    def _copy(self, module: Any, record: Any) -> Graph | None:
        try:
            return Graph(module, record)
        except Exception as error:  # The graph is then compiled and run as usual.
            self._gap = self._gap or f"a compiled graph cannot be copied: {short_reason(str(error))}"
            return None

    def _wrap(self, graph: Graph, compiled: Callable[..., Any]) -> Callable[..., Any]:
        numbers = count(1)

        def run(*args: Any) -> Any:
            number = next(numbers)
            if self._is_checking and compat.in_backward():
                self._gap = self._gap or "a checkpoint calls a compiled graph again in the backward pass"
            elif self._is_checking and not self.wrong:
                return self._run_checked(graph, compiled, args, number)
            return compiled(*args)

        return run

    def _run_checked(self, graph: Graph, compiled: Callable[..., Any], args: tuple[Any, ...], number: int) -> Any:
        self._judge_reached()  # The copies of a loop's earlier steps would otherwise pile up.
        call = self._attempt(partial(GraphCall, graph, args, Modes.now(graph), self._arithmetic(graph.device)))
        if call is None:
            return compiled(*args)
        if graph.has_traced_kernel or graph.has_triton_without_reference:
            self.with_own_kernels.add(graph.place)
        if user := UserCall.of(graph, args):
            self._attempt(partial(self._judge_trace, call, number, user))
        backward = _AwaitedBackward(call, number, GradientHooks(graph, args))
        returned = compiled(*args)
        self._attempt(partial(self._judge_forward, call, number, args, returned))
        if call.has_gradients:
            self._has_gradients = True
            self._awaited.add(backward)
            try:
                reached = partial(self._reached.append, backward)
                backward.hooks.attach(call, args, returned, partial(self._keep_gradients, call), reached)
            except NotCheckable as refusal:
                self._gap = self._gap or str(refusal)
        return returned

    def _keep_gradients(self, call: GraphCall, keep: Callable[[], None]) -> None:
        try:
            keep()
        except NotCheckable as refusal:
            self._incomplete.append(call)
            self._gap = self._gap or str(refusal)

    def _judge_trace(self, call: GraphCall, number: int, user: UserCall) -> None:
        with suppress(Exception):  # The user's function may raise anything when it is given copies.
            if (verdict := judge_trace(call, user)).wrong:
                self._settle(call, number, verdict, user)
            else:
                note_right_trace(call, user)

    def _judge_forward(self, call: GraphCall, number: int, args: tuple[Any, ...], returned: Any) -> None:
        call.returned(args, returned)
        self._settle(call, number, judge_forward(call))

    def _judge_reached(self) -> None:
        while self._reached:
            backward = self._reached.pop(0)
            self._got_gradient = True
            self._attempt(partial(self._judge_backward, backward))
            backward.hooks.remove()

    def _judge_backward(self, backward: _AwaitedBackward) -> None:
        if backward.call not in self._incomplete:
            backward.hooks.collect(backward.call)
            self._settle(backward.call, backward.number, judge_backward(backward.call))

    def _settle(self, call: GraphCall, number: int, verdict: Verdict, user: UserCall | None = None) -> None:
        if verdict.wrong and not self.wrong:
            self.wrong = describe(call, verdict, number, of_trace=user is not None)
            self._on_wrong(call, verdict, user)
        elif verdict.why_not:
            self._gap = self._gap or f"{call.graph.place}: {verdict.why_not}"
        else:
            self.verified += verdict.informative

    def _attempt(self, work: Callable[[], Result]) -> Result | None:
        """Does the work in a new thread, which has no autocast and no hooks. Returns None if it cannot be done."""
        threads = torch.get_num_threads()

        def in_new_thread() -> Result:
            self._select_device()
            torch.set_num_threads(threads)
            with trusted(), uncompiled():
                return work()

        try:
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(in_new_thread).result()
        except (NotCheckable, RuntimeError, MemoryError) as error:
            self._gap = self._gap or f"a compiled graph cannot be checked: {short_reason(str(error))}"
            return None
