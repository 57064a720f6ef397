"""Average and max pools. A window is a range along each axis, so a pool is computed one axis at a time."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from runner.worker.verify.references.definitions.registry import NoReference, define
from runner.worker.verify.references.definitions.tools import Outputs, blocks, joined

Ints = Sequence[int]
# An `AxisMap` of at most this many outputs times inputs is fastest as a dense matrix.
DENSE = 2**17


class AxisMap:
    """A linear map along one axis: `rows[i]` of the output gets `weights[i]` times `columns[i]` of the input."""

    def __init__(self, rows: Tensor, columns: Tensor, weights: Tensor, outputs: int, inputs: int) -> None:
        self._places = rows, columns
        self._weights = weights
        self._shape = outputs, inputs
        small = outputs * inputs <= DENSE
        self._matrix = weights.new_zeros(self._shape).index_put_(self._places, weights, True) if small else None

    def __call__(self, x: Tensor, dim: int, transposed: bool = False) -> Tensor:
        order = -1 if transposed else 1
        (rows, columns), shape = self._places[::order], self._shape[::order]
        if self._matrix is not None and dim >= -2:
            matrix = self._matrix.T if transposed else self._matrix
            result = x @ matrix.T if dim == -1 else matrix @ x
            if math.isfinite(result.sum()):  # Otherwise the matrix's zeros may have spread an infinity as NaN.
                return result
        x = x.movedim(dim, 0).contiguous()
        result = x.new_zeros(shape[0], *x.shape[1:])
        for block in blocks(len(rows), x.shape[1:].numel()):
            weights = self._weights[block].view(-1, *[1] * (x.dim() - 1))
            result.index_add_(0, rows[block], x[columns[block]].mul_(weights))
        return result.movedim(0, dim)


def mapped(x: Tensor, maps: Sequence[AxisMap], transposed: bool) -> Tensor:
    """Applies one map to each of the last axes. The transposed maps give the backward pass."""
    for dim in range(-1, -len(maps) - 1, -1):
        x = maps[dim](x, dim, transposed)
    return x


class _Windows(NamedTuple):
    """The windows of a pool along one axis. Each tensor has a row for each window."""

    places: Tensor  # The indices that the window covers.
    inside: Tensor  # Marks the places that belong to the window and lie in the input.
    padded_size: Tensor  # The number of the window's places that lie in the input or its padding.


def _sliding(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: int) -> _Windows:
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    count = (math.ceil(room / stride) if ceil_mode else room // stride) + 1
    if ceil_mode and (count - 1) * stride >= size + padding:  # No window starts in the padding at the end.
        count -= 1
    places = torch.arange(count)[:, None] * stride - padding + torch.arange(kernel) * dilation
    return _Windows(places, (places >= 0) & (places < size), (places < size + padding).sum(1))


def _adaptive(size: int, count: int) -> _Windows:
    starts = torch.arange(count) * size // count
    ends = (torch.arange(1, count + 1) * size + count - 1) // count
    places = starts[:, None] + torch.arange(math.ceil(size / max(count, 1)) + 1)
    return _Windows(places, places < ends[:, None], ends - starts)


def _by_axis(x: Tensor, axes: int, output_size: Ints, kernel: Ints, stride: Ints, *rest: Ints) -> list[tuple[int, ...]]:
    """Returns for each axis the arguments of `_sliding`, or those of `_adaptive` if there is no kernel."""
    options = (kernel, stride or kernel, *rest) if kernel else (output_size,)
    for_each_axis = [list(option) * (axes // len(option)) for option in options]  # One value may stand for all axes.
    return list(zip(x.shape[-axes:], *for_each_axis, strict=True))


def _windows(axis: tuple[int, ...]) -> _Windows:
    """Returns the windows along one axis, given that axis's tuple of arguments from `_by_axis`."""
    return _adaptive(*axis) if len(axis) == 2 else _sliding(*axis)


@lru_cache(16)
def _averaging(axis: tuple[int, ...], count_include_pad: bool, divides: bool) -> AxisMap:
    """Returns the map that averages each window, or that sums it if `divides` is false."""
    places, inside, padded_size = _windows(axis)
    rows = inside.nonzero()[:, 0]
    counts = padded_size if count_include_pad else inside.sum(1)
    weights = counts[rows].double() ** (-1 if divides else 0)
    return AxisMap(rows, places[inside], weights, len(places), axis[0])


def _define_pools(axes: int) -> None:
    @define(f"avg_pool{axes}d avg_pool{axes}d_backward _adaptive_avg_pool{axes}d _adaptive_avg_pool{axes}d_backward")
    def average_pool(
        x: Tensor,
        grad: Tensor | None = None,
        output_size: Ints = (),
        kernel_size: Ints = (),
        stride: Ints = (),
        padding: Ints = (),
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        divisor_override: int | None = None,
    ) -> Tensor:
        output_size = output_size if grad is None else grad.shape[-axes:]
        options = _by_axis(x, axes, output_size, kernel_size, stride, padding, [1], [ceil_mode])  # 1 is the dilation.
        maps = [_averaging(axis, count_include_pad, not divisor_override) for axis in options]
        result = mapped(x if grad is None else grad, maps, grad is not None)
        return result / divisor_override if divisor_override else result

    @define(f"max_pool{axes}d_with_indices adaptive_max_pool{axes}d max_pool{axes}d", any_tensor=True)
    def max_pool(
        x: Tensor,
        output_size: Ints = (),
        kernel_size: Ints = (),
        stride: Ints = (),
        padding: Ints = (),
        dilation: Ints = (),
        ceil_mode: bool = False,
    ) -> Outputs:
        options = _by_axis(x, axes, output_size, kernel_size, stride, padding, dilation, [ceil_mode])
        return _largest(x, list(map(_windows, options)))

    @define(
        f"max_pool{axes}d_with_indices_backward adaptive_max_pool{axes}d_backward fractional_max_pool{axes}d_backward",
        unused="output_size kernel_size stride padding dilation ceil_mode",
    )
    def max_pool_backward(grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        return _scatter_gradient(grad, x, indices, axes)


@define("max_pool2d_backward")
def max_pool_backward_without_indices(
    grad: Tensor, x: Tensor, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Tensor:
    windows = list(map(_windows, _by_axis(x, 2, (), kernel_size, stride, padding, dilation, [ceil_mode])))
    backwards = [_Windows(places.flip(1), inside.flip(1), size) for places, inside, size in windows]
    # Rounding to float32 keeps values that tie equal, even after the reference has perturbed them.
    first, last = (_largest(x.float(), order)[1] for order in (windows, backwards))
    if ((first != last) & (grad != 0)).any():
        raise NoReference("a window has several largest values, any of which may take its gradient")
    return _scatter_gradient(grad, x, first, 2)


def _scatter_gradient(grad: Tensor, x: Tensor, indices: Tensor, axes: int) -> Tensor:
    flat = torch.zeros_like(x).flatten(-axes)
    return flat.scatter_add_(-1, indices.flatten(-axes), grad.flatten(-axes)).view(x.shape)


def _largest(x: Tensor, windows: list[_Windows]) -> Outputs:
    """Returns the first largest value of each window, and its index in the flattened axes."""
    indices = torch.arange(x.shape[-len(windows) :].numel()).view(x.shape[-len(windows) :]).expand(x.shape)
    for dim in range(-1, -len(windows) - 1, -1):
        places, inside, _ = windows[dim]
        if not inside.any(1).all():
            raise NoReference("one of its windows holds nothing but padding")
        # Each place outside the input repeats the window's first place inside it.
        places = places.where(inside, places.gather(1, inside.byte().argmax(1, keepdim=True)))
        x, indices = x.movedim(dim, -1), indices.movedim(dim, -1)
        each = x.shape[:-1].numel() * places.shape[1]
        best = joined([x[..., places[block]].argmax(-1) for block in blocks(len(places), each)], -1)
        chosen = places[torch.arange(len(places)), best]
        x, indices = (tensor.gather(-1, chosen).movedim(-1, dim) for tensor in (x, indices))
    return x, indices


_define_pools(2)
_define_pools(3)
