"""Rank 0: a member like the others, which also keeps the roster and answers for the group."""

import time
import uuid
from dataclasses import replace
from typing import Any

from runner.core.results import ExitCode, Results
from runner.core.results.listener import Listener
from runner.core.results.rank_names import named
from runner.engine.interrupts import Stop
from runner.engine.ranks.launcher import Launch
from runner.engine.ranks.link import Link, Message
from runner.engine.ranks.member import Member
from runner.engine.ranks.roster import Roster

GRACE = 15.0  # for the others to report after a signal: torchrun, Slurm and Kubernetes all kill after 30 s
FAREWELL = 20.0


class Leader(Member):
    def __init__(self, launch: Launch, link: Link, stop: Stop) -> None:
        super().__init__(launch, link, stop)
        self.roster = Roster(launch.size, launch.patience)
        self._started = time.monotonic()
        self._told_to_stop = False
        self._needs_store: dict[str, Any] | None = None  # the answer to a meeting, all but its port
        self._announce("run", id=uuid.uuid4().hex)

    def tell(self, kind: str, **fields: Any) -> None:
        with self._lock:
            self.roster.hear({"kind": kind, "rank": 0, **fields}, time.monotonic())

    def leader_lost(self) -> str:
        return self.link.broken

    def tick(self) -> None:
        with self._lock:
            super().tick()
            self._count_losses()
            if self.stop.code and not self._told_to_stop:
                self._told_to_stop = True
                self._announce("stop", code=self.stop.code)
            if self.roster.any_bad and not self.failed_elsewhere:
                self._announce("failed")
            if answer := self.roster.decide_meeting():
                self._answer(answer)

    def finished_cases(self) -> int:
        return sum(len(peer.cases) + (peer.loss is not None) for peer in self.roster.peers)

    def so_far(self) -> Results:
        with self._lock:
            return replace(self.roster.results(self.stop.code, self.facts), seconds=time.monotonic() - self._started)

    def gather(self, listener: Listener) -> Results:
        def all_in() -> bool:
            if pending := self.roster.pending():
                listener.progress("ranks", f"waiting for {named(peer.rank for peer in pending)}")
            return not pending

        self.wait_until(all_in)
        return self.so_far()

    def dismiss(self, verdict: ExitCode) -> None:
        """Lets the others exit, and waits until they have heard: the store may go when this rank does."""
        if self.roster.pending():
            self._announce("stop", code=ExitCode.TERMINATED)
        self._announce("end", code=verdict)
        self.wait_until(lambda: self.link.opened or self.link.broken or self.stop.code)  # a refusal comes before that
        deadline = time.monotonic() + FAREWELL
        others = self.roster.peers[1:]
        self.wait_until(
            lambda: all(peer.left or peer.loss for peer in others) or self.link.broken or time.monotonic() > deadline
        )

    def _answer(self, answer: dict[str, Any]) -> None:
        if "refusal" not in answer:
            self._needs_store = answer
            self.link.request_store()
        elif (*answer["position"], answer["name"]) not in self._answers:  # one refusal serves the latecomers too
            self._announce("meeting", **answer)

    def _count_losses(self) -> None:
        if self.link.opened:
            self.roster.check_silence(time.monotonic(), self.link.opened)
        broken, overdue = self.link.broken, self.stopped_for(GRACE)
        for peer in (peer for peer in self.roster.pending() if peer.rank):
            if broken:
                self.roster.lose(peer, "unreachable", f"cannot be heard: {broken}")
            elif overdue:
                self.roster.give_up_on(peer, f"within {GRACE:g} s of the signal that stopped the run")

    def _announce(self, kind: str, **fields: Any) -> None:
        message = {"kind": kind, "rank": 0, **fields}
        self.link.send(message)
        super()._receive(message, time.monotonic())

    def _receive(self, message: Message, now: float) -> None:
        if message["kind"] != "store":
            self.roster.hear(message, now)
        elif self._needs_store:
            self._announce("meeting", port=message["port"], **self._needs_store)
