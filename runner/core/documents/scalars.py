"""Typed text to values: numbers, flags, durations, sizes and the other formats that schemas name."""

import math
import re
from collections.abc import Callable
from typing import Any

from runner.core.documents.problems import quote, suggest

NUMBER = r"[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,4})?"
FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
INFINITIES = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf}
SECONDS = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
SECONDS |= {"d": 86400, "day": 86400}
BYTES = {"": 1, "b": 1}
for power, prefix in enumerate("kmgt", start=1):
    BYTES |= {f"{prefix}b": 1000**power, f"{prefix}ib": 1024**power, f"{prefix}i": 1024**power}


def fold(word: str) -> str:
    """Returns the spelling by which the product's own words are recognised."""
    return word.strip().lower().replace("_", "-")


def number(text: str) -> int | float:
    text = text.strip()
    if len(text) < 100 and re.fullmatch(NUMBER, text):
        digits = text.replace("_", "")
        value = int(digits) if re.fullmatch(r"[-+]?\d+", digits) else float(digits)
        if math.isfinite(value):
            return value
    advice = "use a point for decimals and no separators" if re.search(r"\d,\d", text) else "write one like 3 or 1e-5"
    if text.startswith("("):
        advice = "a list goes in square brackets, as in [2, 4]"
    raise ValueError(f"{quote(text)} is not a finite number; {advice}")


def integer(text: str) -> int:
    value = number(text)
    if value != int(value):
        raise ValueError(f"{quote(text)} is not a whole number")
    return int(value)


def flag(text: str) -> bool:
    if fold(text) not in FLAGS:
        raise ValueError(f"{quote(text)} is neither true nor false")
    return FLAGS[fold(text)]


def untyped(text: str) -> Any:
    """Converts an unquoted scalar that no schema describes, such as a model's argument."""
    lowered = text.lower()
    if lowered in FLAGS or lowered in INFINITIES:
        return FLAGS.get(lowered, INFINITIES.get(lowered))
    try:
        return number(text)
    except ValueError:
        return text


def duration(text: str) -> float:
    part = r"(\d+\.?\d*(?:e-?\d)?|\.\d+) *([a-z]*) *"
    lowered = text.strip().lower()
    if len(lowered) < 30 and re.fullmatch(rf"(?:[\d.]+ *[a-z]+ *)*{part}", lowered):
        parts = [(float(n), u if u in SECONDS else u.removesuffix("s")) for n, u in re.findall(part, lowered)]
        if all(unit in SECONDS and (unit or len(parts) == 1) for _, unit in parts):
            return sum(amount * SECONDS[unit] for amount, unit in parts)
    raise ValueError(f"{quote(text)} is not a duration; write one like 30s, 5m, 1h30m or 300")


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d\d?)?) *([a-z]*)", text.strip().lower()[:100])
    if not match or match[2] not in BYTES:
        raise ValueError(f"{quote(text)} is not a size; write one like 14GB (powers of 1000) or 14 GiB (of 1024)")
    return round(float(match[1]) * BYTES[match[2]])


def reference(text: str) -> str:
    text = text.strip()
    parts = re.split(r"[.:]", text)
    if len(parts) < 2 or text.count(":") > 1 or not all(part.isidentifier() for part in parts):
        raise ValueError(f"{quote(text)} cannot be imported; write package.module:Name, and give its folder as `path`")
    if parts[0] == "__main__":
        raise ValueError(
            f"{parts[-1]} is defined in __main__, which is this script or notebook, and cases run in other processes; "
            "move it to a module (in a notebook, start its cell with `%%writefile mine.py`) and write "
            f"mine:{parts[-1]}, or check it in this process with runner.testing.run_check"
        )
    return text


def function(text: str) -> str:
    """Accepts what can be imported, and also the name of a custom op, such as `mine::rms`."""
    return text.strip() if re.fullmatch(r"\w+::\w+(\.\w+)?", text.strip()) else reference(text)


def requirement(text: str) -> str:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        Requirement(text)
    except InvalidRequirement:
        raise ValueError(f'{quote(text)} is not a distribution; write one like triton or "triton>=3"') from None
    return text.strip()


def tag(text: str) -> str:
    if "," in text:
        raise ValueError(f"a tag cannot hold a comma{suggest(text, ())}")
    return text


FORMATS: dict[str, Callable[[str], Any]] = {
    "duration": duration,
    "bytes": size,
    "reference": reference,
    "function": function,
    "requirement": requirement,
    "tag": tag,
}
TYPES: dict[str, Callable[[str], Any]] = {"integer": integer, "number": number, "boolean": flag, "string": str}
