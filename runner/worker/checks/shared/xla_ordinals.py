"""Says which ordinal must get which device in each of torch-xla's process layouts. It does not import torch."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum


class Layout(str, Enum):
    PROCESS_PER_CHIP = "process-per-chip"
    ONE_PROCESS = "one-process"
    ONE_CHIP = "one-chip"
    THREADS = "thread-per-device"


@dataclass(frozen=True)
class Host:
    chips: int
    devices_per_chip: int  # two on TPU v2 and v3, one from v4

    @property
    def devices(self) -> int:
        return self.chips * self.devices_per_chip


@dataclass(frozen=True)
class Replica:
    """What one thread of a launch saw."""

    global_ordinal: int
    local_ordinal: int
    device: str
    process: int
    world: int  # how many devices all the hosts have together
    answer: float  # twice its global ordinal plus one, computed on its device


def faults(layout: Layout, host: Host, replicas: list[Replica]) -> list[str]:
    """Returns a message for each thing that is wrong with a launch."""
    total = host.devices_per_chip if layout is Layout.ONE_CHIP else host.devices
    per_process = host.devices_per_chip if layout is Layout.PROCESS_PER_CHIP else total
    ordinals = sorted(replica.global_ordinal for replica in replicas)
    local = sorted(replica.local_ordinal for replica in replicas)
    if len(replicas) != total:
        return [f"{len(replicas)} devices answered, with global ordinals {ordinals}; expected {total}"]
    found = []
    worlds = sorted({replica.world for replica in replicas})
    if repeated := [ordinal for ordinal, count in Counter(ordinals).items() if count > 1]:
        found.append(f"duplicate global ordinals {repeated} in {ordinals}")
    elif len(worlds) > 1 or worlds[0] < total:
        found.append(f"the replicas count {worlds} devices in all; expected one count, of at least {total}")
    elif ordinals[0] < 0 or ordinals[-1] >= worlds[0]:  # On one host of several, the ordinals may have gaps.
        found.append(f"global ordinals {ordinals} are not among 0..{worlds[0] - 1}")
    if local != list(range(total)):
        found.append(f"local ordinals are {local}; expected 0..{total - 1}")
    elif wrong := [r for r in replicas if r.device != f"xla:{r.local_ordinal % per_process}"]:
        ordinal, device = wrong[0].local_ordinal, wrong[0].device
        found.append(f"local ordinal {ordinal} is on {device}; expected xla:{ordinal % per_process}")
    # Each process must have one block of consecutive local ordinals.
    groups = {(replica.process, replica.local_ordinal // per_process) for replica in replicas}
    processes = len({replica.process for replica in replicas})
    if not len(groups) == processes == total // per_process:
        found.append(f"the devices are spread over {processes} processes; expected {per_process} in each, in order")
    found += [
        f"ordinal {r.global_ordinal} on {r.device} computed {r.answer}; expected {2 * r.global_ordinal + 1}"
        for r in replicas
        if r.answer != 2 * r.global_ordinal + 1
    ]
    return found
