"""Runs one sample on the device, in one range of values and one layout."""

from dataclasses import replace

import torch
from torch import Tensor

from runner.core.reasons.excuses import ErrorSize
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.checks.kernels.call import SampleCall
from runner.worker.checks.kernels.distributions import measure_draws
from runner.worker.checks.kernels.layouts import PlacedOperand, place, place_expanded
from runner.worker.checks.kernels.reference import SampleReference
from runner.worker.checks.kernels.tally import refusing_host_fallbacks
from runner.worker.pytorch.tensors import HOST
from runner.worker.verify.compare import Measure, defect, same_bits
from runner.worker.verify.op import Results

# This many blocks of each size are filled with NaN, since an allocator may not reuse the very block that it got back
# last. The value is empirical.
DIRTY_BLOCKS = 3


class DeviceRun:
    """One run of a sample: `launch` queues the work, `read` fetches the results and `measures` judges them.

    The steps are separate so that a lazy device, such as XLA, can compile many runs into one graph.
    """

    def __init__(self, backend: Backend, reference: SampleReference, layout: str) -> None:
        self._backend, self._reference, self._layout = backend, reference, layout
        self.op, self.sample = reference.op, reference.sample
        self.backward = self.op.backward  # whether gradients are still expected
        self.backward_error: Exception | None = None  # what the backward pass raised
        self._operands: list[PlacedOperand] = []
        self._results: Results = {}
        self._defects: dict[str, Measure] = {}

    def __str__(self) -> str:
        return f"{self.op.name}({self.sample}), {self._layout}, {self._reference.values} values"

    def launch(self) -> None:
        """Places the operands on the device, and runs the op and its backward pass.

        An error of the forward pass is raised. An error of the backward pass is kept, so the outputs can be judged.
        """
        with trusted():
            self._operands = self._place_operands()
            operands = [placed.view(placed.buffer) for placed in self._operands]
            upstream = {name: self._place_gradient(values) for name, values in self._reference.upstream.items()}
            self._dirty_memory()
        with refusing_host_fallbacks(self._backend):
            call = SampleCall(self.op.call, self.sample, operands, self.op.backward)
        self._results = call.outputs
        for name, output in call.outputs.items():
            # An output of the wrong shape or device is reported later. Autograd would raise on its gradient.
            if name in upstream and (output.shape, output.device) != (upstream[name].shape, upstream[name].device):
                self.backward = False
        if self.backward:
            try:
                with refusing_host_fallbacks(self._backend):
                    gradients = call.gradients(upstream)
                self._results = call.outputs | gradients
            except Exception as error:
                self.give_up_backward(error)
        if self._backend.compiles_each_shape:
            with trusted():  # Reading a view, or a buffer that was written through one, would compile another graph.
                self._results = {name: result.clone() for name, result in self._results.items()}
                self._operands = [replace(placed, buffer=placed.buffer.clone()) for placed in self._operands]

    def give_up_backward(self, error: Exception) -> None:
        self.backward = False
        # The traceback holds the backward pass's tensors, which a lazy device would otherwise keep trying to compute.
        self.backward_error = error.with_traceback(None)

    def forget(self) -> None:
        """Drops the run's tensors, which a lazy device would otherwise keep trying to compute."""
        self._operands, self._results, self._defects = [], {}, {}

    @trusted()
    def read(self) -> None:
        """Copies the results to the host, with each operand that has changed or should have.

        It also notes a result that is on the wrong device, and a write outside an operand's view.
        """
        for name, result in self._results.items():
            in_its_place = result.is_cpu if self.op.to_host else self._backend.holds(result)
            if not in_its_place:
                self._defects[f"device of {name}"] = defect(f"it was left on {result.device}")
        self._results = {name: result.cpu() for name, result in self._results.items()}
        for position, placed in enumerate(self._operands):
            name = f"operand {position}"
            received = placed.buffer.cpu()
            if count := placed.count_overwritten_guards(received):
                self._defects[f"memory around {name}"] = defect(f"{count:,} elements outside the view were overwritten")
            if name in self._reference.written or not same_bits(received, placed.sent):
                self._results[name] = placed.view(received)

    @trusted()
    def measures(self) -> dict[str, Measure]:
        """Returns a measure for each result that was read, and a defect for each that is missing."""
        prefixes = ("output", "gradient") if self.backward else ("output",)
        expected = [name for name in self._reference.results if name.startswith(prefixes)]
        missing = {name: defect("the device gave none") for name in expected if name not in self._results}
        found = {}
        if not self.op.distribution:
            found = {name: self._reference.judge(name, result) for name, result in self._results.items()}
        elif not missing:
            found = {"output": measure_draws(self.op.distribution, *(self._results[name] for name in expected))}
        return self._defects | found | missing

    @trusted()
    def size_of_error(self, name: str) -> ErrorSize | None:
        return self._reference.size_of_error(name, self._results[name]) if name in self._results else None

    def _place_operands(self) -> list[PlacedOperand]:
        reference, placed = self._reference, []
        for position, operand in enumerate(reference.sample.operands):
            device = HOST if operand.host else self._backend.device
            dtype = operand.dtype or reference.dtype
            placed.append(place(reference.operands[position], self._layout, position, dtype, device))
        return placed

    def _place_gradient(self, values: Tensor) -> Tensor:
        """Places an upstream gradient, which takes the layout of the operands after the first."""
        dtype, device = self._reference.dtype, self._backend.device
        if self._reference.expanded:
            return place_expanded(values, self._layout, dtype, device)
        placed = place(values, self._layout, 1, dtype, device)
        return placed.view(placed.buffer)

    def _dirty_memory(self) -> None:
        """Leaves NaN in the blocks that the results are likely to get, so that an element which is never set shows."""
        if self._backend.compiles_each_shape:
            return
        sizes = {result.numel() for result in self._reference.results.values()}
        blocks = [
            torch.full((size,), torch.nan, dtype=self._reference.dtype, device=self._backend.device)
            for size in sorted(sizes) * DIRTY_BLOCKS
        ]
        del blocks
