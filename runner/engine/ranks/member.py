"""A rank under a launcher. Every rank tells rank 0 what it does, and heeds what rank 0 announces."""

import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from runner.core.results import CaseResult, ExitCode, Host, Outcome
from runner.core.results.rank_names import with_rank
from runner.engine.interrupts import Stop
from runner.engine.ranks.launcher import Launch
from runner.engine.ranks.link import Link, Message
from runner.engine.world import Meeting, World

POLL = 0.05
BEATS = 20  # in each span of the patience
UNHEARD = "unheard"  # the launch's id until rank 0 has told it, so that no other launch takes this rank for its own
PINNING = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}


class Member(World):
    rank: int

    def __init__(self, launch: Launch, link: Link, stop: Stop) -> None:
        self.launch, self.link, self.stop = launch, link, stop
        self.rank = launch.rank
        self.device_index, self._stride = (0, 1) if launch.bound else (launch.local_rank, launch.local_size)
        self.facts: dict[str, Any] = {"world_size": launch.size, "run_id": UNHEARD}
        self._own: dict[str, Any] = {"local_rank": launch.local_rank}  # facts of this rank alone
        self.verdict: ExitCode | None = None  # the whole run's, once its report is safe
        self._lock = threading.RLock()
        self._answers: dict[tuple[Any, ...], Message] = {}
        self._leader_heard: float | None = None
        self._leader_died = False
        self._last_beat = time.monotonic()
        self._stopped_at: float | None = None
        stop.watchers.append(self.tick)

    def share(self, count: int) -> list[int]:
        return list(range(self.device_index, count, self._stride))

    def pinning(self, device: str) -> dict[str, str]:
        family, _, index = device.partition(":")
        if family not in PINNING or not self.device_index:
            return {}
        visible = os.environ.get(PINNING[family], "").split(",")
        return {PINNING[family]: visible[int(index)] if int(index) < len(visible) else index}

    def stamp(self, result: CaseResult) -> CaseResult:
        return replace(result, name=with_rank(result.name, self.rank), rank=self.rank)

    def host(self, host: Host) -> Host:
        return replace(host, rank=self.rank, facts=host.facts | self.facts | self._own)

    def planned(self, suite_id: str) -> None:
        self._own["suite_id"] = suite_id

    def meet(self, position: tuple[int, int], name: str, family: str) -> Meeting:
        self.tell("meet", position=list(position), name=name, family=family)
        self.wait_until(lambda: (*position, name) in self._answers or self.stop.code or self.leader_lost())
        if self.stop.code:
            return Meeting(refusal="not run: interrupted", outcome=Outcome.ERROR)
        if (answer := self._answers.get((*position, name))) is None:
            return Meeting(refusal=f"not run: {self.leader_lost()}", outcome=Outcome.ERROR)
        if "refusal" in answer:
            odd = self.rank in answer.get("odd", ())
            return Meeting(refusal=answer["refusal"], outcome=Outcome.FAILED if odd else Outcome.SKIPPED)
        env = {
            "RANK": self.rank,
            "WORLD_SIZE": self.launch.size,
            "LOCAL_RANK": self.device_index,
            "LOCAL_WORLD_SIZE": self._stride,
            "MASTER_ADDR": self.launch.address,
            "MASTER_PORT": answer["port"],
            "TORCHELASTIC_USE_AGENT_STORE": True,  # rank 0's helper serves it, so it outlasts any rank's worker
        }
        return Meeting({variable: str(value) for variable, value in env.items()})

    def join(self) -> None:
        self.tell("hello", host=socket.gethostname())

    def tell(self, kind: str, **fields: Any) -> None:
        self.link.send({"kind": kind, "rank": self.rank, **fields})

    def tick(self) -> None:
        """Reads messages and sends heartbeats. The run calls this as it waits, so a stuck rank falls silent."""
        with self._lock:
            now = time.monotonic()
            for message in self.link.receive():
                self._receive(message, now)
            if self.stop.code and self._stopped_at is None:
                self._stopped_at = now
            if now - self._last_beat > self.launch.patience / BEATS:
                self._last_beat = now
                self.link.send({"kind": "beat", "rank": self.rank})

    def wait_until(self, condition: Callable[[], object]) -> None:
        self.stop()
        while not condition():
            time.sleep(POLL)
            self.stop()

    def stopped_for(self, seconds: float) -> bool:
        return self._stopped_at is not None and time.monotonic() - self._stopped_at > seconds

    def leader_lost(self) -> str:
        """Returns why rank 0 is beyond reach, if it is."""
        if self._leader_died:
            return "rank 0 died"
        since = self._leader_heard or self.link.opened
        silent = since is not None and time.monotonic() - since > self.launch.patience
        return self.link.broken or (f"nothing came from rank 0 for {self.launch.patience:g} s" if silent else "")

    def _receive(self, message: Message, now: float) -> None:
        self._leader_heard, kind = now, message["kind"]
        if kind == "run":
            self.facts["run_id"] = message["id"]
        elif kind == "meeting":
            self._answers[(*message["position"], message["name"])] = message
        elif kind == "failed":
            self.failed_elsewhere = True
        elif kind == "stop":
            self.stop.code = self.stop.code or ExitCode(message["code"])
        elif kind == "end":
            self.verdict = ExitCode(message["code"])
        elif kind == "died":
            self._leader_died = True
