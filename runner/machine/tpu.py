"""TPU chips on the PCI bus, and who holds them."""

import re

from runner.accelerators.hardware import tables
from runner.machine import files
from runner.machine.device import Device

GOOGLE = "0x1ae0"  # also the vendor of every cloud VM's disks and network cards
DEVICE_FILE = re.compile(r"/dev/(?:accel|vfio/)\d+")


def tpu_chips() -> list[str]:
    """Returns the address of each chip."""
    return list(_chips())


def tpus() -> list[Device]:
    rows = [tables()["tpus"][chip] for chip in _chips().values()]
    given = bool(rows and (files.glob("dev/accel[0-9]*") or files.glob("dev/vfio/[0-9]*")))
    return [Device("tpu", row["kinds"][0], row.get("gib", 0) * 2**30 or None, withheld=not given) for row in rows]


def _chips() -> dict[str, str]:
    """Generations by address. One chip may have several PCI functions."""
    return {
        device.address.partition(".")[0]: chip
        for device in files.pci_devices(GOOGLE)
        for chip, row in tables()["tpus"].items()
        if row["pci"] in (device.id, f"{device.id}:{device.subsystem}")
    }


def tpu_holders() -> list[str]:
    """The processes that have a chip open, as far as this user may see. Only names: a command line can hold secrets."""
    return [
        f"{files.read(process / 'comm')} (pid {process.name})"
        for process in files.glob("proc/[0-9]*")
        if any(DEVICE_FILE.fullmatch(files.link(path)) for path in files.glob(f"proc/{process.name}/fd/*"))
    ]
