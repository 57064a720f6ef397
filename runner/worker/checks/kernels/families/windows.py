"""The families whose ops slide a window: `conv` and `pooling`."""

from collections.abc import Iterator
from typing import Any

from torch.nn import functional

from runner.worker.backends import Backend
from runner.worker.checks.kernels.families.resizing import resizing
from runner.worker.checks.kernels.families.wrappers import with_ties, with_updated_weight
from runner.worker.checks.kernels.table import IMAGE_LAYOUTS, PAST_16, Kind, Op, Sample
from runner.worker.pytorch.dtypes import Precision

# These give, for each number of spatial axes, the usual size of an image and the side of a window of 4,096 values.
EXTENTS = {1: (37,), 2: (11, 10), 3: (5, 6, 7)}
LARGE_WINDOW_SIDES = {1: 4096, 2: 64, 3: 16}


def _convolutions(rank: int, transposed: bool) -> Op:
    def sample(inputs: int, outputs: int, width: int, bias: bool = True, **options: Any) -> Sample:
        groups = options.get("groups", 1)
        channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
        operands = [(2, inputs, *EXTENTS[rank]), (*channels, *[width] * rank)]
        if bias:
            operands.append((outputs,))
        return Sample(*operands, **options)

    name = f"conv_transpose{rank}d" if transposed else f"conv{rank}d"
    width = 2 if rank == 3 else 3
    more = [
        sample(3, 5, width, bias=True, stride=2, **({"output_padding": 1} if transposed else {})),
        sample(4, 3, width, dilation=2, padding=1),
        sample(4, 6, width, groups=2, padding=1),
        sample(8, 8, 3, groups=8, padding=1),
        sample(3, 6, width, groups=3, stride=2, bias=False),
        sample(6, 4, width, groups=2, stride=2, dilation=2, padding=2),
        sample(16, 8, 1, bias=False),
        sample(1, 1, 4 if rank == 3 else 5, padding=1),
    ]
    first = [sample(8, 8, width, padding=1)]
    call = getattr(functional, name)
    if name == "conv2d":
        layouts = (*IMAGE_LAYOUTS, "channels-last first")
        return Op(name, call, first + more, ranges=("unit", "tiny", "vast"), layouts=layouts)
    return Op(name, call, first, more, layouts=IMAGE_LAYOUTS)


def conv(backend: Backend, precision: Precision) -> Iterator[Op]:
    yield with_updated_weight(backend, functional.conv2d, Sample((2, 16, 11, 10), (16, 16, 3, 3), (16,)))
    rows = [_convolutions(rank, transposed) for transposed in (False, True) for rank in EXTENTS]
    ops = {op.name: op for op in rows}
    yield from rows
    yield ops["conv2d"].also(
        Sample((1, 3, 33, 31), (8, 3, 7, 7), stride=2, padding=3),
        Sample((2, 3, 32, 32), (16, 3, 8, 8), (16,), stride=8),
        Sample((3, 4, 9, 12), (5, 4, 1, 4), stride=(2, 1), padding=(0, 2)),
        Sample((4, 9, 8), (3, 4, 2, 4), padding="same"),
        Sample((1, 1, 1, 1), (1, 1, 1, 1)),
        Sample((1, 64, 8, 8), (64, 64, 3, 3), padding=1),
        Sample((1, 640, 4, 4), (8, 640, 3, 3), padding=1),
        Sample((1, 8, 4, 4), (640, 8, 3, 3), padding=1),
        layouts=["channels-last"],
    )
    long = {
        "conv1d": [
            Sample((1, 2, 3), (PAST_16, 2, 2), (PAST_16,)),
            Sample((1, PAST_16, 3), (2, PAST_16, 2)),
            Sample((1, 2, PAST_16 + 2), (2, 2, 3)),
            Sample((4097, 1, 2), (1, 1, 2)),
        ],
        "conv2d": [
            Sample((1, 2, 2, 2), (PAST_16, 2, 1, 1)),
            Sample((1, PAST_16, 2, 1), (2, PAST_16, 1, 1)),
            Sample((1, 1, 2, PAST_16), (1, 1, 2, 1)),
            Sample((1, 1, PAST_16, 2), (1, 1, 1, 2)),
        ],
        "conv3d": [Sample((1, 1, 1, 2, 1), (PAST_16, 1, 1, 1, 1))],
        "conv_transpose1d": [Sample((1, 2, 2), (2, PAST_16, 1)), Sample((1, 1, PAST_16), (1, 1, 2))],
        "conv_transpose2d": [Sample((1, 2, 2, 1), (2, PAST_16, 1, 1))],
        "conv_transpose3d": [Sample((1, 1, 1, 2, 1), (1, PAST_16, 1, 1, 1))],
    }
    yield from (ops[name].also(*samples, ranges=["ends"], layouts=()) for name, samples in long.items())
    yield ops["conv1d"].also(Sample((PAST_16, 1, 2), (1, 1, 2)), layouts=(), backward=False)
    if precision.name == "fp16":
        # This layer of a diffusion model gave NaN on GTX 16xx cards. In emulated fp16 it would take minutes, so there
        # two smaller layers keep either its image size or its channels.
        layers = [(2, 64, 640)] if backend.native("fp16") else [(2, 64, 1), (1, 2, 640)]
        large = (Sample((batch, 640, side, side), (out, 640, 3, 3), padding=1) for batch, side, out in layers)
        yield ops["conv2d"].also(*large, layouts=(), backward=False)


def _large_windows_and_ties() -> Iterator[Op]:
    for rank, side in LARGE_WINDOW_SIDES.items():
        # The image is two windows of positive values. An accumulator in half precision stops growing within one.
        extent = (2 * side, *[side] * (rank - 1))
        windows: dict[str, dict[str, Any]] = {
            "": {"kernel_size": side},
            "adaptive_": {"output_size": (2, *[1] * (rank - 1))},
        }
        for prefix, options in windows.items():
            mean, largest = (f"{prefix}{kind}_pool{rank}d" for kind in ("avg", "max"))
            large = [Sample((1, 2, *extent), **options)]
            yield Op(mean, getattr(functional, mean), (), large, ranges=["fraction"], layouts=["channels-last"])
            call = getattr(functional, largest)
            yield Op(largest, call, (), large, Kind.EXACT, ["spread"], (), backward=False)
            tied = [Sample((2, 3, *EXTENTS[rank]), **dict.fromkeys(options, 4))]
            yield Op(largest, with_ties(call), (), tied, Kind.EXACT, ["distinct"], ["channels-last"])


def pooling(backend: Backend, precision: Precision) -> Iterator[Op]:
    for rank, extent in EXTENTS.items():
        image = (2, 8, *extent)
        windows = [
            Sample(image, kernel_size=3, stride=2, padding=1),
            Sample(image, kernel_size=2),
            Sample(image, kernel_size=3, stride=2, ceil_mode=True),
        ]
        large_shapes = [(1, 1, *[2] * (rank - 1), PAST_16), (1, PAST_16, *[2] * rank)] if rank < 3 else []
        large = [Sample(shape, kernel_size=2) for shape in large_shapes]
        sizes = [Sample(image, output_size=size) for size in (3, 1, 5)]
        largest = [
            Sample(image, kernel_size=2, stride=1, dilation=2),
            Sample(image, kernel_size=2, return_indices=True),
        ]
        mean = [Sample(image, kernel_size=3, stride=1, padding=1, count_include_pad=False)]
        for name, samples in {
            "max_pool": windows + largest + large,
            "avg_pool": windows + mean + large,
            "adaptive_max_pool": sizes,
            "adaptive_avg_pool": sizes,
        }.items():
            kind, values = (Kind.EXACT, "distinct") if "max" in name else (Kind.SUMMING, "unit")
            call = getattr(functional, f"{name}{rank}d")
            yield Op(f"{name}{rank}d", call, samples[:1], samples[1:], kind, [values], IMAGE_LAYOUTS)
    yield from _large_windows_and_ties()
    yield from resizing(precision)
    yield Op("unfold", functional.unfold, [Sample((2, 8, 8, 12), kernel_size=3, padding=1, stride=2)], kind=Kind.EXACT)
    yield Op("fold", functional.fold, [Sample((2, 27, 48), output_size=(8, 10), kernel_size=3)])
