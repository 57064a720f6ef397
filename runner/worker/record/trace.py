"""What a model computes, in brief: sketches of its float64 reference, module by module.

The check holds the target against today's reference, so it is the reference that must be held against the record. That
has no rounding to allow for, and is the same on any device, in any dtype and with any number of threads.
"""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.core.trusted import trusted
from runner.worker.models import Model
from runner.worker.models.inputs import Arguments
from runner.worker.models.outputs import select_outputs, split_outputs
from runner.worker.pytorch.compat import plain_torch
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.pytorch.modes import Run
from runner.worker.record.sketch import HUGE, checksum_of, sketch_of, weights
from runner.worker.verify.compare import as_real, sizes_of
from runner.worker.verify.float64 import Lazy, PassOptions, Rounding, in_float64, loss_weights
from runner.worker.verify.whole_pass import GRADIENT

SECTIONS = ("outputs", "gradients", "modules", "backward", "weights", "integers", "inliers")
JUDGED = {"outputs": "", "gradients": GRADIENT}  # the sections that can fail a case, and how their tensors' names start
UNDER = " under "  # between a tensor's name and a cutoff, in the names of `inliers`
DROWNED = 10  # elements hardly show in a sketch that has this many times their norm
MAX_CALLS = 4  # of one module
CACHE = "past_key_values"  # a tuple of tensors in transformers 4, and an object since


class Sketch(NamedTuple):
    shape: list[int]
    values: Tensor


# By section and name, in the order of the pass. `modules` has what each module returns. `backward` has the gradient of
# its input and those of its parameters. `integers` has a checksum of each integer or boolean output, and `inliers` has
# further sketches of each output or gradient with outliers. A record of format 1 lacks these two.
Trace = dict[str, dict[str, Sketch]]


class _Float32(Rounding):
    """Neither version's reference quantises an activation, so that rounding excuses no difference between them."""

    def __init__(self, options: PassOptions) -> None:
        super().__init__(options, 0)
        self.coarseness = 0.0

    def quantising(self, inner: Run) -> Run:
        return inner


def trace_of(model: Model, gradients: bool, known: Trace | None = None, rounded: bool = False) -> Trace:
    """`known` is the record, whose outputs alone then make the loss. `rounded` simulates float32."""
    trace: Trace = {section: {} for section in SECTIONS}
    options = PassOptions(PRECISIONS["fp32"], gradients)
    note = partial(_note_in_full, trace, cutoffs_in(known) if known and "inliers" in known else None)

    def receive(name: str, gradient: Tensor) -> None:
        note("gradients", name, gradient)
        trace["backward"][f"{name.rpartition('.')[0]} {name}"] = trace["gradients"][name]

    only = None if known is None else set(known["outputs"])
    traced = _Traced.like(model, inner=model, trace=trace, only=only, note=note)
    result = in_float64(traced, options, receive=receive, rounding=_Float32(options) if rounded else None)
    for name, buffer in (result.buffers or {}).items():
        note("outputs", name, buffer)
    return trace


def with_weights(trace: Trace, model: Model) -> Trace:
    found: dict[str, Sketch] = {}
    for name, parameter in model.held.named_parameters():
        if type(parameter) is nn.Parameter:  # a quantised one is a subclass
            _note(found, name, parameter)
    return trace | {"weights": found}


def module_of(entry: str) -> str:
    """An entry of `modules` or `backward` is a module's name, a space, and which call or parameter of it."""
    return entry.rpartition(" ")[0]


def cutoffs_in(trace: Trace) -> dict[str, list[float]]:
    """Returns the cutoffs of its `inliers`, by tensor."""
    cutoffs: dict[str, list[float]] = {}
    for entry in trace["inliers"]:
        name, _, cutoff = entry.rpartition(UNDER)
        cutoffs.setdefault(name, []).append(float(cutoff))
    return cutoffs


def _note_in_full(
    trace: Trace, cutoffs: dict[str, list[float]] | None, section: str, name: str, tensor: Tensor
) -> None:
    """Notes an output or a gradient with all that its one sketch could miss. `cutoffs` are those of the record."""
    _note(trace[section], name, tensor)
    if name not in trace[section]:
        return
    shape, name = list(tensor.shape), JUDGED[section] + name
    with trusted(), plain_torch(), torch.no_grad():
        if not (tensor.is_floating_point() or tensor.is_complex()):
            trace["integers"][name] = Sketch(shape, checksum_of(tensor))
            return
        for cutoff in cutoffs_of(tensor) if cutoffs is None else cutoffs.get(name, []):
            trace["inliers"][f"{name}{UNDER}{cutoff:.3g}"] = Sketch(shape, sketch_of(tensor, under=cutoff))


def cutoffs_of(tensor: Tensor) -> list[float]:
    """The sizes under which its elements need a sketch of their own, as outliers make up nearly all of the last one."""
    # An infinite mask is in the sketch too, so it counts as an outlier.
    visible, *smaller = sizes_of(tensor if isinstance(tensor, Lazy) else as_real(tensor).clamp(-HUGE, HUGE))
    cutoffs = []
    for size in smaller:
        if DROWNED * size.norm < visible.norm:
            cutoffs.append(float(f"{2 * size.below:.3g}"))  # as a record writes it; elements fade out from half of it
            visible = size
    return cutoffs


def _note(section: dict[str, Sketch], name: str, tensor: Tensor) -> None:
    if not tensor.is_nested and tensor.is_cpu:
        with trusted(), plain_torch(), torch.no_grad():
            section[name] = Sketch(list(tensor.shape), sketch_of(tensor))


@dataclass(frozen=True, eq=False)
class _Traced(Model):
    """Its one output is a loss."""

    inner: Any = None
    trace: Trace = field(default_factory=dict)
    only: set[str] | None = None
    note: Any = None  # takes a section, a name and a tensor

    def inputs(self, draw: int = 0) -> Arguments:
        return self.inner.inputs(draw)

    def results(self, module: nn.Module, inputs: Arguments) -> dict[str, Tensor]:
        for section in self.trace.values():
            section.clear()  # the reference may start again
        with self._hooked(module):
            found = self.inner.results(module, inputs)
        found = {name: tensor for name, tensor in found.items() if not name.startswith(CACHE)}
        loss = torch.zeros(())
        for name, tensor in found.items():
            self.note("outputs", name, tensor)
            if tensor.requires_grad and (self.only is None or name in self.only):
                real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
                with plain_torch():
                    direction = weights(name, *real.shape) / (real.numel() or 1) ** 0.5
                loss = loss + (real * direction).sum()
        with plain_torch():  # the reference weighs each output by one of torch's random numbers
            weight = float(loss_weights({"loss": loss}, self.seed)["loss"])
        return {"loss": loss / weight}

    def _hooked(self, module: nn.Module) -> ExitStack:
        entered: Counter[str] = Counter()
        readers: dict[Any, list[str]] = {}  # of each tensor in the autograd graph; the last is the innermost

        def reached(names: list[str], gradient: Tensor | None) -> None:
            if gradient is not None:
                _note(self.trace["backward"], names[-1], gradient)

        def enter(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
            entered[name] += 1
            tensor = _first_float((args, kwargs))
            if tensor is not None and tensor.grad_fn and entered[name] <= MAX_CALLS:
                names = readers.setdefault((tensor.grad_fn, tensor.output_nr), [])
                if not names:
                    tensor.register_hook(partial(reached, names))
                names.append(f"{name} #{entered[name]}")

        def leave(name: str, _: nn.Module, args: Any, returned: Any) -> None:
            if entered[name] <= MAX_CALLS and (tensor := _first_float(returned)) is not None:
                _note(self.trace["modules"], f"{name} #{entered[name]}", tensor)

        hooks = ExitStack()
        for name, part in module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
                hooks.enter_context(part.register_forward_hook(partial(leave, name)))
        return hooks


def _first_float(value: Any) -> Tensor | None:
    return next(iter(split_outputs(select_outputs(value))[0].values()), None)
