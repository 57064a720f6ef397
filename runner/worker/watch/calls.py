"""Checks a job's calls against float64: what the job's thread does around an op, and what it leaves to the judge.

Where the job may wait, the judge works on the call's own tensors. That is so on the CPU, at the first sight of a call,
and under `--ops all` or `--fail-fast`. Otherwise the job's thread only queues copies, which are judged later.
"""

import math
import random
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from runner.core.reasons.excuses import Cause
from runner.core.watching import Settings
from runner.worker.pytorch.arguments import Args, Kwargs, map_arguments, tensors_among, tensors_of_call
from runner.worker.pytorch.queues import ASYNCHRONOUS, wait_for
from runner.worker.verify.compare import worst
from runner.worker.verify.explain import CallSite, CallSites
from runner.worker.verify.op import (
    CallCheck,
    DeviceCall,
    Evidence,
    OpTraits,
    PieceEvidence,
    Place,
    Sampling,
    flops_of,
    screen_for,
)
from runner.worker.verify.recording import record_of
from runner.worker.verify.references import NoReference
from runner.worker.watch.budget import Account, Budget
from runner.worker.watch.faults import Faults
from runner.worker.watch.hook.keys import hidden
from runner.worker.watch.journal import Journal
from runner.worker.watch.judge import Judge
from runner.worker.watch.precision import asked_for
from runner.worker.watch.races import Exposure, Fingerprint, Writes
from runner.worker.watch.schedule import DistinctCall, Reason
from runner.worker.watch.work import Stopwatch, cpu_time

# A piece has about this many elements at the first sight of a call, and in an op's later turns.
FIRST_PIECE, LATER_PIECE = 2**17, 2**14
# This many pieces of a new call are checked: always, while there is ample time, and under `--ops all`.
FEW, MANY, ALL = 2, 8, 128
# A piece that cannot be cut is checked up to this many elements.
LARGEST = 2**23
# To keep our memory to about a fifth of the job's, each such element needs this many bytes of the job's own. A fused
# layer such as an LSTM gets more room, as it is often most of its job's work.
BYTES_PER_ELEMENT, BYTES_PER_LAYER_ELEMENT = 256, 64
# Copies that are waiting for the judge may take this share of the job's memory.
HELD_SHARE = 1 / 16
# A job is taken to have at least this many bytes.
LEAST_MEMORY = 2**29
# A saved call keeps this many tensors of an optimizer's lists.
LISTED = 8
T = TypeVar("T")
Finish = Callable[[Any], object]  # It is given what the op returned.

_random = random.Random()  # The `random` module's global generator belongs to the job.


@dataclass(slots=True)
class Call:
    """One call of the job's, while it is in the hook."""

    traits: OpTraits
    args: Args
    kwargs: Kwargs
    device: torch.device
    known: DistinctCall | None = None
    may_wait: bool = True
    reason: Reason | None = None
    screened: Account | None = None  # This account pays for its screen.
    check: CallCheck | None = None  # This is set once a check that the job waited for has been judged.
    site: CallSite | None = None  # This is given for a user's kernel, whose backward pass has no op to tell by.
    waited: float = 0.0  # The job's thread waited this long for work that the job itself had queued.
    judged: float = 0.0  # The judge took this much CPU time while the job's thread waited.
    queued: float = 0.0  # The work that we queued takes the device this long.


class Checker:
    def __init__(self, settings: Settings, budget: Budget, journal: Journal, judge: Judge, sites: CallSites) -> None:
        self._settings, self._budget, self._journal, self._judge, self._sites = settings, budget, journal, judge, sites
        self.faults = Faults(journal, settings, judge)
        self.writes = Writes()
        self._room: dict[torch.device, float] = defaultdict(lambda: HELD_SHARE * LEAST_MEMORY)

    def start(self, call: Call) -> Finish | None:
        """Starts to check a call against float64."""
        if without_dropout := call.traits.without_dropout(call.args, call.kwargs):
            return lambda _: self._check_instead(call, *without_dropout)
        if call.reason is Reason.TURN and call.traits.per_tensor and isinstance(call.args[0], list):
            return self._start_on_one_tensor(call)
        return self._start(call, call.args, call.kwargs)

    def learn(self, call: Call, returned: Any) -> None:
        """Notes, after the first call with its signature, how much arithmetic that is and how it can be screened."""
        known = call.known
        assert known
        results = call.traits.results(call.args, call.kwargs, returned)
        known.screen = screen_for(call.traits, call.args, call.kwargs, results)
        known.flops = flops_of(call.traits, call.args, call.kwargs, results)
        tensors = [*tensors_of_call(call.args, call.kwargs), *results.values(), *results.values()]
        known.bytes = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        known.elements = sum(result.numel() for result in results.values())
        if call.may_wait:
            self._room[call.device] = HELD_SHARE * max(_peak_memory(call.device), LEAST_MEMORY)

    def check_now(self, call: Call, args: Args, kwargs: Kwargs, most: int = 0) -> Callable[..., CallCheck]:
        """Starts a check on the call's own tensors. The result takes what the op returned, and perhaps a suspect."""
        device_call = self.device_call(call, args, kwargs)
        exposure, sample = self.exposure(device_call), self._sample(call, most)
        call.waited += wait_for(call.device)

        def start() -> tuple[CallCheck, Fingerprint, dict[str, Any] | None]:
            keep = self._settings.keep_calls and call.reason is not Reason.TURN and not call.traits.custom
            record = _record_of(device_call) if keep else None
            inputs = Fingerprint(device_call.unwritten_tensors())
            return device_call.check(sample), inputs, record

        def finish(returned: Any, suspect: Place | None = None) -> CallCheck:
            call.waited += wait_for(call.device)
            site, threads = call.site or self._sites.here(), torch.get_num_threads()

            def judge() -> None:
                check.judge(returned, suspect)
                if record:  # This comes before a fault is reported, which may end the job.
                    self._journal.send(call=record, device=call.device.type, informative=check.informative)
                if check.wrong:
                    self.faults.explain(check, site, threads, exposure, inputs.changed)
                self._record(call.known, check)

            self.in_judge(call, judge)
            return check

        check, inputs, record = self.in_judge(call, start)
        return finish

    def site_here(self, backward: bool) -> CallSite:
        return replace(self._sites.here().detached(), backward=backward)

    def has_room(self, device: torch.device, more_bytes: int = 0) -> bool:
        """Returns whether more copies may wait for the judge."""
        return self._judge.held_bytes + more_bytes <= self._room[device]

    def exposure(self, call: DeviceCall) -> Exposure:
        return Exposure(tensors_of_call(call.args, call.kwargs), bool(call.traits.written), self.writes)

    def _start(self, call: Call, args: Args, kwargs: Kwargs) -> Finish | None:
        if not call.may_wait:
            return self._check_later(call, args, kwargs)
        finish_check = self.check_now(call, args, kwargs)

        def finish(returned: Any) -> None:
            check = finish_check(returned)
            if args is call.args:
                call.check = check
                if self._always_cancels(call, check):  # Nothing cancels in a sum of absolute values.
                    self._check_instead(call, map_arguments(_magnitude, args), kwargs)

        return finish

    def _start_on_one_tensor(self, call: Call) -> Finish | None:
        """Checks one tensor of a call on lists, since an optimizer's have one for each parameter."""
        at = _random.randrange(max(len(call.args[0]), 1))
        finish = self._start(call, *call.traits.for_one_tensor(call.args, call.kwargs, at))
        return finish and (lambda returned: finish(returned[at : at + 1] if isinstance(returned, list) else returned))

    def _check_instead(self, call: Call, args: Args, kwargs: Kwargs) -> None:
        """Runs the op on other arguments, for which it has a reference, and checks that call."""
        if finish := self._start(call, args, kwargs):
            finish(self.queue(call, "instead", partial(call.traits.op, *args, **kwargs)))

    def _check_later(self, call: Call, args: Args, kwargs: Kwargs) -> Finish | None:
        if not self.has_room(call.device):
            return None
        device_call = self.device_call(call, args, kwargs)
        if not (evidence := PieceEvidence.of(device_call, self._sample(call))):
            return None
        exposure = self.exposure(device_call)

        def finish(returned: Any) -> None:
            if evidence.collect(returned):
                account = Account.TURNS if call.reason is Reason.TURN else Account.SHAPES
                judge = partial(self.judge_evidence, call.known, evidence, call.site or self._sites.here(), exposure)
                self._judge.defer(call.device, partial(self.charged, account, judge), evidence.bytes)

        return finish

    def judge_evidence(
        self, known: DistinctCall | None, evidence: Evidence, site: CallSite, exposure: Exposure
    ) -> CallCheck:
        check = evidence.judge()
        if check.wrong:
            self.faults.explain_later(check, evidence, site, exposure, partial(self._record, known))
        elif isinstance(evidence, PieceEvidence):
            self._record(known, check)
        return check

    def _record(self, known: DistinctCall | None, check: CallCheck) -> None:
        """Counts a check, once it is settled whether it found a fault."""
        journal, device, name = self._journal, check.device, check.traits.packet
        if check.wrong:
            journal.work.wrong.add((device, name))
        for excused in check.excused:
            journal.excused(device, name, excused)
        # One result may be all rounding, as the gradient of a bias before a batch norm is, and the others still count.
        conclusive = [measure for measure in check.measures if measure.elements and not measure.inconclusive]
        if check.why_not and check.why_not.cause is Cause.ILL_CONDITIONED and conclusive:
            check.measures, check.why_not = conclusive, None
        if known:
            journal.count(device, "distinct", not (known.verified or known.why_not))
            known.add(check.informative, check.why_not)
            known.kind.add(check.informative, check.why_not)
        if check.measures and not check.why_not:
            journal.count(device, "copies", check.traits.copies)
            journal.compared(device, name, worst(*check.measures))
        if known and known.flops and not (check.wrong or check.why_not):
            share = 1 if check.checksummed else sum(one.elements for one in conclusive) / max(known.elements, 1)
            journal.work.products.verified[device] += known.flops * min(share, 1)

    def in_judge(self, call: Call, work: Callable[[], T]) -> T:
        def timed() -> T:
            started = cpu_time()
            with hidden():  # A kernel that is run again to find the blame is no work of the job's.
                result = work()
            call.judged += cpu_time() - started
            return result

        return self._judge.call(timed, call.device)

    def charged(self, account: Account, work: Callable[[], object]) -> None:
        started = cpu_time()
        work()
        self._budget.spend(account, seconds := cpu_time() - started)
        self._journal.spent(seconds, 0)

    def queue(self, call: Call, step: str, work: Callable[[], Any]) -> Any:
        """Runs work of ours on the call's device, and notes how long the device takes for it."""
        if call.device.type not in ASYNCHRONOUS:
            return work()
        stopwatch = Stopwatch(self._journal.work, call.device, (call.known, step))
        result = work()
        call.queued += stopwatch.stop()
        return result

    def device_call(self, call: Call, args: Args, kwargs: Kwargs) -> DeviceCall:
        arithmetic = asked_for(call.traits, args, call.device, self._settings.fast_float32)
        return DeviceCall(call.traits, args, kwargs, call.device, arithmetic)

    def _sample(self, call: Call, most: int = 0) -> Sampling:
        memory = _peak_memory(torch.device("cpu"))
        largest = min(LARGEST, memory / BYTES_PER_ELEMENT)
        if call.traits.fused_layer and call.may_wait:
            public = tensors_of_call(*call.traits.public(call.args, call.kwargs))
            if sum(tensor.numel() for tensor in public) <= memory / BYTES_PER_LAYER_ELEMENT:
                largest = math.inf
        if self._settings.every:
            return Sampling(FIRST_PIECE, ALL, max(largest, 2 * LARGEST))
        if call.reason is Reason.TURN and not most:
            return Sampling(LATER_PIECE, 1, largest)
        return Sampling(FIRST_PIECE, most or (MANY if self._budget.is_ample else FEW), largest)

    def _always_cancels(self, call: Call, check: CallCheck) -> bool:
        """Returns whether a sum's terms cancel in each call of this kind so far, as in a bias before a batch norm."""
        inconclusive = check.why_not and check.why_not.cause is Cause.ILL_CONDITIONED
        elements = sum(tensor.numel() for tensor in tensors_among(call.args))
        repeatable = call.traits.cancels and not call.traits.written and elements <= LARGEST
        return bool(inconclusive and repeatable and call.known and not call.known.kind.verified)


def _magnitude(value: Any) -> Any:
    return value.abs() if isinstance(value, Tensor) and value.is_floating_point() else value


def _record_of(call: DeviceCall) -> dict[str, Any] | None:
    args = call.args
    if call.traits.per_tensor and isinstance(args[0], list):
        some = list({tensor.shape: at for at, tensor in enumerate(args[0])}.values())[:LISTED]
        args = [[arg[at] for at in some] if isinstance(arg, list) and arg else arg for arg in args]
    try:
        record = record_of(call.traits, args, call.kwargs, call.device)
    except NoReference:
        return None
    return record | {"tf32": True} if call.arithmetic.products else record


def _peak_memory(device: torch.device) -> int:
    """Returns the most bytes that this process has held on a device."""
    if device.type in ASYNCHRONOUS:
        return getattr(torch, device.type).max_memory_allocated(device)
    if sys.platform == "win32":
        return LEAST_MEMORY
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
