"""Rounds the numbers of a recorded call, so that a workload keeps no exact value of the job's data.

A rounded number is a power of two, or 1.5 times one, so it reveals only a value's sign and rough size. A call's sizes,
dims and other integer options stay as they are, since the call would not be valid without them. An integer that picks
a position, such as a token's id, is data, and any smaller one is just as valid.
"""

import math
import re
from typing import Any

from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Kwargs
from runner.worker.verify.op import OpTraits

# Float arguments with these names are not rounded, because they are a model's constants or must agree with its shapes.
CONSTANT_ARGUMENTS = re.compile(r"eps(ilon)?|beta[12]|momentum|scales(_[dhw])?|scale_factors")
# Integer arguments with these names pick a position, so they are rounded.
POSITION_ARGUMENTS = ("index", "shifts", "start")
# For an open-ended slice such as `x[3:]`, torch passes an end that is larger than this.
OPEN_END = 2**62


def rounded(value: Any, away_from_zero: bool = False) -> Any:
    """Rounds a number, by default towards zero. Its type and sign do not change, and nor do 0, 0.5, 1 and 2."""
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
    fraction, exponent = math.frexp(abs(value))  # The fraction is between 0.5 and 1.
    quarters = math.ceil(4 * fraction) if away_from_zero else math.floor(4 * fraction)
    return math.copysign(float(f"{math.ldexp(quarters / 4, exponent):.2g}"), value)


def with_rough_numbers(traits: OpTraits, arguments: Kwargs) -> Kwargs:
    """Rounds the Python numbers that may have come from data, such as the factor in `x * loss.item()`."""
    types = {argument.name: str(argument.type) for argument in compat.schema_of(traits.op).arguments}
    rough = {name: value if _is_option(name, types[name]) else rounded(value) for name, value in arguments.items()}
    if traits.makes_range:  # Its end sets the result's length, which is a size and must stay.
        length = math.ceil((arguments["end"] - arguments.get("start", 0)) / arguments.get("step", 1))
        rough["end"] = type(arguments["end"])(0) + rough.get("start", 0) + length * rough.get("step", 1)
    elif type(arguments.get("start")) is int and type(arguments.get("end")) is int:  # A slice keeps its length.
        if 0 <= arguments["start"] <= arguments["end"] < OPEN_END:
            rough["end"] -= arguments["start"] - rough["start"]
        else:  # The slice reaches the end of its axis, so the shapes reveal its start anyway.
            rough["start"] = arguments["start"]
    return rough


def _is_option(name: str, type_name: str) -> bool:
    return ("int" in type_name.lower() and name not in POSITION_ARGUMENTS) or bool(CONSTANT_ARGUMENTS.fullmatch(name))


def rough_bound(bound: int, sizes: set[int]) -> int:
    """Rounds a bound of an integer tensor towards zero, so that indices stay valid.

    The bound stops at any of `sizes` on the way, since the record shows those anyway. So indices still reach the last
    row of a table, offsets still end at the length of their input, and a loss still ignores its -100.
    """
    nearer = (size for size in sizes if 0 < size <= bound or bound <= size < 0)
    return int(max([rounded(bound), *nearer], key=abs))
