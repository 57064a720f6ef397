"""An accelerator as the operating system shows it."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Device:
    family: str  # the backend that would drive it
    name: str
    memory: int | None = None
    capability: str | None = None
    architecture: str | None = None
    driver: str | None = None
    uuid: str | None = None
    mig: int | None = None  # its MIG instances, where MIG is on
    integrated: bool = False
    withheld: bool = False  # on the bus, but not given to this container or job

    def facts(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None and value is not False}


def devices_of(machine: dict[str, Any], family: str | None = None) -> list[Device]:
    """Returns an inventory's accelerators, or those of one family."""
    return [Device(**facts) for facts in machine.get("accelerators", ()) if family in (None, facts["family"])]
