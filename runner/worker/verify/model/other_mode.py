"""Runs a model's forward call in the other grad mode, since torch and the model may then take other code paths."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from runner.core.contract import CannotCheck, Context
from runner.core.reasons.excuses import short_reason
from runner.worker.backends.refusal import is_out_of_memory, is_refusal
from runner.worker.models.model import Model
from runner.worker.pytorch.compat import OpOverload
from runner.worker.pytorch.device_errors import is_the_runtimes
from runner.worker.pytorch.modes import Ops
from runner.worker.verify.float64 import KernelIsItsOwnReference, Pass, PassOptions, in_float64
from runner.worker.verify.model.observer import PassObserver
from runner.worker.verify.model.on_target import run_pass

# These are the errors with which a model or autograd may refuse a grad mode.
REFUSALS = (RuntimeError, ValueError, TypeError, AssertionError, AttributeError)


def run_in_other_grad_mode(
    ctx: Context, model: Model, options: PassOptions, actual: Pass, observer: PassObserver
) -> Pass | None:
    """Returns the pass with grad off if the case has it on, and the other way round.

    Returns None if that gives the same bits as `actual`, or if the model cannot run in that mode. An error of the
    device is raised.
    """
    if actual.discrete is None:  # `actual` is not a plain call of the model
        return None
    flipped = replace(options, gradients=not options.gradients)
    # Only `nn.TransformerEncoder` drops padded positions, which an observer must then note.
    padding_observer = PassObserver(ctx.backend, options)
    may_drop_padding = any(isinstance(part, torch.nn.TransformerEncoder) for part in model.held.modules())
    around_pass = padding_observer if may_drop_padding else nullcontext()
    try:
        other = run_pass(ctx.backend, model, flipped, 0, around_pass=lambda: around_pass, fetch_gradients=False)
    except REFUSALS as error:
        mode = options.other_grad_mode
        if not _would_raise_on_a_healthy_device(ctx, model, flipped, error):
            raise RuntimeError(f"model {model.name!r} raises {mode}: {error}") from error
        observer.left_out[f"the model {mode}"] = short_reason(f"it raises: {error}")
        ctx.report(unchecked_ops=observer.unchecked)
        return None
    if actual.same_outputs(other):
        return None
    return replace(padding_observer.annotate(other), discrete=None)


def _would_raise_on_a_healthy_device(ctx: Context, model: Model, options: PassOptions, error: Exception) -> bool:
    """That is so if the model is not made for this grad mode, or needs something that the device does not have."""
    if is_out_of_memory(error) or is_refusal(error, bool(ctx.backend.native(options.precision.name))):
        return True
    if is_the_runtimes(error):
        return False
    raised_in_a_kernel = False

    def run_op(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal raised_in_a_kernel
        try:
            return op(*args, **kwargs)
        except Exception:
            raised_in_a_kernel = True
            raise

    try:
        run_pass(ctx.backend, model, options, 0, around_forward=lambda: Ops(run_op), fetch_gradients=False)
        return False  # the error does not repeat
    except REFUSALS:
        # Autograd refuses an op that has no backward. The CPU cannot confirm that, as it may pick another op.
        if options.gradients and not raised_in_a_kernel and not ctx.backend.compiles_each_shape:
            return True
    try:
        in_float64(model, options)
    except (CannotCheck, KernelIsItsOwnReference):  # the model refuses this mode on the CPU too, or cannot run there
        return True
    return False
