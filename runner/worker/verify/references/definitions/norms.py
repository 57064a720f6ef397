"""Normalisation. Each kind views its input so that the statistics are means over some axes."""

import torch
from torch import Tensor

from runner.worker.verify.references.definitions.registry import define
from runner.worker.verify.references.definitions.tools import Maybe, Several


def _standardised(x: Tensor, dims: list[int], eps: float) -> Several:
    """With the mean, the reciprocal of the deviation, and the variance."""
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    variance = (centred * centred).mean(dims, keepdim=True)
    rstd = (variance + eps).rsqrt_()
    return centred.mul_(rstd), mean, rstd, variance


def _input_grad(grad: Tensor, standard: Tensor, rstd: Tensor, dims: list[int]) -> Tensor:
    along = (grad * standard).mean(dims, keepdim=True)
    return (grad - grad.mean(dims, keepdim=True)).addcmul_(standard, along, value=-1).mul_(rstd)


def _affine(x: Tensor, weight: Maybe, bias: Maybe, *shape: int) -> Tensor:
    x = x if weight is None else x.mul_(weight.view(shape))
    return x if bias is None else x.add_(bias.view(shape))


def _scaled(x: Tensor, weight: Maybe, *shape: int) -> Tensor:
    return x if weight is None else x * weight.view(shape)


def _rows(x: Tensor, normalized_shape: list[int]) -> Tensor:
    lead = x.dim() - len(normalized_shape)
    return x.view(x.shape[:lead].numel(), x.shape[lead:].numel())


@define("native_layer_norm")
def layer_norm(x: Tensor, normalized_shape: list[int], weight: Maybe, bias: Maybe, eps: float) -> Several:
    standard, mean, rstd, _ = _standardised(x, list(range(-len(normalized_shape), 0)), eps)
    out = _affine(standard, weight, bias, *normalized_shape)
    return (out, mean, rstd) if x.numel() else (out,)


@define("native_layer_norm_backward", unused="bias")
def layer_norm_backward(
    grad: Tensor, x: Tensor, normalized_shape: list[int], mean: Tensor, rstd: Tensor, weight: Maybe
) -> Several:
    grad, rstd = _rows(grad, normalized_shape), rstd.view(-1, 1)
    standard = (_rows(x, normalized_shape) - mean.view(-1, 1)).mul_(rstd)
    of_x = _input_grad(_scaled(grad, weight, -1), standard, rstd, [1]).view(x.shape)
    return of_x, standard.mul_(grad).sum(0).view(normalized_shape), grad.sum(0).view(normalized_shape)


@define("_fused_rms_norm")
def rms_norm(x: Tensor, normalized_shape: list[int], weight: Maybe, eps: float | None) -> Several:
    squares = (x * x).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    rstd = (squares + (torch.finfo(torch.float32).eps if eps is None else eps)).rsqrt_()
    return _affine(x * rstd, weight, None, *normalized_shape), rstd


@define("_fused_rms_norm_backward")
def rms_norm_backward(grad: Tensor, x: Tensor, normalized_shape: list[int], rstd: Tensor, weight: Maybe) -> Several:
    grad, rstd = _rows(grad, normalized_shape), rstd.view(-1, 1)
    unit, scaled = _rows(x, normalized_shape) * rstd, _scaled(grad, weight, -1)
    of_x = scaled.addcmul(unit, (scaled * unit).mean(1, keepdim=True), value=-1).mul_(rstd)
    return of_x.view(x.shape), unit.mul_(grad).sum(0).view(normalized_shape)


@define("native_group_norm")
def group_norm(x: Tensor, weight: Maybe, bias: Maybe, N: int, C: int, HxW: int, group: int, eps: float) -> Several:
    standard, mean, rstd, _ = _standardised(x.view(N, group, C // group, HxW), [2, 3], eps)
    out = _affine(standard, weight, bias, group, C // group, 1).view(x.shape)
    return (out, mean.view(N, group), rstd.view(N, group)) if x.numel() else (out,)


@define("native_group_norm_backward")
def group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Maybe, N: int, C: int, HxW: int, group: int
) -> Several:
    grad, rstd = grad.view(N, group, C // group, HxW), rstd.view(N, group, 1, 1)
    standard = (x.view(grad.shape) - mean.view(rstd.shape)).mul_(rstd)
    of_x = _input_grad(_scaled(grad, weight, group, C // group, 1), standard, rstd, [2, 3]).view(x.shape)
    return of_x, standard.mul_(grad).sum([0, 3]).view(C), grad.sum([0, 3]).view(C)


def _channels(x: Tensor) -> Tensor:
    return x.view(*x.shape[:2], x.shape[2:].numel())


@define("""native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats _batch_norm_with_update
    cudnn_batch_norm miopen_batch_norm""")
def batch_norm(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    momentum: float,
    eps: float,
    device: str,
    running_mean: Maybe = None,
    running_var: Maybe = None,
    training: bool = True,
) -> Several:
    if not training:
        assert running_mean is not None and running_var is not None
        return frozen_batch_norm(x, weight, bias, running_mean, running_var, eps)
    standard, mean, rstd, variance = _standardised(_channels(x), [0, 2], eps)
    count = x.numel() // x.shape[1]
    if running_mean is not None:
        running_mean.mul_(1 - momentum).add_(mean.view(-1) * momentum)
    if running_var is not None:
        unbiased = variance.view(-1) * (count / (count - 1) if count > 1 else torch.nan)
        running_var.mul_(1 - momentum).add_(unbiased * momentum)
    saved = variance if device == "mps" else rstd
    return _affine(standard, weight, bias, -1, 1).view(x.shape), mean.view(-1), saved.view(-1)


@define("_native_batch_norm_legit_no_training _batch_norm_no_update", unused="momentum")
def frozen_batch_norm(
    x: Tensor, weight: Maybe, bias: Maybe, running_mean: Tensor, running_var: Tensor, eps: float
) -> Several:
    standard = (_channels(x) - running_mean[:, None]).mul_((running_var[:, None] + eps).rsqrt_())
    return (_affine(standard, weight, bias, -1, 1).view(x.shape),)


@define(
    "native_batch_norm_backward batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward",
    unused="reserve reserveSpace",
)
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Maybe,
    running_mean: Tensor,
    running_var: Tensor,
    save_mean: Tensor,
    invstd: Tensor,
    eps: float,
    device: str,
    training: bool = True,
) -> Several:
    mean, spread = (save_mean, invstd) if training else (running_mean, running_var)
    rstd = (spread if training and device != "mps" else (spread + eps).rsqrt_())[:, None]
    grad, standard = _channels(grad), (_channels(x) - mean[:, None]).mul_(rstd)
    factor = _scaled(rstd, weight, -1, 1)
    of_x = _input_grad(grad, standard, factor, [0, 2]) if training else grad * factor
    return of_x.view(x.shape), standard.mul_(grad).sum([0, 2]), grad.sum([0, 2])


def _slices(tensor: Tensor, dim: int) -> Tensor:
    """The sum of each slice along an axis, shaped to broadcast against the tensor."""
    return tensor.sum_to_size([size if axis == dim % tensor.dim() else 1 for axis, size in enumerate(tensor.shape)])


@define("_weight_norm_interface")
def weight_norm(v: Tensor, g: Tensor, dim: int) -> Several:
    norms = _slices(v * v, dim).sqrt()
    return v * (g.view(norms.shape) / norms), norms.view(g.shape)


@define("_weight_norm_interface_backward")
def weight_norm_backward(grad_w: Tensor, saved_v: Tensor, saved_g: Tensor, saved_norms: Tensor, dim: int) -> Several:
    along = _slices(grad_w * saved_v, dim)
    g, norms = saved_g.view(along.shape), saved_norms.view(along.shape)
    return (grad_w - saved_v * (along / norms**2)).mul_(g / norms), (along / norms).view(saved_g.shape)
