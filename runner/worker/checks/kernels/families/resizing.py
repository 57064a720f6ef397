"""Resizing images, and sampling them at the points of a grid."""

from collections.abc import Iterator

from torch.nn import functional

from runner.worker.checks.kernels.table import STRIDED, Kind, Op, Sample, constant, of
from runner.worker.pytorch.dtypes import Precision

LAYOUTS = ("channels-last", *STRIDED)
# Odd extents, and sizes and scales that share no factor with them, so that no point lies on the border between two
# pixels, where either is the nearest. Each extent has a larger size and a smaller one.
Extent = tuple[int, ...]
RESIZES: dict[Extent, list[Extent]] = {
    (37,): [(50,), (23,)],
    (11, 13): [(17, 15), (7, 9)],
    (5, 7, 3): [(6, 4, 5), (3, 9, 2)],
}
SCALES = (1.37, 0.73)
LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def _interpolations(precision: Precision) -> Iterator[Op]:
    half = precision.name != "fp32"
    image: Extent = (2, 8, 8, 12)
    for mode in ("nearest", "bilinear", "bicubic"):
        samples = [Sample(image, scale_factor=2, mode=mode), Sample(image, size=(4, 6), mode=mode)]
        if mode == "bicubic" and half:
            del samples[0]  # enlarging, GPUs add over 64 gradients into each element with atomics, in the dtype itself
        yield Op("interpolate", functional.interpolate, samples[:1], samples[1:], layouts=LAYOUTS)

    op = Op("interpolate", functional.interpolate, layouts=LAYOUTS)
    for extent, sizes in RESIZES.items():
        image, linear = (2, 4, *extent), LINEAR[len(extent)]
        for mode in ("nearest", "nearest-exact", linear, *["bicubic"] * (len(extent) == 2)):
            samples = [Sample(image, size=sizes[0], mode=mode), Sample(image, size=sizes[1], mode=mode)]
            samples += [Sample(image, scale_factor=scale, mode=mode) for scale in SCALES]
            nearest = mode.startswith("nearest")
            samples += [Sample(image, size=size, mode=mode, align_corners=True) for size in sizes if not nearest]
            if mode == "bicubic" and half:
                yield op.also(*samples[::2], backward=False)  # as above
                del samples[::2]
            yield op.also(*samples, kind=Kind.EXACT if nearest else Kind.SUMMING)
    for mode in ("bilinear", "bicubic"):
        smoothed = (Sample((2, 4, 23, 19), size=size, mode=mode, antialias=True) for size in ((7, 9), (13, 21)))
        yield op.also(*smoothed)
    # A coordinate that is kept in half precision is lost along these. In float32 its own rounding would show.
    yield op.also(Sample((1, 2, 3, 1031), size=(3, 1400), mode="nearest"), kind=Kind.EXACT)
    if half:
        yield op.also(Sample((1, 2, 3, 1031), size=(2, 1400), mode="bilinear"))


def _samplings(precision: Precision) -> Iterator[Op]:
    # No coordinate lies on a pixel or halfway between two, where the slope or the nearest pixel changes. The padding
    # modes pile the points outside onto the edge, so there are few points: GPUs add gradients in the dtype itself.
    image, points = (2, 3, 11, 13), of("eighths", 2, 7, 9, 2)
    options = [
        {"mode": mode, "padding_mode": padding, "align_corners": corners}
        for mode in ("bilinear", "nearest", "bicubic")
        for padding, corners in (("zeros", False), ("zeros", True), ("border", False), ("reflection", True))
    ]
    first, *others = (Sample(image, points, **chosen) for chosen in options)
    volume = [Sample((2, 3, 5, 7, 3), of("eighths", 2, 3, 4, 5, 3), **options[at]) for at in (0, 3, 6)]
    yield (op := Op("grid_sample", functional.grid_sample, [first], others + volume, layouts=LAYOUTS))
    # Points that use every bit. Only the image's gradient is continuous in them.
    yield op.also(*(Sample(image, constant("fraction", *points.shape), **options[at]) for at in (0, 1)))

    maps = [Sample((3, 2, 3), size=(3, 1, 7, 9), align_corners=corners) for corners in (False, True)]
    maps.append(Sample((2, 3, 4), size=(2, 1, 3, 5, 7), align_corners=False))
    yield Op("affine_grid", functional.affine_grid, maps[:1], maps[1:], layouts=STRIDED[:2])


def resizing(precision: Precision) -> Iterator[Op]:
    yield from _interpolations(precision)
    yield from _samplings(precision)
