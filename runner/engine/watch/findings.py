"""What the job's processes have written in their journal, added up by rank and device."""

import json
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.core.reasons.blame import Blame
from runner.core.reasons.excuses import ErrorSize, Finding
from runner.core.stored.workload import Workload
from runner.engine.references import References
from runner.engine.watch.between_ranks import BetweenRanks
from runner.engine.watch.coverage import ProductHistory, Products, Where, Work
from runner.engine.watch.processes import Unwatched


@dataclass
class Fault:
    rank: int | None
    device: str
    op: str
    message: str
    error: float | None = None
    limit: float | None = None
    blame: str = ""
    saved_call: str = ""  # the file with the saved call, from which a reproducer can be made
    only_listed: bool = False  # a NaN or an infinity that has reached nothing that matters
    warning: bool = False  # it may matter after all, or the op that made it could not be shown to be right
    reproducer: str = ""
    why_no_reproducer: str = ""
    dtype: str = ""
    known_fault: str = ""  # the fault of torch that it looks like, by its name
    graph: str = ""  # a digest that tells one wrong compiled graph from another
    origin: dict[str, Any] = field(default_factory=dict)  # the stage, pass, setting and lines of a compiler's fault


@dataclass
class Tally:
    name: str = ""
    counts: Counter[str] = field(default_factory=Counter)
    closest: tuple[float, float] = (0, 0)  # the error that came closest to its limit, and that limit
    excused: dict[str, str] = field(default_factory=dict)  # the first mismatch of each op that is no fault, and why
    work: dict[tuple[int, float], Work] = field(default_factory=dict)  # the latest total of each process
    processes: set[int] = field(default_factory=set)

    @property
    def computed(self) -> bool:
        """Whether an op was compared that does more than copy or fill."""
        return self.counts["ops"] > self.counts["copies"]

    def add(self, process: int, facts: dict[str, Any]) -> Products:
        """Takes in a process's tally for this device. Returns the products that it has run since its last one."""
        self.processes.add(process)
        self.name = facts.get("name", self.name)
        self.counts.update(facts["counts"])
        pairs = (self.closest, tuple(facts.get("closest", (0, 0))))
        self.closest = max(pairs, key=lambda pair: pair[0] / pair[1] if pair[1] else -1)
        if not (work := facts.get("work")):
            return Products()
        before = self.work.get(key := (process, work["since"]), Work())
        self.work[key] = Work.from_journal(work)
        return self.work[key].products.plus(before.products, sign=-1)


class Findings:
    def __init__(self, journal: Path) -> None:
        self._journal, self._read = journal, 0
        self._started = time.monotonic()
        self._faults: dict[tuple[int, int], Fault] = {}
        self.times: dict[int, Counter[str]] = {}  # by process
        self.devices: dict[Where, Tally] = {}
        self.troubles: dict[str, str] = {}
        self.between_ranks = BetweenRanks()
        self.references = References()
        self.history = ProductHistory()
        self.refusals: dict[str, str] = {}  # each reason why watching could not start in a process, with any traceback
        self.unwatched = Unwatched()  # the journal cannot tell of these, so the session fills it in
        self.workload = Workload()
        self.torch = ""  # its version, once a process has imported it
        self.software: dict[int, dict[str, Any]] = {}  # by process, the versions of its Python and packages
        self.news = 0  # grows with whatever a report should show at once

    @property
    def faults(self) -> list[Fault]:
        """In the order in which they were found."""
        return [fault for fault in self._faults.values() if not fault.only_listed]

    @property
    def not_finite(self) -> list[Fault]:
        """The NaN and infinities that are no fault."""
        return [fault for fault in self._faults.values() if fault.only_listed]

    def read(self) -> list[Fault]:
        """Take in what is new. Returns the faults that have become sure."""
        with suppress(OSError):
            if self._journal.stat().st_size <= self._read:
                return []
            with self._journal.open("rb") as file:
                file.seek(self._read)
                lines, end, _ = file.read().rpartition(b"\n")
            self._read += len(lines + end)
            return [fault for line in lines.split(b"\n") if line and (fault := self._take(line))]
        return []

    def _take(self, line: bytes) -> Fault | None:
        try:
            record = json.loads(line)
        except ValueError:  # the disk was full
            return None
        process, rank = record["process"], record.get("rank")
        self.torch = record.get("torch", self.torch)
        if "software" in record:
            self.software[process] = record["software"]
        if "trouble" in record:
            self.troubles.setdefault(record["doing"], record["trouble"])
        if "unwatched" in record and record["unwatched"] not in self.refusals:
            self.refusals[record["unwatched"]] = record.get("details", "")
            self.news += 1
        if "call" in record:
            self.workload.add(record["call"], record["device"], record["informative"])
        if "between_ranks" in record:
            self.between_ranks.add(rank, process, record["between_ranks"])
        if "reference" in record:
            self.references.add(record["reference"], record["why_unchecked"])
        if "excused" in record:
            own = self.devices.setdefault((rank, record["device"]), Tally())
            own.excused.setdefault(record["op"], record["excused"])
        if tally := record.get("tally"):
            for device, facts in tally.pop("devices").items():
                self.news += (rank, device) not in self.devices
                own = self.devices.setdefault((rank, device), Tally())
                self.history.add((rank, device), time.monotonic() - self._started, own.add(process, facts))
            self.times.setdefault(process, Counter()).update(tally)
        if "fault" not in record:
            return None
        self.news += 1
        if record["fault"] is None:
            self._faults.pop((process, record["number"]), None)
            return None
        findings = record["fault"].pop("findings", [])
        fault = Fault(**{"rank": rank} | record["fault"])  # One rank may find the fault of another.
        self._faults[process, record["number"]] = fault
        if findings and all(findings) and fault.blame == Blame.KERNEL:
            self._name_known_fault(fault, [Finding(**one | {"size": ErrorSize(**one["size"])}) for one in findings])
        return fault if record.get("sure") else None

    def _name_known_fault(self, fault: Fault, findings: list[Finding]) -> None:
        """It stays a fault, as the job has used a wrong result. But the machine is not to blame."""
        from runner.machine.known_faults import Platform, explaining

        kind = fault.device.partition(":")[0]
        name = self.devices.get((fault.rank, fault.device), Tally()).name
        platform = Platform(frozenset({kind} if kind == "cpu" else {kind, "accelerator"}), name, {"torch": self.torch})
        if known := explaining(platform, findings):
            fault.known_fault, fault.message = known.name, f"{fault.message}\n{known}"
