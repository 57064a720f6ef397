"""Follows one process of a job, and turns what it computes into the results of its trace.

A step ends with a step of an optimizer, or with a backward pass if the job has none. The first steps are traced in
detail: each result of each op, with the results that it was computed from. Of later steps it keeps only the loss and
the weights.
"""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn

from runner.core.stored.trace import Growth, Phase, Result, Role
from runner.core.watching import Settings
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Kwargs, tensors_among
from runner.worker.pytorch.queues import readable
from runner.worker.pytorch.tensors import HOST
from runner.worker.verify.op import OpTraits, traits_of
from runner.worker.verify.op import Role as OpRole
from runner.worker.watch.nonfinite.weights import local_tensors
from runner.worker.watch.precision import asked_for, asked_for_products
from runner.worker.watch.ranks.parameters import living
from runner.worker.watch.ranks.sketches import is_plain
from runner.worker.watch.trace import describe
from runner.worker.watch.trace.folds import combined, fold
from runner.worker.watch.trace.memory import Memory
from runner.worker.watch.trace.writer import Writer

# Each step under twice this number keeps its loss and weights. From then on, this many do each time the count doubles.
LATER_STEPS = 64
MAX_SOURCES = 1024  # Memory that unseen code has written remembers this many results that it may come from.
ROUNDOFFS = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11} | dict.fromkeys(
    (torch.float32, torch.float64, torch.complex64, torch.complex128),
    2.0**-24,  # A sketch is no finer than float32.
)
NOTHING = Result(0, 0, Role.OP, "", "", "", "", "", 0, 0, [], [], {}, Growth.SCALES, "", "", "", [], 0.0, 0.0)

Finish = Callable[[Any], None]


def _step_of_tracing(method: Callable[..., Any]) -> Callable[..., Any]:
    """Lets one thread at a time into a method. An error in it ends the trace, which is then never taken for whole."""

    @wraps(method)
    def guarded(tracer: "Tracer", *args: Any) -> Any:
        if not tracer.is_on:
            return None
        with tracer.lock:
            try:
                return method(tracer, *args)
            except Exception:
                tracer.stop()
                raise

    return guarded


class Tracer:
    """Its methods must be called within `keys.plain`. `see_all` is told whether every call must reach the hook."""

    def __init__(self, folder: Path, settings: Settings, see_all: Callable[[bool], None]) -> None:
        self._settings, self._see_all = settings, see_all
        self._writer, self._memory, self._sites = Writer(folder), Memory(), describe.Sites()
        self.lock = threading.RLock()
        self.is_on = self.in_detail = bool(settings.traced_steps)
        self._step, self._calls, self._device, self._rank = 1, 0, HOST, os.environ.get("RANK", "")
        self._in_optimizer = self._has_loss = False
        self._has_optimizer: bool | None = None
        self._threads = {threading.main_thread().ident, threading.get_ident()}
        see_all(self.in_detail)

    def stop(self) -> None:
        self.is_on = self.in_detail = False
        self._see_all(False)

    @_step_of_tracing
    def end(self) -> None:
        self._note(complete=True)
        self.stop()

    # --- Ops

    @_step_of_tracing
    def before_op(self, op: Any, args: Args, kwargs: Kwargs, device: torch.device) -> Finish | None:
        """Returns a function that takes what the op returns."""
        traits = traits_of(op)
        if traits.role in (OpRole.NOTHING, OpRole.COMPOSITE) or traits.returns_bool or not readable(device):
            return None
        if not (call := self._begin(Role.OP, traits.packet)):
            return None
        self._device = device if device is not HOST else self._device
        if traits.product or traits.fused_layer:
            call = call._replace(shortened=asked_for(traits, args, device, self._settings.fast_float32).products)
        if traits.per_tensor:  # Each index of the lists counts as a call of its own.
            parts = [traits.for_one_tensor(args, kwargs, at) for at in range(len(args[0]))]
        else:
            parts = [(args, kwargs)]
        calls = [self._with_arguments(call, traits, *part, device) for part in parts]
        return partial(self._after_op, traits, calls, parts)

    def _with_arguments(self, call: Result, traits: OpTraits, args: Args, kwargs: Kwargs, device: Any) -> Result:
        bound = traits.bind(*traits.public(args, kwargs))
        unread, role = describe.unread_arguments(traits), describe.role_of(traits, bound)
        if traits.writes_partially and traits.written == ("self",) and self._may_be_unwritten(bound["self"]):
            unread, role = unread | {"self"}, Role.PART
        self._calls += 1
        return self._reading(call, [value for name, value in bound.items() if name not in unread])._replace(
            call=self._calls,
            role=role,
            options=describe.options_of(bound),
            growth=describe.growth_of_call(traits, bound),
            draws=describe.generator_state(bound.get("generator"), device) if role is Role.RANDOM else "",
        )

    @_step_of_tracing
    def _after_op(self, traits: OpTraits, calls: list[Result], parts: list[tuple[Args, Kwargs]], returned: Any) -> None:
        self._sites.note_forward(calls[0])
        for at, (call, (args, kwargs)) in enumerate(zip(calls, parts, strict=True)):
            own = returned[at : at + 1] if traits.per_tensor and isinstance(returned, list) else returned
            for name, tensor in traits.results(args, kwargs, own).items():
                if call.role is Role.PART:  # The rest of it may still be unwritten, so it is read when it is used.
                    self._written_unseen([tensor], Role.PART, call.op, call.inputs)
                else:
                    self._write(call._replace(name=name), tensor)

    # --- Code whose ops are not seen

    @_step_of_tracing
    def before_graph(self, args: Args, autocast: list[torch.dtype]) -> Finish | None:
        """Treats a call of a compiled graph as one op. Returns a function that takes what the graph returns."""
        if not (call := self._begin(Role.GRAPH, "a compiled graph")):
            return None
        tensors = [local for tensor in tensors_among(args) for local in local_tensors(tensor)]
        self._device = next((tensor.device for tensor in tensors if not tensor.is_cpu), self._device)
        asked = asked_for_products(self._device, self._settings.fast_float32)
        convolves = any(_is_parameter(tensor) and tensor.ndim > 2 for tensor in tensors)
        roundoffs = [*map(_roundoff, autocast), asked["matmul"].products, asked["conv"].products * convolves]
        call = self._reading(call, tensors)._replace(growth=Growth.STEEP, shortened=max(roundoffs))
        return partial(self._after_graph, call, [(tensor, compat.version_of(tensor)) for tensor in tensors])

    @_step_of_tracing
    def _after_graph(self, call: Result, versions: list[tuple[Tensor, int]], returned: Any) -> None:
        self._sites.note_forward(call)
        written = [tensor for tensor, version in versions if compat.version_of(tensor) != version]
        if any(map(_is_parameter, written)):
            call = call._replace(growth=Growth.UNBOUNDED)
        outputs = [local for tensor in tensors_among([returned]) for local in local_tensors(tensor)]
        for at, tensor in enumerate([*outputs, *written]):
            self._write(call._replace(name=f"output {at}"), tensor)

    @_step_of_tracing
    def kernel(self, name: str, args: Args) -> None:
        """Notes a launch of a kernel that may write any of its arguments."""
        if self.in_detail:
            tensors = list(filter(_has_values, tensors_among(args)))
            self._written_unseen(tensors, Role.UNSEEN, name, self._sources(tensors))

    @_step_of_tracing
    def collective(self, name: str, sent: Args, received: Args) -> None:
        if call := self._begin(Role.SENT, name):
            tensors = filter(_has_values, tensors_among(sent))
            numbers = [self._add(self._reading(call, [tensor]), tensor) for tensor in tensors]
            self._written_unseen(tensors_among(received), Role.RECEIVED, name, numbers)

    @_step_of_tracing
    def lose_track(self) -> None:
        """Notes that any memory may have been written, as by the replay of a CUDA graph."""
        self._memory.clear()

    # --- Steps

    @_step_of_tracing
    def before_backward(self, outputs: Any) -> None:
        for loss in (local for tensor in tensors_among([outputs]) for local in local_tensors(tensor)):
            if self.in_detail:
                self._threads.add(threading.get_ident())
                self._checkpoint(Role.LOSS, "the loss", "", loss)
            elif _is_kept(self._step) and not self._has_loss and _has_values(loss):
                self._add(self._result(Role.LOSS, "the loss", self._sites.here()), loss)
            self._has_loss = True

    @_step_of_tracing
    def after_backward(self) -> None:
        if self._has_optimizer is None:
            self._has_optimizer = any(True for _ in living(torch.optim.Optimizer))
        if self._has_loss and not self._has_optimizer:
            self._next_step()

    @_step_of_tracing
    def before_step(self, optimizer: Any) -> None:
        self._in_optimizer = self._has_optimizer = True
        kind = type(optimizer).__name__
        for at, group in enumerate(optimizer.param_groups if self.in_detail else ()):
            with_state = sum(bool(optimizer.state.get(parameter)) for parameter in group["params"])
            options = describe.options_of(group) | {"parameters with a state": with_state}
            if call := self._begin(Role.OPTIMIZER, f"{kind}.step"):
                self._writer.add(call._replace(name=f"group {at}", options=options), None)
        for name, parameter in _parameters(optimizer) if self.in_detail else ():
            for gradient in local_tensors(parameter.grad) if parameter.is_leaf and parameter.grad is not None else ():
                self._checkpoint(Role.GRADIENT, "the gradient", name, gradient)

    @_step_of_tracing
    def after_step(self, optimizer: Any) -> None:
        folds = []
        for name, parameter in _parameters(optimizer) if self.in_detail or _is_kept(self._step) else ():
            for weight in filter(_has_values, local_tensors(parameter)):
                folds.append(folded := fold(weight))
                self._checkpoint(Role.WEIGHT, "the new value", name, weight, folded)
            for key, state in optimizer.state.get(parameter, {}).items() if self.in_detail else ():
                for tensor in local_tensors(state) if isinstance(state, Tensor) else ():
                    self._checkpoint(Role.STATE, describe.redacted(f"the {key}"), name, tensor)
        if floats := [one for one in folds if one and one.sums is not None]:
            whole = combined(floats)
            roundoff = max(_roundoff(parameter.dtype) for _, parameter in _parameters(optimizer))
            result = self._result(Role.ALL_WEIGHTS, "the weights", self._sites.here())
            self._writer.add(result._replace(shape=[whole.elements], roundoff=roundoff), whole)
        self._next_step()

    def _next_step(self) -> None:
        self._in_optimizer = self._has_loss = False
        self._memory.next_step()
        self._step += 1
        if self.in_detail and self._step > self._settings.traced_steps:
            self._leave_detail()

    def _leave_detail(self, **note: Any) -> None:
        self.in_detail = False
        self._see_all(False)
        self._memory.clear()
        self._sites = describe.Sites()
        self._note(complete=True, **note)

    def _note(self, **note: Any) -> None:
        if self._writer.count:
            settings = describe.settings(self._device, dict(os.environ))
            self._writer.flush(rank=self._rank, steps=self._step - 1, settings=settings, **note)

    # --- Results

    def _begin(self, role: Role, op: str) -> Result | None:
        """Returns what the results of a call that is being made have in common, or None if it is not traced."""
        if torch.utils.data.get_worker_info():  # What a DataLoader's worker makes is an input of the main process.
            self.stop()
        elif self.in_detail and self._writer.is_full:
            self._leave_detail(full_at=self._step)
        if not self.in_detail:
            return None
        site = self._sites.here()
        if site.module:  # Any other thread prepares data at its own pace, which differs from run to run.
            self._threads.add(threading.get_ident())
        if threading.get_ident() not in self._threads and not compat.in_backward():
            return None
        if distributed.is_available() and distributed.is_initialized():
            self._rank = self._rank or str(distributed.get_rank())
        return self._result(role, op, site)

    def _result(self, role: Role, op: str, site: describe.Site) -> Result:
        self._calls += 1
        phase = Phase.BACKWARD if compat.in_backward() else Phase.OPTIMIZER if self._in_optimizer else Phase.FORWARD
        return Result(self._step, self._calls, role, op, "", phase, *site, *NOTHING[10:])

    def _checkpoint(self, role: Role, op: str, name: str, tensor: Tensor, folded: Any = None) -> None:
        """Adds a tensor that every run has, whatever its kernels."""
        if _has_values(tensor) and (call := self._begin(role, op)):
            number = self._add(self._reading(call._replace(name=name), [tensor]), tensor, folded)
            if role in (Role.WEIGHT, Role.STATE):  # The next step then starts from what both runs have.
                storage, span = self._memory.find(tensor)
                storage.write(span, number)

    def _reading(self, call: Result, arguments: Iterable[Any]) -> Result:
        tensors = [tensor for tensor in tensors_among(arguments) if tensor.is_nested or tensor.numel()]
        inputs = [self._read(call, tensor) for tensor in tensors]
        parameters = [number for number, tensor in zip(inputs, tensors, strict=True) if _is_parameter(tensor)]
        return call._replace(inputs=inputs, parameters=parameters)

    def _read(self, call: Result, tensor: Tensor) -> int:
        """Returns the number of the result that a tensor holds. If there is none yet, it is added."""
        first_use = call._replace(name="", options={}, shortened=0.0)
        if not _has_values(tensor):
            return self._add(first_use._replace(role=Role.UNSEEN, op="a tensor that cannot be read"), tensor)
        storage, span = self._memory.find(tensor)
        if (number := storage.holds(span)) is None:
            sources = storage.sources(span)
            computed = call.phase is Phase.BACKWARD or call.role is Role.GRADIENT
            if storage.unseen:
                role, op = storage.unseen[:2]
            elif sources:
                role, op = Role.PART, "a part of a tensor"
            elif computed or (self._step > 1 and (_is_parameter(tensor) or call.role is Role.STATE)):
                role, op = Role.UNSEEN, "code that is not seen"
            else:
                role, op = Role.INPUT, "an input"
            result = first_use._replace(role=role, op=op, inputs=sources, growth=Growth.ORDINARY)
            number = storage.read[span] = self._add(result, tensor)
        return number

    def _write(self, result: Result, tensor: Tensor) -> None:
        if _has_values(tensor) and tensor.numel():
            storage, span = self._memory.find(tensor)
            storage.write(span, self._add(result, tensor))
            if span.end - span.start >= tensor.untyped_storage().nbytes():
                storage.unseen = None

    def _add(self, result: Result, tensor: Tensor, folded: Any = None) -> int:
        shape = [] if tensor.is_nested else list(tensor.shape)
        facts = tensor.device.type, str(tensor.dtype).removeprefix("torch."), shape, _roundoff(tensor.dtype)
        folded = folded or (fold(tensor) if _has_values(tensor) else None)
        return self._writer.add(Result(*result[:15], *facts, result.shortened), folded)

    def _sources(self, tensors: Sequence[Tensor]) -> list[int]:
        found = (self._memory.find(tensor) for tensor in tensors)
        return list(
            dict.fromkeys(n for storage, span in found for n in [*storage.sources(span), *storage.read.values()])
        )

    def _may_be_unwritten(self, tensor: Tensor) -> bool:
        if not _has_values(tensor):
            return False
        storage, span = self._memory.find(tensor)
        return storage.holds(span) is None and (bool(storage.unseen) or not storage.written)

    def _written_unseen(self, tensors: Iterable[Tensor], role: Role, op: str, inputs: list[int]) -> None:
        for tensor in filter(_has_values, tensors):
            storage, span = self._memory.find(tensor)
            storage.unseen = role, op, list(dict.fromkeys([*inputs, *storage.sources(span)]))[:MAX_SOURCES]
            storage.written.clear()
            storage.read.clear()


def _has_values(tensor: Tensor) -> bool:
    return is_plain(tensor) and not tensor._is_zerotensor() and readable(tensor.device)


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def _parameters(optimizer: Any) -> list[tuple[str, Tensor]]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [(f"parameter {at}", parameter) for at, parameter in enumerate(parameters)]


def _roundoff(dtype: torch.dtype) -> float:
    return ROUNDOFFS.get(dtype, 2.0**-3 if dtype.is_floating_point else 0.0)


def _is_kept(step: int) -> bool:
    return step % max(2 ** (step.bit_length() - 1) // LATER_STEPS, 1) == 0
