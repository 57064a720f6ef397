"""The part of the family `pooling` that resizes images, or samples them at the points of a grid."""

from collections.abc import Iterator

from torch.nn import functional

from runner.worker.checks.kernels.table import IMAGE_LAYOUTS, STRIDED, Kind, Op, Sample, Shape, constant, of
from runner.worker.pytorch.dtypes import Precision

# Each size of image is resized to a larger size and to a smaller one. Its sides are odd, and the new sizes and the
# scales share no factor with them, so that no point lies halfway between two pixels, where either is the nearest.
RESIZES: dict[Shape, list[Shape]] = {
    (37,): [(50,), (23,)],
    (11, 13): [(17, 15), (7, 9)],
    (5, 7, 3): [(6, 4, 5), (3, 9, 2)],
}
SCALES = (1.37, 0.73)
# These are the modes that interpolate between pixels, for each number of spatial axes.
SMOOTH_MODES = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}


def _interpolations(precision: Precision) -> Iterator[Op]:
    half = precision.name != "fp32"
    image: Shape = (2, 8, 8, 12)
    for mode in ("nearest", "bilinear", "bicubic"):
        samples = [Sample(image, scale_factor=2, mode=mode), Sample(image, size=(4, 6), mode=mode)]
        if mode == "bicubic" and half:
            # For an enlargement, GPUs add over 64 gradients into each element atomically, in the dtype itself.
            del samples[0]
        yield Op("interpolate", functional.interpolate, samples[:1], samples[1:], layouts=IMAGE_LAYOUTS)

    op = Op("interpolate", functional.interpolate, layouts=IMAGE_LAYOUTS)
    for extent, sizes in RESIZES.items():
        image = (2, 4, *extent)
        for mode in ("nearest", "nearest-exact", *SMOOTH_MODES[len(extent)]):
            samples = [Sample(image, size=sizes[0], mode=mode), Sample(image, size=sizes[1], mode=mode)]
            samples += [Sample(image, scale_factor=scale, mode=mode) for scale in SCALES]
            nearest = mode.startswith("nearest")
            if not nearest:
                samples += [Sample(image, size=size, mode=mode, align_corners=True) for size in sizes]
            if mode == "bicubic" and half:
                yield op.also(*samples[::2], backward=False)  # these are the enlargements, as above
                del samples[::2]
            yield op.also(*samples, kind=Kind.EXACT if nearest else Kind.SUMMING)
    for mode in ("bilinear", "bicubic"):
        smoothed = (Sample((2, 4, 23, 19), size=size, mode=mode, antialias=True) for size in ((7, 9), (13, 21)))
        yield op.also(*smoothed)
    # These rows are too long for a coordinate that is kept in half precision. The bilinear sample is left out of fp32,
    # where the rounding of a float32 coordinate would itself exceed the limit.
    yield op.also(Sample((1, 2, 3, 1031), size=(3, 1400), mode="nearest"), kind=Kind.EXACT)
    if half:
        yield op.also(Sample((1, 2, 3, 1031), size=(2, 1400), mode="bilinear"))


def _grid_samplings() -> Iterator[Op]:
    # No coordinate lies on a pixel or halfway between two, where the slope or the nearest pixel changes. The padding
    # modes move outside points onto the edge, where GPUs add their gradients in the dtype itself, so points are few.
    image = (2, 3, 11, 13)
    points = of("eighths", 2, 7, 9, 2)
    options = [
        {"mode": mode, "padding_mode": padding, "align_corners": corners}
        for mode in ("bilinear", "nearest", "bicubic")
        for padding, corners in (("zeros", False), ("zeros", True), ("border", False), ("reflection", True))
    ]
    first, *others = (Sample(image, points, **chosen) for chosen in options)
    volume = [Sample((2, 3, 5, 7, 3), of("eighths", 2, 3, 4, 5, 3), **options[at]) for at in (0, 3, 6)]
    op = Op("grid_sample", functional.grid_sample, [first], others + volume, layouts=IMAGE_LAYOUTS)
    yield op
    # These points use every bit of the dtype. They get no gradient, as only the image's gradient is continuous in them.
    yield op.also(*(Sample(image, constant("fraction", *points.shape), **options[at]) for at in (0, 1)))

    maps = [Sample((3, 2, 3), size=(3, 1, 7, 9), align_corners=corners) for corners in (False, True)]
    maps.append(Sample((2, 3, 4), size=(2, 1, 3, 5, 7), align_corners=False))
    yield Op("affine_grid", functional.affine_grid, maps[:1], maps[1:], layouts=STRIDED[:2])


def resizing(precision: Precision) -> Iterator[Op]:
    yield from _interpolations(precision)
    yield from _grid_samplings()
