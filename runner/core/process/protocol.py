"""What the supervisor and a worker say to each other: a line of JSON for each message."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

# Each message starts with this, which sets it apart from what a start-up hook printed before the worker took over.
MARK = b"\x1erunner "

# A rank sends these to its helper process, worker/relay.py. The first asks for an empty store, on a port of its own,
# for one case that all ranks run together.
NEW_STORE = b"new store\n"
CLOSE = b"close\n"
# After CLOSE, the helper has this many seconds to deliver what it still holds.
LINGER = 10.0


class Ending(str, Enum):
    RETURNED = "returned"
    FAILED = "failed"
    SKIPPED = "skipped"
    RAISED = "raised"  # an ordinary exception: the only ending that `raises` accepts
    DIED = "died"  # a crash, an exit, a timeout or an interruption
    DECLINED = "declined"  # the case was not begun, as it must not see what an earlier one left in this worker


@dataclass
class Reply:
    """All that the supervisor has learned about one request to a worker."""

    ending: Ending = Ending.DIED
    message: str = ""
    details: str = ""
    values: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    applicable: bool = True
    devices: list[str] = field(default_factory=list)  # the devices at fault, if the check names them
    trouble: str = ""  # a `Trouble`, where the worker or its supervisor knows which
    begun: bool = False  # the imports were over, and the work on the device had started
    failure: dict[str, Any] | None = None  # the message and values of a failure whose cause is being looked for
    doing: str = ""  # what the case last said it was running, for the message of a crash or a hang
    stdout: str = ""
    stderr: str = ""
    seconds: float = 0.0
    longest_stall: float = 0.0  # the most seconds without a sign of life, if a watchdog measured that
