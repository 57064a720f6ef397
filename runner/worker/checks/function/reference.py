"""Runs the user's reference in float64 for one trial, and judges the function's results by the limits of the sweep."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import Arithmetic
from runner.worker.checks.function.inputs import Sizes
from runner.worker.checks.function.subject import Subject, Trial
from runner.worker.checks.kernels.layouts import EXPANDED
from runner.worker.checks.kernels.reference import SampleReference
from runner.worker.checks.kernels.table import Op, Sample
from runner.worker.pytorch.compat import OpOverload
from runner.worker.pytorch.dtypes import HALVES
from runner.worker.pytorch.modes import LocalOps, tensors_in
from runner.worker.pytorch.tensors import finite
from runner.worker.verify.compare import Measure
from runner.worker.verify.float64 import float64_functions
from runner.worker.verify.op import Results

# A formula such as tanh(x) = 2 * sigmoid(2 * x) - 1 is off by a rounding of 1 in float32, however tiny its result.
ERROR_NEAR_ZERO = 2.0**-23
# A result is verified if its limits would not accept the right result times this.
WRONG_FACTOR = 1.25
# A result is ill-conditioned if it moves this many times as far as the values that it is made from.
ILL_CONDITIONED_SHIFT = 8
# The reference is run on this many grids of rounded values, and with this many ways of breaking ties.
GRIDS, TIE_BREAKS = 6, 8
TIE_ROUNDINGS = 2  # Values this close are tied, as a step that only the function has may change their order.
ROUNDED_MARGIN = 2  # Such a run explains an error of up to this many times its own.


class FunctionReference(SampleReference):
    """`dtypes` has the dtype of each result when the reference is run as it stands, in the dtype of the case."""

    def __init__(
        self, subject: Subject, trial: Trial, seed: int, arithmetic: Arithmetic, dtypes: dict[str, torch.dtype]
    ) -> None:
        self._subject, self._trial, self.dtypes = subject, trial, dtypes
        self._rounded: list[Results] = []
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
        self._coarsest = min(halves, key=lambda half: HALVES[half].bits, default=torch.float32)
        self.inner_roundoff = torch.finfo(self._coarsest).eps / 2
        self.absolute = ERROR_NEAR_ZERO if trial.values == "faint" else 0

    def judge(self, name: str, actual: Tensor) -> Measure:
        if name.startswith("gradient") and name not in self.results:  # The reference does not depend on this input.
            return Measure("", 0) if not actual.any() else super().judge(name, actual)
        expected = self.results.get(name)
        native = self.dtypes.get(name, torch.float32)
        # A reference that computes in a finer dtype need not cast its result back.
        is_finer = native.is_floating_point and native.itemsize > self.dtype.itemsize
        allowed = (self.dtype, torch.float32, native) if is_finer else (native,)
        self._due = actual.dtype if actual.dtype in allowed or not name.startswith("output") else native
        if expected is not None and not expected.is_floating_point():
            self._due = expected.dtype
        return super().judge(name, actual)

    def would_notice_error(self, name: str, dtype: torch.dtype) -> bool:
        """Returns whether a result that is clearly wrong would have failed, which a result of zeros does not show."""
        expected = self.results[name]
        if not expected.is_floating_point():
            return bool(expected.any())
        return not self.judge(name, (expected * WRONG_FACTOR).to(dtype)).ok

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

    def rounding_explains(self, name: str, actual: Tensor, measure: Measure) -> bool:
        """Returns whether the reference is about as far off if its steps are rounded, or its ties broken otherwise.

        The limits assume that a result moves smoothly. That is not so at a tie or a kink, or where a step leaves the
        range of fp16. On ordinary values the reference must then fail too. On extreme ones it must come near that.
        """
        expected = self.results.get(name)
        if expected is None or expected.shape != actual.shape:
            return False
        runs = (results[name] for results in self._rounded_runs() if name in results)
        others = (other.to(actual.dtype) for other in runs if other.shape == expected.shape)
        if not expected.is_floating_point():  # Each wrong integer must be one that some run changes.
            return not reduce(lambda wrong, other: wrong & (other == expected), others, actual != expected).any()
        error = _distance(actual, expected)
        needed = 1 if self.values == "unit" else min(1, measure.severity / ROUNDED_MARGIN)
        return any(
            error <= ROUNDED_MARGIN * _distance(other, expected) and self.judge(name, other).severity > needed
            for other in others
        )

    def _expected_dtype(self, name: str) -> torch.dtype:
        return self._due

    def _draw_operands(self) -> list[Tensor]:
        trial, operands = self._trial, []
        for tensor in self._subject.inputs.tensors:
            values = trial.values if trial.only in ("", tensor.name) else "unit"
            operands.append(tensor.draw(self._operand_generator, trial.sizes, values, self.dtype))
            if trial.again and tensor.is_float and tensor.given is not None and tensor.given.dim():
                operands[-1] = operands[-1].flip(-1)  # so that the second call has other values
            elif trial.again:
                operands[-1] = tensor.draw(self._operand_generator, trial.sizes, values, self.dtype)
        return operands

    def _call_function(self, *operands: Tensor, sizes: Sizes) -> Any:
        return _as_returned(self._subject.outputs_of(self._subject.function, operands, sizes))

    def _call_reference(self, *operands: Tensor, sizes: Sizes) -> Any:
        with float64_functions():
            outputs = self._subject.outputs_of(self._subject.reference, operands, sizes)
        for name, output in outputs.items():
            output = output if name in self._subject.differentiable else output.detach()
            outputs[name] = output.double() if output.is_floating_point() else output
        return _as_returned(outputs)

    def _rounded_runs(self) -> Iterator[Results]:
        """Yields the results of each run, which all results of the trial share. The first rounds as torch does."""
        runs = [partial(self._run_on_grid, 2 ** (grid / GRIDS - round(grid / GRIDS))) for grid in range(GRIDS)]
        runs += [partial(self._run_without_ties, seed, sign) for seed in range(TIE_BREAKS) for sign in (1, -1)]
        for number, run in enumerate(runs):
            if number == len(self._rounded):
                self._rounded.append({})
                with suppress(Exception):  # An overflow may make the reference raise.
                    self._rounded[number] = run()
            yield self._rounded[number]

    def _run_on_grid(self, scale: float) -> Results:
        # In this order the steps inside the definition of a fused op are rounded too.
        with LocalOps(partial(_run_and_round, self._coarsest, scale)), self.around_run():
            return self.run()

    def _run_without_ties(self, seed: int, sign: int) -> Results:
        """Moves the random operands a little. With the other `sign`, each tie is broken the other way."""
        generator, operands = torch.Generator().manual_seed(seed), list(self.operands)
        amount = TIE_ROUNDINGS * max(self.inner_roundoff, 2 * ERROR_NEAR_ZERO)  # float32 sums lose several roundings
        for at, tensor in enumerate(self._subject.inputs.tensors):
            if tensor.is_float and not tensor.spec.keys() & {"fill", "int", "lengths", "values"}:
                noise = torch.empty_like(operands[at]).uniform_(-amount, amount, generator=generator)
                operands[at] = operands[at] + sign * noise * (finite(operands[at]).abs() + ERROR_NEAR_ZERO**4)
        with self.around_run():
            return self._run(operands, self.upstream)


def _run_and_round(dtype: torch.dtype, scale: float, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an op, and rounds its results to a scaled grid. A value that the dtype holds exactly stays as it is."""
    returned = op(*args, **kwargs)
    for tensor in [] if op.is_view else tensors_in(returned):
        # What overflows even in float32, as a softmax without its maximum does, is a fault of the formula.
        if tensor.dtype is torch.float64 and not finite(tensor).float().isinf().any():
            tensor.copy_(tensor.where(tensor.to(dtype) == tensor, (tensor * scale).to(dtype).double() / scale))
    return returned


def _distance(actual: Tensor, expected: Tensor) -> float:
    """Returns the L2 norm of the errors, which is infinite if an element is wrongly NaN or infinite."""
    errors = (actual.double() - expected.double()).masked_fill((actual == expected) | (expected != expected), 0)
    return float(errors.nan_to_num(torch.inf, torch.inf, torch.inf).norm())


def _as_returned(outputs: Results) -> Any:
    return outputs["output"] if "output" in outputs else list(outputs.values())
