"""Variances and distances."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from runner.worker.verify.references.definitions.registry import define
from runner.worker.verify.references.definitions.tools import Outputs, blocks, joined

# These are the values of cdist's `compute_mode` that force or forbid a matrix product for Euclidean distances.
BY_PRODUCT, NEVER_BY_PRODUCT = 1, 2
# By default cdist uses that product for more than this many rows, as its docs say.
MANY_ROWS = 25


@define("var.correction var_mean.correction", any_tensor=True)
def variance(x: Tensor, dim: list[int] | None, correction: float | None, keepdim: bool) -> Outputs:
    mean = x.mean(dim, keepdim=True)
    squares = (x - mean).abs().square_().sum(dim, keepdim)
    degrees_of_freedom = x.numel() // max(squares.numel(), 1) - (1 if correction is None else correction)
    return squares / max(degrees_of_freedom, 0), mean.view(squares.shape)


@define("std.correction std_mean.correction", any_tensor=True)
def deviation(x: Tensor, dim: list[int] | None, correction: float | None, keepdim: bool) -> Outputs:
    square, mean = variance(x, dim, correction, keepdim)
    return square.sqrt_(), mean


def _differences(x1: Tensor, x2: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for rows in blocks(x1.shape[-2], max(x1.shape[:-2].numel(), x2.shape[:-2].numel()) * x2.shape[-2:].numel()):
        yield rows, x1[..., rows, None, :] - x2[..., None, :, :]


@define("_euclidean_dist")
def distance_by_product(x1: Tensor, x2: Tensor) -> Tensor:
    """Returns Euclidean distances from a matrix product. Its terms cancel for close points, as they do in torch."""
    return ((x1 * x1).sum(-1)[..., None] + (x2 * x2).sum(-1)[..., None, :] - 2 * (x1 @ x2.mT)).abs_().sqrt_()


@define("_cdist_forward")
def distance(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    if p == 2 and (compute_mode == BY_PRODUCT or (not compute_mode and max(x1.shape[-2], x2.shape[-2]) > MANY_ROWS)):
        return distance_by_product(x1, x2)
    p = p if x1.shape[-1] else 1
    return joined([torch.linalg.vector_norm(gaps, p, -1) for _, gaps in _differences(x1, x2)], -2)


@define("_cdist_backward")
def distance_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Tensor:
    if not grad.numel():
        return torch.zeros_like(x1)
    parts = []
    for rows, gaps in _differences(x1, x2):
        if p == math.inf and x1.shape[-1]:
            sizes = gaps.abs().float()  # Differences that float32 cannot tell apart all count as the largest.
            slopes = gaps.sign() * (sizes == sizes.amax(-1, keepdim=True))
        else:
            slopes = (gaps.sign() * (gaps.abs() / cdist[..., rows, :, None]) ** (p - 1)).where((gaps != 0) & (p > 0), 0)
        parts.append((slopes * grad[..., rows, :, None]).masked_fill_(cdist[..., rows, :, None] == 0, 0).sum(-2))
    return joined(parts, -2)


@define("_pdist_forward _pdist_backward")
def distance_of_pairs(x: Tensor, p: float, grad: Tensor | None = None, pdist: Tensor | None = None) -> Tensor:
    pairs = tuple(torch.triu_indices(len(x), len(x), 1))
    if grad is None or pdist is None:
        return distance(x, x, p, NEVER_BY_PRODUCT)[pairs]
    grad, pdist = (x.new_zeros(len(x), len(x)).index_put_(pairs, values) for values in (grad, pdist))
    return distance_backward(grad + grad.T, x, x, p, pdist + pdist.T)
