"""Wrappers that several families put around an op, to test ties and to test a weight that changes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from runner.worker.backends import Backend
from runner.worker.checks.kernels.table import Op, OpFunction, Sample


def with_ties(select: OpFunction) -> OpFunction:
    """Wraps an op that selects values, such as a max pool, so that each input value appears twice in a row.

    A device may share the gradient between the two copies in any way. Their sum, which the input gets, is the same.
    """

    def call(x: Tensor, **options: Any) -> Tensor:
        selected = select(x.repeat_interleave(2, -1), **options)
        return selected if isinstance(selected, Tensor) else selected[0]

    return call


def with_updated_weight(backend: Backend, call: Callable[..., Tensor], *samples: Sample) -> Op:
    """Returns a row that calls an op, changes its second operand in place, as training does, and calls it again.

    This catches a library that caches a packed copy of a weight by its address alone. Such a row must come first in
    its table, because its waiting for a lazy device would also run the samples that were queued before it.
    """

    def twice(x: Tensor, weight: Tensor, *others: Tensor) -> list[Tensor]:
        results = []
        for _ in range(2):
            backend.synchronize()  # so that a lazy device runs the same graph both times
            results.append(call(x, weight, *others))
            backend.synchronize()
            weight.mul_(-2)
        return results

    return Op(f"{call.__name__}[updated]", twice, more=samples, layouts=(), backward=False)
