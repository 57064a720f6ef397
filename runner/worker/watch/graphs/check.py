"""Checks one call of a compiled graph: what the job's thread does around the call, and how a fault is reported."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

import torch

from runner.core.reasons.blame import Blame
from runner.core.reasons.excuses import Cause, WhyNot, short_reason
from runner.worker.pytorch.arguments import Args, Kwargs, tensors_among
from runner.worker.pytorch.queues import wait_for
from runner.worker.verify.compare import Excused, worst
from runner.worker.verify.explain import Attribution
from runner.worker.verify.graph import (
    CapturedGraph,
    GradientHooks,
    Graph,
    GraphCall,
    Modes,
    NotCheckable,
    UserCall,
    Verdict,
    describe,
    is_right_when_repeated,
    judge_backward,
    judge_forward,
    judge_trace,
)
from runner.worker.verify.miscompile import note_right_trace, save_miscompile
from runner.worker.verify.op import Role, is_product, traits_of
from runner.worker.watch.budget import Account
from runner.worker.watch.calls import Call, Finish
from runner.worker.watch.graphs.record import GraphRecord
from runner.worker.watch.hook.compiled import leave_thread_alone
from runner.worker.watch.precision import asked_for_products
from runner.worker.watch.races import Exposure
from runner.worker.watch.schedule import CallKind
from runner.worker.watch.watch import Watch
from runner.worker.watch.work import cpu_time

DOING = "checking a compiled graph"
OWN_TRITON = "its Triton kernel was only compared with itself; give the function that launches it a `--reference`"
# While a call is being checked, each custom op is awaited for this many calls after its latest.
CUSTOM_CALLS = 4

T = TypeVar("T")


class GraphCheck:
    """`account` pays for it, if any does. `step` runs a step of ours in a thread of the job.

    `with_function` says that the graph is also to be held against the user's function.
    """

    def __init__(
        self, watch: Watch, record: GraphRecord, account: Account | None, with_function: bool, step: Callable[..., Any]
    ) -> None:
        self._watch, self._record, self._account, self._step = watch, record, account, step
        self._with_function = with_function
        self._number, self._variant = record.calls, record.variant
        self._call: GraphCall
        self._hooks: GradientHooks | None = None
        self._in_forward = self._lost_a_gradient = False
        self._checked_ops: set[Any] = set()

    @property
    def is_running(self) -> bool:
        """Whether the compiled code of this call is running now, forward or backward."""
        return self._in_forward or bool(self._hooks and self._hooks.is_running)

    @property
    def node_types(self) -> set[type]:
        return self._hooks.node_types if self._hooks else set()

    def start(self, args: tuple[Any, ...], modes: Modes) -> bool:
        """Keeps the call's inputs, and perhaps checks its trace. Returns whether the call can be checked."""
        watch, graph = self._watch, self._record.graph
        if graph.device.type != "cpu":
            watch.journal.device = graph.device
        arithmetic = asked_for_products(graph.device, watch.settings.fast_float32)
        make = partial(GraphCall, graph, args, modes, arithmetic)
        if not (call := self._attempt(self._record.forward, make)):
            return False
        self._call = call
        plain = [tensor for tensor in tensors_among(args) if type(tensor) in (torch.Tensor, torch.nn.Parameter)]
        self._exposure = Exposure(plain, False, watch.checker.writes)
        watch.scans.weights.note(args, used=True)
        if self._with_function and (user := UserCall.of(graph, args)):
            self._attempt(CallKind(), partial(self._check_trace, user))
        self._hooks = GradientHooks(graph, args) if call.has_gradients else None
        watch.chosen.await_custom_ops(CUSTOM_CALLS)
        self._in_forward = True
        return True

    def finish_forward(self, args: tuple[Any, ...], returned: Any) -> None:
        self._in_forward, call, record = False, self._call, self._record

        def check() -> None:
            call.returned(args, returned)
            self._settle(record.forward, judge_forward(call, self._op_checker()))

        self._attempt(record.forward, check)
        if self._hooks and not record.wrong:
            try:
                self._hooks.attach(call, args, returned, self._in_backward, self._after_backward)
            except NotCheckable as refusal:
                self._note(record.backward, False, refusal.why_not)

    def refuse(self, refusal: NotCheckable) -> None:
        self._in_forward = False
        self._note(self._record.forward, False, refusal.why_not)

    def give_up_gradients(self) -> None:
        if self._hooks:
            self._hooks.remove()

    def record_custom_op(self, call: Call) -> Finish:
        self._watch.chosen.await_calls(call.traits.op.name(), CUSTOM_CALLS)
        in_judge = partial(self._watch.judge.call, device=call.device)
        finish = in_judge(partial(self._call.custom_calls.record, call.traits.op, call.args, call.kwargs))
        return lambda returned: in_judge(partial(finish, returned))

    def _in_backward(self, keep: Callable[[], None]) -> None:
        def kept() -> bool:
            keep()
            return True

        self._step(DOING, self._watch.chosen.await_custom_ops, CUSTOM_CALLS)
        self._lost_a_gradient |= not self._step(DOING, self._attempt, self._record.backward, kept)

    def _after_backward(self) -> None:
        def check() -> None:
            assert self._hooks
            self._hooks.collect(self._call)
            self._settle(self._record.backward, judge_backward(self._call, self._op_checker()))

        self.give_up_gradients()
        if not (self._record.wrong or self._lost_a_gradient):
            self._step(DOING, self._attempt, self._record.backward, check)

    def _attempt(self, checks: CallKind, work: Callable[[], T]) -> T | None:
        """Has the judge do some work, and pays for it. If that cannot be done, `checks` is told why."""
        watch, device = self._watch, self._record.device
        window = watch.journal.work.pause(cpu_time())
        waited = wait_for(device)
        started = perf_counter()
        try:
            return watch.judge.call_apart(partial(_without_leftovers, work, device), device)
        except NotCheckable as refusal:
            self._note(checks, False, refusal.why_not)
            return None
        finally:
            seconds = perf_counter() - started
            watch.windows.held_up(seconds + waited)
            watch.journal.spent(seconds, 0)
            if self._account:
                watch.budget.spend(self._account, seconds)
            watch.journal.work.resume(window)

    def _check_trace(self, user: UserCall) -> None:
        try:
            verdict = judge_trace(self._call, user)
        except Exception:  # The user's function may raise anything when it is given copies.
            return
        self._watch.journal.count(self._record.device, "functions")
        if not verdict.wrong:
            note_right_trace(self._call, user)
        elif not self._exposure.is_contended():
            evidence = "dynamo has traced the function wrongly, or has reused a graph that does not fit this call"
            self._report(verdict, Attribution(Blame.COMPILER, evidence), user)

    def _settle(self, checks: CallKind, verdict: Verdict) -> None:
        journal, record = self._watch.journal, self._record
        if verdict.wrong:
            self._explain(checks, verdict)
            return
        if isinstance(record.graph, CapturedGraph) and not verdict.measures:
            verdict = Verdict((), WhyNot(Cause.NO_REFERENCE, "the job has kept none of its results"))
        has_triton = isinstance(record.graph, Graph) and record.graph.has_triton_without_reference
        why_not = verdict.why_not or (WhyNot(Cause.NO_REFERENCE, OWN_TRITON) if has_triton else None)
        self._note(checks, verdict.informative and not verdict.why_not, why_not)
        for measure in verdict.measures:
            if measure.inconclusive:
                why = WhyNot(Cause.ILL_CONDITIONED)
                journal.excused(record.device, record.name, Excused(why, f"{record.graph.place}: {measure}", 0))
        if not verdict.why_not:
            journal.count(record.device, "graphs")
            journal.compared(
                record.device, record.name, worst(*(one for one in verdict.measures if not one.inconclusive))
            )

    def _explain(self, checks: CallKind, verdict: Verdict) -> None:
        record, call = self._record, self._call
        if any(device == record.device for _, device in self._watch.checker.faults.wrong):
            self._note(checks, False, WhyNot(Cause.NO_REFERENCE, "an op on its device is wrong"))
            return
        if isinstance(record.graph, CapturedGraph):
            if record.forward.informative and not self._exposure.is_contended():
                self._report(verdict, None)
            else:
                words = f"it may launch kernels that torch does not see, as its ops alone give {verdict.wrong[0]}"
                self._note(checks, False, WhyNot(Cause.NO_REFERENCE, words))
            return
        can_repeat = not (record.graph.learned.uses_cuda_graphs or record.graph.constants or call.custom_calls)
        transient = can_repeat and is_right_when_repeated(call, record.function)
        if (transient or not can_repeat or call.overwritten_weights) and self._exposure.is_contended():
            why = WhyNot(Cause.CONCURRENT_WRITE)
            self._note(checks, False, why)
            self._watch.journal.excused(record.device, record.name, Excused(why, str(verdict.wrong[0]), 1))
        elif transient:
            self._report(verdict, Attribution(Blame.TRANSIENT, f"the same call on {record.device} was then right"))
        else:
            evidence = f"the same graph is right in eager mode on {record.device}, with torch {torch.__version__}"
            self._report(verdict, Attribution(Blame.COMPILER, evidence))

    def _report(self, verdict: Verdict, blame: Attribution | None, user: UserCall | None = None) -> None:
        """`user` is given if the graph is not what the user's function does."""
        record, faults = self._record, self._watch.checker.faults
        record.wrong = True
        self._watch.journal.work.wrong.add((record.device, record.name))
        closest = worst(*verdict.wrong)
        report = {
            "device": str(record.device),
            "op": record.name,
            "message": describe(self._call, verdict, self._number, bool(user)),
            "error": closest.error if closest.error == closest.error else None,
            "limit": closest.limit,
        }
        number = next(faults.numbers)
        if blame and blame.blame is Blame.COMPILER:
            with suppress(RuntimeError, OSError, MemoryError):
                saved = save_miscompile(self._call, verdict, user, self._watch.journal.folder, number)
                report["saved_call"], report["graph"] = saved
        faults.confirm(report, blame, number)

    def _note(self, checks: CallKind, informative: bool, why_not: WhyNot | None) -> None:
        record = self._record
        if why_not:
            why_not = WhyNot(why_not.cause, f"{record.graph.place}: {why_not}")
            self._watch.journal.unverified(record.device, record.name)
        if checks is record.forward:
            record.variants[self._variant] = why_not if why_not and why_not.cause is Cause.TOO_LARGE else None
            if why_not and not record.backward.verified:
                record.backward.add(False, why_not)
        checks.add(informative, why_not)

    def _op_checker(self) -> Callable[[Any, Args, Kwargs, Callable[[], Any]], Any] | None:
        """Where the compiled code's own products cannot be seen, those of the eager graph are checked."""
        graph = self._record.graph
        return self._check_op if graph.learned.uses_cuda_graphs or graph.differentiates else None

    def _check_op(self, op: Any, args: Args, kwargs: Kwargs, run: Callable[[], Any]) -> Any:
        traits, checker = traits_of(op), self._watch.checker
        tensors = list(tensors_among(args))
        if traits.role is not Role.COMPUTES or not is_product(traits):
            return run()
        signature = op, *(tensor.shape for tensor in tensors)
        if signature in self._checked_ops or checker.faults.known(traits.packet, tensors[0].device):
            return run()
        self._checked_ops.add(signature)
        finish = checker.check_now(Call(traits, args, kwargs, tensors[0].device), args, kwargs, most=1)
        finish(returned := run())
        return returned


def _without_leftovers(work: Callable[[], T], device: torch.device) -> T:
    """Turns an error of the eager graph into a refusal, and gives back the device's memory that it has taken."""
    module = getattr(torch, device.type, None)
    reserved = partial(module.memory_reserved, device) if hasattr(module, "memory_reserved") else int  # type: ignore[union-attr]
    before = reserved()
    leave_thread_alone()
    try:
        return work()
    except (torch.cuda.OutOfMemoryError, MemoryError):
        refusal = NotCheckable(
            f"its reference does not fit on {device}; compile the model block by block", Cause.TOO_LARGE
        )
    except RuntimeError as error:
        refusal = NotCheckable(f"in eager mode it raises {short_reason(str(error))}")
    finally:
        if reserved() > before:
            module.empty_cache()  # type: ignore[union-attr]
    raise refusal
