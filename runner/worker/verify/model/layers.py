"""Checks each layer as a small model of its own, on the inputs that it got on the target.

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

from runner.core.contract import Context, Failure, Values
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.models.computation import Computation
from runner.worker.models.inputs import Arguments, keep_on_host
from runner.worker.models.model import Model
from runner.worker.pytorch.compat import tree_leaves
from runner.worker.pytorch.dtypes import HALVES, autocast_dtype
from runner.worker.verify.compare import Comparison
from runner.worker.verify.float64 import KernelIsItsOwnReference, PassOptions, float64_reference
from runner.worker.verify.model.observer import DIVERGES, run_observed
from runner.worker.verify.model.on_target import on_device
from runner.worker.verify.model.overflow import FP16_MAX, fp16_overflow
from runner.worker.verify.whole_pass import Limits, judge_pass

# A layer can run alone only on arguments of these types. An object such as a cache would carry one run into the next.
STATELESS = (Tensor, int, float, str, type(None), torch.dtype)
# The search for the layer of a failure ends after this many seconds. `runner selftest` sets 0, for no search.
SEARCH_SECONDS = 30


@dataclass(frozen=True)
class Layer:
    """A layer that has been checked on its own."""

    model: Model
    comparison: Comparison

    def values(self) -> Values:
        """Returns this layer's entry in the case's value `layers`."""
        return {"name": self.model.name, "error": self.comparison.error, "limit": self.comparison.limit}


@dataclass(frozen=True)
class Location:
    """Where a wrong pass goes wrong."""

    text: str
    diverges: bool = False  # a layer is wrong on its own inputs
    overflows: bool = False  # a layer reaches values that fp16 cannot hold


@dataclass
class _LayerCall:
    """The first call of a module during a pass."""

    name: str
    inputs: Arguments
    autocast: torch.dtype | None  # the dtype of the autocast that it ran under
    is_leaf: bool = True  # it called no other module


def find_wrong_layer(backend: Backend, model: Model, options: PassOptions) -> tuple[list[Layer], Location]:
    """Checks layers, the innermost first, until one is wrong. Returns those that it checked, and what it found."""
    if not SEARCH_SECONDS:
        return [], Location("")
    layers: list[Layer] = []
    deadline = time.monotonic() + SEARCH_SECONDS
    try:
        for layer in _check_layers(backend, model, options, {}, only_leaves=False):
            layers.append(layer)
            if layer.comparison.mismatches:
                return layers, _location_in(backend, layer, options)
            if time.monotonic() > deadline:
                text = f"none of the first {len(layers)} layers diverges; `layers: all` checks the rest"
                return layers, Location(text)
    except (Exception, Failure) as error:  # the failure stands even if its layer cannot be found
        return layers, Location(f"the search for its layer ended after {len(layers)}: {type(error).__name__}: {error}")
    return layers, Location("no layer diverges on its own inputs at the default limits" if layers else "")


def require_right_layers(ctx: Context, model: Model, options: PassOptions) -> None:
    """Checks every leaf layer, as `layers: all` asks, and fails at the first that is wrong."""
    unchecked: dict[str, str] = {}
    layers = list(_check_layers(ctx.backend, model, options, unchecked, only_leaves=True))
    ctx.report(layers=[layer.values() for layer in layers], unchecked_layers=unchecked)
    if not layers:
        raise ValueError(f"no layer of model {model.name!r} can be checked on its own")
    for layer in layers:
        if layer.comparison.mismatches:
            raise Failure(_location_in(ctx.backend, layer, options).text)


def _check_layers(
    backend: Backend, model: Model, options: PassOptions, unchecked: dict[str, str], only_leaves: bool
) -> Iterator[Layer]:
    """Yields each layer once it has been checked. Those that cannot run alone go into `unchecked`, with the reason."""
    options = replace(options, input_gradient=options.gradients)
    for call in _layer_calls(backend, model, options):
        if only_leaves and not call.is_leaf:
            continue
        name = call.name or model.name
        if not _can_run_alone(call.inputs):
            unchecked[name] = "it is given a stateful object, a NaN or an infinity"
            continue
        layer = Model(name, model.held.get_submodule(call.name), call.inputs, seed=model.seed)
        own_options = options
        if call.autocast in HALVES:
            own_options = replace(options, precision=HALVES[call.autocast], autocast=True)
        try:
            if model.reference and not only_leaves:
                layer = _with_its_reference(layer, call.name, model, model.reference)
            if not float64_reference(layer.reference or layer, own_options).outputs:
                raise ValueError("it returns no float tensor")
        except (
            Exception,
            KernelIsItsOwnReference,
        ) as error:  # this ran in float64 on the CPU, so it says nothing of the target
            unchecked[name] = f"it cannot run on its own: {type(error).__name__}: {error}".partition("\n")[0][:200]
            continue
        limits = Limits.for_layer(own_options) if call.is_leaf else Limits.for_model(layer, own_options)
        actual = replace(run_observed(backend, layer, own_options), discrete=None)
        # A copy of the layer is kept, so that its cached reference is freed.
        yield Layer(replace(layer), judge_pass(layer, own_options, actual, limits))


def _with_its_reference(layer: Model, path: str, model: Model, reference: Computation) -> Model:
    """Holds a layer against the layer of the same name in the model's reference. Raises if there is none."""
    if not path:
        raise ValueError("it is the whole model")
    prefix, theirs = f"{path}.", reference.held.get_submodule(path)
    pairs = (pair for pair in model.weight_names.items() if all(name.startswith(prefix) for name in pair))
    names = {own.removeprefix(prefix): other.removeprefix(prefix) for own, other in pairs}
    same = Model(layer.name, theirs, layer.given, seed=layer.seed, surroundings=reference.surroundings)
    return replace(layer, reference=same, weight_names=names)


def _location_in(backend: Backend, layer: Layer, options: PassOptions) -> Location:
    """Describes a layer that is wrong on its own inputs."""
    name = f"{layer.model.name} ({type(layer.model.held).__name__})"
    if options.precision.dtype is torch.float16:
        peak = fp16_overflow(backend, layer.model, options, layer.comparison)
        if peak:
            text = f"the model overflows fp16 in {name}: it reaches {peak:.3g}, and fp16 ends at {FP16_MAX:,}"
            return Location(text, overflows=True)
    return Location(f"{DIVERGES} {name}: {layer.comparison.mismatches[0]}", diverges=True)


def _layer_calls(backend: Backend, model: Model, options: PassOptions) -> list[_LayerCall]:
    """Runs the model on the target, and returns the first call of each module.

    They are in the order in which they returned, so a module comes after those inside it.
    """
    entered: dict[str, _LayerCall] = {}
    returned: dict[str, _LayerCall] = {}
    called_another: list[bool] = []  # for each module that is running, from the outermost in

    def copied(tensor: Tensor) -> Tensor:
        copy = tensor.detach().clone()
        return copy if copy.device.type == backend.device.type else keep_on_host(copy)

    def on_enter(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if called_another:
            called_another[-1] = True
        called_another.append(False)
        if name not in entered:
            entered[name] = _LayerCall(name, Arguments(args, kwargs).map(copied), autocast_dtype(backend.device.type))

    def on_return(name: str, *_: Any) -> None:
        is_leaf = not called_another.pop()
        returned.setdefault(name, replace(entered[name], is_leaf=is_leaf))

    with on_device(backend, model, options) as (module, inputs), ExitStack() as hooks, torch.no_grad():
        for name, part in module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):
                before = part.register_forward_pre_hook(partial(on_enter, name), prepend=True, with_kwargs=True)
                hooks.enter_context(before)
                hooks.enter_context(part.register_forward_hook(partial(on_return, name)))
        with options.autocast_on(backend.device), model.uncompiled():
            model.results(module, inputs)
        backend.synchronize()
    return [replace(call, inputs=call.inputs.map(Tensor.cpu)) for call in returned.values()]


@trusted()
def _can_run_alone(inputs: Arguments) -> bool:
    """A layer that is given a NaN or an overflow is left out too, as it is not the one at fault."""
    floats = [tensor for tensor in inputs.tensors() if tensor.is_floating_point()]
    stateless = all(isinstance(leaf, STATELESS) for leaf in tree_leaves(tuple(inputs)))
    return stateless and not any(tensor.isnan().any() or tensor.isposinf().any() for tensor in floats)
