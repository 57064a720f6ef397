"""Rounding the numbers of a recorded call, so that a workload keeps no exact value of the job's data.

A rounded number is a power of two, or 1.5 times one, so it tells only a value's sign and rough size. The sizes, dims
and other integer options of a call stay as they are. They describe the call, and it would not be valid without them.
An integer that picks a place, such as a token's id, is data, and any smaller one is as valid.
"""

import math
import re
from typing import Any

from runner.worker.pytorch import compat

# Float options that stay too: they are a model's constants, or must agree with its shapes.
CONSTANTS = re.compile(r"eps(ilon)?|beta[12]|momentum|scales(_[dhw])?|scale_factors")
PLACES = ("index", "shifts", "start")
WHOLE_AXIS = 2**62  # the end of a slice that names none is larger


def rounded(value: Any, away_from_zero: bool = False) -> Any:
    """Round towards zero, unless asked otherwise. The type and the sign stay, and so do 0, 1, 2 and 0.5."""
    if isinstance(value, complex):
        return complex(rounded(value.real), rounded(value.imag))
    if isinstance(value, (list, tuple)):
        return [rounded(item) for item in value]
    if type(value) is int:
        dropped_bits = max(value.bit_length() - 2, 0)
        size = abs(value) >> dropped_bits << dropped_bits
        return size if value > 0 else -size
    if not isinstance(value, float) or not math.isfinite(value):
        return value
    fraction, exponent = math.frexp(abs(value))  # the fraction is from 0.5 to 1
    quarters = math.ceil(4 * fraction) if away_from_zero else math.floor(4 * fraction)
    return math.copysign(float(f"{math.ldexp(quarters / 4, exponent):.2g}"), value)


def with_rough_numbers(op: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Round the Python numbers that may have come from data, such as the factor in `x * loss.item()`."""
    types = {argument.name: str(argument.type) for argument in compat.schema_of(op).arguments}
    rough = {name: value if _is_option(name, types[name]) else rounded(value) for name, value in arguments.items()}
    if op.overloadpacket.__name__ == "arange":  # its end sets the result's length, which is a size like any other
        length = math.ceil((arguments["end"] - arguments.get("start", 0)) / arguments.get("step", 1))
        rough["end"] = type(arguments["end"])(0) + rough.get("start", 0) + length * rough.get("step", 1)
    elif type(arguments.get("start")) is int and type(arguments.get("end")) is int:  # a slice keeps its length
        if 0 <= arguments["start"] <= arguments["end"] < WHOLE_AXIS:
            rough["end"] -= arguments["start"] - rough["start"]
        else:  # it reaches the end of its axis, so its start follows from the shapes
            rough["start"] = arguments["start"]
    return rough


def _is_option(name: str, kind: str) -> bool:
    return ("int" in kind.lower() and name not in PLACES) or bool(CONSTANTS.fullmatch(name))


def rough_bound(bound: int, sizes: set[int]) -> int:
    """Round a bound of an integer tensor towards zero, so that indices stay valid.

    It stops at any of `sizes` on the way, which the record shows anyway. So indices that reach the last row of a table
    still do, offsets still end at the length of their input, and a loss still ignores its -100.
    """
    nearer = (size for size in sizes if 0 < size <= bound or bound <= size < 0)
    return int(max([rounded(bound), *nearer], key=abs))
