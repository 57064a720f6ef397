"""Located errors in a suite, gathered so that the user sees them all in one go."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

MAX_PROBLEMS = 50
EXCERPT_WIDTH = 100


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    text: str = ""

    @cached_property
    def lines(self) -> list[str]:
        return re.split("\r\n|[\n\r\x85\u2028\u2029]", self.text)  # the breaks that YAML counts


@dataclass(frozen=True)
class Problem:
    source: Source
    message: str
    line: int | None = None  # both count from 0
    column: int = 0

    def __str__(self) -> str:
        if self.line is None:
            return f"{self.source.name}: {self.message}"
        head = f"{self.source.name}:{self.line + 1}:{self.column + 1}: {self.message}"
        if self.line >= len(self.source.lines):
            return head
        start = max(0, self.column - EXCERPT_WIDTH + 20)
        excerpt = self.source.lines[self.line][start : start + EXCERPT_WIDTH].replace("\t", " ")
        indent = sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in excerpt[: self.column - start])
        return f"{head}\n{self.line + 1:>5} | {excerpt}\n      | {' ' * indent}^"


class SuiteError(Exception):
    """A suite or a selection that cannot be run."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__("\n".join(map(str, self.problems)))


class Problems:
    def __init__(self) -> None:
        self._found: dict[Problem, None] = {}
        self.count = 0  # repeats included, so that a caller can tell whether a step went wrong

    def add(self, problem: Problem) -> None:
        self.count += 1
        self._found[problem] = None
        if len(self._found) >= MAX_PROBLEMS:
            raise SuiteError([*self._sorted(), Problem(problem.source, f"stopped after {MAX_PROBLEMS} errors")])

    def refuse(self, problem: Problem) -> SuiteError:
        """Returns the error to raise when there is no reading on."""
        self._found[problem] = None
        return SuiteError(self._sorted())

    def raise_any(self) -> None:
        if self._found:
            raise SuiteError(self._sorted())

    def _sorted(self) -> list[Problem]:
        files = list(dict.fromkeys(problem.source.name for problem in self._found))
        return sorted(self._found, key=lambda p: (files.index(p.source.name), p.line or 0, p.column))


def quote(text: object) -> str:
    """Returns a user's text, short enough for a message."""
    text = str(text)
    return repr(text if len(text) <= 80 else text[:77] + "...")


def suggest(word: str, choices: Iterable[object]) -> str:
    """Returns the end of a message about an unknown word: the nearest choice, else the choices."""
    if "," in word and len(word) <= 80:
        return f"; a list needs brackets: [{word}]"
    names = [str(choice) for choice in choices][:1000]
    if close := difflib.get_close_matches(word[:100].lower(), names, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; choose from {', '.join(names[:30])}" if names else ""
