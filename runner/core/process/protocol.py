"""What the supervisor and a worker say to each other: a line of JSON for each message."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

MARK = b"\x1erunner "  # sets a message apart from whatever a start-up hook printed before the worker took over

# From a rank to the helper process that reaches the other ranks.
NEW_STORE = b"new store\n"  # asks for an empty store, on a port of its own, for one group's case
CLOSE = b"close\n"
LINGER = 10.0


class Ending(str, Enum):
    RETURNED = "returned"
    FAILED = "failed"
    SKIPPED = "skipped"
    RAISED = "raised"  # an ordinary exception: the only ending that `raises` accepts
    DIED = "died"  # a crash, an exit, a timeout or an interruption
    DECLINED = "declined"  # not begun, as it must not see what an earlier case has left in this worker


@dataclass
class Reply:
    ending: Ending = Ending.DIED
    message: str = ""
    details: str = ""
    values: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    applicable: bool = True
    devices: list[str] = field(default_factory=list)  # at fault, where the check names them
    trouble: str = ""  # a `Trouble`, where the worker or its supervisor knows which
    begun: bool = False  # the imports were over, and the work on the device had started
    stdout: str = ""
    stderr: str = ""
    seconds: float = 0.0
    longest_stall: float = 0.0  # seconds without a sign of life, where those were watched for
