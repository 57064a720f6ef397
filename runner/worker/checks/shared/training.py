"""What the checks `train` and `memory` have in common. Both train float32 weights, under autocast unless in fp32."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from runner.worker.backends import Backend
from runner.worker.models.model import Model
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.float64 import PassOptions


def training_options(backend: Backend, model: Model, dtype: str) -> PassOptions:
    """Returns the options of a training pass in `dtype`. Raises if the model or the device cannot be trained so."""
    if not model.is_trainable:
        raise ValueError(f"model {model.name!r} has no trainable parameter, so there is nothing to train")
    precision = PRECISIONS[backend.half() if dtype == "mixed" else dtype]
    options = PassOptions(precision, gradients=True, autocast=dtype != "fp32")
    if options.autocast:
        backend.require_autocast(options.precision)
    return options


@contextmanager
def training_settings(backend: Backend, model: Model, options: PassOptions) -> Iterator[None]:
    with backend.float32(), backend.suited_to(model.held, options.precision.dtype), torch.enable_grad():
        yield


def densify_gradients(parameters: Iterable[Tensor]) -> None:
    """Makes sparse gradients dense, since Adam refuses sparse ones."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
