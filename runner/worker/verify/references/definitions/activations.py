"""Activations that are more than one step of arithmetic, and their derivatives."""

import math

import torch
from torch import Tensor

from runner.worker.verify.references.definitions.registry import define
from runner.worker.verify.references.definitions.tools import Outputs, mark_ambiguous

# GELU's tanh approximation is x / 2 * (1 + tanh(SLOPE * (x + CUBIC * x**3))).
CUBIC, SLOPE = 0.044715, math.sqrt(2 / math.pi)


def log_one_plus_exp(x: Tensor) -> Tensor:
    return x.abs().neg_().exp_().log1p_().add_(x.clamp_min(0))


def _normal_cdf(x: Tensor, approximate: str) -> Tensor:
    """Returns the normal distribution function, or its tanh approximation.

    Adding 1 cancels digits for very negative x, as in every kernel. A stabler formula would make the limits too tight.
    """
    if approximate == "tanh":
        return (x * x).mul_(CUBIC * SLOPE).add_(SLOPE).mul_(x).tanh_().add_(1).mul_(0.5)
    return (x * math.sqrt(0.5)).erf_().add_(1).mul_(0.5)


@define("gelu")
def gelu(x: Tensor, approximate: str) -> Tensor:
    return _normal_cdf(x, approximate).mul_(x)


@define("gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, approximate: str) -> Tensor:
    gate = _normal_cdf(x, approximate)
    if approximate == "tanh":
        density = (x * x).mul_(6 * CUBIC * SLOPE).add_(2 * SLOPE).mul_(gate).mul_(1 - gate)
    else:
        density = (x * x).mul_(-0.5).exp_().div_(math.sqrt(2 * math.pi))
    return grad * gate.addcmul_(x, density)


@define("silu")
def silu(x: Tensor) -> Tensor:
    return x.sigmoid().mul_(x)


@define("silu_backward")
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return grad * (-x).sigmoid_().mul_(x).add_(1).mul_(x.sigmoid())


@define("mish")
def mish(x: Tensor) -> Tensor:
    return log_one_plus_exp(x).tanh_().mul_(x)


@define("mish_backward")
def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = log_one_plus_exp(x).tanh_()
    return grad * (gate + x * (1 - gate * gate) * x.sigmoid())


@define("softplus")
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return x.where(x * beta > threshold, log_one_plus_exp(x * beta) / beta)


@define("softplus_backward")
def softplus_backward(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return grad.where(x * beta > threshold, grad * (x * beta).sigmoid_())


@define("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> Tensor:
    return log_one_plus_exp(-x).neg_()


@define("log_sigmoid_backward", unused="buffer")
def log_sigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    return grad * (-x).sigmoid_()


@define("elu")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return x.where(x > 0, (x * input_scale).expm1_().mul_(alpha)).mul_(scale)


@define("celu")
def celu(x: Tensor, alpha: float) -> Tensor:
    return elu(x, alpha, 1, 1 / alpha)


@define("elu_backward")
def elu_backward(
    grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, self_or_result: Tensor
) -> Tensor:
    x = self_or_result
    curve = x + alpha * scale if is_result else (x * input_scale).exp_().mul_(alpha * scale)
    return grad * curve.mul_(input_scale).masked_fill_(x > 0, scale)


@define("glu")
def glu(x: Tensor, dim: int) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


@define("glu_backward")
def glu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    value, gate = x.chunk(2, dim)
    passed = grad * gate.sigmoid()
    return torch.cat([passed, passed * value * (1 - gate.sigmoid())], dim)


@define("hardsigmoid")
def hardsigmoid(x: Tensor) -> Tensor:
    return (x + 3).clamp_(0, 6).div_(6)


@define("hardsigmoid_backward")
def hardsigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (grad / 6).where(x.abs() < 3, 0)


@define("hardswish")
def hardswish(x: Tensor) -> Tensor:
    return hardsigmoid(x).mul_(x)


@define("hardswish_backward")
def hardswish_backward(grad: Tensor, x: Tensor) -> Tensor:
    grad_x = (grad * (x / 3 + 0.5)).where(x.abs() < 3, grad * (x > 0))
    # Releases of torch differ in which slope they take at the two corners.
    return mark_ambiguous(grad_x, x.abs().float() == 3)


@define("_prelu_kernel")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    return x.where(x > 0, x * weight)


@define("_prelu_kernel_backward")
def prelu_backward(grad: Tensor, x: Tensor, weight: Tensor) -> Outputs:
    return grad.where(x > 0, grad * weight), (grad * x).masked_fill_(x > 0, 0)


@define("sigmoid_backward")
def sigmoid_backward(grad: Tensor, output: Tensor) -> Tensor:
    return grad * (1 - output).mul_(output)


@define("tanh_backward")
def tanh_backward(grad: Tensor, output: Tensor) -> Tensor:
    return grad * (1 - output * output)
