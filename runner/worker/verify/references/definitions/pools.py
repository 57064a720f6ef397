"""Pools. A window is a product of ranges, so each pool is done one axis at a time."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from runner.worker.verify.references.definitions.registry import NoReference, define
from runner.worker.verify.references.definitions.tools import Maybe, Several, blocks, joined

Ints = Sequence[int]
DENSE = 2**17  # a map between axes with no more entries than this is fastest as a matrix


class AxisMap:
    """A linear map along one axis: `rows[i]` of the output gets `weights[i]` times `columns[i]` of the input."""

    def __init__(self, rows: Tensor, columns: Tensor, weights: Tensor, outputs: int, inputs: int) -> None:
        self._places, self._weights, self._shape = (rows, columns), weights, (outputs, inputs)
        small = outputs * inputs <= DENSE
        self._matrix = weights.new_zeros(self._shape).index_put_(self._places, weights, True) if small else None

    def __call__(self, x: Tensor, dim: int, transposed: bool = False) -> Tensor:
        order = -1 if transposed else 1
        (rows, columns), shape = self._places[::order], self._shape[::order]
        if self._matrix is not None and dim >= -2:
            matrix = self._matrix.T if transposed else self._matrix
            result = x @ matrix.T if dim == -1 else matrix @ x
            if math.isfinite(result.sum()):  # or the matrix's zeros have spread an infinity as NaN
                return result
        x = x.movedim(dim, 0).contiguous()
        result = x.new_zeros(shape[0], *x.shape[1:])
        for some in blocks(len(rows), x.shape[1:].numel()):
            result.index_add_(0, rows[some], x[columns[some]].mul_(self._weights[some].view(-1, *[1] * (x.dim() - 1))))
        return result.movedim(0, dim)


def mapped(x: Tensor, maps: Sequence[AxisMap], transposed: bool) -> Tensor:
    for dim in range(-1, -len(maps) - 1, -1):
        x = maps[dim](x, dim, transposed)
    return x


def _sliding(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: int) -> Several:
    """The places in each window, which of them lie in the input, and how many lie in the padded input."""
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    count = (-(-room // stride) if ceil_mode else room // stride) + 1
    count -= ceil_mode and (count - 1) * stride >= size + padding  # no window starts in the padding at the end
    places = torch.arange(count)[:, None] * stride - padding + torch.arange(kernel) * dilation
    return places, (places >= 0) & (places < size), (places < size + padding).sum(1)


def _adaptive(size: int, count: int) -> Several:
    starts, ends = torch.arange(count) * size // count, -(torch.arange(1, count + 1) * -size // count)
    places = starts[:, None] + torch.arange(-(-size // max(count, 1)) + 1)
    return places, places < ends[:, None], ends - starts


def _by_axis(x: Tensor, axes: int, output_size: Ints, kernel: Ints, stride: Ints, *rest: Ints) -> list[tuple[int, ...]]:
    """For each axis, its size and the options of a sliding window, or of an adaptive one if there is no kernel."""
    options = (kernel, stride or kernel, *rest) if kernel else (output_size,)
    return list(zip(x.shape[-axes:], *(list(option) * (axes // len(option)) for option in options), strict=True))


def _windows(axis: tuple[int, ...]) -> Several:
    return _adaptive(*axis) if len(axis) == 2 else _sliding(*axis)


@lru_cache(16)
def _averaging(axis: tuple[int, ...], count_include_pad: bool, divides: bool) -> AxisMap:
    places, inside, padded = _windows(axis)
    rows, counts = inside.nonzero()[:, 0], padded if count_include_pad else inside.sum(1)
    return AxisMap(rows, places[inside], counts[rows].double() ** -int(divides), len(places), axis[0])


def _define_pools(axes: int) -> None:
    @define(f"avg_pool{axes}d avg_pool{axes}d_backward _adaptive_avg_pool{axes}d _adaptive_avg_pool{axes}d_backward")
    def average_pool(
        x: Tensor,
        grad: Maybe = None,
        output_size: Ints = (),
        kernel_size: Ints = (),
        stride: Ints = (),
        padding: Ints = (),
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        divisor_override: int | None = None,
    ) -> Tensor:
        output_size = output_size if grad is None else grad.shape[-axes:]
        options = _by_axis(x, axes, output_size, kernel_size, stride, padding, [1], [ceil_mode])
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
    ) -> Several:
        options = _by_axis(x, axes, output_size, kernel_size, stride, padding, dilation, [ceil_mode])
        return _largest(x, list(map(_windows, options)))

    @define(
        f"max_pool{axes}d_with_indices_backward adaptive_max_pool{axes}d_backward fractional_max_pool{axes}d_backward",
        unused="output_size kernel_size stride padding dilation ceil_mode",
    )
    def max_pool_backward(grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        return _routed(grad, x, indices, axes)


@define("max_pool2d_backward")
def max_pool_backward_without_indices(
    grad: Tensor, x: Tensor, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Tensor:
    windows = list(map(_windows, _by_axis(x, 2, (), kernel_size, stride, padding, dilation, [ceil_mode])))
    backwards = [(places.flip(1), inside.flip(1), None) for places, inside, _ in windows]
    first, last = (_largest(x.float(), order)[1] for order in (windows, backwards))
    if ((first != last) & (grad != 0)).any():
        raise NoReference("a window has several largest values, any of which may take its gradient")
    return _routed(grad, x, first, 2)


def _routed(grad: Tensor, x: Tensor, indices: Tensor, axes: int) -> Tensor:
    flat = torch.zeros_like(x).flatten(-axes)
    return flat.scatter_add_(-1, indices.flatten(-axes), grad.flatten(-axes)).view(x.shape)


def _largest(x: Tensor, windows: list[Several]) -> Several:
    """The first largest value of each window, and its place in the flattened axes."""
    where = torch.arange(x.shape[-len(windows) :].numel()).view(x.shape[-len(windows) :]).expand(x.shape)
    for dim in range(-1, -len(windows) - 1, -1):
        places, inside, _ = windows[dim]
        if not inside.any(1).all():
            raise NoReference("one of its windows holds nothing but padding")
        places = places.where(inside, places.gather(1, inside.byte().argmax(1, keepdim=True)))
        x, where = x.movedim(dim, -1), where.movedim(dim, -1)
        each = x.shape[:-1].numel() * places.shape[1]
        best = joined([x[..., places[some]].argmax(-1) for some in blocks(len(places), each)], -1)
        chosen = places[torch.arange(len(places)), best]
        x, where = (tensor.gather(-1, chosen).movedim(-1, dim) for tensor in (x, where))
    return x, where


_define_pools(2)
_define_pools(3)
