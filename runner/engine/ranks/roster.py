"""What rank 0 knows of every rank: what it has finished, where it waits, and whether it is lost. No clock, no I/O."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from runner.core.results import CaseResult, Diagnosis, ExitCode, Host, Outcome, Results
from runner.core.results.rank_names import named, with_rank
from runner.engine.ranks.link import Message
from runner.report import saved
from runner.report.merge import merge

LOSSES = {
    "died": (
        "its `runner` process was killed, as by the out-of-memory killer or the scheduler",
        "read the launcher's log and `dmesg` on that host",
    ),
    "silent": (
        "its host froze or went down, or the network to it broke",
        "check that host; if it is only slow, raise RUNNER_RANK_TIMEOUT",
    ),
    "absent": (
        "the rank was not started, cannot import torch, or cannot reach rank 0's host",
        "read that rank's output in the launcher's log; if it is only slow to start, raise RUNNER_RANK_TIMEOUT",
    ),
    "unreachable": (
        "the port is taken or blocked, the host that serves it is gone, or torch cannot be imported on rank 0",
        "try another MASTER_PORT; `runner report` merges the JSON that each rank saved on its own host",
    ),
}


@dataclass
class Peer:
    rank: int
    host: str = ""
    heard: float | None = None
    running: str = ""
    cases: list[CaseResult] = field(default_factory=list)
    interrupted: set[str] = field(default_factory=set)  # the cases that are errors only because it was told to stop
    waiting: Message | None = None  # its request to meet
    summary: Results | None = None  # all but its cases; it comes when the rank has finished
    loss: CaseResult | None = None
    left: bool = False

    @property
    def out(self) -> bool:
        return self.summary is not None or self.loss is not None


class Roster:
    def __init__(self, size: int, patience: float) -> None:
        self.peers = [Peer(rank) for rank in range(size)]
        self.any_bad = False
        self._patience = patience
        self._last_arrival = 0.0

    def hear(self, message: Message, now: float) -> None:
        peer, kind = self.peers[message["rank"]], message["kind"]
        peer.left |= kind in ("bye", "died")
        if peer.out:  # a loss stands, as other ranks have skipped cases because of it
            return
        peer.heard = now
        if kind == "hello":
            peer.host, self._last_arrival = message["host"], now
        elif kind == "started":
            peer.running = message["name"]
        elif kind == "case":
            (case,) = saved.parse(message["results"]).cases
            peer.cases.append(case)
            peer.running, peer.waiting = "", None
            peer.interrupted |= {case.name} if message["interrupted"] else set()
            self.any_bad |= case.outcome.bad
        elif kind == "amended":
            (peer.cases[message["position"]],) = saved.parse(message["results"]).cases
        elif kind == "meet":
            peer.waiting = message
        elif kind == "done":
            peer.summary, peer.waiting = saved.parse(message["results"]), None
        elif kind == "died":
            self.lose(peer, "died", "died")

    def check_silence(self, now: float, listening_since: float) -> None:
        """Gives up on silent ranks. Those that have not started are waited for while others keep arriving."""
        for peer in self.pending():
            if peer.rank and now - (peer.heard or max(listening_since, self._last_arrival)) > self._patience:
                self.give_up_on(peer, f"for {self._patience:g} s")

    def give_up_on(self, peer: Peer, how_long: str) -> None:
        if peer.heard is None:
            self.lose(peer, "absent", f"never started, or cannot reach rank 0: nothing came from it {how_long}")
        else:
            self.lose(peer, "silent", f"hangs or is cut off: nothing came from it {how_long}")

    def lose(self, peer: Peer, kind: str, what: str) -> None:
        message = f"rank {peer.rank}{peer.host and f' on {peer.host}'} {what}"
        peer.loss = CaseResult(
            with_rank("rank", peer.rank),
            "runner",
            "rank",
            Outcome.ERROR,
            rank=peer.rank,
            message=message + (peer.running and f"; it was running {peer.running}"),
            diagnoses=(Diagnosis(f"rank-{kind}", *LOSSES[kind]),),
        )
        peer.waiting, self.any_bad = None, True

    def pending(self) -> list[Peer]:
        return [peer for peer in self.peers if not peer.out]

    def decide_meeting(self) -> dict[str, Any] | None:
        """Returns the answer for the ranks at the earliest group's case, once it is known whether all can take part."""
        requests = {peer.rank: peer.waiting for peer in self.peers if peer.waiting}
        if not requests:
            return None
        first = min((request["position"], request["name"]) for request in requests.values())
        here = {rank: r["family"] for rank, r in requests.items() if (r["position"], r["name"]) == first}
        answer: dict[str, Any] = {"position": first[0], "name": first[1]}
        if elsewhere := [p.rank for p in self.peers if p.out or (p.waiting and p.rank not in here)]:
            answer["refusal"] = f"not run: {named(elsewhere)} cannot take part"
        elif len(here) < len(self.peers):
            return None
        elif len(families := Counter(here.values())) > 1:
            # Under `auto`, a host whose GPUs have gone falls back to its CPU, which must not count as the usual.
            usual = max(families, key=lambda family: (family != "cpu", families[family]))
            answer["odd"] = [rank for rank, family in here.items() if family != usual]
            answer["refusal"] = f"not run: the group is on {usual}, except {named(answer['odd'])}"
        for rank in here:
            self.peers[rank].waiting = None
        return answer

    def results(self, stopped: ExitCode | None, facts: dict[str, Any]) -> Results:
        """Merges all ranks' results. `stopped` is rank 0's own signal, and `facts` are common to every host."""
        lost = [peer.rank for peer in self.peers if peer.loss]
        parts = [self._part(peer, lost, facts) for peer in self.peers]
        if all(peer.summary.stopped is ExitCode.BAD_INPUT for peer in self.peers if peer.summary):
            stopped = ExitCode.BAD_INPUT
        elif lost and stopped is ExitCode.TERMINATED:  # that is how torchrun answers a rank's death
            stopped = None
        return replace(merge(parts), stopped=stopped)

    def _part(self, peer: Peer, lost: list[int], facts: dict[str, Any]) -> Results:
        part = peer.summary or Results((), (Host(peer.host, peer.rank),))
        cases = [*peer.cases, *filter(None, [peer.loss])]
        if lost and part.stopped is ExitCode.TERMINATED:  # the blame stays with the lost ranks
            excuse = f"not finished: stopped after the loss of {named(lost)}"
            cases = [
                replace(case, outcome=Outcome.SKIPPED, message=excuse) if case.name in peer.interrupted else case
                for case in cases
            ]
        hosts = tuple(replace(host, facts=host.facts | facts) for host in part.hosts)
        return replace(part, cases=tuple(cases), hosts=hosts)
