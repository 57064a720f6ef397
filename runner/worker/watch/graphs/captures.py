"""Follows the CUDA graphs that the job captures itself, and has their replays checked from outside.

Kernels that are launched without torch's dispatcher cannot be seen in a capture. So a replay can fail only once an
earlier one has shown that the ops which were seen are all that the graph does.
"""

import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from runner.core.reasons.excuses import WhyNot
from runner.worker.verify.explain import CallSites
from runner.worker.verify.graph import Capture, CapturedGraph, NotCheckable
from runner.worker.watch.graphs.record import GraphRecord
from runner.worker.watch.graphs.schedule import Graphs
from runner.worker.watch.hook import keys
from runner.worker.watch.watch import Watch
from runner.worker.watch.work import Group

CAPTURED = "CUDA graphs"


class Captures:
    def __init__(self, watch: Watch, graphs: Graphs) -> None:
        self._watch, self._graphs = watch, graphs
        self._known: WeakKeyDictionary[Any, GraphRecord | WhyNot] = WeakKeyDictionary()

    def begin(self) -> None:
        watch = self._watch
        watch.judge.drain()  # To ask about an event from any thread would break the capture.
        if self._graphs.is_in_compiled_graph():
            return
        site = CallSites().here()
        watch.capture = capture = Capture(f"the CUDA graph that was captured at {site.file}:{site.line}")
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            capture.refusal = "it may have collectives, which one rank cannot repeat by itself"
        if keys.only_chosen_ops_count():
            capture.refusal = "it was captured within a compiled function"
        watch.windows.held_open = True
        keys.include(all_ops=True)

    def end(self, cuda_graph: Any) -> None:
        capture, self._watch.capture = self._watch.capture, None
        self._watch.windows.held_open = False
        if capture:
            try:
                self._known[cuda_graph] = GraphRecord(CapturedGraph(capture), bool, CAPTURED)
            except NotCheckable as refusal:
                self._known[cuda_graph] = WhyNot(refusal.why_not.cause, f"{capture.place}: {refusal}")

    def replay(self, cuda_graph: Any, native: Callable[[], None]) -> None:
        known = self._known.get(cuda_graph)
        if self._watch.tracer.in_detail and not self._watch.journal.work.thread.regions:
            self._watch.tracer.lose_track()
        if isinstance(known, GraphRecord):
            self._graphs.replay(known, native)
        elif known:
            with self._graphs.timed(None, Group(self._watch.journal.device, CAPTURED, known)):
                native()
        else:
            native()
