"""Models do the arithmetic of positions in float32, as bf16 cannot count past 256. So rounding excuses none of it."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from runner.accelerators.arithmetic import IEEE, Arithmetic
from runner.worker.pytorch.compat import storage_key
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.pytorch.modes import Run, tensors_in
from runner.worker.verify.float64 import DECISION_SLACK, ROUNDING, Decisions, Lazy, PassOptions, Rounding


class SparingTables(Rounding):
    """Only what is computed from a weight has the low precision. Rounded rotary angles would explain any fault."""

    def __init__(self, options: PassOptions, draw: int, arithmetic: Arithmetic = IEEE) -> None:
        super().__init__(options, draw, arithmetic)
        wider = PRECISIONS["fp32"] if options.precision.dtype.itemsize < 4 else options.precision
        self._tables = Rounding(replace(options, precision=wider), draw, arithmetic)
        self._weighted: set[int] = set()  # storages

    def run(self, compute: Run, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        weighted = any(map(self._is_weighted, tensors_in(args)))
        result = (super().run if weighted else self._tables.run)(compute, op, args, kwargs)
        for tensor in tensors_in(result):
            if not isinstance(tensor, Lazy):  # a new storage may have the address of a freed one
                (self._weighted.add if weighted else self._weighted.discard)(storage_key(tensor))
        return result

    def _is_weighted(self, tensor: Tensor) -> bool:
        return isinstance(tensor, (Lazy, nn.Parameter)) or storage_key(tensor) in self._weighted


class _BarringIndices(Decisions):
    """The reference follows the target's choice of experts, but not an index that it made from half precision."""

    def record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = self._key(function, args, kwargs)
        if key and key[0] in ("long", "int", *ROUNDING) and args[0].itemsize < 4:
            return function(*args, **kwargs)
        return super().record(function, args, kwargs)


class DecodingOptions(PassOptions):
    def decisions(self, of_ops: bool = False) -> Decisions:
        return _BarringIndices(DECISION_SLACK * self.precision.limit, gradients=False)
