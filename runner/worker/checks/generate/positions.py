"""Keeps the limits of `generate` from excusing a fault in the positions of tokens.

Models compute with positions in float32 whatever their dtype, since bf16 cannot count past 256. So neither the
simulated rounding nor the decisions that the reference follows may allow for positions in half precision.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from runner.accelerators.arithmetic import IEEE, Arithmetic
from runner.worker.pytorch.compat import OpOverload, storage_key
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.pytorch.modes import Run, tensors_in
from runner.worker.verify.float64 import Decisions, Lazy, PassOptions, Rounding


class RoundingExceptPositions(Rounding):
    """Simulates half precision only for values that depend on a weight, and float32 for the others.

    Rotary angles that were rounded to half precision would make an error large enough to explain any fault.
    """

    def __init__(self, options: PassOptions, draw: int, arithmetic: Arithmetic = IEEE) -> None:
        super().__init__(options, draw, arithmetic)
        precision = PRECISIONS["fp32"] if options.precision.dtype.itemsize < 4 else options.precision
        self._for_positions = Rounding(replace(options, precision=precision), draw, arithmetic)
        self._from_weights: set[int] = set()  # the storages whose values depend on a weight

    def run(self, compute: Run, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from_weights = any(map(self._depends_on_weight, tensors_in(args)))
        run = super().run if from_weights else self._for_positions.run
        result = run(compute, op, args, kwargs)
        for tensor in tensors_in(result):
            if isinstance(tensor, Lazy):
                continue
            if from_weights:
                self._from_weights.add(storage_key(tensor))
            else:  # A new storage may have the address of a freed one.
                self._from_weights.discard(storage_key(tensor))
        return result

    def _depends_on_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, (Lazy, nn.Parameter)) or storage_key(tensor) in self._from_weights


class _DecisionsExceptPositions(Decisions):
    """Records decisions such as the choice of experts, but not an integer that was made from a half-precision value."""

    def record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.rounds_to_integer(function, args, kwargs) and args[0].itemsize < 4:
            return function(*args, **kwargs)
        return super().record(function, args, kwargs)


class DecodingOptions(PassOptions):
    def decisions(self, of_ops: bool = False) -> Decisions:
        return _DecisionsExceptPositions(self.slack, gradients=False)
