"""The families whose ops move values: `indexing`, `sort` and `copy`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.worker.backends import Backend
from runner.worker.checks.kernels.families.groups import grouped_reductions
from runner.worker.checks.kernels.families.wrappers import with_ties
from runner.worker.checks.kernels.table import (
    IMAGE_LAYOUTS,
    MIXED,
    PAST_15,
    PAST_16,
    STRIDED,
    Kind,
    Op,
    Operand,
    OpFunction,
    Sample,
    constant,
    indices,
    mask,
)
from runner.worker.pytorch.dtypes import PRECISIONS, Precision

SHAPE = (33, 65)
LAYOUTS = (*STRIDED, *MIXED)


def _exact(name: str, call: OpFunction, first: Sample, *more: Sample, **fields: Any) -> Op:
    return Op(name, call, [first], more, Kind.EXACT, **fields)


def _along(call: OpFunction) -> OpFunction:
    """Wraps an op that takes `dim` between its tensors, so that a sample can give `dim` by keyword."""
    return lambda x, *operands, dim, **options: call(x, dim, *operands, **options)


def _put(call: OpFunction) -> OpFunction:
    return lambda x, index, values, **options: call(x, (index,), values, **options)


def _scatter(call: OpFunction) -> OpFunction:
    return lambda x, index, values, dim: call(x, dim, index.unsqueeze(1 - dim).expand_as(values), values)


def indexing(backend: Backend, precision: Precision) -> Iterator[Op]:
    # Except in the groups, an index repeats only a few times, since GPUs add repeats atomically in the dtype itself.
    yield from _indexed_reads()
    yield from _indexed_writes()
    yield _exact("take", torch.take, Sample(SHAPE, indices(33 * 65, 9, 31)))
    yield from grouped_reductions()


def _indexed_reads() -> Iterator[Op]:
    yield _exact(
        "index_select",
        _along(torch.index_select),
        Sample(SHAPE, indices(33, 50), dim=0),
        Sample(SHAPE, indices(65, 7), dim=1),
        Sample((PAST_16, 2), indices(PAST_16, PAST_16), dim=0),
        Sample((2, PAST_16), indices(PAST_16, 300), dim=1),
    )
    yield _exact(
        "gather",
        _along(torch.gather),
        Sample(SHAPE, indices(65, 33, 70), dim=1),
        Sample((5, 9, 7), indices(5, 3, 9, 4), dim=0),
        Sample((2, PAST_16), indices(PAST_16, 2, PAST_16), dim=1),
        Sample((PAST_16, 2), indices(2, PAST_16, 1), dim=1),
    )
    yield _exact(
        "index",
        lambda x, *index: x[index],
        Sample(SHAPE, indices(33, 5, 9)),
        Sample(SHAPE, indices(33, 200), indices(65, 200)),
        Sample((PAST_16, 2), indices(PAST_16, PAST_16)),
    )
    yield _exact("index", lambda x, index: x[:, index - x.shape[1]], Sample((5, 33, 7), indices(33, 20)))
    yield _exact("select", lambda x: x[:, 3].clone(), Sample((5, 33, 7)))
    picks = Sample(SHAPE, mask(*SHAPE)), Sample((PAST_16,), mask(PAST_16))
    yield _exact("index[mask]", lambda x, kept: x[kept], *picks)
    yield _exact("masked_select", torch.masked_select, *picks)
    yield _exact("nonzero", torch.nonzero, Sample(mask(*SHAPE)), Sample(mask(PAST_16)), backward=False)
    yield _exact("take_along_dim", torch.take_along_dim, Sample(SHAPE, indices(65, 33, 9), dim=1))
    yield _exact("one_hot", functional.one_hot, Sample(indices(33, 5, 9), num_classes=33), backward=False)


def _indexed_writes() -> Iterator[Op]:
    def rows(unique: bool, **options: Any) -> list[Sample]:
        sizes = [(33, 20 if unique else 70, 65), (PAST_16, PAST_15, 2)]
        return [Sample((n, width), indices(n, k, unique=unique), (k, width), **options) for n, k, width in sizes]

    columns = Sample(SHAPE, indices(65, 20, unique=True), (33, 20), dim=1)
    spread = [
        Sample(SHAPE, indices(65, 33, 90), (33, 90), dim=1),
        Sample((PAST_16,), indices(PAST_16, PAST_16), (PAST_16,), dim=0),
    ]
    writers = [
        ("index_copy", _along, Kind.EXACT, [*rows(True, dim=0), columns]),
        ("index_put", _put, Kind.EXACT, rows(True)),
        ("scatter", _scatter, Kind.EXACT, [*rows(True, dim=0), columns]),
        ("index_fill", _along, Kind.EXACT, [Sample(SHAPE, indices(65, 20), dim=1, value=-4)]),
        ("masked_scatter", lambda call: call, Kind.EXACT, [Sample(SHAPE, mask(*SHAPE), SHAPE)]),
        ("index_add", _along, Kind.SUMMING, [*rows(False, dim=0, alpha=0.5), columns]),
        ("index_put", _put, Kind.SUMMING, rows(False, accumulate=True)),
        ("scatter_add", _along, Kind.SUMMING, spread),
        ("scatter_reduce", _along, Kind.SUMMING, [Sample(*spread[0].operands, dim=1, reduce="sum")]),
    ]
    for name, wrap, kind, samples in writers:
        yield Op(name, wrap(getattr(Tensor, name)), samples[:1], samples[1:], kind)
        in_place = wrap(getattr(Tensor, f"{name}_"))
        yield Op(f"{name}_", in_place, samples[:1], samples[1:], kind, layouts=LAYOUTS, backward=False)
    yield _exact("scatter", _along(torch.scatter), Sample(SHAPE, indices(65, 33, 9), dim=1, value=1.5))


def _with_gathered_values(select: OpFunction) -> OpFunction:
    """Wraps an op to return its values, and the input at its indices. Neither depends on how ties are broken."""

    def call(x: Tensor, dim: int, **options: Any) -> tuple[Tensor, Tensor]:
        values, index = select(x, dim=dim, **options)
        return values, x.gather(dim, index)

    return call


def sort(backend: Backend, precision: Precision) -> Iterator[Op]:
    axes = [(SHAPE, 1), (SHAPE, 0), ((3, 128), 1), ((5, 31, 9), 1), ((2, 1025), 1)]
    long = [((1, 4097), 1), ((1, PAST_16), 1), ((PAST_16, 2), 1)]
    calls: list[tuple[str, dict[str, Any]]] = [
        ("sort", {}),
        ("sort", {"descending": True}),
        ("topk", {"k": 2}),
        ("topk", {"k": 2, "largest": False}),
        ("kthvalue", {"k": 2, "keepdim": True}),
        ("median", {"keepdim": True}),
    ]
    for name, options in calls:
        call = getattr(torch, name)
        yield _exact(name, call, *(Sample(shape, dim=dim, **options) for shape, dim in axes), ranges=["distinct"])
        tied = [Sample(shape, dim=dim, **options) for shape, dim in long]
        yield Op(name, _with_gathered_values(call), (), tied, Kind.EXACT, ["ends"], (), backward=False)
    yield _exact("topk", torch.topk, Sample((3, 1025), k=300), Sample((1, 1), k=1), ranges=["distinct"])
    selections: dict[str, OpFunction] = {
        "topk": partial(torch.topk, k=3),
        "median": torch.median,
        "cummax": torch.cummax,
    }
    for name, select in selections.items():
        yield Op(name, with_ties(select), more=[Sample((33, 9), dim=1)], ranges=["distinct"], layouts=())
    stable = [Sample(shape, dim=dim, stable=True) for shape, dim in (axes[0], *long[:2])]
    yield _exact("argsort", torch.argsort, *stable, ranges=["halves"], backward=False)
    yield _exact("cummax", torch.cummax, Sample((130, 9), dim=1), ranges=["distinct"])
    repeated = Sample(indices(300, 9, 65), return_inverse=True, return_counts=True)
    yield _exact("unique", torch.unique, repeated, backward=False)
    yield _exact("bincount", torch.bincount, Sample(indices(300, 1025)), Sample(indices(3, PAST_16)), backward=False)
    yield _exact("isin", torch.isin, *(Sample(indices(300, *SHAPE), indices(300, n)) for n in (3, 200)), backward=False)
    # Each value is at the centre of a bin, since a value near an edge may rightly fall on either side.
    centred = Sample((9, 31), bins=17, min=-4.25, max=4.25)
    yield _exact("histc", torch.histc, centred, ranges=["halves"], backward=False)
    yield _exact(
        "searchsorted",
        lambda x: torch.searchsorted(torch.arange(-8, 8, device=x.device).to(x.dtype), x),
        Sample(SHAPE),
        ranges=("tens", "halves"),
        backward=False,
    )


def _copy_then_reuse_source(source: Tensor, move: Callable[[Tensor], Tensor], pinned: bool = False) -> Tensor:
    """Copies from a temporary, then frees it and fills its memory with NaN before anything waits for the copy."""
    shape, dtype, device = source.shape, source.dtype, source.device
    result = move(source.pin_memory() if pinned else source.clone())
    blocks = [torch.empty(shape, dtype=dtype, device=device, pin_memory=pinned).fill_(torch.nan) for _ in range(3)]
    del blocks
    return result


def _transfers(backend: Backend) -> Iterator[Op]:
    def upload(source: Tensor, non_blocking: bool, pinned: bool = False) -> Tensor:
        return _copy_then_reuse_source(
            source, lambda x: x.to(backend.device, non_blocking=non_blocking, copy=True), pinned
        )

    def download(source: Tensor, non_blocking: bool) -> Tensor:
        return _copy_then_reuse_source(source, lambda x: x.to("cpu", non_blocking=non_blocking, copy=True))

    def overwrite(source: Tensor, target: Tensor, non_blocking: bool) -> None:
        _copy_then_reuse_source(source, partial(target.copy_, non_blocking=non_blocking))

    def plain_copy(source: Tensor, target: Tensor, non_blocking: bool) -> None:
        target.copy_(source)

    shapes = [SHAPE, (1,), (2 * PAST_16,)]
    for non_blocking in (False, True):
        for pinned in {False, backend.pinned_memory}:
            samples = (Sample(Operand(shape, host=True), non_blocking=non_blocking, pinned=pinned) for shape in shapes)
            yield _exact("to[device]", upload, *samples, reference=lambda x, **_: x, backward=False)
        samples = (Sample(shape, non_blocking=non_blocking) for shape in shapes)
        yield _exact("to[host]", download, *samples, reference=lambda x, **_: x, backward=False, to_host=True)
        pairs = [(Operand(shape, host=True), constant("nan", *shape)) for shape in shapes]
        samples = (Sample(*pair, non_blocking=non_blocking) for pair in pairs)
        yield _exact("copy_[from host]", overwrite, *samples, reference=plain_copy, layouts=LAYOUTS, backward=False)


def copy(backend: Backend, precision: Precision) -> Iterator[Op]:
    yield from _transfers(backend)
    yield Op("item", lambda x: torch.full_like(x, x.item()), (), [Sample(())], Kind.EXACT, layouts=(), backward=False)
    image = (2, 8, 5, 7)
    long = [(PAST_16, 2), (2, PAST_16)]
    ranges = ("unit", "tiny", "vast", "special")
    pairs = [Sample(shape, shape) for shape in (image, (129, 130), *long)]
    yield _exact("copy_", Tensor.copy_, *pairs, ranges=ranges, layouts=(*IMAGE_LAYOUTS, *MIXED), backward=False)
    yield Op("copy_", Tensor.copy_, pairs[1:2], kind=Kind.EXACT, layouts=MIXED, backward=False)
    for other in dict.fromkeys(other.dtype for other in PRECISIONS.values() if other.dtype != precision.dtype):
        casts = (Sample(shape, dtype=other) for shape in (image, long[0]))
        yield _exact("to[dtype]", Tensor.to, *casts, ranges=("nonzero", "hundreds", "special"), backward=False)
    for integer in (torch.int64, torch.int32, torch.int8, torch.bool):
        yield _exact("to[dtype]", Tensor.to, Sample(SHAPE, dtype=integer), ranges=("tens", "halves"), backward=False)
    yield _exact(
        "to[dtype]", lambda index, like: index.to(like.dtype), Sample(indices(256, *SHAPE), ()), backward=False
    )
    moves: dict[str, OpFunction] = {
        "clone": torch.clone,
        "contiguous": lambda x: x.transpose(0, -1).contiguous(),
        "reshape": lambda x: x.mT.reshape(-1),
        "cat": lambda x: torch.cat([x, x[..., 1:]], -1),
        "stack": lambda x: torch.stack([x, x], 1),
        "split": lambda x: [part.clone() for part in x.chunk(2, 1)],
        "expand": lambda x: x[:1].expand(3, *x.shape[1:]).contiguous(),
        "flip": lambda x: x.flip(0, -1),
        "roll": lambda x: x.roll((1, -3), (0, -1)),
        "repeat": lambda x: x.repeat(2, *[1] * (x.dim() - 1)),
        "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
    }
    for name, move in moves.items():
        yield _exact(name, move, Sample(image), layouts=IMAGE_LAYOUTS)
        yield Op(name, move, (), list(map(Sample, long)), Kind.EXACT, layouts=(), backward=False)
    yield _exact("cat", lambda *parts: torch.cat(parts), Sample(SHAPE, (1, 65), (0, 65), (8, 65)), layouts=LAYOUTS)
    yield _exact("contiguous", lambda x: x.contiguous(memory_format=torch.channels_last), Sample(image))
    yield _exact("pixel_shuffle", functional.pixel_shuffle, Sample(image, upscale_factor=2), layouts=IMAGE_LAYOUTS)
    for mode in ("constant", "reflect", "replicate", "circular"):
        padded = Sample(image, pad=(1, 2, 2, 0), mode=mode), Sample((1, 1, PAST_16), pad=(2, 1), mode=mode)
        yield _exact("pad", functional.pad, *padded, layouts=IMAGE_LAYOUTS)
