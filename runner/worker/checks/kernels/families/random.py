"""Random fills."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.worker.backends import Backend
from runner.worker.checks.kernels.distributions import Distribution, discrete, exponential, normal, uniform
from runner.worker.checks.kernels.table import PAST_16, STRIDED, Kind, Op, Sample, constant
from runner.worker.pytorch.dtypes import Precision

SHAPE = (2, 8, 9, 33)
ENOUGH = 4  # rows of PAST_16 draws, to see a deviation that is 1% off
DIE = discrete(dict.fromkeys(range(1, 7), 1 / 6))
COIN = discrete({0: 0.75, 1: 0.25})


def _twice(
    name: str, draw: Callable[[Tensor], Tensor], distribution: Distribution, start: str = "nan", rows: int = 1
) -> Op:
    """Two draws. Operands start as NaN, so an element that a fill skips is outside every distribution."""

    def call(*operands: Tensor) -> list[Tensor]:
        drawn = [draw(operand) for operand in operands]
        return list(operands) if name.endswith("_") else drawn

    small, many = (Sample(constant(start, *shape), constant(start, *shape)) for shape in (SHAPE, (rows, PAST_16)))
    layouts = ("channels-last", *STRIDED) if name.endswith("_") else STRIDED[:1]
    return Op(
        name,
        call,
        [small],
        [many],
        layouts=layouts,
        backward=False,
        reference=lambda *operands: operands,
        distribution=distribution,
    )


def _like(x: Tensor) -> dict[str, Any]:
    return {"dtype": x.dtype, "device": x.device}


def _dropout_mismatch(x: Tensor) -> Tensor:
    """Zero if backward drops the elements that forward dropped: x is its own upstream gradient."""
    leaf = x.detach().requires_grad_()
    dropped = functional.dropout(leaf, 0.5)
    return dropped.detach() - torch.autograd.grad(dropped, leaf, x)[0]


def _choices(x: Tensor) -> Tensor:
    odds = torch.tensor([1.0, 0.0, 3.0, 4.0]).to(**_like(x))
    return torch.multinomial(odds.expand(x.numel() // 16, 4), 1)


def fills(backend: Backend, precision: Precision) -> Iterator[Op]:
    yield _twice("uniform_", lambda x: x.uniform_(-1, 3), uniform(-1, 3))
    yield _twice("normal_", lambda x: x.normal_(1, 2), normal(1, 2), rows=ENOUGH)
    yield _twice("exponential_", lambda x: x.exponential_(2), exponential(2))
    yield _twice("bernoulli_", lambda x: x.bernoulli_(0.25), COIN)
    yield _twice("bernoulli_", lambda x: x.bernoulli_(torch.full(x.shape, 0.25, **_like(x))), COIN)
    yield _twice("log_normal_", lambda x: x.log_normal_(0, 0.5), replace(normal(0, 0.5), of=torch.log))
    yield _twice("cauchy_", Tensor.cauchy_, replace(uniform(-math.pi / 2, math.pi / 2), of=torch.atan))
    tries = discrete({1: 1 / 2, 2: 1 / 4, 3: 1 / 4})
    yield _twice("geometric_", lambda x: x.geometric_(0.5), replace(tries, of=lambda draws: draws.clamp(1, 3)))
    yield _twice("random_", lambda x: x.random_(1, 7), DIE)
    yield _twice("rand", lambda x: torch.rand(x.shape, **_like(x)), uniform(0, 1))
    yield _twice("randn", lambda x: torch.randn(x.shape, **_like(x)), normal(0, 1), rows=ENOUGH)
    yield _twice("rand_like", torch.rand_like, uniform(0, 1))
    yield _twice("randn_like", torch.randn_like, normal(0, 1))
    yield _twice("randint", lambda x: torch.randint(1, 7, x.shape, device=x.device), DIE)
    yield _twice("bernoulli", lambda x: torch.bernoulli(x / 4), COIN, "ones")
    kept = discrete({0: 0.75, 4: 0.25})
    yield _twice("dropout", lambda x: functional.dropout(x, 0.75), kept, "ones")
    yield _twice("dropout_", lambda x: functional.dropout(x, 0.75, inplace=True), kept, "ones")
    yield _twice("multinomial", _choices, discrete({0: 1 / 8, 2: 3 / 8, 3: 1 / 2}))
    yield Op("dropout", _dropout_mismatch, [Sample(SHAPE)], kind=Kind.EXACT, ranges=["nonzero"], backward=False)

    def shuffled(x: Tensor) -> tuple[Tensor, Tensor]:
        order = torch.randperm(len(x), device=x.device)
        return order.sort().values, (order[1:] < order[:-1]).any()

    yield Op("randperm", shuffled, more=[Sample((65,)), Sample((PAST_16,))], layouts=(), backward=False)
