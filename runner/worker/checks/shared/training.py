"""The precision of a training step: float32 weights, under autocast unless it is fp32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runner.worker.backends import Backend
from runner.worker.models.model import Model
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.float64 import PassOptions
from runner.worker.verify.model import require_autocast


def training_options(backend: Backend, model: Model, dtype: str) -> PassOptions:
    if not any(parameter.requires_grad for parameter in model.held.parameters()):
        raise ValueError(f"model {model.name!r} has no trainable parameter, so there is nothing to train")
    options = PassOptions(
        PRECISIONS[backend.half() if dtype == "mixed" else dtype], gradients=True, autocast=dtype != "fp32"
    )
    require_autocast(backend, options)
    return options


@contextmanager
def settings(backend: Backend, model: Model, options: PassOptions) -> Iterator[None]:
    with backend.float32(), backend.suited_to(model.held, options.precision.dtype), torch.enable_grad():
        yield
