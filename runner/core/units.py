"""Formats quantities as text."""

UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def format_bytes(count: float, style: str = ".4g", unit: str | None = None) -> str:
    """Returns a size in the given unit or, by default, in the largest unit that it reaches."""
    power = UNITS.index(unit) if unit else min(max(0, int(count).bit_length() - 1) // 10, len(UNITS) - 1)
    return f"{count / 1024**power:{style}} {UNITS[power]}"


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, as in `1 case` or `2 cases`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
