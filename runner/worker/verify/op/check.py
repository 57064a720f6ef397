"""The check of one call: keep what the op will overwrite, let it run, and judge its results a piece at a time."""

import math
import random
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import Arithmetic
from runner.core.process.signals import from_a_handler
from runner.core.reasons.excuses import Cause, Finding, WhyNot
from runner.core.trusted import trusted
from runner.worker.pytorch import compat
from runner.worker.verify.compare import Excuse, Excused, Measure, apply_excuses, defect
from runner.worker.verify.op.arguments import is_sparse, map_arguments, named_results, tensors_among
from runner.worker.verify.op.call import Excuses, Mismatch, OpCall
from runner.worker.verify.op.input_excuses import excuses_from_inputs
from runner.worker.verify.op.limits.sensitivity import Results
from runner.worker.verify.op.linalg import CONDITIONS
from runner.worker.verify.op.pieces.checksum import suspects
from runner.worker.verify.op.pieces.cutting import Piece, Pieces
from runner.worker.verify.op.sparse import Malformed, is_sparse_call, sparse_piece
from runner.worker.verify.op.traits import OpTraits
from runner.worker.verify.references import NoReference

CORNERS = 2

Place = tuple[str, Sequence[int]]  # a result's name, and a position in it
_chance = random.Random()  # not the module's own, which is the user's


@dataclass(frozen=True)
class Sampling:
    """How much of a large call is checked."""

    piece: int  # elements in one piece, about
    most: int  # pieces
    largest: float = math.inf  # a piece that cannot be cut to this many elements is left out
    first: tuple[int, ...] = ()  # the numbers of pieces that must be among them


class CallCheck:
    """Made before the op runs, and judged after. With no `sample` it covers every element.

    `excuses` offers the caller's own excuses for a mismatch, beside those that follow from the call's inputs.
    """

    def __init__(
        self,
        traits: OpTraits,
        args: Any,
        kwargs: dict[str, Any],
        device: torch.device,
        arithmetic: Arithmetic,
        sample: Sampling | None = None,
        excuses: Excuses = lambda mismatch: (),
    ) -> None:
        self.traits, self.args, self.kwargs, self.device = traits, args, kwargs, device
        self.arithmetic, self.sample, self._own_excuses = arithmetic, sample, excuses
        self.measures: list[Measure] = []
        self.why_not: WhyNot | None = None  # why there is no verdict, if there is none
        self._findings: dict[str, Finding] = {}
        self.findings: list[Finding | None] = []  # for each result that is wrong; None if its shape is
        self.number = 0  # of the piece that was judged last, which is the wrong one if any is
        self._kept: dict[int, Piece] = {}
        self._before: dict[int, Tensor] = {}  # by id, what a sparse call will overwrite
        with compat.plain_torch(), trusted():
            self._sparse = is_sparse_call(traits, args, kwargs)
            size = sample.piece if sample else None
            self._pieces = Pieces(
                traits, args, kwargs, sys.maxsize if self._sparse else size
            )  # it chooses its own part
            self._numbers = self._chosen()
            try:
                self._keep_sparse() if self._sparse else self._keep()
            except NoReference as reason:
                self.why_not = reason.why_not

    @property
    def wrong(self) -> tuple[Measure, ...]:
        return tuple(measure for measure in self.measures if not measure.ok)

    @property
    def excused(self) -> list[Excused]:
        return [excused for measure in self.measures for excused in measure.excused]

    @property
    def informative(self) -> bool:
        """Zeros would hide a wrong factor."""
        return not self.why_not and any(measure.elements for measure in self.measures)

    @property
    def piece(self) -> Piece:
        """The one that was judged last, with its arguments as they were before the op ran."""
        return self._kept.get(self.number) or self._pieces[self.number]

    def judge(self, returned: Any, suspect: Place | None = None) -> None:
        if self.why_not:
            return
        with compat.plain_torch(), trusted():
            results = named_results(self.traits, self.args, self.kwargs, returned)
            try:
                self._judge(results, suspect)
            except Malformed as flaw:
                self.measures, self.findings = [defect(str(flaw))], [None]
            except NoReference as reason:
                if reason.__cause__ and from_a_handler(reason.__cause__):
                    raise reason.__cause__ from None
                self.measures, self.why_not = [], reason.why_not
        self._conclude()

    def excuse(self, excuse: Excuse) -> None:
        """Apply an excuse that came to light only after the call was judged."""
        self.measures = [apply_excuses(measure, [excuse]) for measure in self.measures]
        self._conclude()

    def again(self, device: torch.device, copy: Callable[[Tensor, bool], Tensor]) -> "CallCheck":
        """The check of the same call on that device. `copy` is told whether the op will overwrite the tensor.

        Outside the piece that was judged last, what the op overwrote keeps its new values.
        """
        with compat.plain_torch(), trusted():
            written = _storages(self.traits, self.args, self.kwargs)

            def moved(value: Any) -> Any:
                if isinstance(value, Tensor):
                    return copy(self._before.get(id(value), value), _shares(value, written))
                return device if isinstance(value, torch.device) and value.type == device.type else value

            args, kwargs = map_arguments(moved, self.args), map_arguments(moved, self.kwargs)
            if self._kept and not self._sparse:
                now = Pieces(self.traits, args, kwargs, self.sample.piece if self.sample else None)[self.number]
                parts = (self._pieces[self.number], now, self.piece)
                for original, part, before in zip(*(_tensors(p.args, p.kwargs) for p in parts), strict=True):
                    if _shares(original, written) and part.shape == before.shape:
                        fill(part, before)
        sample = self.sample and replace(self.sample, most=1, first=(self.number,))
        return CallCheck(self.traits, args, kwargs, device, self.arithmetic, sample, self._own_excuses)

    def _conclude(self) -> None:
        """A call is not verified if most of a result was excused, or if its limits would pass a wrong result."""
        if self.wrong:
            return
        if mostly := next((excused for excused in self.excused if excused.share > 0.5), None):
            self.why_not = mostly.why
        elif any(measure.inconclusive for measure in self.measures):
            self.why_not = WhyNot(Cause.ILL_CONDITIONED)

    def _excuses(self, mismatch: Mismatch) -> Iterable[Excuse]:
        self._findings[mismatch.name] = mismatch.finding
        if self.traits.name not in CONDITIONS:  # those have theirs for each matrix of a batch
            yield from excuses_from_inputs(mismatch)
        yield from self._own_excuses(mismatch)

    def _chosen(self) -> Sequence[int]:
        count, sample = len(self._pieces), self.sample
        if not sample or count == 1:
            return range(count)
        corners = self._pieces.corners()
        likeliest = [*sample.first, *_chance.sample(corners, min(len(corners), CORNERS))]
        others = _chance.sample(range(count), min(count, sample.most))
        numbers = dict.fromkeys(chain(likeliest, others) if sample.most > 1 else sample.first or others)
        return list(islice(numbers, sample.most))

    def _keep(self) -> None:
        """Copy to the host each argument that shares memory with what the op will overwrite."""
        if not (written := _storages(self.traits, self.args, self.kwargs)):
            return

        def kept(value: Any) -> Any:
            return value.detach().to("cpu", copy=True) if _shares(value, written) else value

        for number in self._numbers:
            if self._fits((piece := self._pieces[number]).work):
                args, kwargs = map_arguments(kept, piece.args), map_arguments(kept, piece.kwargs)
                if isinstance(out := kwargs.get("out"), Tensor):  # of a wrong size, it would make torch warn again
                    kwargs["out"] = out.new_empty(0)
                self._kept[number] = replace(piece, args=args, kwargs=kwargs)
        if not self._kept:
            raise NoReference(cause=Cause.TOO_LARGE)

    def _keep_sparse(self) -> None:
        """Make the dense call. To run the op again, keep what it will overwrite, unless that is large and dense."""
        piece = sparse_piece(self.traits, self.args, self.kwargs, self.sample.largest if self.sample else math.inf)
        self._kept[0] = piece
        for tensor in tensors_among(map(self.traits.bind(self.args, self.kwargs).get, self.traits.written)):
            if is_sparse(tensor) or tensor.numel() <= piece.most:
                self._before[id(tensor)] = tensor.detach().clone()

    def _judge(self, results: Results, suspect: Place | None) -> None:
        judged = 0
        for number in dict.fromkeys([*self._suspected(results, suspect), *self._numbers]):
            if self._kept and number not in self._kept:
                continue
            piece = self._kept.get(number) or self._pieces[number]
            parts = piece.results(results)
            if not self._fits(max(piece.work, sum(part.numel() for part in parts.values()))):
                continue
            self.number, judged = number, judged + 1
            self._findings.clear()
            call = OpCall(self.traits, piece.args, piece.kwargs, self.device.type, piece.stored)
            found = call.judge(parts, self.arithmetic, self._excuses)
            self.measures += [measure.named(measure.name + piece.place(measure.name, results)) for measure in found]
            self.findings = [self._findings.get(measure.name) for measure in found if not measure.ok]
            if self.findings:
                return
        if not judged:
            raise NoReference(cause=Cause.TOO_LARGE)

    def _suspected(self, results: Results, suspect: Place | None) -> list[int]:
        if not self.sample or len(self._pieces) == 1:
            return []
        places = [suspect] if suspect else []
        if not suspect and "output" in results:
            places += [("output", at) for at in suspects(self.traits, self.args, self.kwargs, results["output"])]
        return [self._pieces.holding(name, results[name].shape, at) for name, at in places]

    def _fits(self, elements: float) -> bool:
        return not self.sample or elements <= self.sample.largest


def fill(tensor: Tensor, values: Tensor) -> Tensor:
    """As `copy_`, which refuses a tensor that is expanded."""
    index = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    tensor[index].copy_(values[index])
    return tensor


def _tensors(args: Any, kwargs: dict[str, Any]) -> Iterable[Tensor]:
    return tensors_among((*args, *kwargs.values()))


def _storages(traits: OpTraits, args: Any, kwargs: dict[str, Any]) -> set[int]:
    if not traits.written:
        return set()
    bound = traits.bind(args, kwargs)
    written = list(tensors_among(bound.get(name) for name in traits.written))
    if any(tensor.layout is not torch.strided and not is_sparse(tensor) for tensor in written):
        raise NoReference("it takes a quantized or packed tensor")
    return set(map(compat.storage_key, written))


def _shares(value: Any, storages: set[int]) -> bool:
    return isinstance(value, Tensor) and compat.storage_key(value) in storages
