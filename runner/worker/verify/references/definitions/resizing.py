"""Resizing and sampling: each output is a weighted sum of the inputs near one point."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from runner.worker.verify.references.definitions.pools import AxisMap, mapped
from runner.worker.verify.references.definitions.registry import NoReference, define
from runner.worker.verify.references.definitions.tools import Outputs, in_float32, mark_ambiguous, vjp

BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
# A few roundings in float32 can move a coordinate by this fraction of its axis.
COORDINATE_ERROR = 2.0**-21


def _tent(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp_min(0)


def _cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    """Returns the weights of Keys's cubic convolution."""
    d = distance.abs().clamp_max(2)
    return (((a + 2) * d - (a + 3)) * d * d + 1).where(d <= 1, a * (d - 1) * (d - 2) ** 2)


def _lanczos(distance: Tensor) -> Tensor:
    return distance.sinc() * (distance / 3).sinc() * (distance.abs() < 3)


def _index(whole: Tensor) -> Tensor:
    """Converts whole numbers to indices. It rounds, since a perturbation may have moved them slightly towards 0."""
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
    """Returns the map that resizes an axis from `size` to `count`, with a filter that is zero beyond `reach` pixels."""
    if align_corners:
        step = (size - 1) / (count - 1) if count > 1 else 0.0
    outputs = torch.arange(count, dtype=torch.float64)[:, None]
    # With antialiasing, every backend changes the step for `align_corners` but still samples at the pixels' centres.
    points = outputs * step if align_corners and not antialias else (outputs + 0.5) * step - 0.5
    width = max(step, 1) if antialias else 1
    reach = math.ceil(reach * width)
    places = _index(points.floor()) + torch.arange(1 - reach, reach + 1)
    weights = kernel((places - points) / width)
    if antialias:  # The filter is cut off at the edges. Without antialiasing, the edge's value is repeated.
        weights = weights * ((places >= 0) & (places < size))
        weights = weights / weights.sum(1, keepdim=True)
    return _axis_map(places, weights, size)


def _sources(size: int, count: int, step: float, shift: float) -> tuple[Tensor, Tensor]:
    """Returns the input that each output may_be_copied, as float32 computes it, and a second choice that is also right.

    The two differ only where exact arithmetic, or the inverse formula of a GPU's backward pass, picks another input.
    """
    outputs = torch.arange(count, dtype=torch.float32) + shift
    found = (outputs * step).floor().long().clamp_max(size - 1)
    exact = torch.tensor([min(math.floor((at + shift) * step + 1e-7), size - 1) for at in range(count)])
    firsts = (torch.arange(size, dtype=torch.float32) * (1 / step) - shift).ceil()
    inverted = torch.searchsorted(firsts, outputs - shift, right=True) - 1
    return found, exact.where(exact != found, inverted)


def _nearest(x: Tensor, axes: Sequence[tuple[int, int, float]], backward: bool, shift: float) -> Tensor:
    for dim, (size, count, step) in enumerate(axes, -len(axes)):
        found, other = _sources(size, count, step, shift)
        ambiguous = found != other
        if backward:
            ambiguous = torch.isin(torch.arange(size), torch.cat([found[ambiguous], other[ambiguous]]))
            x = _axis_map(found[:, None], x.new_ones(count), size)(x, dim, transposed=True)
        else:
            x = x.index_select(dim, found)
        x = mark_ambiguous(x, ambiguous.view(-1, *[1] * (-1 - dim)))
    return x


def _define_resizing(
    names: str, shift: float = 0, kernel: Callable[[Tensor], Tensor] | None = None, reach: int = 1
) -> None:
    @define(" ".join(f"{name} {name}_backward" for name in names.split()), any_tensor=True)
    def resize(
        output_size: list[int],
        device: str,
        x: Tensor | None = None,
        grad: Tensor | None = None,
        input_size: Sequence[int] = (),
        align_corners: bool = False,
        scales_d: float | None = None,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Tensor:
        given = x if grad is None else grad
        assert given is not None
        sizes = (input_size or given.shape)[2:]
        scales = (scales_d, scales_h, scales_w)[-len(output_size) :]
        axes = []
        for size, count, scale in zip(sizes, output_size, scales, strict=True):
            may_be_copied = size == count > 1 and not align_corners and (kernel is not None or device != "cpu")
            if may_be_copied and scale and scale != 1:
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
    """Converts a grid's coordinates, which run from -1 to 1, to pixels."""
    return (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2


def _padded(point: Tensor, size: int, padding_mode: int, align_corners: bool) -> Tensor:
    """Moves the points that lie outside an axis back into it, as the padding mode says."""
    if padding_mode == REFLECTION and size > 1:
        edge, span = (0.0, size - 1) if align_corners else (-0.5, size)
        point = edge + span - ((point - edge) % (2 * span) - span).abs()
    inside = (point > 0) & (point < size - 1)
    return point if padding_mode == ZEROS else point.where(inside, point.detach().clamp(0, size - 1))


def _taps(grid: Tensor, size: int, mode: int, padding_mode: int, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """Returns the indices that each point reads along one axis, and their weights. The axis has a zero at each end."""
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


def _corners(
    grid: Tensor, sizes: Sequence[int], mode: int, padding_mode: int, align_corners: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields, for each pixel around the points, its index in the zero-padded and flattened image, and its weight."""
    points = grid.flatten(1, -2)[:, None].unbind(-1)[::-1]  # A grid names the last axis first.
    taps = [_taps(point, size, mode, padding_mode, align_corners) for point, size in zip(points, sizes, strict=True)]
    for corner in itertools.product(*taps):
        at, weight = corner[0]
        for (place, factor), size in zip(corner[1:], sizes[1:], strict=True):
            at, weight = at * (size + 2) + place, weight * factor
        yield at, weight


def _near_a_step(grid: Tensor, sizes: Sequence[int], nearest: bool, align_corners: bool) -> Tensor:
    """Marks the coordinates that rounding may move across a step.

    The nearest pixel changes halfway between two pixels, and the slope of an interpolation changes at each pixel.
    """
    near = []
    for coordinates, size in zip(grid.unbind(-1), reversed(sizes), strict=True):
        point = _pixels(coordinates, size, align_corners) + (0.5 if nearest else 0.0)
        span = size - 1 if align_corners else size
        near.append((point - point.round()).abs() < COORDINATE_ERROR * (point.abs() + span))
    return torch.stack(near, -1)


@define("""grid_sampler_2d grid_sampler_3d cudnn_grid_sampler grid_sampler_2d_backward grid_sampler_3d_backward
    cudnn_grid_sampler_backward""")
def grid_sampler(
    x: Tensor,
    grid: Tensor,
    grad: Tensor | None = None,
    interpolation_mode: int = BILINEAR,
    padding_mode: int = ZEROS,
    align_corners: bool = True,
) -> Tensor | Outputs:
    nearest = interpolation_mode == NEAREST
    sizes = x.shape[2:]
    ambiguous = _near_a_step(grid, sizes, nearest, align_corners)
    padded = pad(x, [1, 1] * len(sizes))

    def corners(grid: Tensor, mode: int = interpolation_mode) -> Iterator[tuple[Tensor, Tensor]]:
        return _corners(grid, sizes, mode, padding_mode, align_corners)

    def read(at: Tensor) -> Tensor:
        return padded.flatten(2).gather(2, at.expand(-1, x.shape[1], -1))

    def scatter(values: Tensor, mode: int) -> Tensor:
        total = torch.zeros_like(padded[:, : values.shape[1]])
        for at, weight in corners(grid, mode):
            total.flatten(2).scatter_add_(2, at.expand(-1, values.shape[1], -1), values.flatten(2) * weight)
        return pad(total, [-1, -1] * len(sizes))

    if grad is None:
        out = reduce(Tensor.add_, (read(at).mul_(weight) for at, weight in corners(grid)))
        out = out.view(*x.shape[:2], *grid.shape[1:-1])
        return mark_ambiguous(out, ambiguous.any(-1)[:, None]) if nearest else out
    grad_x = scatter(grad, interpolation_mode)
    if nearest:
        return mark_ambiguous(grad_x, scatter(ambiguous.any(-1)[:, None].double(), BILINEAR) > 0), torch.zeros_like(
            grid
        )

    def output_dot_grad(grid: Tensor) -> Tensor:
        terms = (weight * read(at).mul_(grad.flatten(2)).sum(1, keepdim=True) for at, weight in corners(grid))
        return reduce(torch.add, terms)

    (grad_grid,) = vjp(output_dot_grad, [grid], [x.new_ones(())])
    return grad_x, mark_ambiguous(grad_grid, ambiguous) if interpolation_mode == BILINEAR else grad_grid
