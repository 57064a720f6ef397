"""The part of the family `indexing` that reduces groups of values, where an index gives each value's group."""

from collections.abc import Iterator
from typing import Any

import torch

from runner.worker.checks.kernels.table import Kind, Op, OpFunction, Sample, indices, of

SHAPE = (33, 17)
# Each reduction has a kind and ranges. The factors of a product are near one. A maximum or a minimum is tried without
# ties, and then with many ties, which share the gradient.
REDUCTIONS = {
    "mean": (Kind.SUMMING, ["unit"]),
    "prod": (Kind.SUMMING, ["near-one"]),
    "amax": (Kind.EXACT, ["distinct", "halves"]),
    "amin": (Kind.EXACT, ["distinct", "halves"]),
}


def _by_rows(reduce: OpFunction) -> OpFunction:
    return lambda x, index, values, **options: reduce(x, 0, index, values, **options)


def _scattered(reduce: OpFunction) -> OpFunction:
    return lambda x, index, values, **options: reduce(x, 0, index[:, None].expand_as(values), values, **options)


def _large_groups(**options: Any) -> list[Sample]:
    """Returns a sample of four groups of about a thousand positive rows, which is more than bf16 can count."""
    return [Sample((4, 4), indices(4, 4100), of("fraction", 4100, 4), **options)]


def grouped_reductions() -> Iterator[Op]:
    for name, index in (("index_reduce", indices(33, 70)), ("scatter_reduce", indices(33, 70, 17))):
        call = _by_rows(getattr(torch, name))
        for how, (kind, ranges) in REDUCTIONS.items():
            with_self = Sample(SHAPE, index, (70, 17), reduce=how, include_self=True)
            without_self = Sample(SHAPE, index, (70, 17), reduce=how, include_self=False)
            yield Op(name, call, [with_self], [without_self], kind, ranges, ("transposed", "sliced"))

    mean = _large_groups(reduce="mean", include_self=False)
    yield Op("index_reduce", _by_rows(torch.index_reduce), more=mean, layouts=())
    yield Op("scatter_reduce", _scattered(torch.scatter_reduce), more=mean, layouts=())
    yield Op("index_add", _by_rows(torch.index_add), more=_large_groups(), layouts=())
    yield Op("scatter_add", _scattered(torch.scatter_add), more=_large_groups(), layouts=())
