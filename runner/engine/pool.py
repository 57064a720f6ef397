"""The workers of a run: which one gets a case, and what each target turned out to be."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from runner.accelerators.targets import UNNUMBERED, WHOLE_MACHINE
from runner.core.contract import Handover
from runner.core.process.protocol import Ending, Reply
from runner.core.process.worker import Worker
from runner.engine.world import World
from runner.suite.plan import Case
from runner.suite.registry import Process

OPEN_TIMEOUT = 60.0  # at least this long to import torch, however short the case's own timeout

Env = Mapping[str, str | None]
Key = tuple[str | None, frozenset[tuple[str, str | None]]]


@dataclass(frozen=True)
class Target:
    """What came of opening a target. `facts` are what `open_backend` reported before it ended."""

    reply: Reply
    opened_as: str  # a rank opens `cuda` as its own device, such as `cuda:3`

    @property
    def usable(self) -> bool:
        return self.reply.ending is Ending.RETURNED

    @property
    def facts(self) -> dict[str, Any]:
        return self.reply.values

    @property
    def device(self) -> str | None:
        return self.facts.get("device")

    @property
    def families(self) -> list[str]:
        return list(self.facts.get("families", ()))

    @property
    def family(self) -> str:
        return next(iter(self.families), "")

    @property
    def indexless(self) -> bool:
        """Whether it turned out to be of a family, such as the CPU, whose devices have no numbers."""
        return not self.facts.get("numbered", True)

    @property
    def single_process(self) -> bool:
        return bool(self.facts.get("single_process"))

    def occupies(self, name: str | None) -> bool:
        """Whether a worker that holds it may keep a new one from opening that target.

        A GPU in exclusive-process mode, or a Gaudi, takes one process. Nothing tells that in advance for every vendor.
        """
        same = "accelerator" in self.families and (name or "").partition(":")[0] in (*WHOLE_MACHINE, *self.families)
        return self.single_process or (same and _index(str(name)) == _index(self.opened_as))


class Pool:
    """Threads may use it side by side, each for a target of its own."""

    def __init__(
        self,
        machine: Callable[[], dict[str, Any]],
        stopped: Callable[[], object],
        world: World,
        handover: Handover | None = None,
    ) -> None:
        """With a `handover`, the workers save wrong calls for reproducers."""
        self.handover = handover
        self._machine = machine
        self._stopped = stopped
        self._world, self._hidden = world, world.hidden()
        self._workers: dict[Key, Worker] = {}
        self._targets: dict[Key, Target] = {}
        self._indices: dict[Key, list[int]] = {}
        self._briefed: set[Worker] = set()
        self._opening: dict[Key, threading.Lock] = {}

    def target(self, name: str, env: Env, timeout: float) -> Target:
        """Open the target, unless that has been done or tried."""
        key = _key(name, env)
        with self._opening.setdefault(key, threading.Lock()):
            return self._targets.get(key) or self._open(key, timeout)

    def start_early(self, cases: Iterable[Case]) -> None:
        """The worker for the cases that need no device gets ready while another imports torch."""
        if case := next((c for c in cases if c.target is None and c.entry.check.process is Process.SHARED), None):
            self._start(_key(None, case.entry.env))

    def siblings(self, target: Target) -> list[str]:
        """The targets for this run's other devices of the same family."""
        family, indices = target.opened_as.partition(":")[0], self._world.share(target.facts.get("indexable", 1))
        return [f"{family}:{index}" for index in indices if index != _index(target.opened_as)]

    def prepare(self, case: Case, env: Env) -> Target | None:
        """The case's target, opened again if its shared worker has gone: a crash may have taken the device along."""
        if case.target is None:
            return None
        key = _key(case.target, env)
        target = self.target(case.target, env, case.entry.timeout)
        if target.usable and case.entry.check.process is Process.SHARED and not self._living(key):
            return self._open(key, case.entry.timeout)
        return target

    def run(self, case: Case, env: Env, progress: Callable[[str], None], group: Env, broken: dict[str, str]) -> Reply:
        """Run a prepared case. `group` says how to reach the other ranks, which no later case may see."""
        entry, key = case.entry, _key(case.target, env)
        request: dict[str, Any] = {
            "op": "run",
            "check": entry.check.name,
            "origin": entry.check.origin,
            "target": case.target and self._targets[key].opened_as,
            "seed": entry.seed,
            "tolerances": entry.tolerances,
            "asked": {name: list(inner) for name, inner in entry.expect.items() if isinstance(inner, dict)},
            "options": case.options,
            "fault": entry.fault,
            "recording": case.recording,
            "broken_devices": broken,
            **self._conditions(case.target, case),
        }
        # A fault that `runner selftest` plants is not there in a new process, and one under `xfail` is no news.
        if self.handover and not entry.fault and not entry.xfail:
            request["handover"] = asdict(self.handover)
        if case.target and not self._targets[key].usable:
            request["unusable"] = f"target {case.target} cannot be used; see target[{case.target}]"
        if entry.check.process is Process.SHARED and not group:
            worker = self._living(key) or self._start(key)
            if worker not in self._briefed:
                self._briefed.add(worker)
                request["machine"] = self._machine()
            return worker.call(request, entry.timeout, progress)
        if entry.check.process is Process.EXCLUSIVE:
            self.close()
        self._make_way(request["target"])
        with Worker({**self._hidden, **env, **group}, self._stopped) as worker:
            started = worker.call({"op": "describe", "origin": entry.check.origin}, max(entry.timeout, OPEN_TIMEOUT))
            if started.ending is not Ending.RETURNED:  # importing is not on the case's clock, as in a shared worker
                return started
            return worker.call(request | {"machine": self._machine()}, entry.timeout, progress)

    def indices(self, case: Case) -> list[int]:
        """This run's devices among those that a target such as `cuda:*` stands for; none if it cannot be opened."""
        env, key = case.entry.env, _key(case.target, case.entry.env)
        if key not in self._indices:
            target = self.target(str(case.target), env, case.entry.timeout)
            count = target.facts.get("indexable", 0)
            indices = self._indices[key] = [0] if target.indexless else self._world.share(count)
            # This is the worker of the run's own device, so it need not be started again under that name.
            if indices and (own := _key(case.on_device(indices[0]).target, env)) not in self._targets:
                target = replace(self._targets.pop(key), opened_as=str(own[0]))
                self._targets[own] = target
                if key in self._workers:
                    self._workers[own] = self._workers.pop(key)
        return self._indices[key]

    def forget(self, name: str | None, env: Env) -> None:
        """End a worker whose environment no later case has."""
        self._targets.pop(_key(name, env), None)
        self.rest(name, env)

    def rest(self, name: str | None, env: Env) -> None:
        """End a target's worker, unless it serves another too. A later case would start it again."""
        if (worker := self._workers.pop(_key(name, env), None)) and worker not in list(self._workers.values()):
            worker.close()

    def remove_handover(self) -> None:
        if self.handover:
            shutil.rmtree(self.handover.folder, ignore_errors=True)

    def close(self) -> None:
        for worker in list(self._workers.values()):
            worker.close()

    def _conditions(self, name: str | None, case: Case | None) -> dict[str, Any]:
        """What else a worker is told, as it runs a case or, without one, as it opens the target."""
        return {}

    def _living(self, key: Key) -> Worker | None:
        worker = self._workers.get(key)
        return worker if worker and worker.alive else None

    def _start(self, key: Key) -> Worker:
        worker = self._workers[key] = Worker(self._hidden | dict(key[1]), self._stopped)
        return worker

    def _open(self, key: Key, timeout: float) -> Target:
        written, device_index = str(key[0]), self._world.device_index
        family = written.removesuffix(":*")
        own = f"{family}:{device_index}" if device_index and ":" not in family and family not in UNNUMBERED else written
        if holder := self._holder_of_all(key):
            worker = self._workers[key] = holder
        else:
            self._make_way(own)
            worker = self._start(key)

        def opened(name: str) -> Target:
            request = {"op": "open", "target": name, **self._conditions(name, None)}
            return Target(worker.call(request, max(timeout, OPEN_TIMEOUT)), name)

        target = opened(own)
        # A rank has no index of its own on a CPU, nor where the runtime shows each process its devices from 0.
        unshared = target.indexless or target.single_process or target.family == "xla"
        if own != written and unshared and worker.alive:
            target = opened(written)
        self._targets[key] = target
        return target

    def _holder_of_all(self, key: Key) -> Worker | None:
        """The worker that holds every device of this target's family, as on a TPU host."""
        for other, target in list(self._targets.items()):
            alike = other[1] == key[1] and str(other[0]).partition(":")[0] == str(key[0]).partition(":")[0]
            if alike and target.single_process and (worker := self._living(other)):
                return worker
        return None

    def _make_way(self, name: str | None) -> None:
        """End the workers that could keep a new process from this target."""
        for key, worker in list(self._workers.items()):
            if (target := self._targets.get(key)) and target.occupies(name):
                worker.close()


def new_handover() -> Handover | None:
    """Returns a handover whose folder does not exist yet, or None if there is no place for temporary files."""
    try:
        folder = Path(tempfile.gettempdir(), f"runner-calls-{os.urandom(16).hex()}")
    except OSError:
        return None
    return Handover(str(folder), key=os.urandom(32).hex())


def _index(name: str) -> int:
    index = name.partition(":")[2]
    return int(index) if index.isdigit() else 0


def _key(target: str | None, env: Env) -> Key:
    return target, frozenset(env.items())
