"""What kind of thing went wrong in a case. It is noted where it is known, so that nobody has to read a message."""

from enum import Enum


class Trouble(str, Enum):
    # These prove the machine bad.
    WRONG = "wrong"
    UNMET = "unmet"  # an expectation of the suite
    MISSING = "missing"
    FATAL = "fatal"  # by the driver's own account
    REPEATED_CRASH = "repeated-crash"
    REPEATED_HANG = "repeated-hang"
    DEAD = "dead"  # the device's error came again in a new process

    # These would, if they happened again.
    CRASH = "crash"
    HANG = "hang"
    DEVICE_ERROR = "device-error"

    # These say nothing against it.
    ERROR = "error"  # any other exception
    SETUP = "setup"  # the Python environment, a setting, or torch itself
    MODEL = "model"
    USAGE = "usage"  # the suite or the command line
    BUSY = "busy"
    MEMORY = "memory"
    TIMEOUT = "timeout"  # it was still working
    SLOW = "slow"  # it passed, but showed no sign of life for a long time on the way
    KILLED = "killed"  # or stopped, from outside
    INTERRUPTED = "interrupted"
    DEADLINE = "deadline"
    SILENT = "silent"  # a host's results are missing or old


WHEN_REPEATED: dict[str, Trouble] = {
    Trouble.CRASH: Trouble.REPEATED_CRASH,
    Trouble.HANG: Trouble.REPEATED_HANG,
    Trouble.DEVICE_ERROR: Trouble.DEAD,
}
PROOF = frozenset({Trouble.WRONG, Trouble.UNMET, Trouble.MISSING, Trouble.FATAL, *WHEN_REPEATED.values()})
