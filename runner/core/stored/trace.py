"""The trace of one process of a watched job: a line of JSON for each result. `schemas/job-record.schema.json` has it.

The job writes it into the session's folder. `--record` keeps it, and `--against` compares it with a kept one.
"""

import zlib
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

SUFFIX = ".trace"  # of the file in the session's folder
DEFAULT_STEPS = 10
# A trace takes no more results of ops once it has the first number of bytes, and nothing at all from the second on.
FULL, MAX_BYTES = 120 * 2**20, 128 * 2**20
WITH_STATE = "parameters with a state"  # This count is among the options of an optimizer.
# The weights are also kept without their vectors, under this name. A bias whose gradient is only rounding noise moves
# differently in each run under Adam, which would hide a later change in the other weights.
MATRICES = "matrices"
PROJECTIONS = 16  # A sketch has at most this many numbers.


class Role(str, Enum):
    """Where a result comes from. The last six are taken whatever ops a run uses, so all runs have them in common."""

    OP = "op"
    COPY = "copy"  # The op copies or casts one tensor.
    RANDOM = "random"  # The op draws random numbers.
    GRAPH = "graph"  # A compiled graph has returned it or written it.
    CONSTANTS = "constants"  # It has the floats among the arguments of a call in a compiled graph, and no tensor.
    MASKED_ROWS = "masked rows"  # It is 1 if its call, an attention or a softmax, has a row that is wholly masked.
    INPUT = "input"  # No op has made it: it comes from a file, from Python or from another process.
    PART = "part"  # It is a slice of a result, or was written piece by piece.
    UNSEEN = "unseen"  # Code that is not seen has made it, such as a compiled backward pass or a Triton kernel.
    SENT = "sent"
    RECEIVED = "received"
    LOSS = "loss"
    OPTIMIZER = "optimizer"  # It has the options of a group of parameters, and no tensor.
    GRADIENT = "gradient"
    WEIGHT = "weight"
    STATE = "state"
    ALL_WEIGHTS = "all weights"


class Growth(str, Enum):
    """How much an op can enlarge a relative difference in its inputs. `parting/limits.py` has the formulas."""

    SCALES = "scales"
    ADDS = "adds"
    SUMS = "sums"
    PRODUCT = "product"
    EXPONENTIAL = "exponential"
    STEEP = "steep"
    JUMPS = "jumps"
    UNBOUNDED = "unbounded"
    ORDINARY = "ordinary"


class Phase(str, Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


class Result(NamedTuple):
    """One tensor. Its number is its place among the results of its trace."""

    step: int  # This counts from 1.
    call: int  # The results of one call have the same number here.
    role: str
    op: str
    name: str  # This says which of the call's results it is.
    phase: str
    module: str
    file: str
    line: int
    code: int  # This is a 16-bit checksum of the line's text, which stays the same if the line moves.
    inputs: Sequence[int] = ()  # These are the numbers of the results that it was computed from.
    parameters: Sequence[int] = ()  # These are the ones among them that were read as a module's parameters.
    options: Mapping[str, Any] = {}
    growth: str = Growth.SCALES
    draws: str = ""  # For a random op, this is a hash of the generator's state before the call.
    device: str = ""
    dtype: str = ""
    shape: Sequence[int] = ()
    roundoff: float = 0.0  # This is the unit roundoff of its dtype, and 0 for integers.
    shortened: float = 0.0  # This is the roundoff of a product's operands, if the job has asked for TF32 or the like.
    fingerprint: str = ""  # This is a hash of its bits. It is empty if the tensor could not be read.
    norm: float | None = None  # It has two digits. Integers and tensors that are not finite have neither this,
    sketch: str = ""  # nor these random projections, which are little-endian float32 in Base64.


def checksum(text: str) -> int:
    """Returns 16 bits that tell most texts apart, and give none away."""
    return zlib.crc32(ascii(text).encode()) % 2**16
