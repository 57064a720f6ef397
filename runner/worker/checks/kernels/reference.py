"""What a sample should give, from float64 on the CPU, with each fused op replaced by its definition."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from runner.accelerators.arithmetic import IEEE, Arithmetic
from runner.core.reasons.excuses import ErrorSize
from runner.worker.checks.kernels.call import Call
from runner.worker.checks.kernels.layouts import stored
from runner.worker.checks.kernels.table import Op, Operand, Sample
from runner.worker.checks.kernels.values import Source
from runner.worker.pytorch.modes import Ops
from runner.worker.verify.compare import (
    GARBAGE_RATIO,
    Measure,
    defect,
    differing,
    finite,
    measure_exactly,
    same_bits,
    unequal,
)
from runner.worker.verify.op import DRAWS, FEW, Kind, OpReference, Results, Sensitivity, measure_op
from runner.worker.verify.references import by_definition


class Reference(OpReference):
    """One sample in one range. Every layout of it shares this.

    If `expanded` names one of the EXPANDED layouts, the gradient that comes in repeats itself, as it does from a sum.
    """

    def __init__(
        self,
        op: Op,
        sample: Sample,
        values: str,
        dtype: torch.dtype,
        seed: int,
        expanded: str = "",
        arithmetic: Arithmetic = IEEE,
    ) -> None:
        self.op, self.sample, self.values, self.expanded = op, sample, values, expanded
        self._source = Source(seed, f"{op.name} {sample} {values}", dtype)
        self.upstream: Results = {}
        self._judged: dict[str, tuple[Tensor, Measure]] = {}  # the last of each result from the device
        operands = self._draw()
        with Ops(by_definition):
            super().__init__(op.kind, operands, arithmetic)
        self._dtype, self._longest_axis = dtype, self.length
        self.accumulates = arithmetic.narrow_sums and op.kind is Kind.SUMMING
        self.written = {
            name
            for position, before in enumerate(self.operands)
            if unequal(before, self.results[name := f"operand {position}"])
        }

    def run(self) -> Results:
        return self._run(self.operands)

    def run_on_others(self) -> Results:
        return self._run(self._draw(), fresh=True)

    def sensitivities(
        self, name: str, roundoff: float, but: Tensor | None = None, steepest: float = math.inf
    ) -> Iterator[Sensitivity]:
        """Definitions run beneath the nudges. A device does not round their steps, so those must not widen a limit."""
        estimates = super().sensitivities(name, roundoff, but, steepest)
        while True:
            with Ops(by_definition):
                estimate = next(estimates, None)
            if estimate is None:
                return
            yield estimate

    def generator(self) -> torch.Generator:
        return self._source.generator()

    def inputs(self) -> Sequence[Tensor]:
        return [*self.operands, *self.upstream.values()]

    def judge(self, name: str, actual: Tensor) -> Measure:
        """Compare the result of this name, which has been read back from the device."""
        if name not in self.results:
            return defect("there should be no such result")
        expected, wanted = self.results[name], self._due(name)
        if actual.dtype != wanted and actual.shape == expected.shape:
            return defect(f"dtype {actual.dtype}, expected {wanted}", "dtype")
        if name.startswith("operand") and name not in self.written:
            return measure_exactly(actual, expected, "was only to be read, but ")
        earlier = self._judged.get(name)
        if not (earlier and same_bits(earlier[0], actual)):  # most layouts give the very same bits
            # A gradient may be a sum over all of the gradient that comes in, which can be larger than any operand.
            terms = [seed.numel() for seed in self.upstream.values() if name.startswith("gradient")]
            self.length = max(self._longest_axis, max(terms, default=0) // max(expected.numel(), 1))
            moved = self.kind is Kind.EXACT and not name.startswith("gradient")
            self._judged[name] = actual, measure_exactly(actual, expected) if moved else measure_op(self, name, actual)
        return self._judged[name][1]

    def size_of_error(self, name: str, actual: Tensor) -> ErrorSize | None:
        """None if the result has the wrong shape or dtype, or no values that it should have."""
        expected = self.results.get(name)
        if (
            expected is None
            or self.op.distribution
            or (actual.shape, actual.dtype) != (expected.shape, self._due(name))
        ):
            return None
        # A result of few elements may be small by chance, so it is also sized on other operands.
        with Ops(by_definition):
            others = [self.run_on_others()[name] for _ in range(DRAWS * (expected.numel() < FEW))]
        peers = [finite(result.double()) for result in (expected, *others)]
        norm, peak = max(float(peer.norm()) for peer in peers), max(float(peer.abs().max()) for peer in peers)
        errors = actual.double() - expected.double()
        garbage = ~(errors.abs() <= GARBAGE_RATIO * peak) & differing(actual, expected.to(actual.dtype))
        error = float(finite(errors).masked_fill(garbage, 0).norm())
        return ErrorSize(float(garbage.double().mean()), error / norm if norm else 0)

    def _due(self, name: str) -> torch.dtype:
        return self._dtype if self.results[name].dtype is torch.float64 else self.results[name].dtype

    def _draw(self) -> list[Tensor]:
        return [self._source.draw(operand, self.values) for operand in self.sample.operands]

    def _run(self, operands: Sequence[Tensor], fresh: bool = False) -> Results:
        gradients = {} if fresh else self.upstream

        def upstream(name: str, output: Tensor) -> Tensor:
            if name not in gradients:
                drawn = self._source.draw(Operand(tuple(output.shape), "nonzero"))
                gradients[name] = stored(drawn, self.expanded).expand_as(drawn) if self.expanded else drawn
            return gradients[name].clone()

        copies = [operand.clone() for operand in operands]
        call = Call(self.op.reference or self.op.call, self.sample, copies, self.op.backward)
        results = call.outputs | call.gradients({name: upstream(name, output) for name, output in call.live.items()})
        return results | {f"operand {position}": copy for position, copy in enumerate(copies)}
