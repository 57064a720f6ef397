"""A model's forward pass with autograd the other way, in which torch and the model may take other paths."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from runner.core.contract import CannotCheck, Context
from runner.worker.backends.refusal import is_out_of_memory, is_refusal
from runner.worker.models.model import Model
from runner.worker.pytorch.device_errors import is_the_runtimes
from runner.worker.pytorch.modes import Ops
from runner.worker.verify.float64 import Pass, PassOptions, in_float64
from runner.worker.verify.model.observer import PassObserver, same_outputs
from runner.worker.verify.model.on_target import run_pass
from runner.worker.verify.whole_pass import other_grad_mode

MAX_REASON = 160
REFUSALS = (RuntimeError, ValueError, TypeError, AssertionError, AttributeError)


def in_other_mode(
    ctx: Context, model: Model, options: PassOptions, actual: Pass, observer: PassObserver
) -> Pass | None:
    """None if it gives the very same bits, or if the model cannot run that way. An error of the device is raised."""
    if actual.discrete is None:
        return None
    flipped, noting = replace(options, gradients=not options.gradients), PassObserver.of(ctx.backend, options)
    nests = any(isinstance(part, torch.nn.TransformerEncoder) for part in model.held.modules())
    try:
        other = run_pass(
            ctx.backend, model, flipped, 0, whole=lambda: noting if nests else nullcontext(), fetch_gradients=False
        )
    except REFUSALS as error:
        if not _is_the_models(ctx, model, flipped, error):
            raise RuntimeError(f"model {model.name!r} raises {other_grad_mode(options)}: {error}") from error
        observer.left_out[f"the model {other_grad_mode(options)}"] = f"it raises: {error}".partition("\n")[0][
            :MAX_REASON
        ]
        ctx.report(unchecked_ops=observer.unchecked)
        return None
    return None if same_outputs(actual, other) else replace(noting.noted_in(other), discrete=None)


def _is_the_models(ctx: Context, model: Model, options: PassOptions, error: Exception) -> bool:
    """Whether a healthy device raises this too: the model is not made for this mode, or needs what the device lacks."""
    if is_out_of_memory(error) or is_refusal(error, bool(ctx.backend.native(options.precision.name))):
        return True
    if is_the_runtimes(error):
        return False
    in_a_kernel = []

    def run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return op(*args, **kwargs)
        except Exception:
            in_a_kernel.append(op)
            raise

    try:
        run_pass(ctx.backend, model, options, 0, forward=lambda: Ops(run), fetch_gradients=False)
        return False  # the error does not repeat
    except REFUSALS:
        # Autograd refuses a kernel that has no backward, which the reference may have replaced with one that does.
        if options.gradients and not in_a_kernel and not ctx.backend.compiles_each_shape:
            return True
    try:
        in_float64(model, options)
    except CannotCheck:  # the model refuses this mode on the CPU too
        return True
    return False
