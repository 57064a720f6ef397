"""The families whose ops sum along an axis: `reduction`, `softmax` and `norm`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.worker.backends import Backend
from runner.worker.checks.kernels.table import (
    IMAGE_LAYOUTS,
    PAST_15,
    PAST_16,
    PAST_16_ALIGNED,
    Kind,
    Op,
    OpFunction,
    Sample,
    Shape,
    constant,
    mask,
    of,
)
from runner.worker.pytorch.dtypes import Precision

# These samples reduce along an inner axis and along an outer one.
AXES = [Sample((65, 67), dim=1), Sample((33, 130), dim=0)]
SHAPES = [
    Sample((1, 1), dim=1),
    Sample((5, 31, 9), dim=1),
    Sample((7, 128), dim=-1),
    Sample((3, 1025), dim=1),
    Sample((2, 4096), dim=1),
]
LONG = [Sample((2, PAST_16), dim=1), Sample((PAST_16_ALIGNED, 2), dim=0), Sample((PAST_16, 2), dim=1)]
# These are long sums for positive values, along an outer axis and over two axes. An accumulator in half precision
# stops growing before their end.
POSITIVE_SUMS = [Sample((4097, 8), dim=0), Sample((33, 3, 130), dim=(0, 2))]
LONG_FLAT = Sample((PAST_15,), dim=0)
ALL_AXES = Sample((33, 65))


def _values_at(search: OpFunction) -> OpFunction:
    """Wraps `argmax` or `argmin` to return the values that it finds, which are the same however ties are broken."""
    return lambda x, dim: x.gather(dim, search(x, dim, keepdim=True))


def reduction(backend: Backend, precision: Precision) -> Iterator[Op]:
    yield from _sums_and_products(precision)
    yield from _extremes()
    yield from _counts()


def _sums_and_products(precision: Precision) -> Iterator[Op]:
    whole = [ALL_AXES, Sample((4, 9, 5, 7), dim=(0, 2, 3), keepdim=True)]
    for name in ("sum", "mean", "var", "std", "norm"):
        call = torch.linalg.vector_norm if name == "norm" else getattr(torch, name)
        shapes = SHAPES[1:] if name in ("var", "std") else SHAPES
        op = Op(name, call, AXES, [*shapes, *whole], ranges=("unit", "shifted", "tiny", "vast"))
        yield op
        yield op.also(*LONG[: 2 if name in ("var", "std") else 3], ranges=["ends"], layouts=["transposed"])
        yield op.also(LONG_FLAT, Sample((PAST_16,)), ranges=["fraction"], layouts=())
        yield op.also(*POSITIVE_SUMS, ranges=["fraction"], layouts=["transposed"])
    yield Op("nansum", torch.nansum, [Sample(of("gaps", 65, 67), dim=1)], POSITIVE_SUMS[:1], ranges=["fraction"])
    yield Op("norm", torch.linalg.vector_norm, more=[Sample((65, 67), ord=1, dim=1), Sample((65, 9), ord=3, dim=1)])
    yield Op("var_mean", torch.var_mean, [Sample((65, 67), dim=1, correction=0)])
    if precision.name == "fp32":
        # These samples catch a one-pass variance. A half dtype cannot hold values with so large a mean.
        far = [*AXES, SHAPES[4], POSITIVE_SUMS[0], *whole]
        for name in ("var", "std", "var_mean", "std_mean"):
            yield Op(name, getattr(torch, name), more=far, ranges=["far"], layouts=["transposed"])
    yield Op("logsumexp", torch.logsumexp, AXES, SHAPES + LONG[:2], ranges=("unit", "hundreds", "deep"))
    short = [Sample((130, 9), dim=1), Sample((9, 130), dim=0)]
    yield Op("prod", torch.prod, short, ranges=["near-one"])
    yield Op("cumprod", torch.cumprod, short[:1], short[1:], ranges=["near-one"])
    # GPUs accumulate a scan in the dtype itself, so a long scan is accurate only in float32.
    scans = [*AXES, *SHAPES, *LONG] if precision.name == "fp32" else LONG[2:]
    yield Op("logcumsumexp", torch.logcumsumexp, short[:1], short[1:], backward=precision.name == "fp32")
    yield Op("cumsum", torch.cumsum, [Sample((130, 17), dim=1), Sample((17, 130), dim=0)], scans)


def _extremes() -> Iterator[Op]:
    for name in ("amax", "amin", "max", "min"):
        call = getattr(torch, name)
        yield Op(name, call, AXES[:1], [AXES[1], *SHAPES[:4], ALL_AXES], Kind.EXACT, ["distinct"])
        # torch documents ties: an op that returns an index gives the first, and any other shares the gradient evenly.
        yield Op(name, call, (), [*AXES, ALL_AXES], Kind.EXACT, ["halves"])
        values = call if name.startswith("a") else lambda x, dim, call=call: call(x, dim).values
        yield Op(name, values, more=LONG, kind=Kind.EXACT, ranges=["ends"], layouts=(), backward=False)
    for name in ("argmax", "argmin"):
        call = getattr(torch, name)
        yield Op(name, call, AXES, SHAPES[:4], Kind.EXACT, ["distinct"], backward=False)
        yield Op(name, call, (), [*AXES, *LONG[:2], ALL_AXES], Kind.EXACT, ["halves"], backward=False)
        yield Op(name, _values_at(call), more=LONG, kind=Kind.EXACT, ranges=["ends"], layouts=(), backward=False)


def _counts() -> Iterator[Op]:
    flags = [Sample(mask(130, 5), dim=1), Sample(mask(2, PAST_16), dim=1), Sample(mask(PAST_16, 2), dim=0)]
    counts: dict[str, OpFunction] = {
        "all": torch.all,
        "any": lambda kept, dim: torch.any(~kept, dim),
        "count_nonzero": torch.count_nonzero,
        "sum[bool]": torch.sum,
        "cumsum[bool]": torch.cumsum,
    }
    whole = [Sample(mask(130, 5))]  # a mask's first column is all true, so each op gives both answers
    yield Op("all", lambda kept: [kept.all(), kept[:, 0].all()], (), whole, Kind.EXACT, backward=False)
    yield Op("any", lambda kept: [kept.any(), (~kept[:, 0]).any()], (), whole, Kind.EXACT, backward=False)
    yield from (Op(name, call, flags[:1], flags[1:], Kind.EXACT, backward=False) for name, call in counts.items())


def softmax(backend: Backend, precision: Precision) -> Iterator[Op]:
    for name in ("softmax", "log_softmax"):
        op = Op(name, getattr(torch, name), AXES, SHAPES, ranges=("unit", "small", "tens", "hundreds", "deep"))
        yield op
        yield op.also(*LONG, LONG_FLAT, layouts=["transposed"])
        yield op.also(LONG[0], ranges=["ends"], layouts=())
    yield Op("softmax", torch.softmax, [Sample(of("holes", 2, 3, 17, 65), dim=-1)])


def _over_last_axes(norm: OpFunction, axes: int = 1) -> OpFunction:
    return lambda x, *affine, **options: norm(x, x.shape[-axes:], *affine, **options)


def _group_norm(x: Tensor, *affine: Any, groups: int) -> Tensor:
    return functional.group_norm(x, groups, *affine)


def _weight_norm(length: Tensor, direction: Tensor, dim: int) -> Tensor:
    return torch.ops.aten._weight_norm(direction, length, dim)


def _batch_norm_sample(shape: Shape, **options: Any) -> Sample:
    channels = shape[1]
    running = constant("unit", channels), constant("positive", channels)
    return Sample(shape, *running, of("nonzero", channels), of("unit", channels), momentum=0.25, **options)


def _norms_far_from_zero() -> Iterator[Op]:
    """Yields the samples that catch a one-pass variance. A half dtype cannot hold values with so large a mean.

    The samples have no bias. Rounding the mean shifts all elements alike, which beside a bias looks like a wrong scale.
    """
    rows = [Sample((2, 33, 65)), Sample((7, 128)), Sample((2, 4096))]
    yield Op("layer_norm", _over_last_axes(functional.layer_norm), more=rows, ranges=["far"], layouts=())
    images = [(3, 8, 9, 10), (2, 4, 33, 65)]
    layouts = ["channels-last"]
    yield Op("group_norm", _group_norm, more=[Sample(images[0], groups=2)], ranges=["far"], layouts=layouts)
    yield Op("instance_norm", functional.instance_norm, more=[*map(Sample, images)], ranges=["far"], layouts=layouts)
    batches = [
        Sample(*_batch_norm_sample(shape).operands[:3], momentum=0.25, training=True) for shape in (*images, (17, 33))
    ]
    yield Op("batch_norm", functional.batch_norm, more=batches, ranges=["far"], layouts=layouts)


def norm(backend: Backend, precision: Precision) -> Iterator[Op]:
    ranges = ("unit", "small", "shifted", "hundreds")
    rows = [(2, 33, 65), (1, 8), (7, 128), (3, 768), (5, 1025), (2, 4096), (2, PAST_16), (PAST_15, 8)]
    affine = [Sample(shape, of("nonzero", shape[-1]), of("unit", shape[-1])) for shape in rows]
    more = [*affine[1:], Sample((9, 31), eps=0.25)]
    yield Op("layer_norm", _over_last_axes(functional.layer_norm), affine[:1], more, ranges=ranges)
    yield Op("layer_norm", _over_last_axes(functional.layer_norm, 2), more=[Sample((3, 9, 14), (9, 14), (9, 14))])
    scaled = [Sample(*sample.operands[:2], eps=1e-5) for sample in affine[:-1]]
    yield Op("rms_norm", _over_last_axes(functional.rms_norm), scaled[:1], scaled[1:], ranges=ranges)

    images = [(3, 8, 9, 10), (17, 33), (2, 6, 37), (2, 4, 3, 5, 7), (2, 2, PAST_15), (8, PAST_15)]
    grouped = [images[0], *images[2:5]]
    groups = [Sample(shape, of("nonzero", shape[1]), of("unit", shape[1]), groups=2) for shape in grouped]
    more = [*groups[1:], Sample(images[0], groups=1), Sample(images[0], groups=8)]
    yield Op("group_norm", _group_norm, groups[:1], more, ranges=ranges, layouts=IMAGE_LAYOUTS)
    yield Op("instance_norm", functional.instance_norm, [Sample(images[0])], layouts=IMAGE_LAYOUTS)
    dense = ("channels-last", "offset", "transposed first", "sliced first")  # these keep the running statistics dense
    for training in (True, False):
        first, *others = (_batch_norm_sample(shape, training=training) for shape in images[: 6 if training else 4])
        yield Op("batch_norm", functional.batch_norm, [first], others, ranges=ranges, layouts=dense)
    if precision.name == "fp32":
        yield from _norms_far_from_zero()
    directions = [Sample(of("nonzero", 33, 1, 1), (33, 8, 5), dim=0), Sample(of("nonzero", 1, 1, 9), (16, 8, 9), dim=2)]
    yield Op("weight_norm", _weight_norm, directions[:1], directions[1:])
    yield Op("normalize", functional.normalize, AXES[:1], AXES[1:])
