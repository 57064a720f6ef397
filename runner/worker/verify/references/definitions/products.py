"""Products that are fused with a bias, an activation or a scale, or that only some devices have."""

from itertools import pairwise

import torch
from torch import Tensor

from runner.worker.verify.references.definitions.activations import gelu
from runner.worker.verify.references.definitions.registry import NoReference, define
from runner.worker.verify.references.definitions.tools import Outputs


@define("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x @ weight.t() if bias is None else x @ weight.t() + bias


@define("linear_backward")
def linear_backward(x: Tensor, grad: Tensor, weight: Tensor) -> Outputs:
    matrix = torch.atleast_2d(weight)
    rows = x.shape[:-1].numel()
    grad = grad.view(rows, len(matrix))
    return (grad @ matrix).view(x.shape), (grad.T @ x.view(rows, x.shape[-1])).view(weight.shape), grad.sum(0)


@define("mm.dtype bmm.dtype")
def product(x: Tensor, mat2: Tensor) -> Tensor:
    return x @ mat2


@define("addmm.dtype baddbmm.dtype")
def added_product(x: Tensor, mat1: Tensor, mat2: Tensor, beta: float, alpha: float) -> Tensor:
    """Returns `beta * x + alpha * mat1 @ mat2`. If beta is 0, `x` is not read, so a NaN in it does not spread."""
    scaled = (mat1 @ mat2).mul_(alpha)
    return scaled.add_(x, alpha=beta) if beta else scaled


def activated(x: Tensor, use_gelu: bool, device: str) -> Tensor:
    """Applies the ReLU or GELU of a fused product."""
    if not use_gelu:
        return x.clamp_min(0)
    # cuBLAS fuses only the tanh approximation of GELU, so torch uses that on all of CUDA's paths.
    return gelu(x, "tanh" if device == "cuda" else "none")


@define("_addmm_activation")
def activated_product(
    x: Tensor, mat1: Tensor, mat2: Tensor, beta: float, alpha: float, use_gelu: bool, device: str
) -> Tensor:
    return activated(added_product(x, mat1, mat2, beta, alpha), use_gelu, device)


@define("_grouped_mm")
def grouped_product(x: Tensor, mat2: Tensor, offs: Tensor | None) -> Tensor:
    """Multiplies each group's matrices. An operand with no axis for the groups is cut at the offsets `offs`."""
    if offs is None:
        return x @ mat2
    ends = [0, *offs.tolist()]
    groups = [slice(*pair) for pair in pairwise(ends)]
    if x.dim() == mat2.dim():
        return torch.stack([x[:, group] @ mat2[group] for group in groups])
    if ends[-1] != (len(x) if x.dim() == 2 else mat2.shape[1]):
        raise NoReference("it leaves the part of its result after the last group unset")
    if x.dim() == 2:
        return torch.cat([x[group] @ matrix for group, matrix in zip(groups, mat2, strict=True)])
    return torch.cat([matrix @ mat2[:, group] for group, matrix in zip(groups, x, strict=True)], 1)


@define("_scaled_mm", unused="use_fast_accum")
def scaled_product(
    x: Tensor,
    mat2: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    bias: Tensor | None,
    scale_result: Tensor | None,
) -> Tensor:
    result = x @ mat2
    for scale, shape in ((scale_a, (len(x), 1)), (scale_b, (1, mat2.shape[1]))):
        if scale is not None:
            if scale.numel() != 1 and scale.shape != shape:
                raise NoReference("its scales are in blocks, whose layout is the device's own")
            result *= scale
    if scale_result is not None and float(scale_result.float()) != 1:
        raise NoReference("devices differ in how they apply scale_result")
    return result if bias is None else result + bias


@define("_weight_int8pack_mm")
def int8_product(x: Tensor, mat2: Tensor, scales: Tensor) -> Tensor:
    return (x @ mat2.T.to(x.dtype)).mul_(scales)


@define("_mps_convolution _mps_convolution_transpose mps_convolution_backward mps_convolution_transpose_backward")
def mps_convolution(
    x: Tensor,
    weight: Tensor,
    padding: list[int],
    stride: list[int],
    dilation: list[int],
    groups: int,
    bias: Tensor | None = None,
    output_padding: list[int] | None = None,
    grad: Tensor | None = None,
) -> Tensor | Outputs:
    """Runs the CPU's convolution, which is an independent reference because it shares no code with Apple's."""
    options = stride, padding, dilation, output_padding is not None, output_padding or [0] * len(stride), groups
    if grad is None:
        return torch.convolution(x, weight, bias, *options)
    return torch.ops.aten.convolution_backward(grad, x, weight, [grad.shape[1]], *options, [True] * 3)
