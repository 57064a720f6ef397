"""The memory that real training steps take."""

import weakref
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from runner.worker.backends import Backend
from runner.worker.checks.memory.estimate import Estimate
from runner.worker.checks.shared.training import settings
from runner.worker.models.model import Model
from runner.worker.models.outputs import split_outputs
from runner.worker.pytorch.compat import tree_leaves
from runner.worker.pytorch.modes import Ops
from runner.worker.verify.float64 import PassOptions, loss_weights, weighted_loss
from runner.worker.verify.model import autocast_for

STEPS = 2  # Adam makes its moments in the first, so only the second holds them beside the activations


@dataclass(frozen=True)
class Usage:
    meter: str  # `allocator`, `tensors` or `none`
    used: int | None
    peak: int | None
    held: int  # the estimate, less what the parameters that got no gradient would take


class LiveTensors:
    """Counts the storage that each op makes until it is freed, for a device whose allocator keeps no peak."""

    def __init__(self, backend: Backend) -> None:
        self.used = self.peak = 0
        self._backend = backend
        self._sizes: dict[int, int] = {}

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        given = self._storages((args, kwargs))
        for key, storage in self._storages(result).items():
            if key not in self._sizes:
                if key in given:  # a view of what was there before
                    continue
                weakref.finalize(storage, self._free, key)
            self.used += storage.nbytes() - self._sizes.get(key, 0)
            self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.used)
        return result

    def _storages(self, values: Any) -> dict[int, torch.UntypedStorage]:
        tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and self._backend.holds(leaf))
        storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided]
        return {id(storage): storage for storage in storages}

    def _free(self, key: int) -> None:
        self.used -= self._sizes.pop(key)


def measure_training(backend: Backend, model: Model, options: PassOptions) -> Usage:
    backend.reset_peak()
    own_meter = backend.memory().peak is not None
    counted = None if own_meter or backend.compiles_each_shape else LiveTensors(backend)  # lazy tensors have no storage
    with settings(backend, model, options), Ops(counted.run) if counted else nullcontext():
        module = model.on(backend)
        optimizer = torch.optim.Adam(parameter for parameter in module.parameters() if parameter.requires_grad)
        for _ in range(STEPS):
            _step(backend, model, options, module, optimizer)
    trained = sum(p.numel() * p.itemsize for p in module.parameters() if p.grad is not None)
    if not trained:
        raise ValueError(f"no parameter of model {model.name!r} gets a gradient, so there is nothing to train")
    held = replace(Estimate.of(model.module), gradients=trained).total(mixed=False)
    if counted:
        return Usage("tensors", counted.used, counted.peak, held)
    memory = backend.memory()
    return Usage("allocator" if own_meter else "none", memory.used, memory.peak, held)


def _step(backend: Backend, model: Model, options: PassOptions, module: nn.Module, optimizer: Any) -> None:
    optimizer.zero_grad()
    _backpropagate(backend, model, options, module)
    for parameter in module.parameters():
        if parameter.grad is not None and parameter.grad.is_sparse:  # Adam refuses those
            parameter.grad = parameter.grad.to_dense()
    optimizer.step()
    backend.synchronize()


def _backpropagate(backend: Backend, model: Model, options: PassOptions, module: nn.Module) -> None:
    with autocast_for(backend, options):
        outputs, _ = split_outputs(model.results(module, model.inputs().to(backend.device)))
    # The loss's weights are copied on the CPU too, so that they count as they do on any other device.
    weights = {name: drawn.to(backend.device, copy=True) for name, drawn in loss_weights(outputs, model.seed).items()}
    if outputs and (loss := weighted_loss(outputs, weights)).requires_grad:
        loss.backward()
