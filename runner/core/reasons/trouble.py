"""What kind of thing went wrong in a case. The code that knows records it, so no other has to parse a message."""

from enum import Enum


class Trouble(str, Enum):
    # These prove that the machine is bad.
    WRONG = "wrong"  # A result is wrong.
    UNMET = "unmet"  # An expectation of the suite is not met.
    MISSING = "missing"  # A device that the machine should have is gone.
    FATAL = "fatal"  # The driver itself reports a fatal error.
    REPEATED_CRASH = "repeated-crash"
    REPEATED_HANG = "repeated-hang"
    DEAD = "dead"  # The device's error came again in a new process.

    # These prove that the machine is bad only if they happen again.
    CRASH = "crash"
    HANG = "hang"
    DEVICE_ERROR = "device-error"

    # These say nothing against the machine.
    ERROR = "error"  # The case raised an exception that fits no other kind.
    SETUP = "setup"  # The Python environment, a setting or torch itself is at fault.
    MODEL = "model"  # The user's model is at fault.
    USAGE = "usage"  # The suite or the command line is at fault.
    BUSY = "busy"
    MEMORY = "memory"
    TIMEOUT = "timeout"  # The case was still working when its time ran out.
    SLOW = "slow"  # The case passed, but showed no sign of life for a long time on the way.
    KILLED = "killed"  # The process was killed or stopped from outside.
    INTERRUPTED = "interrupted"
    DEADLINE = "deadline"
    SILENT = "silent"  # A host's results are missing or old.


# A trouble that happens again becomes the one that this table gives.
WHEN_REPEATED: dict[str, Trouble] = {
    Trouble.CRASH: Trouble.REPEATED_CRASH,
    Trouble.HANG: Trouble.REPEATED_HANG,
    Trouble.DEVICE_ERROR: Trouble.DEAD,
}
# These troubles prove that the machine is bad.
PROOF = frozenset({Trouble.WRONG, Trouble.UNMET, Trouble.MISSING, Trouble.FATAL, *WHEN_REPEATED.values()})
