"""Pays for each call that has reached the hook, and decides which of the job's calls will reach it next."""

import re
import threading
from dataclasses import dataclass
from functools import cache
from time import perf_counter

from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import tensors_among
from runner.worker.pytorch.queues import ASYNCHRONOUS
from runner.worker.verify.op import is_matmul, is_product, row_of
from runner.worker.watch.budget import Account
from runner.worker.watch.calls import Call
from runner.worker.watch.hook import keys
from runner.worker.watch.journal import Journal
from runner.worker.watch.nonfinite.scans import Scans
from runner.worker.watch.schedule import PASSED_CALLS, Reason, Schedule

# These ops come about once in a step, and their shapes are those of the batch. Like products, they are seen between
# two windows too, so a batch of a new shape opens one at once.
ONCE_A_STEP = re.compile(
    r"embedding|\w+_loss(2d)?(_forward)?|binary_cross_entropy(_with_logits)?|argmax|multinomial|ones_like"
)
# A new kind or shape of call opens a window of this many calls.
WINDOW_CALLS = 4096
# No clock here sees torch hand a call over and take it back, nor `leave_hook`. Those take about this many seconds.
HANDOVER = 40e-6
# To let a small call pass takes about this many seconds.
PASSING = 6e-6
# While `sampled` is under this, the matrix products get more of the budget.
ENOUGH = 0.28
# A product is large beside another if its tensors have this many times as many elements.
LARGER = 4
# A product of fewer flops than this is so tiny that seeing it costs many times more than computing it.
TINY = 2**20
# This share of the products' account is kept for the search for a large product, if there is reason to expect one. A
# search that has no such reason gets the second share.
SEARCH, BLIND_SEARCH = 0.85, 0.125


@cache
def is_regular(name: str) -> bool:
    """Returns whether an op, named as in `aten::add.Tensor`, is shown anew each second."""
    namespace, _, packet = name.partition(".")[0].partition("::")
    return namespace == "aten" and (is_product(row_of(packet)) or bool(ONCE_A_STEP.fullmatch(packet)))


@dataclass
class _Sizes:
    """The sizes of one matrix product's calls, in elements of their tensors."""

    largest: int = 0
    lately: int = 0  # This is the largest in this second, before any search.
    flops: float = 0.0  # The latest call before the search had this many.
    passing: int = 0  # This many small calls could still pass when those that had were last paid for.


class Windows:
    def __init__(self, schedule: Schedule, chosen: keys.ChosenOps, journal: Journal, scans: Scans, every: bool) -> None:
        self._schedule, self._budget, self._chosen = schedule, schedule.budget, chosen
        self._journal, self._scans, self._every = journal, scans, every
        self.length = WINDOW_CALLS
        self.calls = WINDOW_CALLS  # This many have been seen since the present window opened.
        self.ended = False
        self.held_open = False
        self._returning: set[int] = set()  # These threads call regular ops, so they come back once they leave a window.
        self._after_kind = self._after_shape = 0  # This many more calls are seen, as a new kind or shape has come.
        self._delayed = 0.0  # We have held the job up for this long.
        self._last: float | None = None  # This is when the last call ended, if none has gone unseen since.
        self._sizes: dict[str, _Sizes] = {}
        chosen.searches.clear()  # A forked child has its parent's.
        self._for_products = self._budget.left(Account.MATMULS)  # That account had this at the start of the second.

    @property
    def is_unbroken(self) -> bool:
        """Whether no call has gone unseen since the last one that was seen."""
        return self._last is not None

    def leave_hook(self, name: str, call: Call | None, window: bool, cpu_seconds: float, delay: float) -> None:
        """Pays for a call, which has held the job up for `delay`, and decides which calls will be seen next."""
        now, reason, cost = perf_counter(), call and call.reason, _cost_of(call, cpu_seconds, delay)
        self._journal.spent(cost, max(now - self._last - delay, 0) if window and self._last else 0)
        self.held_up(delay + HANDOVER)
        if call and call.known and reason:
            self._schedule.pay(reason, call.known, cost)
        else:  # A window pays for seeing a call that is screened too. Otherwise it might never close.
            screened = call.screened if call else None
            screening = cost - HANDOVER if screened else 0
            self._budget.spend(screened, screening)
            self._budget.spend(self._account_for_seeing(call, window), cost - screening)
        self._journal.flush_if_due()
        self._after_kind = self.length if reason is Reason.NEW_KIND else self._after_kind - 1
        self._after_shape = self.length if reason is Reason.NEW_SHAPE else self._after_shape - 1
        self._scans.alarm -= 1

        thread = threading.get_ident()
        if is_regular(name):
            self._returning.add(thread)
            self._hide_if_spent(name, call)
        may_leave = thread in self._returning or thread == threading.main_thread().ident or compat.in_backward()
        window = self._is_open() or not may_leave
        self._last = now if window else None
        self.calls = self.calls + 1 if window else 0
        if self.ended or self._journal.lost:
            keys.include(all_ops=False, chosen_ops=keys.in_compiled_function())
        else:
            self._chosen.leave_hook(window)
        self._journal.work.resume(window)

    def see_all(self, wanted: bool) -> None:
        """Keeps the window open and every op shown, even within a compiled function, or stops doing so."""
        self._chosen.keeps_all = wanted

    def held_up(self, seconds: float) -> None:
        """Notes that the job's thread has spent this long on our work."""
        self._delayed += seconds
        self._journal.work.thread.left_out += seconds

    def was_sought(self, call: Call) -> bool:
        """Returns whether a call is the large product that a search is for."""
        search = call.known and self._chosen.searches.get(call.known.turns.name)
        return bool(search and _size_of(call) > search.size)

    def count_product(self, call: Call, seconds: float) -> None:
        assert call.known
        if not self._chosen.is_shown(name := call.known.turns.name):
            return
        self._journal.work.products.add(name, call.device, call.known.flops, seconds, self._job_clock())
        if is_matmul(call.traits):
            sizes = self._sizes.get(name) or self._sizes.setdefault(name, _Sizes())
            size = _size_of(call)
            sizes.largest = max(sizes.largest, size)
            if name not in self._chosen.searches:
                sizes.lately, sizes.flops = max(sizes.lately, size), call.known.flops

    def count_unseen_products(self) -> None:
        for name in list(self._chosen.searches):
            self._pay_for_search(name)
        self._journal.work.products.add_hidden(self._chosen.is_shown, self._job_clock())

    def each_second(self) -> None:
        """Pays the budget's income, and shows the ops that it is for. This runs in the judge's thread."""
        if self.ended:
            return
        self.count_unseen_products()
        self._chosen.searches.clear()
        for sizes in list(self._sizes.values()):
            sizes.lately = 0
        self._budget.next_second(few_products=self._journal.work.products.sampled < ENOUGH)
        self._for_products = self._budget.left(Account.MATMULS)
        self._chosen.next_second()
        for name in self._schedule.next_turns():
            self._chosen.await_calls(name, 2 * PASSED_CALLS)

    def _hide_if_spent(self, name: str, call: Call | None) -> None:
        """Hides a regular op for the rest of the second, once there is no time left for it.

        Many small products must not use up the time before a large one comes, which may be most of the arithmetic. So
        the last of their time goes into a search, in which small calls pass at little cost.
        """
        has = self._budget.has
        if not (call and is_matmul(call.traits)):
            if not has(Account.SIGHTINGS) and not (call and call.screened and has(call.screened)):
                self._chosen.hide(name)
            return
        sizes, search = self._sizes.get(name), self._chosen.searches.get(name)
        if search:
            self._pay_for_search(name)
        elif sizes and sizes.lately and name not in self._chosen.awaited:
            expects_larger = sizes.largest > LARGER * sizes.lately or sizes.flops < TINY
            left = self._budget.left(Account.MATMULS)
            if 0 < left < (SEARCH if expects_larger else BLIND_SEARCH) * self._for_products:
                sizes.passing = int(left / PASSING)
                self._chosen.searches[name] = keys.Search(LARGER * sizes.lately, sizes.passing)
        if not has(Account.MATMULS) or (search and search.calls <= 0):
            self._chosen.hide(name)

    def _pay_for_search(self, name: str) -> None:
        sizes, search = self._sizes[name], self._chosen.searches.get(name)
        if search and (passed := sizes.passing - search.calls):
            sizes.passing = search.calls
            self._delayed += passed * PASSING
            self._budget.spend(Account.MATMULS, passed * PASSING)
            self._journal.spent(passed * PASSING, 0)
            self._journal.work.products.add_passed(name, passed, sizes.flops, self._job_clock())

    def _account_for_seeing(self, call: Call | None, window: bool) -> Account | None:
        if not window:
            return Account.MATMULS if call and is_matmul(call.traits) else Account.SIGHTINGS
        if self._budget.has(Account.OPENING):
            return Account.OPENING
        if self._must_be_open():
            return None
        return Account.SHAPES if self._after_shape > 0 and self._budget.has(Account.SHAPES) else Account.WINDOWS

    def _must_be_open(self) -> bool:
        held = self._every or self.held_open or self._chosen.keeps_all
        return held or self._after_kind > 0 or self._scans.alarm > 0

    def _is_open(self) -> bool:
        has = self._budget.has
        after_shape = self._after_shape > 0 and has(Account.SHAPES)
        return self._must_be_open() or has(Account.WINDOWS) or has(Account.OPENING) or after_shape

    def _job_clock(self) -> float:
        return perf_counter() - self._delayed


def _size_of(call: Call) -> int:
    return sum(tensor.numel() for tensor in tensors_among(call.args))


def _cost_of(call: Call | None, cpu_seconds: float, delay: float) -> float:
    """Returns what a call has cost the job: our time on the host or on the device, whichever is more."""
    if not call:
        return cpu_seconds + HANDOVER
    if call.device.type not in ("cpu", *ASYNCHRONOUS):  # Each check makes such a device stand idle.
        return delay + HANDOVER
    spinning = min(call.waited, cpu_seconds)  # A thread that waits for a GPU usually keeps its core busy.
    return max(cpu_seconds - spinning + call.judged + HANDOVER, call.queued)
