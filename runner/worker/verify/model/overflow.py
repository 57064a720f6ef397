"""Telling a model that outgrows fp16 from a machine that computes it wrongly."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.worker.backends import Backend
from runner.worker.models.model import Model
from runner.worker.pytorch.modes import Ops
from runner.worker.verify.compare import Comparison, size_of
from runner.worker.verify.float64 import PassOptions, in_float64
from runner.worker.verify.model.on_target import run_with_loss_scale

FP16_MAX = 65504
MASK = 1e30  # values beyond this stand for infinity


def fp16_overflow(backend: Backend, model: Model, options: PassOptions, comparison: Comparison) -> float | None:
    """The value that the model reaches in float64, if that is past fp16 and the target did meet an infinity."""
    forward = replace(options, gradients=False)
    peaks = _of_each_result(partial(in_float64, model, forward), torch.float64, lambda result: size_of(result).peak)
    peak = max((peak for peak in peaks if peak < MASK), default=0)
    if peak <= FP16_MAX:
        return None
    # A norm that divides by an infinity gives zeros, and no NaN.
    infinite = _of_each_result(
        partial(run_with_loss_scale, backend, model, forward), torch.float16, lambda r: r.isposinf().any()
    )
    return peak if comparison.worst.defect or any(infinite) else None


def _of_each_result(work: Callable[[], object], dtype: torch.dtype, look: Callable[[Tensor], Any]) -> list[Any]:
    seen = []

    def watch(op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype is dtype and "empty" not in str(op):
            seen.append(look(result))
        return result

    with Ops(watch):
        work()
    return seen
