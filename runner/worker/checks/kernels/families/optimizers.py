"""The family `optimizer`: one step of each optimizer, and gradient clipping.

The rows call the functions behind torch.optim's classes, since the classes import the compiler, which takes seconds.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from runner.worker.backends import Backend
from runner.worker.checks.kernels.table import MIXED, PAST_16, STRIDED, Kind, Op, OpFunction, Sample, of
from runner.worker.pytorch.dtypes import Precision

SHAPE = (33, 65)
# This rate makes an update as large as the weights, so that an error in it is not lost in their rounding.
RATE = 0.5
# These options select each of torch's implementations of a step.
IMPLEMENTATIONS = {
    "single": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True, "foreach": False},
}


def _sgd(weight: Tensor, gradient: Tensor, *velocity: Tensor, nesterov: bool = False, **flags: Any) -> None:
    settings: dict[str, Any] = {"momentum": 0.75 if velocity else 0, "weight_decay": 0.125, "dampening": 0}
    sgd([weight], [gradient], [*velocity] or [None], lr=RATE, nesterov=nesterov, maximize=False, **settings, **flags)


def _adam(update: OpFunction) -> OpFunction:
    def step(weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, *peak: Tensor, **flags: Any) -> None:
        steps = torch.full((), 2.0, device=weight.device if flags.get("fused") else "cpu")
        settings = {"beta1": 0.75, "beta2": 0.875, "eps": 2**-10, "weight_decay": 0.125, "amsgrad": bool(peak)}
        update([weight], [gradient], [mean], [square], [*peak], [steps], lr=RATE, maximize=False, **settings, **flags)

    return step


def _rmsprop(weight: Tensor, gradient: Tensor, velocity: Tensor, square: Tensor, **flags: Any) -> None:
    settings: dict[str, Any] = {"alpha": 0.875, "eps": 2**-10, "weight_decay": 0, "momentum": 0.5, "centered": False}
    rmsprop([weight], [gradient], [square], [], [velocity], [torch.zeros(())], lr=RATE, **settings, **flags)


def _adagrad(weight: Tensor, gradient: Tensor, square: Tensor, **flags: Any) -> None:
    settings: dict[str, Any] = {"eps": 2**-10, "weight_decay": 0, "lr_decay": 0, "maximize": False}
    adagrad([weight], [gradient], [square], [torch.zeros(())], lr=RATE, **settings, **flags)


def _clip(*gradients: Tensor, foreach: bool | None) -> Tensor:
    weights = [torch.empty_like(gradient) for gradient in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    return torch.nn.utils.clip_grad_norm_(weights, 8, foreach=foreach)


def _single_tensor_step(step: OpFunction, *operands: Tensor, **options: Any) -> None:
    """Computes the reference of every implementation, with the one that updates a single tensor at a time."""
    options.pop("fused", None)
    step(*operands, **options | {"foreach": False})


def optimizer(backend: Backend, precision: Precision) -> Iterator[Op]:
    # Each entry has a name, a step, the ranges of the optimizer's state, and options.
    updates: list[tuple[str, OpFunction, list[str], dict[str, Any]]] = [
        ("sgd", _sgd, ["unit"], {"nesterov": True}),
        ("sgd", _sgd, [], {}),
        ("adam", _adam(adam), ["unit", "positive", "positive"], {}),
        ("adamw", _adam(adamw), ["unit", "positive"], {}),
        ("rmsprop", _rmsprop, ["unit", "positive"], {}),
        ("adagrad", _adagrad, ["positive"], {}),
    ]
    for name, step, state, options in updates:
        reference = partial(_single_tensor_step, step)
        for how, flags in IMPLEMENTATIONS.items():
            if how == "fused" and name in ("rmsprop", "adagrad"):
                continue
            first, image, long = (
                Sample(shape, shape, *(of(values, *shape) for values in state), **options, **flags)
                for shape in (SHAPE, (8, 4, 3, 3), (PAST_16,))
            )
            # A fused update is defined for dense operands that are all laid out alike.
            layouts = ("transposed", "offset") if how == "fused" else (*STRIDED, *MIXED)
            label = f"{name}[{how}]"
            op = Op(label, step, [first], (), Kind.POINTWISE, layouts=layouts, backward=False, reference=reference)
            yield op
            yield op.also(image, layouts=["channels-last"])
            yield op.also(long, layouts=())
    clipped = [Sample(SHAPE, (65,), (8, 4, 3, 3), foreach=foreach) for foreach in (False, None)]
    yield Op("clip_grad_norm_", _clip, clipped, backward=False)
