"""What each fault does to a kernel. They are plain arithmetic, which every device runs and a graph can capture."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch.compat import tree_map_only

Kernel = Callable[..., Any]
Strike = Callable[[Kernel, tuple[Any, ...]], Any]  # given the healthy kernel and its arguments, returns the result

# Matrix products, convolutions and fused recurrent layers. MPS has kernels of its own for `linear`.
PRODUCTS = (
    *("mm", "addmm", "bmm", "baddbmm", "linear", "linear_backward", "convolution", "convolution_backward"),
    *("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward", "_cudnn_rnn", "_cudnn_rnn_backward"),
)
UPDATES = tuple(
    f"{prefix}{name}_"
    for name in ("add", "sub", "mul", "div", "addcmul", "addcdiv", "lerp")
    for prefix in ("", "_foreach_")
)
TF32_LOSES = 13  # bits of float32's significand
FLIPPED_BIT = 8  # of the significand, from the top: the last one of bf16, and under 1% of the value


@dataclass(frozen=True)
class Fault:
    ops: tuple[str, ...]
    strike: Strike
    applies: Callable[[Tensor], bool] = lambda first: True  # given the op's first argument
    backward_only: bool = False
    period: int = 1  # it strikes one call in so many


def _result(change: Callable[[Tensor], Tensor]) -> Strike:
    """Change the op's first result, where it lies."""

    def strike(kernel: Kernel, args: tuple[Any, ...]) -> Any:
        results = kernel(*args)
        several = results if isinstance(results, (tuple, list)) else [results]
        first = next((result for result in several if isinstance(result, Tensor)), None)
        if first is not None and first.numel():
            first.copy_(change(first))
        return results

    return strike


def _largest(change: Callable[[Tensor], Tensor]) -> Strike:
    """Change one element: the largest, as it is sure to matter."""

    def changed(tensor: Tensor) -> Tensor:
        flat = tensor.reshape(-1)
        index = flat.abs().argmax().reshape(1)
        return flat.scatter(0, index, change(flat.gather(0, index).float()).to(flat.dtype)).reshape(tensor.shape)

    return _result(changed)


def _flipped(values: Tensor) -> Tensor:
    worth = (values.abs().log2().floor().clamp(-100, 100) + 1 - FLIPPED_BIT).exp2()
    return values + values.sign() * worth * (1 - 2 * ((values.abs() / worth).floor() % 2))


def _in_tf32(kernel: Kernel, args: tuple[Any, ...]) -> Any:
    def rounded(tensor: Tensor) -> Tensor:
        if tensor.dtype is not torch.float32 or tensor.dim() < 2:  # a bias is added, not multiplied
            return tensor
        large = tensor * 2.0**TF32_LOSES
        coarse = (tensor + large) - large  # the sum has no room for the low bits
        return torch.where(coarse.isfinite(), coarse, tensor)

    return kernel(*tree_map_only(Tensor, rounded, args))


def _dropped(kernel: Kernel, args: tuple[Any, ...]) -> Tensor | None:
    return args[0] if isinstance(args[0], Tensor) else None


KERNEL_FAULTS = {
    "scaled-op": Fault(PRODUCTS, _result(lambda result: result * 1.01)),
    "bad-element": Fault(PRODUCTS, _largest(lambda value: value * 1.1)),
    "half-nan": Fault(PRODUCTS, _largest(lambda value: value * math.nan), lambda first: first.itemsize == 2),
    "dropped-write": Fault(UPDATES, _dropped),
    "wrong-gradient": Fault(PRODUCTS, _result(lambda result: result * 1.01), backward_only=True),
    "silent-tf32": Fault(PRODUCTS, _in_tf32, lambda first: first.dtype is torch.float32),
    "bit-flip": Fault(PRODUCTS, _largest(_flipped), period=32),
}
