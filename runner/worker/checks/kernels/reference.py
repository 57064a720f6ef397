"""Computes the right results of a sample in float64 on the CPU, and judges the device's results against them.

Each fused op is replaced by its definition in simple ops, so that on target `cpu` no kernel is its own reference. The
limits are those of the op checker, from `measure_op`. Here they apply to a whole function and its gradients.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from runner.accelerators.arithmetic import IEEE, Arithmetic
from runner.core.reasons.excuses import ErrorSize
from runner.worker.checks.kernels.call import SampleCall
from runner.worker.checks.kernels.layouts import stored_part
from runner.worker.checks.kernels.table import Op, Operand, Sample
from runner.worker.checks.kernels.values import OperandGenerator
from runner.worker.pytorch.modes import Ops
from runner.worker.pytorch.tensors import finite
from runner.worker.verify.compare import Measure, defect, garbage_among, measure_exactly, same_bits, unequal
from runner.worker.verify.op import Kind, OpReference, Results, measure_op
from runner.worker.verify.references import by_definition


class SampleReference(OpReference):
    """The reference of one sample in one range of values, which all of its layouts share.

    Its results are named `output`, `output N`, `gradient of operand N` and, for an operand after the call, `operand N`.
    If `expanded` names one of the EXPANDED layouts, the upstream gradient repeats its values, as that of a sum does.
    """

    upstream_values = "nonzero"  # the range of the upstream gradients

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
        self.op, self.sample, self.values, self.dtype, self.expanded = op, sample, values, dtype, expanded
        self.upstream: Results = {}  # the gradient that is passed to each differentiable output
        self._operand_generator = OperandGenerator(seed, f"{op.name} {sample} {values}", dtype)
        self._last_judged: dict[str, tuple[Tensor, Measure]] = {}  # by the result's name
        operands = self._draw_operands()
        is_fp8 = "use_fast_accum" in sample.options  # Only an fp8 product has this option, and it casts its operands.
        super().__init__(op.kind, operands, arithmetic, torch.float8_e4m3fn if is_fp8 else dtype)
        self.fast_accumulation = bool(sample.options.get("use_fast_accum"))
        self._longest_axis = self.length
        self.accumulates = arithmetic.narrow_sums and op.kind is Kind.SUMMING
        before = {f"operand {position}": operand for position, operand in enumerate(operands)}
        self.written = {name for name, operand in before.items() if unequal(operand, self.results[name])}

    def run(self) -> Results:
        return self._run(self.operands, self.upstream)

    def run_on_others(self) -> Results:
        return self._run(self._draw_operands(), {})

    def around_run(self) -> Ops:
        """A device does not round the steps inside a definition, so they are not perturbed, and widen no limit."""
        return Ops(by_definition)

    def generator(self) -> torch.Generator:
        return self._operand_generator.generator()

    def inputs(self) -> Sequence[Tensor]:
        return [*self.operands, *self.upstream.values()]

    def judge(self, name: str, actual: Tensor) -> Measure:
        """Returns the measure of the result of this name, which has been read back from the device."""
        if name not in self.results:
            return defect("there should be no such result")
        expected = self.results[name]
        if actual.dtype not in self._allowed_dtypes(name) and actual.shape == expected.shape:
            return defect(f"dtype {actual.dtype}, expected {self._allowed_dtypes(name)[0]}", "dtype")
        if name.startswith("operand") and name not in self.written:
            return measure_exactly(actual, expected, "was only to be read, but ")
        last = self._last_judged.get(name)
        if not (last and same_bits(last[0], actual)):  # most layouts give the same bits, which are measured only once
            last = self._last_judged[name] = actual, self._measure(name, actual)
        return last[1]

    def size_of_error(self, name: str, actual: Tensor) -> ErrorSize | None:
        """Returns how wrong a result is, or None if it is random, unexpected, or of the wrong shape or dtype.

        The sweep's bounds in known_faults.yaml are in these terms. Unlike `error_size`, this keeps a tensor's outliers
        in its norm, and sizes a result of few elements on fresh operands too, since it may be small by chance.
        """
        expected = self.results.get(name)
        if expected is None or self.op.distribution:
            return None
        if actual.shape != expected.shape or actual.dtype not in self._allowed_dtypes(name):
            return None
        typical = [finite(result.double()) for result in self.typical_results(name)]
        norm = max(float(result.norm()) for result in typical)
        peak = max(float(result.abs().max()) for result in typical)
        errors = actual.double() - expected.double()
        garbage = garbage_among(actual, expected, errors, peak)
        error = float(finite(errors).masked_fill(garbage, 0).norm())
        return ErrorSize(float(garbage.double().mean()), error / norm if norm else 0)

    def _measure(self, name: str, actual: Tensor) -> Measure:
        expected = self.results[name]
        self.length = self._longest_axis
        if name.startswith("gradient"):
            # A gradient may be a sum over a whole upstream gradient, which can be larger than any operand.
            terms = max((gradient.numel() for gradient in self.upstream.values()), default=0)
            self.length = max(self.length, terms // max(expected.numel(), 1))
        elif self.kind is Kind.EXACT:
            return measure_exactly(actual, expected)
        return measure_op(self, name, actual)

    def _allowed_dtypes(self, name: str) -> list[torch.dtype]:
        return [self.dtype if self.results[name].dtype is torch.float64 else self.results[name].dtype]

    def _draw_operands(self) -> list[Tensor]:
        return [self._operand_generator.draw(operand, self.values) for operand in self.sample.operands]

    def _run(self, operands: Sequence[Tensor], upstream: Results) -> Results:
        """Runs the op on copies of the operands. The gradients that `upstream` lacks are drawn and added to it."""
        copies = [operand.clone() for operand in operands]
        call = SampleCall(self.op.reference or self.op.call, self.sample, copies, self.op.backward)
        for name, output in call.differentiable.items():
            if name not in upstream:
                drawn = self._operand_generator.draw(Operand(tuple(output.shape), self.upstream_values))
                upstream[name] = stored_part(drawn, self.expanded).expand_as(drawn) if self.expanded else drawn
        gradients = call.gradients({name: upstream[name].clone() for name in call.differentiable})
        return call.outputs | gradients | {f"operand {position}": copy for position, copy in enumerate(copies)}
