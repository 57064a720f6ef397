"""The kernel's view of the machine, read so that a missing or forbidden file is no error."""

import os
from dataclasses import dataclass
from pathlib import Path

from runner.core.process.cgroups import read_or_empty

ROOT = Path("/")


@dataclass(frozen=True)
class PciDevice:
    address: str
    id: str
    subsystem: str
    display: bool
    driver: str  # empty if none is bound


def exists(path: str) -> bool:
    return os.access(ROOT / path, os.F_OK)


def glob(pattern: str) -> list[Path]:
    try:
        return sorted(ROOT.glob(pattern), key=lambda path: (len(str(path)), path))  # node 10 comes after node 9
    except OSError:
        return []


def read(path: str | Path) -> str:
    return read_or_empty(ROOT / path)


def link(path: Path) -> str:
    try:
        return str(path.readlink())
    except OSError:
        return ""


def pci_silent(device: PciDevice) -> bool:
    """Whether its revision and class read as all ones, as in an empty slot. A virtual card's vendor always does."""
    try:
        with (ROOT / "sys/bus/pci/devices" / device.address / "config").open("rb", buffering=0) as config:
            return config.read(12)[8:] == b"\xff" * 4
    except OSError:
        return False


def pci_devices(vendor: str) -> list[PciDevice]:
    """Returns a vendor's devices on the bus. The kernel answers by itself, so a hung driver cannot block this."""
    return [
        PciDevice(
            address=path.name,
            id=read(path / "device"),
            subsystem=read(path / "subsystem_device"),
            display=read(path / "class").startswith("0x03"),
            driver=link(path / "driver").rpartition("/")[2],
        )
        for path in glob("sys/bus/pci/devices/*")
        if read(path / "vendor") == vendor
    ]
