"""One sample, in one range and one layout, on the device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from runner.core.reasons.excuses import ErrorSize
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.checks.kernels.call import Call
from runner.worker.checks.kernels.distributions import follows
from runner.worker.checks.kernels.layouts import Placed, place, place_expanded
from runner.worker.checks.kernels.reference import Reference
from runner.worker.verify.compare import Measure, defect, same_bits
from runner.worker.verify.op import Results

HOST = torch.device("cpu")
DIRTY_BLOCKS = 3  # of each size: an allocator may not hand back the very block that was freed last


class Trial:
    """`launch` asks for the work and `read` fetches it, so that a lazy device can compile many trials at once."""

    def __init__(self, backend: Backend, dtype: torch.dtype, reference: Reference, layout: str) -> None:
        self._backend, self._dtype = backend, dtype
        self.op, self.reference, self.layout = reference.op, reference, layout
        self.backward = self.op.backward  # whether gradients are due
        self.backward_error: Exception | None = None  # why they no longer are
        self.results: Results = {}
        self._placed: list[Placed] = []
        self._defects: dict[str, Measure] = {}

    def __str__(self) -> str:
        return f"{self.op.name}({self.reference.sample}), {self.layout}, {self.reference.values} values"

    def launch(self) -> None:
        """An error of the forward pass is raised. One of the backward pass is kept, and so are the outputs."""
        reference, device = self.reference, self._backend.device
        with trusted():
            self._placed = [
                place(values, self.layout, position, self._dtype, HOST if operand.host else device)
                for position, (values, operand) in enumerate(
                    zip(reference.operands, reference.sample.operands, strict=True)
                )
            ]
            operands = [placed.view(placed.buffer) for placed in self._placed]
            upstream = {name: self._upstream(values) for name, values in reference.upstream.items()}
            self._dirty_memory()
        with self._on_the_device():
            call = Call(self.op.call, reference.sample, operands, self.op.backward)
        self.results = call.outputs
        # An output of the wrong shape, or in the wrong place, is a finding and takes no gradient.
        due = [(output, upstream[name]) for name, output in call.outputs.items() if name in upstream]
        self.backward &= all((output.shape, output.device) == (seed.shape, seed.device) for output, seed in due)
        if self.backward:
            try:
                with self._on_the_device():
                    gradients = call.gradients(upstream)
                self.results = call.outputs | gradients
            except Exception as error:
                self.give_up_backward(error)
        if self._backend.compiles_each_shape:
            with trusted():  # a view, or a buffer written through one, would be a graph of its own when read
                self.results = {name: result.clone() for name, result in self.results.items()}
                self._placed = [Placed(p.sent, p.buffer.clone(), p.view) for p in self._placed]

    def give_up_backward(self, error: Exception) -> None:
        # The traceback holds the backward pass's tensors, which a lazy device would otherwise keep trying to compute.
        self.backward, self.backward_error = False, error.with_traceback(None)

    def forget(self) -> None:
        """Drop the work that was asked for, which a lazy device would otherwise keep trying to run."""
        self._placed, self._defects, self.results = [], {}, {}

    @trusted()
    def read(self) -> None:
        """Bring `results` to the host, with the operands that were written."""
        for name, result in self.results.items():
            if not (result.is_cpu if self.op.to_host else self._backend.holds(result)):
                self._defects[f"device of {name}"] = defect(f"it was left on {result.device}")
        self.results = {name: result.cpu() for name, result in self.results.items()}
        for position, placed in enumerate(self._placed):
            name, received = f"operand {position}", placed.buffer.cpu()
            if strayed := placed.strayed(received):
                overwritten = defect(f"{strayed:,} elements outside the view were overwritten")
                self._defects[f"memory around {name}"] = overwritten
            if name in self.reference.written or not same_bits(received, placed.sent):
                self.results[name] = placed.view(received)

    @trusted()
    def measures(self) -> dict[str, Measure]:
        """For each result that was read, and each that the reference has."""
        due = [name for name in self.reference.results if name.startswith(("output", *["gradient"] * self.backward))]
        missing = {name: defect("the device gave none") for name in due if name not in self.results}
        if not self.op.distribution:
            found = {name: self.reference.judge(name, result) for name, result in self.results.items()}
        else:
            found = {} if missing else {"output": follows(self.op.distribution, *map(self.results.__getitem__, due))}
        return self._defects | found | missing

    @trusted()
    def size_of_error(self, name: str) -> ErrorSize | None:
        return self.reference.size_of_error(name, self.results[name]) if name in self.results else None

    @contextmanager
    def _on_the_device(self) -> Iterator[None]:
        with self._backend.host_fallbacks(watch=True) as on_host:
            yield
        if on_host:
            raise NotImplementedError(f"it falls back to the host's processor, in {', '.join(sorted(on_host))}")

    def _upstream(self, values: Tensor) -> Tensor:
        if self.reference.expanded:
            return place_expanded(values, self.layout, self._dtype, self._backend.device)
        placed = place(values, self.layout, 1, self._dtype, self._backend.device)
        return placed.view(placed.buffer)

    def _dirty_memory(self) -> None:
        """Leave NaN in blocks that the results are likely to get, so that an element which is never set shows."""
        if not self._backend.compiles_each_shape:
            sizes = {result.numel() for result in self.reference.results.values()}
            blocks = [
                torch.full((size,), torch.nan, dtype=self._dtype, device=self._backend.device)
                for size in sorted(sizes) * DIRTY_BLOCKS
            ]
            del blocks
