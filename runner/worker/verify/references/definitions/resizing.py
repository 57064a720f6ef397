"""Resizing and sampling: each output is a weighted sum of the inputs near one point."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from runner.worker.verify.references.definitions.pools import AxisMap, mapped
from runner.worker.verify.references.definitions.registry import NoReference, define
from runner.worker.verify.references.definitions.tools import Maybe, Several, in_float32, unsure, vjp

BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
DRIFT = 2.0**-21  # of an axis: how far a few roundings in float32 can move a point on it


def _tent(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp_min(0)


def _cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys's kernel."""
    d = distance.abs().clamp_max(2)
    return (((a + 2) * d - (a + 3)) * d * d + 1).where(d <= 1, a * (d - 1) * (d - 2) ** 2)


def _lanczos(distance: Tensor) -> Tensor:
    return distance.sinc() * (distance / 3).sinc() * (distance.abs() < 3)


def _index(whole: Tensor) -> Tensor:
    """A whole number that has been nudged towards 0 must not be truncated."""
    return (whole + whole.sign() / 2).long()


def _axis_map(places: Tensor, weights: Tensor, size: int) -> AxisMap:
    rows = torch.arange(len(places)).repeat_interleave(places.shape[1])
    return AxisMap(rows, places.flatten().clamp(0, size - 1), weights.flatten(), len(places), size)


def _filtered(
    size: int,
    count: int,
    step: float,
    align_corners: bool,
    kernel: Callable[[Tensor], Tensor],
    reach: int,
    antialias: bool,
) -> AxisMap:
    step = (size - 1) / max(count - 1, 1) * (count > 1) if align_corners else step
    outputs = torch.arange(count, dtype=torch.float64)[:, None]
    # With antialiasing, every backend changes the step for `align_corners` but still samples at the pixels' centres.
    points = outputs * step if align_corners and not antialias else (outputs + 0.5) * step - 0.5
    width = max(step, 1) if antialias else 1
    reach = math.ceil(reach * width)
    places = _index(points.floor()) + torch.arange(1 - reach, reach + 1)
    weights = kernel((places - points) / width)
    if antialias:  # the filter is cut off at the edges; otherwise the edge's value is repeated
        weights = weights * ((places >= 0) & (places < size))
        weights = weights / weights.sum(1, keepdim=True)
    return _axis_map(places, weights, size)


def _sources(size: int, count: int, step: float, shift: float) -> tuple[Tensor, Tensor]:
    """The input that each output copies, as float32 finds it, and another where arithmetic may rightly find that."""
    outputs = torch.arange(count, dtype=torch.float32) + shift
    found = (outputs * step).floor().long().clamp_max(size - 1)
    exact = torch.tensor([min(math.floor((at + shift) * step + 1e-7), size - 1) for at in range(count)])
    firsts = (torch.arange(size, dtype=torch.float32) * (1 / step) - shift).ceil()  # as a GPU's backward has it
    inverted = torch.searchsorted(firsts, outputs - shift, right=True) - 1
    return found, exact.where(exact != found, inverted)


def _nearest(x: Tensor, axes: Sequence[tuple[int, int, float]], backward: bool, shift: float) -> Tensor:
    for dim, (size, count, step) in enumerate(axes, -len(axes)):
        found, other = _sources(size, count, step, shift)
        doubt = found != other
        if backward:
            doubt = torch.isin(torch.arange(size), torch.cat([found[doubt], other[doubt]]))
            x = _axis_map(found[:, None], x.new_ones(count), size)(x, dim, transposed=True)
        else:
            x = x.index_select(dim, found)
        x = unsure(x, doubt.view(-1, *[1] * (-1 - dim)))
    return x


def _define_resizing(
    names: str, shift: float = 0, kernel: Callable[[Tensor], Tensor] | None = None, reach: int = 1
) -> None:
    @define(" ".join(f"{name} {name}_backward" for name in names.split()), any_tensor=True)
    def resize(
        output_size: list[int],
        device: str,
        x: Maybe = None,
        grad: Maybe = None,
        input_size: Sequence[int] = (),
        align_corners: bool = False,
        scales_d: float | None = None,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Tensor:
        given, axes = x if grad is None else grad, []
        assert given is not None
        sizes, scales = (input_size or given.shape)[2:], (scales_d, scales_h, scales_w)[-len(output_size) :]
        for size, count, scale in zip(sizes, output_size, scales, strict=True):
            copies = size == count > 1 and not align_corners and (kernel is not None or device != "cpu")
            if copies and scale and scale != 1:
                raise NoReference("its scale leaves an axis as long as it was, which only some kernels take for a copy")
            axes.append((size, count, 1 / scale if scale and scale > 0 else size / count))
        if kernel is None:
            return _nearest(given, axes, grad is not None, shift)
        if not given.is_floating_point():
            raise NoReference("kernels differ in how they round as they resize integers")
        with in_float32():
            maps = [_filtered(*axis, align_corners, kernel, reach, names.endswith("_aa")) for axis in axes]
        return mapped(given, maps, grad is not None)


_define_resizing("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
_define_resizing("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", shift=0.5)
_define_resizing("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", kernel=_tent)
_define_resizing("upsample_bicubic2d", kernel=_cubic, reach=2)
_define_resizing("_upsample_bilinear2d_aa", kernel=_tent)
_define_resizing("_upsample_bicubic2d_aa", kernel=partial(_cubic, a=-0.5), reach=2)
_define_resizing("_upsample_lanczos2d_aa", kernel=_lanczos, reach=3)


def _pixels(grid: Tensor, size: int, align_corners: bool) -> Tensor:
    return (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2


def _padded(point: Tensor, size: int, padding_mode: int, align_corners: bool) -> Tensor:
    if padding_mode == REFLECTION and size > 1:
        edge, span = (0.0, size - 1) if align_corners else (-0.5, size)
        point = edge + span - ((point - edge) % (2 * span) - span).abs()
    inside = (point > 0) & (point < size - 1)
    return point if padding_mode == ZEROS else point.where(inside, point.detach().clamp(0, size - 1))


def _taps(grid: Tensor, size: int, mode: int, padding_mode: int, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, the places that each point reads, counted from a frame of zeros, and their weights."""
    point = _pixels(grid, size, align_corners)
    point = point if mode == BICUBIC else _padded(point, size, padding_mode, align_corners)
    below = point.detach().floor()
    if mode == BICUBIC:
        taps = [
            (_padded(below + at, size, padding_mode, align_corners), _cubic(point - below - at)) for at in range(-1, 3)
        ]
    elif mode == BILINEAR:
        taps = [(below, below + 1 - point), (below + 1, point - below)]
    else:
        taps = [(point.detach(), torch.ones_like(below))]
    return [(_index(place.round().nan_to_num(-1).clamp(-1, size)) + 1, weight) for place, weight in taps]


def _corners(grid: Tensor, sizes: Sequence[int], *options: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """For each pixel around the points, its place in the framed and flattened image, and its weight."""
    points = grid.flatten(1, -2)[:, None].unbind(-1)[::-1]  # a grid names the last axis first
    for corner in itertools.product(*(_taps(*axis, *options) for axis in zip(points, sizes, strict=True))):
        at, weight = corner[0]
        for (place, factor), size in zip(corner[1:], sizes[1:], strict=True):
            at, weight = at * (size + 2) + place, weight * factor
        yield at, weight


@define("""grid_sampler_2d grid_sampler_3d cudnn_grid_sampler grid_sampler_2d_backward grid_sampler_3d_backward
    cudnn_grid_sampler_backward""")
def grid_sampler(
    x: Tensor,
    grid: Tensor,
    grad: Maybe = None,
    interpolation_mode: int = BILINEAR,
    padding_mode: int = ZEROS,
    align_corners: bool = True,
) -> Tensor | Several:
    # The nearest pixel changes halfway between two, and a slope changes at each. Rounding may cross either step.
    nearest, steps = interpolation_mode == NEAREST, []
    for along, size in zip(grid.unbind(-1), x.shape[:1:-1], strict=True):
        point = _pixels(along, size, align_corners) + nearest / 2
        steps.append((point - point.round()).abs() < DRIFT * (point.abs() + (size - align_corners)))
    doubt, sizes, framed = torch.stack(steps, -1), x.shape[2:], pad(x, [1, 1] * (x.dim() - 2))

    def corners(grid: Tensor, mode: int = interpolation_mode) -> Iterator[tuple[Tensor, Tensor]]:
        return _corners(grid, sizes, mode, padding_mode, align_corners)

    def read(at: Tensor) -> Tensor:
        return framed.flatten(2).gather(2, at.expand(-1, x.shape[1], -1))

    def spread(values: Tensor, mode: int) -> Tensor:
        total = torch.zeros_like(framed[:, : values.shape[1]])
        for at, weight in corners(grid, mode):
            total.flatten(2).scatter_add_(2, at.expand(-1, values.shape[1], -1), values.flatten(2) * weight)
        return pad(total, [-1, -1] * len(sizes))

    if grad is None:
        out = reduce(Tensor.add_, (read(at).mul_(weight) for at, weight in corners(grid)))
        out = out.view(*x.shape[:2], *grid.shape[1:-1])
        return unsure(out, doubt.any(-1)[:, None]) if nearest else out
    of_x = spread(grad, interpolation_mode)
    if nearest:
        return unsure(of_x, spread(doubt.any(-1)[:, None].double(), BILINEAR) > 0), torch.zeros_like(grid)

    def effect(grid: Tensor) -> Tensor:
        terms = (weight * read(at).mul_(grad.flatten(2)).sum(1, keepdim=True) for at, weight in corners(grid))
        return reduce(torch.add, terms)

    (of_grid,) = vjp(effect, [grid], [x.new_ones(())])
    return of_x, unsure(of_grid, doubt) if interpolation_mode == BILINEAR else of_grid
