"""What the job's processes have written in their journal, added up by rank and device."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.core.reasons.blame import Blame
from runner.core.reasons.excuses import ErrorSize, Finding
from runner.core.stored.workload import Workload
from runner.engine.watch.coverage import Work

Where = tuple[int | None, str]  # a rank and a device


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
    loose: bool = False  # a NaN or an infinity that has reached nothing that matters, and so is only noted
    warning: bool = False  # it may matter after all, or the op that made it could not be shown to be right
    reproducer: str = ""
    why_no_reproducer: str = ""
    dtype: str = ""
    known_fault: str = ""  # the fault of torch that it looks like, by its name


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

    def add(self, process: int, facts: dict[str, Any]) -> None:
        self.processes.add(process)
        self.name = facts.get("name", self.name)
        self.counts.update(facts["counts"])
        pairs = (self.closest, tuple(facts.get("closest", (0, 0))))
        self.closest = max(pairs, key=lambda pair: pair[0] / pair[1] if pair[1] else -1)
        if work := facts.get("work"):
            self.work[process, work["since"]] = Work.from_journal(work)


class Findings:
    def __init__(self, journal: Path) -> None:
        self._journal, self._read = journal, 0
        self._faults: dict[tuple[int, int], Fault] = {}
        self.times: dict[int, Counter[str]] = {}  # by process
        self.devices: dict[Where, Tally] = {}
        self.troubles: dict[str, str] = {}
        self.workload = Workload()
        self.torch = ""  # its version, once a process has imported it
        self.software: dict[int, dict[str, Any]] = {}  # by process, the versions of its Python and packages
        self.news = 0  # grows with whatever a report should show at once

    @property
    def faults(self) -> list[Fault]:
        """In the order in which they were found."""
        return [fault for fault in self._faults.values() if not fault.loose]

    @property
    def loose(self) -> list[Fault]:
        return [fault for fault in self._faults.values() if fault.loose]

    def read(self) -> list[Fault]:
        """Take in what is new. Returns the faults that have become sure."""
        with suppress(OSError), self._journal.open("rb") as file:
            file.seek(self._read)
            lines, _, _ = file.read().rpartition(b"\n")
            self._read += len(lines)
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
        if "call" in record:
            self.workload.add(record["call"], record["device"], record["informative"])
        if "excused" in record:
            own = self.devices.setdefault((rank, record["device"]), Tally())
            own.excused.setdefault(record["op"], record["excused"])
        if tally := record.get("tally"):
            for device, facts in tally.pop("devices").items():
                self.news += (rank, device) not in self.devices
                own = self.devices.setdefault((rank, device), Tally())
                own.add(process, facts)
            self.times.setdefault(process, Counter()).update(tally)
        if "fault" not in record:
            return None
        self.news += 1
        if record["fault"] is None:
            self._faults.pop((process, record["number"]), None)
            return None
        findings = record["fault"].pop("findings", [])
        fault = self._faults[process, record["number"]] = Fault(rank, **record["fault"])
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
