"""Optimizer updates."""

from collections.abc import Callable, Iterator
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
from runner.worker.checks.kernels.table import MIXED, PAST_16, STRIDED, Kind, Op, Sample, of
from runner.worker.pytorch.dtypes import Precision

SHAPE = (33, 65)
RATE = 0.5  # an update as large as the weights, so that an error in it is not lost in their rounding


# torch.optim's classes call these functions. The classes themselves import the compiler, which takes seconds.
def _sgd(weight: Tensor, gradient: Tensor, *velocity: Tensor, nesterov: bool = False, **how: Any) -> None:
    settings: dict[str, Any] = {"momentum": 0.75 if velocity else 0, "weight_decay": 0.125, "dampening": 0}
    sgd([weight], [gradient], [*velocity] or [None], lr=RATE, nesterov=nesterov, maximize=False, **settings, **how)


def _adam(update: Callable[..., None]) -> Callable[..., None]:
    def step(weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, *peak: Tensor, **how: Any) -> None:
        steps = torch.full((), 2.0, device=weight.device if how.get("fused") else "cpu")
        settings = {"beta1": 0.75, "beta2": 0.875, "eps": 2**-10, "weight_decay": 0.125, "amsgrad": bool(peak)}
        update([weight], [gradient], [mean], [square], [*peak], [steps], lr=RATE, maximize=False, **settings, **how)

    return step


def _rmsprop(weight: Tensor, gradient: Tensor, velocity: Tensor, square: Tensor, **how: Any) -> None:
    settings: dict[str, Any] = {"alpha": 0.875, "eps": 2**-10, "weight_decay": 0, "momentum": 0.5, "centered": False}
    rmsprop([weight], [gradient], [square], [], [velocity], [torch.zeros(())], lr=RATE, **settings, **how)


def _adagrad(weight: Tensor, gradient: Tensor, square: Tensor, **how: Any) -> None:
    settings: dict[str, Any] = {"eps": 2**-10, "weight_decay": 0, "lr_decay": 0, "maximize": False}
    adagrad([weight], [gradient], [square], [torch.zeros(())], lr=RATE, **settings, **how)


def _clip(*gradients: Tensor, foreach: bool | None) -> Tensor:
    weights = [torch.empty_like(gradient) for gradient in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    return torch.nn.utils.clip_grad_norm_(weights, 8, foreach=foreach)


def _plainly(step: Callable[..., None], *operands: Tensor, **options: Any) -> None:
    """One tensor at a time, whichever way the device is asked to step."""
    options.pop("fused", None)
    step(*operands, **options | {"foreach": False})


def optimizer(backend: Backend, precision: Precision) -> Iterator[Op]:
    updates: list[tuple[str, Callable[..., None], list[str], dict[str, Any]]] = [
        ("sgd", _sgd, ["unit"], {"nesterov": True}),
        ("sgd", _sgd, [], {}),
        ("adam", _adam(adam), ["unit", "positive", "positive"], {}),
        ("adamw", _adam(adamw), ["unit", "positive"], {}),
        ("rmsprop", _rmsprop, ["unit", "positive"], {}),
        ("adagrad", _adagrad, ["positive"], {}),
    ]
    for name, step, state, options in updates:
        plain = partial(_plainly, step)
        for how in ("single", "foreach", "fused")[: 2 if name in ("rmsprop", "adagrad") else 3]:
            flags = options | ({"fused": True, "foreach": False} if how == "fused" else {"foreach": how == "foreach"})
            first, image, long = (
                Sample(shape, shape, *(of(values, *shape) for values in state), **flags)
                for shape in (SHAPE, (8, 4, 3, 3), (PAST_16,))
            )
            # A fused update is defined for dense operands that are all laid out alike.
            layouts = ("transposed", "offset") if how == "fused" else (*STRIDED, *MIXED)
            op = Op(f"{name}[{how}]", step, [first], (), Kind.POINTWISE, ["unit"], layouts, False, plain)
            yield op
            yield op.also(image, layouts=["channels-last"])
            yield op.also(long, layouts=())
    clipped = [Sample(SHAPE, (65,), (8, 4, 3, 3), foreach=foreach) for foreach in (False, None)]
    yield Op("clip_grad_norm_", _clip, clipped, backward=False)
