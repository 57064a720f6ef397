"""Measures the error of one call's gradient by a central difference.

Moving one element at a time would take two calls for each element. Instead, all inputs are moved at once by a small
random step, and the results are summed with random weights. That sum then changes by the dot product of its gradient
and the step, so three calls test the whole gradient. Elements of the result that are not smooth within the step, as at
the kink of a ReLU, get the weight zero.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch import compat
from runner.worker.pytorch.modes import tensors_in
from runner.worker.verify.float64.documented_gradients import Claim

# The step, as a share of a typical value of each input.
STEP = 1e-6
# An element is smooth if its differences to either side agree within this share. Across a kink they do not.
SMOOTH = 1e-3
# When half the step is tried too, it must give the same slope within this share, which is a quarter of the limit.
STRAIGHT = 2.5e-5
# A change of less than this share of a value is lost in the rounding of float64.
RESOLUTION = 1e-9
# A value of this size or more is taken for a mask.
MASK = 1e4
# The weights of the results are drawn at most this many times.
MAX_DRAWS = 5
# Random directions repeat with this period, which is a prime, since drawing millions of numbers takes seconds.
PERIOD = 2**14 - 3


class NotDifferentiable(Exception):
    """Finite differences say nothing of a call. The message gives the reason."""


def gradient_error(
    claim: Claim, try_half_step: bool = False, frozen: list[Tensor] | None = None, step_size: float = STEP
) -> float | None:
    """Returns the relative error of the gradient, or None if no result has a gradient.

    `try_half_step` also leaves out the elements that bend within the step. `frozen` has a mask for each input, which
    marks the elements that are not to be moved.
    """
    tensors = tensors_in(claim.given)
    if any(tensor.requires_grad and tensor.layout is not torch.strided for tensor in tensors):
        claim.left_out["for a sparse input"] = "finite differences move only dense tensors"
    inputs = {id(t): t.detach() for t in tensors if t.requires_grad and t.layout is torch.strided}
    generator = torch.Generator().manual_seed(len(inputs))
    random_state = torch.get_rng_state()

    def call(function: Any, values: list[Tensor]) -> list[Tensor]:
        """Calls the function on copies, since it may work in place, and with the same random numbers each time."""
        replacements = dict(zip(inputs, values, strict=True))
        copies = {id(tensor): replacements.get(id(tensor), tensor.detach()).clone() for tensor in tensors}
        args, kwargs = compat.tree_map_only(Tensor, lambda tensor: copies[id(tensor)], claim.given)
        torch.set_rng_state(random_state)
        results = [t for t in tensors_in(function(*args, **kwargs)) if t.is_floating_point() or t.is_complex()]
        return [_as_real(result).flatten() for result in results]

    leaves = [tensor.requires_grad_() for tensor in inputs.values()]
    results = call(claim.function, leaves)
    has_gradient = [result.requires_grad for result in results]
    if not leaves or not any(has_gradient):
        return None
    output = torch.cat(list(compress(results, has_gradient)))

    def output_at(share_of_step: float) -> Tensor:
        values = [x + share_of_step * step for x, step in zip(leaves, steps, strict=True)]
        return torch.cat(list(compress(call(claim.slope_of or claim.function, values), has_gradient)))

    with torch.no_grad():
        steps = _zeroed([_random_step(leaf, generator, step_size) for leaf in leaves], frozen)
        middle = output_at(0) if claim.slope_of else output
        change, smooth = _central_difference(output_at, middle, try_half_step)
        weights = _weights_that_do_not_cancel(change * smooth, generator) * smooth
    if output.numel() and not smooth.any():
        raise NotDifferentiable("no element of its result is smooth on these inputs")

    loss = (output.masked_fill(~smooth, 0) * weights).sum()
    gradients = _zeroed([g.to_dense() for g in torch.autograd.grad(loss, leaves, materialize_grads=True)], frozen)
    predicted = torch.cat([(_as_real(g) * _as_real(s)).flatten() for g, s in zip(gradients, steps, strict=True)])
    if not predicted.isfinite().all():
        # One such element, as of a square root at zero, must not keep the others from being checked.
        not_finite = [~gradient.isfinite() for gradient in gradients]
        if frozen or all(marked.all() for marked in not_finite):
            raise NotDifferentiable("it is NaN or infinite on these inputs")
        claim.left_out["where it is not finite"] = "finite differences cannot confirm a NaN or an infinity"
        return gradient_error(claim, try_half_step, not_finite, step_size)
    measured = change * weights
    scale = max(float(predicted.norm()), float(measured.norm()))
    return abs(float(predicted.sum() - measured.sum())) / scale if scale else 0.0


def _central_difference(
    output_at: Callable[[float], Tensor], middle: Tensor, try_half_step: bool
) -> tuple[Tensor, Tensor]:
    """Returns how much each element of the output changes over one step, and a mask of the smooth elements."""
    up = output_at(1) - middle
    down = middle - output_at(-1)
    change = ((up + down) / 2).nan_to_num(0, 0, 0)
    size = change.abs() + change.abs().median()
    resolved = (middle.abs() * RESOLUTION <= size) | ((size == 0) & (middle.abs() < MASK))
    smooth = ((up - down).abs() <= SMOOTH * size) & resolved
    if try_half_step:  # both sides also agree where a function bends within the step, as a norm of a row of zeros does
        smooth &= (output_at(0.5) - output_at(-0.5) - change).abs() <= STRAIGHT * size
    return change, smooth


def _random_step(x: Tensor, generator: torch.Generator, size: float) -> Tensor:
    """Returns a step as it is really taken. It is zero at a huge mask, where adding it changes nothing."""
    step = _random_like(x, generator) * (size * _typical_value(x))
    return ((x + step) - x).nan_to_num(0, 0, 0)


def _zeroed(tensors: list[Tensor], masks: list[Tensor] | None) -> list[Tensor]:
    if not masks:
        return tensors
    return [tensor.masked_fill(mask, 0) for tensor, mask in zip(tensors, masks, strict=True)]


def _weights_that_do_not_cancel(changes: Tensor, generator: torch.Generator) -> Tensor:
    """Draws random weights under which the changes do not happen to cancel, as that would hide a wrong scale."""
    for _ in range(MAX_DRAWS):
        weights = _random_like(changes, generator)
        weighted = changes * weights
        if weighted.sum().abs() >= weighted.norm() / 4:
            break
    return weights


def _random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    count = tensor.numel()
    dtype = torch.complex64 if tensor.is_complex() else torch.float32  # many times faster to draw than float64
    values = torch.randn(min(count, PERIOD), generator=generator, dtype=dtype).to(tensor.dtype)
    if count > PERIOD:
        values = values.repeat(count // PERIOD + 1)[:count]
    return values.view(tensor.shape)


def _typical_value(tensor: Tensor) -> float:
    """Returns the median size of a sample of the elements, without zeros and masks. A mask would decide the RMS."""
    sizes = tensor.flatten()[:: tensor.numel() // 1000 + 1].abs()
    sizes = sizes[(sizes > 0) & (sizes < MASK)]
    return float(sizes.median()) if sizes.numel() else 1.0


def _as_real(tensor: Tensor) -> Tensor:
    """Unlike `compare.as_real`, this keeps the tensor in the autograd graph."""
    return torch.stack([tensor.real, tensor.imag], -1) if tensor.is_complex() else tensor
