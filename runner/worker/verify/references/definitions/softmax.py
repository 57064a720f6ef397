"""Softmax, and the other sums of exponentials."""

import math

import torch
from torch import Tensor

from runner.worker.verify.references.definitions.registry import define


def _minus_max(x: Tensor, dim: int) -> Tensor:
    return x - x.amax(dim, keepdim=True) if x.numel() else x.clone()


@define("_softmax")
def softmax(x: Tensor, dim: int) -> Tensor:
    powers = _minus_max(x, dim).exp_()
    return powers.div_(powers.sum(dim, keepdim=True))


@define("_safe_softmax")
def safe_softmax(x: Tensor, dim: int) -> Tensor:
    """Returns the softmax, but zeros for a row that is fully masked."""
    return softmax(x, dim).masked_fill_((x == -math.inf).all(dim, keepdim=True), 0)


@define("_log_softmax")
def log_softmax(x: Tensor, dim: int) -> Tensor:
    shifted = _minus_max(x, dim)
    return shifted.sub_(shifted.exp().sum(dim, keepdim=True).log_())


@define("_softmax_backward_data")
def softmax_backward(grad: Tensor, output: Tensor, dim: int) -> Tensor:
    return (grad - (grad * output).sum(dim, keepdim=True)).mul_(output)


@define("_log_softmax_backward_data")
def log_softmax_backward(grad: Tensor, output: Tensor, dim: int) -> Tensor:
    return grad - output.exp().mul_(grad.sum(dim, keepdim=True))


def broadcast_mask(mask: Tensor, mask_type: int | None) -> Tensor:
    """Returns a mask that broadcasts against attention's scores. Type 1 is a padding mask, with a row per sequence."""
    return mask[:, None, None] if mask_type == 1 and mask.dim() == 2 else mask


@define("_masked_softmax")
def masked_softmax(x: Tensor, mask: Tensor, dim: int | None, mask_type: int | None) -> Tensor:
    mask = broadcast_mask(mask, mask_type) if x.dim() == 4 else mask
    return softmax(x.masked_fill(mask, -math.inf), -1 if dim is None else dim)


@define("_masked_softmax_backward")
def masked_softmax_backward(grad: Tensor, output: Tensor, mask: Tensor, dim: int | None) -> Tensor:
    return softmax_backward(grad.masked_fill(mask, 0), output.masked_fill(mask, 0), -1 if dim is None else dim)


@define("logsumexp")
def logsumexp(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    top = x.amax(dim, keepdim=True).nan_to_num_(0, 0, 0) if x.numel() else x.new_zeros(())
    total = (x - top).exp_().sum(dim, keepdim).log_()
    return total + top.view(total.shape) if x.numel() else total


@define("logcumsumexp _logcumsumexp")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Computes the cumulative sums by a parallel scan, in which each pass doubles the number of terms in every sum."""
    sums = torch.atleast_1d(x).movedim(dim, 0).clone()
    terms = 1
    while terms < len(sums):
        sums[terms:] = torch.logaddexp(sums[terms:], sums[:-terms])
        terms *= 2
    return sums.movedim(0, dim).reshape(x.shape)
