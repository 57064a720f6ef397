"""What each fault does to a kernel. Each is plain arithmetic, which every device runs and a graph can capture."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch.compat import tree_map_only

Kernel = Callable[..., Any]
# A faulty kernel is given the healthy one with its arguments, and returns the result.
FaultyKernel = Callable[[Kernel, tuple[Any, ...]], Any]

# These are the matrix products, convolutions and fused recurrent layers. MPS has kernels of its own for `linear`.
PRODUCT_KERNELS = (
    *("mm", "addmm", "bmm", "baddbmm", "linear", "linear_backward", "convolution", "convolution_backward"),
    *("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward", "_cudnn_rnn", "_cudnn_rnn_backward"),
)
UPDATES = tuple(
    f"{prefix}{name}_"
    for name in ("add", "sub", "mul", "div", "addcmul", "addcdiv", "lerp")
    for prefix in ("", "_foreach_")
)
# TF32 drops this many bits of float32's significand.
TF32_DROPPED_BITS = 13
# `bit-flip` flips this bit of the significand, counted from the top. It is bf16's last, worth under 1% of the value.
FLIPPED_BIT = 8


@dataclass(frozen=True)
class Fault:
    ops: tuple[str, ...]
    strike: FaultyKernel
    applies: Callable[[Tensor], bool] = lambda first: True  # this is given the op's first argument
    backward_only: bool = False
    period: int = 1  # the fault affects one call in this many


def _result(change: Callable[[Tensor], Tensor]) -> FaultyKernel:
    """Returns a faulty kernel that changes the op's first result in place."""

    def strike(kernel: Kernel, args: tuple[Any, ...]) -> Any:
        results = kernel(*args)
        several = results if isinstance(results, (tuple, list)) else [results]
        first = next((result for result in several if isinstance(result, Tensor)), None)
        if first is not None and first.numel():
            first.copy_(change(first))
        return results

    return strike


def _largest(change: Callable[[Tensor], Tensor]) -> FaultyKernel:
    """Returns a faulty kernel that changes one element: the largest, as that is sure to matter."""

    def changed(tensor: Tensor) -> Tensor:
        flat = tensor.reshape(-1)
        index = flat.abs().argmax().reshape(1)
        return flat.scatter(0, index, change(flat.gather(0, index).float()).to(flat.dtype)).reshape(tensor.shape)

    return _result(changed)


def _flipped(values: Tensor) -> Tensor:
    """Returns the values with FLIPPED_BIT inverted."""
    bit_value = (values.abs().log2().floor().clamp(-100, 100) + 1 - FLIPPED_BIT).exp2()
    return values + values.sign() * bit_value * (1 - 2 * ((values.abs() / bit_value).floor() % 2))


def _in_tf32(kernel: Kernel, args: tuple[Any, ...]) -> Any:
    def rounded(tensor: Tensor) -> Tensor:
        if tensor.dtype is not torch.float32 or tensor.dim() < 2:  # a bias is added, not multiplied
            return tensor
        large = tensor * 2.0**TF32_DROPPED_BITS
        coarse = (tensor + large) - large  # the sum has no room for the low bits
        return torch.where(coarse.isfinite(), coarse, tensor)

    return kernel(*tree_map_only(Tensor, rounded, args))


def _dropped(kernel: Kernel, args: tuple[Any, ...]) -> Tensor | None:
    return args[0] if isinstance(args[0], Tensor) else None


KERNEL_FAULTS = {
    "scaled-op": Fault(PRODUCT_KERNELS, _result(lambda result: result * 1.01)),
    "bad-element": Fault(PRODUCT_KERNELS, _largest(lambda value: value * 1.1)),
    "half-nan": Fault(PRODUCT_KERNELS, _largest(lambda value: value * math.nan), lambda first: first.itemsize == 2),
    "dropped-write": Fault(UPDATES, _dropped),
    "wrong-gradient": Fault(PRODUCT_KERNELS, _result(lambda result: result * 1.01), backward_only=True),
    "silent-tf32": Fault(PRODUCT_KERNELS, _in_tf32, lambda first: first.dtype is torch.float32),
    "bit-flip": Fault(PRODUCT_KERNELS, _largest(_flipped), period=32),
}
