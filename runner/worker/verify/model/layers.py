"""Each layer as a small model of its own, on the inputs that it got on the target.

No error is inherited from the layers before it, so the limits are tight and a mismatch names its layer.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.core.contract import Failure
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.models.inputs import Arguments, keep_on_host
from runner.worker.models.model import Model
from runner.worker.pytorch.compat import tree_leaves
from runner.worker.verify.checker import DIVERGES
from runner.worker.verify.compare import Comparison
from runner.worker.verify.float64 import HALVES, PassOptions, autocast_dtype, float64_reference
from runner.worker.verify.model.observer import run_observed
from runner.worker.verify.model.on_target import autocast_for, on_device
from runner.worker.verify.model.overflow import FP16_MAX, fp16_overflow
from runner.worker.verify.whole_pass import Limits, judge_pass

STATELESS = (Tensor, int, float, str, type(None), torch.dtype)  # a cache object would carry one run into the next
SEARCH_SECONDS = 30


@dataclass(frozen=True)
class Layer:
    model: Model
    leaf: bool  # none of its own modules fired
    comparison: Comparison

    def values(self) -> dict[str, Any]:
        return {"name": self.model.name, "error": self.comparison.error, "limit": self.comparison.limit}


@dataclass(frozen=True)
class Location:
    """What the search for the wrong layer found."""

    text: str
    diverges: bool = False  # a layer is wrong on its own inputs
    overflows: bool = False  # a layer reaches values that fp16 cannot hold


def check_layers(
    backend: Backend, model: Model, options: PassOptions, unchecked: dict[str, str], parents: bool = False
) -> Iterator[Layer]:
    """In the order in which they return, so a module follows those inside it. `unchecked` gets the others."""
    whole = replace(options, input_gradient=options.gradients)
    for name, leaf, inputs, autocast in _calls(backend, model, whole):
        options = replace(whole, precision=HALVES[autocast], autocast=True) if autocast in HALVES else whole
        if not (leaf or parents):
            continue
        if not _judgeable(inputs):
            unchecked[name or model.name] = "it is given a stateful object, a NaN or an infinity"
            continue
        part = Model(name or model.name, model.held.get_submodule(name), inputs, seed=model.seed)
        limits = Limits.for_layer(options) if leaf else Limits.for_model(part, options)
        try:
            if not float64_reference(part, options).outputs:
                raise ValueError("it returns no float tensor")
        except Exception as error:  # on the CPU in float64, so this says nothing of the target
            unchecked[part.name] = f"it cannot run on its own: {type(error).__name__}: {error}".partition("\n")[0][:200]
            continue
        comparison = judge_pass(part, options, replace(run_observed(backend, part, options), discrete=None), limits)
        yield Layer(replace(part), leaf, comparison)


def locate(backend: Backend, model: Model, options: PassOptions) -> tuple[list[Layer], Location]:
    """The layers up to the first that diverges, and a line that names it."""
    layers: list[Layer] = []
    deadline = time.monotonic() + SEARCH_SECONDS
    try:
        for layer in check_layers(backend, model, options, {}, parents=True):
            layers.append(layer)
            if layer.comparison.mismatches:
                return layers, describe_wrong_layer(backend, layer, options)
            if time.monotonic() > deadline:
                return layers, Location(
                    f"none of the first {len(layers)} layers diverges; `layers: all` checks the rest"
                )
    except (Exception, Failure) as error:  # the failure stands even if it cannot be located
        return layers, Location(f"the search for its layer ended after {len(layers)}: {type(error).__name__}: {error}")
    return layers, Location("no layer diverges on its own inputs at the default limits" if layers else "")


def describe_wrong_layer(backend: Backend, layer: Layer, options: PassOptions) -> Location:
    part = layer.model
    named = f"{part.name} ({type(part.held).__name__})"
    if options.precision.dtype is torch.float16 and (peak := fp16_overflow(backend, part, options, layer.comparison)):
        text = f"the model overflows fp16 in {named}: it reaches {peak:.3g}, and fp16 ends at {FP16_MAX:,}"
        return Location(text, overflows=True)
    return Location(f"{DIVERGES} {named}: {layer.comparison.mismatches[0]}", diverges=True)


def _calls(backend: Backend, model: Model, options: PassOptions) -> list[tuple[str, bool, Arguments, Any]]:
    """Each module that fires, whether it is a leaf, and the inputs of its first call and its autocast dtype."""
    entered: dict[str, Arguments] = {}
    returned: dict[str, bool] = {}
    autocast: dict[str, torch.dtype | None] = {}
    running: list[bool] = []

    def copied(tensor: Tensor) -> Tensor:
        copy = tensor.detach().clone()
        return copy if copy.device.type == backend.device.type else keep_on_host(copy)

    def enter(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        running[-1:] = [False] * bool(running) + [True]
        if name not in entered:
            entered[name], autocast[name] = Arguments(args, kwargs).map(copied), autocast_dtype(backend.device.type)

    def leave(name: str, *_: Any) -> None:
        returned.setdefault(name, running.pop())

    with on_device(backend, model, options) as (module, inputs), ExitStack() as hooks, torch.no_grad():
        for name, part in module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(
                    part.register_forward_pre_hook(partial(enter, name), prepend=True, with_kwargs=True)
                )
                hooks.enter_context(part.register_forward_hook(partial(leave, name)))
        with autocast_for(backend, options):
            model.results(module, inputs)
        backend.synchronize()
    return [(name, leaf, entered[name].map(Tensor.cpu), autocast[name]) for name, leaf in returned.items()]


@trusted()
def _judgeable(inputs: Arguments) -> bool:
    """A layer that is handed NaN or an overflow is not the one at fault."""
    floats = [tensor for tensor in inputs.tensors() if tensor.is_floating_point()]
    stateless = all(isinstance(leaf, STATELESS) for leaf in tree_leaves(tuple(inputs)))
    return stateless and not any(tensor.isnan().any() or tensor.isposinf().any() for tensor in floats)
