"""One call of a watched job: what is done before it runs, and after."""

import math
import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from runner.core.reasons.excuses import Cause
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import map_arguments, tensors_among
from runner.worker.pytorch.tensors import position
from runner.worker.verify.compare import worst
from runner.worker.verify.op import CallCheck, OpTraits, Place, Role, Sampling
from runner.worker.verify.recording import record_of
from runner.worker.verify.references import NoReference
from runner.worker.watch.faults import versions_of
from runner.worker.watch.nonfinite import NAN, Origin
from runner.worker.watch.precision import asked_for
from runner.worker.watch.schedule import Reason, Seen

if TYPE_CHECKING:
    from runner.worker.watch.watch import Watch

PIECE = 2**17  # elements
LIKELIEST, AMPLE, EVERY = 3, 16, 128  # pieces of a large call: always, while there is time, and for --ops all
LARGEST = 2**23  # elements of a piece that cannot be cut
FOOTPRINT = 256  # bytes of the job's own memory for each of those, which keeps ours to about a fifth of it
LAYER_FOOTPRINT = 64  # the same for a fused layer such as an LSTM, which is often most of its job's work
KEPT = 2**16  # elements that are copied in case an op in place makes a NaN
LISTED = 8
TWICE = 2**22  # elements of a result that may be held a second time
# An op that has no verdict for these causes is not what is wrong: the job's own values are.
OF_ITS_INPUTS = (Cause.NOT_FINITE_INPUT, Cause.UNDEFINED, Cause.OUT_OF_RANGE)


@dataclass(slots=True)
class Call:
    watch: "Watch"
    traits: OpTraits
    args: Any
    kwargs: dict[str, Any]
    device: torch.device
    seen: Seen | None = None
    reason: Reason | None = None
    check: CallCheck | None = None
    record: dict[str, Any] | None = None
    versions: Any = ()
    carried: Any = None  # the origins of the NaN and infinities that it is given; None if its results are not looked at
    before: Any = None  # its first argument, as it was

    def prepare(self, scanning: bool) -> None:
        watch, traits = self.watch, self.traits
        if self.reason and self.reason is not Reason.TWICE:
            self.check = self._check(self.args)
            if watch.settings.keep_calls and self.reason is not Reason.REPEAT:
                self.record = self._recorded()
        if self.reason:
            self.versions = versions_of(self.args, self.kwargs)
        if scanning or self.check:
            self.carried = watch.trails.carried(traits, self.args, self.kwargs)
            if traits.chooses_token:
                watch.trails.of_scores(self.args[0], self.origin)
            in_place = traits.role is Role.COMPUTES and traits.written and traits.written == traits.arguments[:1]
            most = TWICE if self.reason in (Reason.NEW_KIND, Reason.NEW_SHAPE) else KEPT
            if in_place and not self._checked_whole() and _elements(self.args[0]) <= most:
                with torch.no_grad():
                    self.before = map_arguments(Tensor.clone, self.args[0])

    def finish(self, returned: Any) -> None:
        if self.reason is Reason.TWICE:
            self._twice(returned)
        elif self.check:
            self._judge(self.check, returned)
            if self._cancels(self.check):
                self._check_on_magnitudes()
        if self.carried is not None:
            results = self.traits.results(self.args, self.kwargs, returned)
            args = self.args if self.before is None else (self.before, *self.args[1:])
            known = self.before is not None or (self.watch.trails.unbroken and not self.traits.writes_partially)
            new = partial(self._origin, returned, results)
            self.watch.trails.follow(self.traits, args, self.kwargs, results.values(), self.carried, new, known)

    def origin(self, what: str, made: bool) -> Origin:
        call, source = self.traits.describe(self.args, self.kwargs), self.watch.sources.here()
        return Origin(self.traits.packet, call, what, source.detached(), self.device, made, compat.in_backward())

    def _origin(self, returned: Any, results: dict[str, Tensor], what: str, made: bool) -> Origin:
        """An op that makes a NaN or an infinity of finite values must first be shown to be right."""
        origin = self.origin(what, made)
        if not made or self.traits.role is not Role.COMPUTES:
            return origin
        check = self.check if self._checked_whole() or (self.check and self.check.wrong) else None
        if not self.traits.written:
            check = self._check(self.args)
            suspect = _first(results, Tensor.isnan if what == NAN else lambda result: ~result.isfinite())
            self._judge(check, returned, suspect)
        elif not check and self.before is not None and not self._overlaps():
            check = self._check((self.before, *self.args[1:]), every_piece=True)
            with torch.no_grad():
                torch._foreach_copy_(list(tensors_among([self.before])), list(tensors_among(self.args[:1])))
            self._judge(check, self.before, repeat=True)
        if check:
            undecided = check.why_not and check.why_not.cause not in OF_ITS_INPUTS
            origin.right = None if undecided else not check.wrong
        return origin

    def _checked_whole(self) -> bool:
        return bool(self.check) and _elements(self.args) <= PIECE

    def _check(self, args: Any, every_piece: bool = False) -> CallCheck:
        watch = self.watch
        arithmetic = asked_for(self.traits, args, self.device, watch.settings.fast_float32)
        if watch.settings.every:
            sample = Sampling(PIECE, EVERY, 2 * LARGEST)
        else:
            most = AMPLE if watch.budget.ample and self.reason is not Reason.REPEAT else LIKELIEST
            sample = Sampling(PIECE, EVERY if every_piece else most, min(LARGEST, _resident() // FOOTPRINT))
        if self.traits.fused_layer and _float_elements(args) <= _resident() // LAYER_FOOTPRINT:
            sample = replace(sample, largest=math.inf)  # its workspace is large too, but the reference does not read it
        return CallCheck(self.traits, args, self.kwargs, self.device, arithmetic, sample)

    def _judge(self, check: CallCheck, returned: Any, suspect: Place | None = None, repeat: bool = False) -> None:
        watch, name = self.watch, self.traits.packet
        with watch.judging:  # the reference enters dispatch modes, and torch keeps one note of that for all threads
            check.judge(returned, suspect)
        if self.record:  # before a fault is told, which may end the job
            watch.journal.send(call=self.record, device=self.device.type, informative=check.informative)
            self.record = None
        if check.wrong:
            versions = self.versions if self.versions and not repeat else versions_of(check.args, check.kwargs)
            watch.faults.wrong(check, watch.sources.here(), versions)
        if check.wrong:  # running it again has shown no excuse
            watch.journal.work.wrong.add((self.device, name))
        for excused in check.excused:
            watch.journal.excused(self.device, name, excused)
        # One result may be all rounding, as the gradient of a bias before a batch norm is, and the others still count.
        conclusive = [measure for measure in check.measures if measure.elements and not measure.inconclusive]
        if check.why_not and check.why_not.cause is Cause.ILL_CONDITIONED and conclusive:
            check.measures, check.why_not = conclusive, None
        if self.seen:
            watch.journal.count(self.device, "distinct", not self.seen.tries)
            watch.schedule.checked(self.seen, check.informative, check.why_not)
        if check.measures and not check.why_not:
            watch.journal.count(self.device, "copies", self.traits.copies)
            watch.journal.compared(self.device, name, worst(*check.measures))

    def _cancels(self, check: CallCheck) -> bool:
        """Whether the terms of a sum cancel in each call of this kind so far, as in a bias before a batch norm."""
        inconclusive = check.why_not and check.why_not.cause is Cause.ILL_CONDITIONED
        unverified = self.seen and self.seen.kind and not self.seen.kind.verified
        repeatable = self.traits.cancels and not self.traits.written and _elements(self.args) <= LARGEST
        return bool(inconclusive and unverified and repeatable)

    def _check_on_magnitudes(self) -> None:
        """Run the op on the absolute values of its inputs, where nothing cancels, and check that call."""

        def magnitudes(value: Any) -> Any:
            return value.abs() if isinstance(value, Tensor) and value.is_floating_point() else value

        with compat.plain_torch():
            args = map_arguments(magnitudes, self.args)
            check = self._check(args)
            returned = self.traits.op(*args, **self.kwargs)
        self._judge(check, returned, repeat=True)

    def _twice(self, returned: Any) -> None:
        """Other bits are only a reason to look: some healthy kernels add in an order that varies."""
        first = self.traits.results(self.args, self.kwargs, returned)
        plain = all(result.layout is torch.strided and not result.is_nested for result in first.values())
        assert self.seen
        if not plain or _elements(list(first.values())) > TWICE:
            self.seen.steady = False
            return
        with compat.plain_torch():
            again = self.traits.op(*self.args, **self.kwargs)
            second = self.traits.results(self.args, self.kwargs, again)
            both = [name for name in first if name in second]  # an LSTM makes its workspace only under autograd
            differing = {name: first[name] != second[name] for name in both if not _same(first[name], second[name])}
        self.watch.journal.count(self.device, "repeated")
        if differing:
            self.seen.steady = False
            for results in (returned, again):
                self._judge(self._check(self.args), results, _first(differing, lambda differs: differs))

    def _recorded(self) -> dict[str, Any] | None:
        args = self.args
        if self.traits.per_tensor and isinstance(args[0], list):
            # An optimizer's lists have a tensor for each parameter, of which a few of different shapes will do.
            some = list({tensor.shape: at for at, tensor in enumerate(args[0])}.values())[:LISTED]
            args = [[arg[at] for at in some] if isinstance(arg, list) and arg else arg for arg in args]
        try:
            fast = self.check and self.check.arithmetic.products
            return record_of(self.traits, args, self.kwargs, self.device) | ({"tf32": True} if fast else {})
        except NoReference:
            return None

    def _overlaps(self) -> bool:
        written = set(map(compat.storage_key, tensors_among(self.args[:1])))
        return not written.isdisjoint(map(compat.storage_key, tensors_among((*self.args[1:], *self.kwargs.values()))))


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape != second.shape or torch.equal(first, second)  # a workspace's size depends on the grad mode


def _first(results: dict[str, Tensor], marks: Any) -> Place | None:
    """The first marked element."""
    with compat.plain_torch():
        for name, result in results.items():
            if result.layout is torch.strided and not result.is_nested and (marked := marks(result)).any():
                return name, position(int(marked.flatten().view(torch.uint8).argmax()), marked)
    return None


def _elements(value: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_among([value]))


def _float_elements(value: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_among([value]) if tensor.is_floating_point())


def _resident() -> int:
    """The most memory that this process has held, in bytes."""
    if sys.platform == "win32":
        return 2**29
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
