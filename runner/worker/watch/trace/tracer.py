"""Follows one process of a job, and turns what it computes into the results of its trace.

A step ends with a step of an optimizer, or with a backward pass if the job has none. The first steps are traced in
detail: each result of each op, with the results that it was computed from. Of later steps it keeps only the loss, the
weights and the optimizer's options.
"""

import os
import threading
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, ref

import torch
from torch import Tensor, distributed

from runner.core.stored.trace import MATRICES, WITH_STATE, Growth, Phase, Result, Role
from runner.core.watching import Settings
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Kwargs, tensors_among
from runner.worker.pytorch.queues import readable
from runner.worker.pytorch.tensors import HOST
from runner.worker.verify.op import OpTraits, traits_of
from runner.worker.verify.op import Role as OpRole
from runner.worker.watch.nonfinite.origins import in_shape_inference
from runner.worker.watch.nonfinite.weights import local_tensors
from runner.worker.watch.precision import asked_for, asked_for_products
from runner.worker.watch.ranks.parameters import living, parameters_of
from runner.worker.watch.trace import describe
from runner.worker.watch.trace.folds import combined, fold
from runner.worker.watch.trace.tensors import Tensors, has_values, is_parameter, roundoff_of
from runner.worker.watch.trace.writer import Writer

if TYPE_CHECKING:
    from runner.worker.verify.graph import Graph

# Each step under twice this number keeps its loss and weights. From then on, this many do each time the count doubles.
LATER_STEPS = 64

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
        self._writer, self._sites = Writer(folder), describe.Sites()
        self._tensors = Tensors(self._writer)
        self.lock = threading.RLock()
        self.is_on = self.in_detail = bool(settings.traced_steps)
        self._step, self._calls, self._device, self._rank = 1, 0, HOST, os.environ.get("RANK", "")
        self._in_optimizer = self._has_loss = self._has_optimizer = self._steps_in_graphs = False
        self._optimizers: WeakSet[torch.optim.Optimizer] | None = None  # They are looked for once there is a gradient.
        self._in_graphs: list[tuple[Result, ref[Tensor]]] = []  # These parameters have gone into compiled graphs.
        self._described: WeakSet[Graph] = WeakSet()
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
        # The public factors of a grouped product are copies, which no op of the job has made.
        bound = traits.bind(args, kwargs) if traits.grouped else traits.bind(*traits.public(args, kwargs))
        unread, role = describe.unread_arguments(traits), describe.role_of(traits, bound)
        if traits.writes_partially and traits.written == ("self",) and self._tensors.may_be_unwritten(bound["self"]):
            unread, role = unread | {"self"}, Role.PART
        self._calls += 1
        if (masked := describe.has_masked_row(traits, bound)) is not None:
            self._tensors.add(call._replace(call=self._calls, role=Role.MASKED_ROWS), masked)
        return self._tensors.reading(call, [value for name, value in bound.items() if name not in unread])._replace(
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
                    self._tensors.written_unseen(call, [tensor])
                elif tensor.is_cpu and call.inputs and call.role is Role.COPY and _is_pending(traits, args, kwargs):
                    storage, span = self._tensors.memory.find(tensor)  # It cannot be read yet, so its source stands in.
                    storage.write(span, call.inputs[0])
                elif traits.grouped and has_values(
                    returned
                ):  # `tensor` is a copy without the rows that stay unwritten.
                    storage, span = self._tensors.memory.find(returned)
                    storage.write(span, self._tensors.add(call._replace(name=name), tensor))
                else:
                    self._tensors.write(call._replace(name=name), tensor)

    # --- Code whose ops are not seen

    @property
    def follows_graphs(self) -> bool:
        """Whether compiled graphs are of interest. The step of a compiled optimizer is known only by its graph."""
        return self.in_detail or (self.is_on and self._has_loss and self._steps_in_graphs)

    @_step_of_tracing
    def before_graph(self, graph: "Graph", args: Args, autocast: list[torch.dtype]) -> Finish | None:
        """Treats a call of a compiled graph as one op. Returns a function that takes what the graph returns."""
        tensors = _local(args)
        if call := self._begin(Role.GRAPH, "a compiled graph"):
            self._describe(graph, call)
            self._device = next((tensor.device for tensor in tensors if not tensor.is_cpu), self._device)
            asked = asked_for_products(self._device, self._settings.fast_float32)
            convolves = any(is_parameter(tensor) and tensor.ndim > 2 for tensor in tensors)
            roundoffs = [*map(roundoff_of, autocast), asked["matmul"].products, asked["conv"].products * convolves]
            call = self._tensors.reading(call, tensors)._replace(growth=Growth.STEEP, shortened=max(roundoffs))
            self._in_graphs += [(call, ref(one)) for one in tensors_among(args) if one.requires_grad and one.is_leaf]
        versions = [(one, compat.version_of(one)) for one in tensors_among(args if call else ())]
        return partial(self._after_graph, call, versions, self._versions_of_weights())

    def _describe(self, graph: "Graph", call: Result) -> None:
        """Keeps the floats that are written into a graph, at its first call."""
        if graph not in self._described:
            self._described.add(graph)
            for op, file, line, floats in graph.float_arguments():
                site = describe.site_at("a compiled graph", file, line)
                result = Result(call.step, call.call, Role.CONSTANTS, op, "", call.phase, *site)
                self._writer.add(result._replace(options=describe.options_of(floats)), None)

    @_step_of_tracing
    def _after_graph(
        self, call: Result | None, versions: list[tuple[Tensor, int]], weights: Any, returned: Any
    ) -> None:
        written = [tensor for tensor, version in versions if compat.version_of(tensor) != version]
        stepped = [optimizer for optimizer, now in self._versions_of_weights().items() if now != weights.get(optimizer)]
        if call:
            self._sites.note_forward(call)
            if stepped or self._in_optimizer:
                call = call._replace(growth=Growth.UNBOUNDED, phase=Phase.OPTIMIZER)
            for at, tensor in enumerate(_local([returned, written])):
                self._tensors.write(call._replace(name=f"output {at}"), tensor)
        for optimizer in stepped:
            self._steps_in_graphs = True
            self.before_step(optimizer, True)
            self.after_step(optimizer)

    def _versions_of_weights(self) -> dict[Any, int]:
        """Returns how often the parameters of each optimizer have been written, if a step may come now."""
        optimizers = self._optimizers if self._has_loss and not self._in_optimizer else None
        return {one: sum(compat.version_of(p) for _, p in _parameters(one)) for one in optimizers or ()}

    @_step_of_tracing
    def kernel(self, name: str, args: Args) -> None:
        """Notes a launch of a kernel that may write any of its arguments."""
        if call := self._begin(Role.UNSEEN, name):
            tensors = list(filter(has_values, tensors_among(args)))
            self._tensors.written_unseen(call._replace(inputs=self._tensors.sources(tensors)), tensors)

    @_step_of_tracing
    def collective(self, name: str, sent: Args, received: Args) -> None:
        if call := self._begin(Role.SENT, name):
            tensors = filter(has_values, tensors_among(sent))
            numbers = [self._tensors.add(self._tensors.reading(call, [tensor]), tensor) for tensor in tensors]
            self._tensors.written_unseen(call._replace(role=Role.RECEIVED, inputs=numbers), tensors_among(received))

    @_step_of_tracing
    def lose_track(self) -> None:
        """Notes that any memory may have been written, as by the replay of a CUDA graph."""
        self._tensors.memory.clear()

    # --- Steps

    @_step_of_tracing
    def before_backward(self, outputs: Any) -> None:
        for loss in _local([outputs]):
            if self.in_detail:
                self._threads.add(threading.get_ident())
                self._checkpoint(Role.LOSS, "the loss", "", loss)
            elif _is_kept(self._step) and not self._has_loss and has_values(loss):
                self._tensors.add(self._result(Role.LOSS, "the loss", self._sites.here()), loss)
            self._has_loss = True

    @_step_of_tracing
    def after_backward(self) -> None:
        in_graphs, self._in_graphs = self._in_graphs, []
        for call, parameter in in_graphs if self.in_detail else ():  # Their gradients come from unseen code.
            backward = call._replace(step=self._step, phase=Phase.BACKWARD)
            self._tensors.reading(backward, _local([getattr(parameter(), "grad", None)]))
        if self._optimizers is None:
            self._optimizers = WeakSet(one for one in living(torch.optim.Optimizer) if "param_groups" in vars(one))
            self._has_optimizer |= bool(self._optimizers)
        if self._has_loss and not self._has_optimizer:
            self._next_step()

    @_step_of_tracing
    def before_step(self, optimizer: Any, compiled: bool = False) -> None:
        self._in_optimizer = self._has_optimizer = True
        kind = type(optimizer).__name__
        for at, group in enumerate(optimizer.param_groups if self.in_detail or _is_kept(self._step) else ()):
            with_state = sum(bool(optimizer.state.get(parameter)) for parameter in group["params"])
            # The compiler makes the state before the first step.
            options = describe.options_of(group) | ({} if compiled else {WITH_STATE: with_state})
            what = Role.OPTIMIZER, f"{kind}.step"
            if call := self._begin(*what) if self.in_detail else self._result(*what, self._sites.here()):
                self._writer.add(call._replace(name=f"group {at}", options=options), None)
        for name, parameter in _parameters(optimizer) if self.in_detail else ():
            for gradient in _local([parameter.grad] if parameter.is_leaf else []):
                self._checkpoint(Role.GRADIENT, "the gradient", name, gradient)

    @_step_of_tracing
    def after_step(self, optimizer: Any) -> None:
        folds, of_matrices = [], []
        for name, parameter in _parameters(optimizer) if self.in_detail or _is_kept(self._step) else ():
            for weight in filter(has_values, local_tensors(parameter)):
                folds.append(folded := fold(weight))
                of_matrices += [folded] if weight.ndim > 1 else []
                self._checkpoint(Role.WEIGHT, "the new value", name, weight, folded)
            for key, state in optimizer.state.get(parameter, {}).items() if self.in_detail else ():
                for tensor in _local([state]):
                    self._checkpoint(Role.STATE, describe.redacted(f"the {key}"), name, tensor)
        for name, chosen in (("", folds), (MATRICES, of_matrices)):
            if floats := [one for one in chosen if one and one.sums is not None]:
                whole = combined(floats)
                roundoff = max(roundoff_of(parameter.dtype) for _, parameter in _parameters(optimizer))
                result = self._result(Role.ALL_WEIGHTS, "the weights", self._sites.here())
                self._writer.add(result._replace(name=name, shape=[whole.elements], roundoff=roundoff), whole)
        self._next_step()

    def _next_step(self) -> None:
        self._in_optimizer = self._has_loss = False
        self._tensors.memory.next_step()
        self._step += 1
        if self.in_detail and self._step > self._settings.traced_steps:
            self._leave_detail()

    def _leave_detail(self, **note: Any) -> None:
        self.in_detail = False
        self._see_all(False)
        self._tensors.memory.clear()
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
        if not self.in_detail or in_shape_inference():  # A pipeline runs its stages once on uninitialised memory.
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
        return Result(self._step, self._calls, role, op, "", phase, *site)

    def _checkpoint(self, role: Role, op: str, name: str, tensor: Tensor, folded: Any = None) -> None:
        """Adds a tensor that every run has, whatever its kernels."""
        if has_values(tensor) and tensor.numel() and (call := self._begin(role, op)):
            number = self._tensors.add(self._tensors.reading(call._replace(name=name), [tensor]), tensor, folded)
            if role in (Role.WEIGHT, Role.STATE):  # The next step then starts from what both runs have.
                storage, span = self._tensors.memory.find(tensor)
                storage.write(span, number)


def _is_pending(traits: OpTraits, args: Args, kwargs: Kwargs) -> bool:
    """Returns whether a copy to the host may still be under way when its call has returned."""
    return bool(traits.bind(args, kwargs).get("non_blocking")) and not all(one.is_cpu for one in tensors_among(args))


def _local(values: Args) -> list[Tensor]:
    """Returns the plain tensors among these values, and those in wrappers such as DTensor."""
    return [local for tensor in tensors_among(values) for local in local_tensors(tensor)]


def _parameters(optimizer: Any) -> list[tuple[str, Tensor]]:
    return [(f"parameter {at}", parameter) for at, parameter in enumerate(parameters_of(optimizer))]


def _is_kept(step: int) -> bool:
    return step % max(2 ** (step.bit_length() - 1) // LATER_STEPS, 1) == 0
