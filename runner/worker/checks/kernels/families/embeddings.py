"""The family `embedding`: embeddings and embedding bags."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.worker.backends import Backend
from runner.worker.checks.kernels.table import PAST_15, PAST_16, Kind, Op, Sample, constant, indices, of
from runner.worker.pytorch.dtypes import Precision

# The ragged bags start at these offsets into 40 indices. Two of the bags are empty.
OFFSETS = (0, 3, 3, 4, 11, 13, 22, 22, 29)


def _ragged(index: Tensor, table: Tensor, weights: Tensor | None = None, **options: Any) -> Tensor:
    starts = (*OFFSETS, len(index)) if options.get("include_last_offset") else OFFSETS
    offsets = torch.tensor(starts, device=index.device)
    return functional.embedding_bag(index, table, offsets, per_sample_weights=weights, **options)


def embedding(backend: Backend, precision: Precision) -> Iterator[Op]:
    lookups = [
        Sample(indices(1, 1), (1, 1)),
        Sample(indices(20, 3, 17), (20, 128), padding_idx=19),
        Sample(indices(20, 60), (20, 33), scale_grad_by_freq=True),
        Sample(indices(1000, 4, 1025), (1000, 8)),  # CUDA sorts the indices once there are more than 3,072
        Sample(indices(PAST_16, 300), (PAST_16, 2)),
        Sample(indices(PAST_15, PAST_16), (PAST_15, 2)),
        Sample(indices(2, 3), (2, PAST_16)),
    ]
    first = [Sample(indices(50, 4, 33), (50, 65))]
    op = Op("embedding", functional.embedding, first, lookups, Kind.EXACT, ("unit", "vast"))
    yield op
    renormalised = Sample(indices(20, 3, 9), (20, 33), max_norm=6.5)  # about half of the rows have a larger norm
    yield op.also(renormalised, kind=Kind.SUMMING, layouts=(), backward=False)

    table = (50, 33)
    largest = Sample(indices(50, 33, 5), table, mode="max")
    yield Op("embedding_bag", functional.embedding_bag, [largest], kind=Kind.EXACT, ranges=["distinct"])
    yield Op("embedding_bag", _ragged, (), [Sample(indices(50, 40), table, mode="max")], Kind.EXACT, ["distinct"])
    for mode in ("sum", "mean"):
        more = [
            Sample(indices(PAST_16, 70, 3), (PAST_16, 2), mode=mode),
            Sample(indices(20, 9, 5), (20, 33), mode=mode, padding_idx=19),
            Sample(indices(20, 9, 5), (20, 33), mode=mode, scale_grad_by_freq=True),
            Sample(indices(2050, 2, 1025), of("fraction", 2050, 4), mode=mode),
        ]
        op = Op("embedding_bag", functional.embedding_bag, [Sample(indices(50, 33, 5), table, mode=mode)], more)
        yield op
        frozen = Sample(indices(50, 33, 5), constant("unit", *table), mode=mode)  # inference has a kernel of its own
        yield op.also(frozen, backward=False)
        ragged = [Sample(indices(50, 40), table, mode=mode, include_last_offset=last) for last in (False, True)]
        yield op.also(*ragged, call=_ragged)
    yield Op("embedding_bag", _ragged, more=[Sample(indices(50, 40), table, (40,), mode="sum")])
