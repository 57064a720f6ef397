"""Keeps what is needed to judge a call later, in another thread, when the call's own tensors are gone or overwritten.

There are three kinds of evidence: a random piece of the call, the suspect of a product's checksum, and the results of
running the call twice. Each is collected in the order of the device's own queue, and never waits for the device. So it
may be read only once the device has caught up.
"""

import math
import random
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Protocol

import torch
from torch import Tensor

from runner.accelerators.arithmetic import Arithmetic
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Change, Kwargs, map_arguments, tensors_of_call
from runner.worker.pytorch.tensors import ALIGNMENT, bits_of, copy_into, copy_to_host, is_dense, position, span_of
from runner.worker.verify.op.check import CallCheck, Sampling
from runner.worker.verify.op.checksum import Checksum, Suspect, differences, norm_of
from runner.worker.verify.op.flops import ATTENTION, flops_of
from runner.worker.verify.op.limits.sensitivity import Kind, Results
from runner.worker.verify.op.pieces.cutting import Pieces
from runner.worker.verify.op.pieces.piece import LARGEST, Piece
from runner.worker.verify.op.traits import OpTraits, traits_of

# This many pieces are drawn, at most, to find one that can be copied.
DRAWS = 4
# A replay is judged by pieces of this size, where the evidence does not say otherwise.
REPLAYED = Sampling(piece=2**17, most=1)
# A product of fewer flops and elements than these is cheaper to run twice than to checksum. The values are empirical.
CHECKSUM_FLOPS, CHECKSUM_ELEMENTS = 2**22, 2**16
# So is one whose result has fewer rows or columns than this, since its checksum is a product of about the same size.
CHECKSUM_SIDE = 16

_random = random.Random()  # The `random` module's global generator belongs to the user's job.


@dataclass(frozen=True)
class DeviceCall:
    """A call of an op, with its device and the precision that was asked of it."""

    traits: OpTraits
    args: Args
    kwargs: Kwargs
    device: torch.device
    arithmetic: Arithmetic

    def check(self, sample: Sampling | None) -> CallCheck:
        return CallCheck(self.traits, self.args, self.kwargs, self.device, self.arithmetic, sample)

    def unwritten_tensors(self) -> list[Tensor]:
        """Returns the tensors that share no memory with what the op writes."""
        written = set(map(compat.storage_key, self.traits.written_tensors(self.args, self.kwargs)))
        return [one for one in tensors_of_call(self.args, self.kwargs) if compat.storage_key(one) not in written]

    def run(self) -> Any:
        return self.traits.op(*self.args, **self.kwargs)

    def results(self, returned: Any) -> Results:
        return self.traits.results(self.args, self.kwargs, returned)

    def can_copy(self, tensor: Tensor) -> bool:
        """Returns whether a copy that is made now holds the values which the op reads or writes.

        That is not so for a tensor on another accelerator, which has its own queue. Nor is it for pinned memory, which
        the device reads and writes only when it reaches the op.
        """
        return is_dense(tensor) and (tensor.device == self.device or (tensor.is_cpu and not tensor.is_pinned()))

    def mapped(self, change: Change) -> "DeviceCall":
        args, kwargs = map_arguments(change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)


class Evidence(Protocol):
    """Create it before the op runs, and call `collect` afterwards. It then holds none of the call's own tensors."""

    def judge(self) -> CallCheck:
        """Judges the evidence against float64."""

    def inputs_stood_still(self) -> bool:
        """Returns whether the inputs were the same after the op as before it."""

    def replay(self) -> CallCheck:
        """Returns a judged check of a whole call that holds the evidence, so that it can be run again for `blame`."""


class PieceEvidence:
    """A copy of one piece of a call."""

    def __init__(self, call: DeviceCall, sample: Sampling, piece: Piece) -> None:
        self._call, self._sample, self._piece = call, sample, piece
        self._layouts = call.mapped(Layout.of)
        args, kwargs = map_arguments(_on_host, (piece.args, piece.kwargs))
        self._before = replace(piece, args=args, kwargs=kwargs)
        # The evidence holds the inputs twice, and results of about their size.
        self.bytes = 3 * sum(one.numel() * one.itemsize for one in tensors_of_call(args, kwargs))

    @classmethod
    def of(cls, call: DeviceCall, sample: Sampling) -> "PieceEvidence | None":
        """Copies a random piece of the call. Returns None if none can be copied."""
        if call.traits.reads_storage or not all(map(call.can_copy, tensors_of_call(call.args, call.kwargs))):
            return None
        pieces = _pieces_of(call, sample)
        for number in _random.sample(range(len(pieces)), min(len(pieces), DRAWS)):
            if not (piece := pieces[number]).waits and piece.work <= sample.largest:
                return cls(call, replace(sample, most=1, first=(number,)), piece)
        return None

    def collect(self, returned: Any) -> bool:
        """Returns whether the results could be copied."""
        call, piece = self._call, self._piece
        del self._call, self._piece
        parts = piece.results(call.results(returned))
        if not all(call.can_copy(part) and part.numel() <= self._sample.largest for part in parts.values()):
            return False
        self._results = map_arguments(_on_host, parts)
        unwritten = set(map(compat.storage_key, call.unwritten_tensors()))
        pairs = zip(*(tensors_of_call(one.args, one.kwargs) for one in (self._before, piece)), strict=True)
        self._inputs = [(before, _on_host(now)) for before, now in pairs if compat.storage_key(now) in unwritten]
        return True

    def judge(self) -> CallCheck:
        call = self._layouts
        return CallCheck.of_piece(call.traits, self._before, self._results, call.device, call.arithmetic)

    def inputs_stood_still(self) -> bool:
        return all(torch.equal(bits_of(before), bits_of(after)) for before, after in self._inputs)

    def replay(self) -> CallCheck:
        call = self._layouts.mapped(Layout.zeros)
        piece = _pieces_of(call, self._sample)[self._sample.first[0]]
        piece.write_back(self._before, call.traits, call.args, call.kwargs)
        check = call.check(self._sample)
        results = call.results(call.run())
        for name, part in piece.results(results).items():
            copy_into(part, self._results[name])
        check.judge_results(results)
        return check


class ChecksumEvidence:
    """The checksum of a product, with a copy of its worst row. Only a `miss` over `limit` needs judging."""

    def __init__(self, call: DeviceCall) -> None:
        self._call = call
        self._checksum = Checksum(call.traits, call.args, call.kwargs, call.arithmetic.products)
        self.limit = self._checksum.limit

    def compare(self, returned: Any) -> None:
        self.miss = copy_to_host(self._checksum.miss(returned))

    def collect(self, returned: Any) -> None:
        self._suspect = Suspect(*map(copy_to_host, vars(self._checksum.suspect()).values()))
        self._options = {"alpha": self._checksum.alpha, "beta": self._checksum.beta}
        self._call = self._call.mapped(Layout.of)
        del self._checksum

    def judge(self) -> CallCheck:
        suspect, call = self._suspect, self._call
        piece = Piece([suspect.bias, suspect.left, suspect.right], self._options, work=suspect.right.numel())
        addmm = traits_of(torch.ops.aten.addmm.default)
        return CallCheck.of_piece(addmm, piece, {"output": suspect.result}, call.device, call.arithmetic)

    def inputs_stood_still(self) -> bool:
        return float(self._suspect.drift) <= min(float(self.miss.nan_to_num(math.inf)) / 2, 2 * self.limit)

    def replay(self) -> CallCheck:
        suspect, call = self._suspect, self._call.mapped(Layout.zeros)
        *bias, left, right = call.args
        *batch, row = position(int(suspect.row), left[..., 0])
        shape = (*left.shape[:-1], right.shape[-1])
        copy_into(left[(*batch, row)], suspect.left[0])
        for at, column in enumerate(suspect.columns.tolist()):
            copy_into(right[(*batch, slice(None), column)], suspect.right[:, at])
            for tensor in bias:
                copy_into(tensor.expand(shape)[(*batch, row, column)], suspect.bias[0, at])
        check = call.check(REPLAYED)
        result = call.run()
        result[(*batch, row, suspect.columns)] = suspect.result[0].to(result.device)
        check.judge(result, ("output", [*batch, row, int(suspect.columns[0])]))
        return check


class RepeatEvidence:
    """A second run of a call, which cannot show a fault that repeats. Only a `miss` over `limit` needs judging.

    The copies of the inputs and the results stay on the device.
    """

    limit = 0.0

    def __init__(self, call: DeviceCall) -> None:
        self._call = call
        self._inputs = [tensor.clone() for tensor in tensors_of_call(call.args, call.kwargs)]

    def compare(self, returned: Any) -> None:
        """Sets `miss` to the largest difference between the two runs, relative to the RMS of its result."""
        self.miss: Any = 0.0
        self._again = again = self._call.run()
        if isinstance(again, Tensor) and again.is_cpu and torch.equal(returned, again):
            return
        misses = [
            differences(first, second).amax() / norm_of(first.nan_to_num(0, 0, 0)) * math.sqrt(first.numel())
            for first, second in _pairs(self._call.results(returned), self._call.results(again)).values()
            if not (first.is_cpu and torch.equal(first, second))
        ]
        if misses:
            self.miss = copy_to_host(reduce(torch.maximum, misses))

    def collect(self, returned: Any) -> None:
        call = self._call
        self._runs = map_arguments(Tensor.clone, call.results(returned)), call.results(self._again)
        pairs = zip(self._inputs, tensors_of_call(call.args, call.kwargs), strict=True)
        self._unchanged = [bits_of(before).eq(bits_of(after)).all() for before, after in pairs]
        self._call = call.mapped(Layout.of)
        del self._again

    def judge(self) -> CallCheck:
        inputs = iter(self._inputs)
        return self._judged(self._call.mapped(lambda value: next(inputs) if isinstance(value, Layout) else value))

    def inputs_stood_still(self) -> bool:
        return all(self._unchanged)

    def replay(self) -> CallCheck:
        call = self._call.mapped(Layout.zeros)  # A clone may have other strides, which select another kernel.
        for tensor, values in zip(tensors_of_call(call.args, call.kwargs), self._inputs, strict=True):
            copy_into(tensor, values)
        return self._judged(call)

    def _judged(self, call: DeviceCall) -> CallCheck:
        """Judges each run at the element where they differ most. Some healthy kernels add in an order that varies."""
        gaps = {name: differences(*pair) for name, pair in _pairs(*self._runs).items()}
        name = max(gaps, key=lambda name: float(gaps[name].amax() / norm_of(self._runs[0][name].nan_to_num(0, 0, 0))))
        suspect = name, position(int(gaps[name].argmax()), gaps[name])
        for results in self._runs:
            check = call.check(REPLAYED)
            check.judge_results(results, suspect)
            if check.wrong:
                break
        return check


def screen_for(traits: OpTraits, args: Args, kwargs: Kwargs, results: Results) -> type | None:
    """Returns the cheapest class of evidence that screens the whole of a call, or None if there is none."""
    tensors = list(tensors_of_call(args, kwargs))
    if traits.kind is not Kind.SUMMING or traits.written or not all(map(is_dense, tensors)):
        return None
    if not _pairs(results, results) or traits.reads_storage or traits.custom:  # A custom op may have side effects.
        return None
    if Checksum.applies(traits, args, kwargs) and min(results["output"].shape[-2:]) >= CHECKSUM_SIDE:
        elements = sum(tensor.numel() for tensor in tensors)
        if elements > CHECKSUM_ELEMENTS or flops_of(traits, args, kwargs, results) > CHECKSUM_FLOPS:
            return ChecksumEvidence
    tags = traits.op.tags
    is_random = torch.Tag.nondeterministic_seeded in tags and traits.cut not in ATTENTION
    waits = torch.Tag.dynamic_output_shape in tags or traits.is_solver  # Such an op reads values back from the device.
    return None if is_random or waits or traits.without_dropout(args, kwargs) else RepeatEvidence


def _pairs(first: Results, second: Results) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns, by name, those results of two runs in which a difference can be measured."""
    return {
        name: (result, second[name])
        for name, result in first.items()
        if is_dense(result) and result.is_floating_point() and result.itemsize > 1 and result.numel()
    }


def _pieces_of(call: DeviceCall, sample: Sampling) -> Pieces:
    return Pieces(call.traits, call.args, call.kwargs, sample.piece, int(min(sample.largest, LARGEST)))


@dataclass(frozen=True)
class Layout:
    """A tensor without its values."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return Layout(value.shape, value.stride(), int(value.storage_offset()), value.dtype, value.device)

    @staticmethod
    def zeros(value: Any) -> Any:
        if not isinstance(value, Layout):
            return value
        offset = value.offset % ALIGNMENT
        memory = torch.zeros(offset + span_of(value.shape, value.strides), dtype=value.dtype, device=value.device)
        return memory.as_strided(value.shape, value.strides, offset)


def _on_host(value: Any) -> Any:
    """Copies a tensor. A device would wait for a copy that the host must finish by rearranging or negating it."""
    return copy_to_host(value.resolve_conj().resolve_neg().contiguous()) if isinstance(value, Tensor) else value
