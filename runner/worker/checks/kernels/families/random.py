"""The family `random`: ops that draw random numbers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.worker.backends import Backend
from runner.worker.checks.kernels.distributions import Distribution, discrete, exponential, normal, uniform
from runner.worker.checks.kernels.table import IMAGE_LAYOUTS, PAST_16, STRIDED, Kind, Op, Sample, constant
from runner.worker.pytorch.dtypes import Precision

SHAPE = (2, 8, 9, 33)
# This many rows of PAST_16 draws are enough to see a standard deviation that is 1% off.
ROWS_FOR_DEVIATION = 4
DIE = discrete(dict.fromkeys(range(1, 7), 1 / 6))
COIN = discrete({0: 0.75, 1: 0.25})


def _random_op(
    name: str, draw: Callable[[Tensor], Tensor], distribution: Distribution, start: str = "nan", rows: int = 1
) -> Op:
    """Returns a row that draws two tensors, one for each operand, and is judged by their distribution.

    The operands start as NaN by default, so an element that an in-place op skips is outside every distribution.
    """
    in_place = name.endswith("_")

    def call(*operands: Tensor) -> list[Tensor]:
        drawn = [draw(operand) for operand in operands]
        return list(operands) if in_place else drawn

    small, many = (Sample(constant(start, *shape), constant(start, *shape)) for shape in (SHAPE, (rows, PAST_16)))
    layouts = IMAGE_LAYOUTS if in_place else STRIDED[:1]
    op = Op(name, call, [small], [many], layouts=layouts, backward=False, distribution=distribution)
    return replace(op, reference=lambda *operands: operands)  # the reference only says which results to expect


def _like(x: Tensor) -> dict[str, Any]:
    return {"dtype": x.dtype, "device": x.device}


def _dropout_mismatch(x: Tensor) -> Tensor:
    """Returns zeros if the backward pass drops the same elements as the forward pass. `x` is the gradient too."""
    leaf = x.detach().requires_grad_()
    dropped = functional.dropout(leaf, 0.5)
    return dropped.detach() - torch.autograd.grad(dropped, leaf, x)[0]


def _multinomial(x: Tensor) -> Tensor:
    odds = torch.tensor([1.0, 0.0, 3.0, 4.0]).to(**_like(x))
    return torch.multinomial(odds.expand(x.numel() // 16, 4), 1)


def _sorted_permutation(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns two things that every shuffle has in common: its values when sorted, and that it is not in order."""
    order = torch.randperm(len(x), device=x.device)
    return order.sort().values, (order[1:] < order[:-1]).any()


def fills(backend: Backend, precision: Precision) -> Iterator[Op]:
    yield _random_op("uniform_", lambda x: x.uniform_(-1, 3), uniform(-1, 3))
    yield _random_op("normal_", lambda x: x.normal_(1, 2), normal(1, 2), rows=ROWS_FOR_DEVIATION)
    yield _random_op("exponential_", lambda x: x.exponential_(2), exponential(2))
    yield _random_op("bernoulli_", lambda x: x.bernoulli_(0.25), COIN)
    yield _random_op("bernoulli_", lambda x: x.bernoulli_(torch.full(x.shape, 0.25, **_like(x))), COIN)
    yield _random_op("log_normal_", lambda x: x.log_normal_(0, 0.5), replace(normal(0, 0.5), transform=torch.log))
    yield _random_op("cauchy_", Tensor.cauchy_, replace(uniform(-math.pi / 2, math.pi / 2), transform=torch.atan))
    tries = discrete({1: 1 / 2, 2: 1 / 4, 3: 1 / 4})
    yield _random_op(
        "geometric_", lambda x: x.geometric_(0.5), replace(tries, transform=lambda draws: draws.clamp(1, 3))
    )
    yield _random_op("random_", lambda x: x.random_(1, 7), DIE)
    yield _random_op("rand", lambda x: torch.rand(x.shape, **_like(x)), uniform(0, 1))
    yield _random_op("randn", lambda x: torch.randn(x.shape, **_like(x)), normal(0, 1), rows=ROWS_FOR_DEVIATION)
    yield _random_op("rand_like", torch.rand_like, uniform(0, 1))
    yield _random_op("randn_like", torch.randn_like, normal(0, 1))
    yield _random_op("randint", lambda x: torch.randint(1, 7, x.shape, device=x.device), DIE)
    yield _random_op("bernoulli", lambda x: torch.bernoulli(x / 4), COIN, "ones")
    kept = discrete({0: 0.75, 4: 0.25})
    yield _random_op("dropout", lambda x: functional.dropout(x, 0.75), kept, "ones")
    yield _random_op("dropout_", lambda x: functional.dropout(x, 0.75, inplace=True), kept, "ones")
    yield _random_op("multinomial", _multinomial, discrete({0: 1 / 8, 2: 3 / 8, 3: 1 / 2}))
    yield Op("dropout", _dropout_mismatch, [Sample(SHAPE)], kind=Kind.EXACT, ranges=["nonzero"], backward=False)
    yield Op("randperm", _sorted_permutation, more=[Sample((65,)), Sample((PAST_16,))], layouts=(), backward=False)
