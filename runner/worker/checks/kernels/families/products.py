"""The family `matmul`: matrix products."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from runner.worker.backends import Backend
from runner.worker.checks.kernels.families.wrappers import with_updated_weight
from runner.worker.checks.kernels.table import MIXED, PAST_15, PAST_16, PAST_16_ALIGNED, STRIDED, Op, Sample, constant
from runner.worker.pytorch.dtypes import Precision

RANGES = ("unit", "tiny", "vast", "positive")
# Each triple gives the rows, the inner size and the columns. The sizes are one, odd, or near the sizes of tiles.
SIZES = [(1, 1, 1), (1, 67, 35), (35, 67, 1), (33, 1, 17), (7, 5, 3), (16, 16, 16), (31, 32, 33), (63, 65, 64)]
SIZES += [(128, 128, 128), (127, 129, 65), (257, 40, 255), (8, 1025, 24), (24, 4096, 8), (5, 0, 7)]
LONG = [(3, PAST_15, 4), (2, PAST_16_ALIGNED, 3), (PAST_16, 3, 2), (2, 3, PAST_16)]
MODEL_SIZED = (272, 1024, 264)
# In a grouped product, each expert's rows end at one of these.
GROUP_ENDS = (8, 24, 32, 64)


def _grouped_mm(x: Tensor, weights: Tensor) -> Tensor:
    return functional.grouped_mm(x, weights, offs=torch.tensor(GROUP_ENDS, dtype=torch.int32, device=x.device))


def _mm_by_group(x: Tensor, weights: Tensor) -> Tensor:
    """Computes the reference of `grouped_mm`, which does not take float64."""
    return torch.cat([rows @ weight for rows, weight in zip(x.tensor_split(GROUP_ENDS[:-1]), weights, strict=True)])


def matmul(backend: Backend, precision: Precision) -> Iterator[Op]:
    def product(name: str, *samples: Sample, more: list[Sample] | None = None) -> Op:
        call = getattr(torch, name, None) or getattr(functional, name)
        return Op(name, call, samples, more or (), ranges=RANGES, layouts=(*STRIDED, *MIXED))

    # Libraries choose kernels by a product's size. In an emulated dtype, a model's size would take too long.
    m, k, n = MODEL_SIZED if backend.native(precision.name) else (33, 48, 40)
    yield with_updated_weight(backend, torch.mm, Sample((m, k), (k, n)))
    yield with_updated_weight(backend, torch.bmm, Sample((3, 33, 24), (3, 24, 40)))
    yield with_updated_weight(backend, functional.linear, Sample((m, k), (n, k), (n,)))

    plain = [
        product("mm", Sample((65, 48), (48, 72)), more=[Sample((m, k), (k, n)) for m, k, n in SIZES]),
        product("bmm", Sample((3, 33, 24), (3, 24, 40)), more=[Sample((2, m, k), (2, k, n)) for m, k, n in SIZES[:9]]),
        product("addmm", Sample((40,), (65, 48), (48, 40)), Sample((9, 7), (9, 33), (33, 7), beta=0.5, alpha=-2)),
        product("baddbmm", Sample((3, 33, 40), (3, 33, 24), (3, 24, 40), beta=0.5, alpha=2)),
        product("linear", Sample((2, 33, 48), (40, 48), (40,)), Sample((5, 33), (17, 33))),
        product("mv", Sample((257, 65), (65,))),
        product("dot", Sample((129,), (129,))),
        product("addmv", Sample((257,), (257, 33), (33,), beta=2)),
        product("addbmm", Sample((33, 40), (3, 33, 24), (3, 24, 40))),
    ]
    yield from plain
    long = {
        "mm": [Sample((m, k), (k, n)) for m, k, n in LONG],
        "bmm": [*(Sample((2, m, k), (2, k, n)) for m, k, n in LONG), Sample((PAST_16, 2, 2), (PAST_16, 2, 1))],
        "addmm": [Sample((n,), (m, k), (k, n)) for m, k, n in LONG[1:]],
        "baddbmm": [Sample((1, m, n), (1, m, k), (1, k, n)) for m, k, n in LONG[1:2]],
        "linear": [Sample((m, k), (n, k), (n,)) for m, k, n in LONG[:1]],
        "mv": [Sample((3, PAST_16), (PAST_16,)), Sample((PAST_16, 3), (3,))],
        "dot": [Sample((PAST_16,), (PAST_16,))],
        "addmv": [Sample((3,), (3, PAST_16), (PAST_16,))],
        "addbmm": [Sample((m, n), (1, m, k), (1, k, n)) for m, k, n in LONG[:1]],
    }
    yield from (op.also(*long[op.name], ranges=["ends"], layouts=["transposed", "transposed rest"]) for op in plain)
    # A long sum of positive terms stops growing if its accumulator is in half precision.
    positive = {"mm": Sample((3, 4097), (4097, 5)), "mv": Sample((5, 4097), (4097,)), "dot": Sample((4097,), (4097,))}
    for name, sample in positive.items():
        yield Op(name, getattr(torch, name), more=[sample], ranges=["fraction"], layouts=["transposed"])
    if hasattr(functional, "grouped_mm"):
        experts = [Sample((GROUP_ENDS[-1], 32), (len(GROUP_ENDS), 32, 24))]
        layouts = ["transposed rest"]
        yield Op("grouped_mm", _grouped_mm, more=experts, layouts=layouts, reference=_mm_by_group, optional=True)
    yield product("outer", Sample((65,), (33,)))
    yield product("matmul", Sample((2, 3, 17, 24), (3, 24, 33)), more=[Sample((33,), (4, 33, 17))])
    yield Op("einsum", lambda *pair: torch.einsum("bihd,bjhd->bhij", *pair), [Sample((2, 17, 3, 8), (2, 33, 3, 8))])
    yield Op("mm", lambda x: x @ x.T, [Sample((33, 65))])  # a library may use a symmetric kernel for this

    # The first operand holds NaN, which neither `out=` nor `beta=0` may let into the result.
    dirty = [Sample(constant("nan", m, n), (m, k), (k, n)) for m, k, n in [(33, 24, 40), LONG[0]]]
    batched = [Sample(constant("nan", 2, m, n), (2, m, k), (2, k, n)) for m, k, n in [(33, 24, 40), LONG[0]]]
    yield Op("mm", lambda out, x, y: torch.mm(x, y, out=out), dirty[:1], dirty[1:], backward=False)
    yield Op("bmm", lambda out, x, y: torch.bmm(x, y, out=out), batched[:1], batched[1:], backward=False)
    yield Op("addmm", lambda *operands: torch.addmm(*operands, beta=0), more=dirty[:1], backward=False)
    yield Op("baddbmm", lambda *operands: torch.baddbmm(*operands, beta=0), more=batched[:1], backward=False)
