"""Tells a model whose values are too large for fp16 from a machine that computes it wrongly."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from runner.worker.backends import Backend
from runner.worker.models.model import Model
from runner.worker.pytorch.compat import OpOverload
from runner.worker.pytorch.modes import Ops
from runner.worker.verify.compare import Comparison, size_of
from runner.worker.verify.float64 import PassOptions, in_float64
from runner.worker.verify.model.on_target import run_with_loss_scale

FP16_MAX = 65504
# A value beyond this is a mask that stands for infinity.
MASK = 1e30

Measured = TypeVar("Measured")


def fp16_overflow(backend: Backend, model: Model, options: PassOptions, comparison: Comparison) -> float | None:
    """Returns the largest value inside the model, if fp16 cannot hold it and the target did meet an infinity."""
    forward = replace(options, gradients=False)
    peaks = _measure_each_result(partial(in_float64, model, forward), torch.float64, lambda t: size_of(t).peak)
    peak = max((peak for peak in peaks if peak < MASK), default=0)
    if peak <= FP16_MAX:
        return None
    # The outputs need not show it: a norm that divides by an infinity gives zeros, and no NaN.
    on_target = partial(run_with_loss_scale, backend, model, forward)
    infinite = _measure_each_result(on_target, torch.float16, lambda t: t.isposinf().any())
    return peak if comparison.worst.defect or any(infinite) else None


def _measure_each_result(
    work: Callable[[], object], dtype: torch.dtype, measure: Callable[[Tensor], Measured]
) -> list[Measured]:
    """Calls `work`, and applies `measure` to the result of each op that returns this dtype."""
    measured = []

    def run(op: OpOverload, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype is dtype and "empty" not in str(op):
            measured.append(measure(result))
        return result

    with Ops(run):
        work()
    return measured
