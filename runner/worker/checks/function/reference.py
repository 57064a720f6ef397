"""Runs the user's reference in float64 for one trial, and judges the function's results by the limits of the sweep."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import Arithmetic
from runner.worker.checks.function.inputs import Sizes
from runner.worker.checks.function.subject import Subject, Trial
from runner.worker.checks.kernels.layouts import EXPANDED
from runner.worker.checks.kernels.reference import SampleReference
from runner.worker.checks.kernels.table import Op, Sample
from runner.worker.pytorch.dtypes import HALVES
from runner.worker.pytorch.tensors import finite
from runner.worker.verify.compare import Measure, within
from runner.worker.verify.float64 import float64_functions
from runner.worker.verify.op import Results

# A formula such as tanh(x) = 2 * sigmoid(2 * x) - 1 is off by a rounding of 1 in float32, however tiny its result.
ERROR_NEAR_ZERO = 2.0**-23
# Along an axis of length 1 a softmax or a norm cancels to exactly zero, which gives its limit no scale. A kernel's
# terms may be as large as 1 / sqrt(eps) before they cancel, so the square root of float32's roundoff may be left.
LEFT_OF_CANCELLING = 2.0**-12
# A result is verified if its limits would not accept the right result times this.
WRONG_FACTOR = 1.25
# A result is ill-conditioned if it moves this many times as far as the values that it is made from.
ILL_CONDITIONED_SHIFT = 8


class FunctionReference(SampleReference):
    def __init__(self, subject: Subject, trial: Trial, seed: int, arithmetic: Arithmetic) -> None:
        self.subject, self._trial = subject, trial
        dtype, tensors = subject.precision.dtype, subject.inputs.tensors
        backward = trial.backward and bool(subject.differentiable)
        op = Op(subject.name, self._call_function, backward=backward, reference=self._call_reference)
        sample = Sample(*(tensor.operand(trial.sizes) for tensor in tensors), sizes=trial.sizes)
        if trial.values == "level":
            self.upstream_values = "level"
        expanded = trial.layout if trial.layout in EXPANDED else ""
        super().__init__(op, sample, trial.values, dtype, seed, expanded, arithmetic)
        # A function may return float32, and yet round its steps to the dtype of its inputs.
        halves = [tensor.dtype or dtype for tensor in tensors if (tensor.dtype or dtype) in HALVES]
        self.coarsest = min(halves, key=lambda half: HALVES[half].bits, default=torch.float32)
        self.inner_roundoff = torch.finfo(self.coarsest).eps / 2
        self.absolute = ERROR_NEAR_ZERO if trial.values == "faint" else 0

    def judge(self, name: str, actual: Tensor) -> Measure:
        if name.startswith("gradient") and name not in self.results and not actual.any():
            return Measure("", 0)  # The reference does not depend on this input.
        measure = super().judge(name, actual)
        if not measure.ok and not measure.flaw and self._cancels_to_zero(name, actual):
            largest = float(actual.double().abs().max())
            if largest <= LEFT_OF_CANCELLING:
                return within("what is left of terms that cancel", largest, LEFT_OF_CANCELLING)
        return measure

    def _cancels_to_zero(self, name: str, actual: Tensor) -> bool:
        expected = self.results.get(name)
        if expected is None or name.startswith("operand") or expected.shape != actual.shape:
            return False
        is_degenerate = self.values == "unit" and 1 in self._trial.sizes.values()
        return is_degenerate and expected.is_floating_point() and not expected.any()

    def would_notice_error(self, name: str, dtype: torch.dtype) -> bool:
        """Returns whether a result that is clearly wrong would have failed."""
        expected = self.results[name]
        return not expected.is_floating_point() or not self.judge(name, (expected * WRONG_FACTOR).to(dtype)).ok

    def applies_to(self, name: str) -> bool:
        """Returns whether this result is to be judged. Nearly equal values are meant for sums alone.

        A norm, or the gradient of a softmax, would have little but rounding left of them.
        """
        result = self.results.get(name)
        if self.values != "level" or result is None or not result.is_floating_point() or not result.numel():
            return True
        if name.startswith("gradient") and all(result.numel() >= each.numel() for each in self.upstream.values()):
            return False
        size = float(finite(result).square().mean().sqrt())
        return next(self.sensitivities(name, self.inner_roundoff)).rms < ILL_CONDITIONED_SHIFT * size

    def run_on(self, operands: Sequence[Tensor]) -> Results:
        return self._run(operands, self.upstream)

    def run_as_written(self, dtype: torch.dtype) -> Results:
        """Runs the reference on the CPU with its floats in this dtype, unless the suite gives one its own."""
        pairs = zip(self.sample.operands, self.operands, strict=True)
        return self.run_on([values.to(operand.dtype or dtype) for operand, values in pairs])

    def _allowed_dtypes(self, name: str) -> list[torch.dtype]:
        expected = self.results[name]
        if not expected.is_floating_point():
            return [expected.dtype]
        if not name.startswith("output"):
            return [self.sample.operands[int(name.split()[-1])].dtype or self.dtype]
        due = self.subject.dtypes.get(name, torch.float64)
        # A reference that computes in a finer dtype need not cast its result back.
        return [self.dtype, torch.float32, due] if due.itemsize > self.dtype.itemsize else [due]

    def _draw_operands(self) -> list[Tensor]:
        trial, operands = self._trial, []
        for tensor in self.subject.inputs.tensors:
            values = trial.values if trial.only in ("", tensor.name) else "unit"
            operand = tensor.draw(self._operand_generator, trial.sizes, values, self.dtype)
            if trial.again and tensor.is_float and tensor.given is not None:
                operand = operand / 2  # A second call needs other values than the first.
            elif trial.again:
                operand = tensor.draw(self._operand_generator, trial.sizes, values, self.dtype)
            operands.append(operand.to(tensor.dtype or self.dtype).to(operand.dtype))
        return operands

    def _call_function(self, *operands: Tensor, sizes: Sizes) -> Any:
        return _as_returned(self.subject.outputs_of(self.subject.function, operands, sizes))

    def _call_reference(self, *operands: Tensor, sizes: Sizes) -> Any:
        is_as_written = any(operand.is_floating_point() and operand.itemsize < 8 for operand in operands)
        with nullcontext() if is_as_written else float64_functions():
            outputs = self.subject.outputs_of(self.subject.reference, operands, sizes)
        for name, output in outputs.items():
            output = output if name in self.subject.differentiable else output.detach()
            outputs[name] = output.double() if output.is_floating_point() else output
        return _as_returned(outputs)


def _as_returned(outputs: Results) -> Any:
    return outputs["output"] if "output" in outputs else list(outputs.values())
