"""Keeping secrets out of the console and the reports, even where a model prints one or a message cuts one short."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from itertools import pairwise
from typing import Any, TypeVar

from runner.core.secrets import detection
from runner.core.secrets.detection import CREDENTIAL, MIN_LENGTH

PLACEHOLDER = "[redacted]"
CUT = re.compile(r"\s?\[\.\.\.(?: [\d,]+ bytes left out \.\.\.)?\]\s?|\.\.\.|…")  # where a text has lost a part
ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
MIN_SHORT = 4  # a secret that was cut short is recognised by this many characters of its start or its end
LONG_WORD = 16  # a piece of a secret that reads as a plain word is hidden only from this length
ASSIGNMENT = re.compile(r"([\w.-]+)[=:](.+)", re.DOTALL)
# Secrets that nobody has declared, known by their place. Each has a mark without which it need not be searched for.
PLACES = {
    "://": re.compile(
        r"://(?:[^/:@\s]*:([^/\s\"']+)@|([^/:@\s\"']{16,})@"
        rf"|{detection.UNESCAPED}|[^/:@\s]*:(?!\d+\b)([^/@\s]+?)\s?\[?\.\.\.)"
    ),
    "...]": re.compile(r"\.\.\.\]\n([^/@\s]+)@"),
    "Bearer ": re.compile(r"Bearer ([\w.~+/=-]{16,})"),
}
SET = re.compile(r"--set[ =]'?([\w.-]+)=([^\s&'\"\\]+)")  # in a command line
# A value after a credential's name, as in a quoted line of code: `TOKEN=abc`, `token = "abc"` or `"token": "abc"`.
NAMED = rf"""(?i){detection.CREDENTIAL_ENDING}(?:["'\]]* ?[=:] ?["']([^"'\n$]+)["']|=(?![$<{{])([^\s&'"`\\]+))"""
NAMED_SIGN = re.compile(r"""(?:token|secret|pass(?:word|wd|phrase)|key|credentials?|authorization)[\d_"'\] ]*[=:]""")
# These fields of a result hold only words of our own. Code reads them, so they stay even if a password is `cpu`.
OWN_FIELDS = {"check", "target", "device", "rank", "trouble", "rule", "started"}

Record = TypeVar("Record")
Span = tuple[int, int]


class Redactor:
    """Knows the environment's secrets from the start, and learns others as a command line and suites are read."""

    def __init__(self, *extra: Mapping[str, str]) -> None:
        self._known: set[str] = set()
        self._spellings: set[str] = set()
        self._signs: re.Pattern[str] | None = None
        for env in (os.environ, *extra):
            for name, value in env.items():
                self.learn_urls(value)
                if detection.in_environment(name, value):
                    self._add(value)

    def learn(self, name: str, value: str, variable: bool = True) -> None:
        """Learns a value that a suite or a command line gives under this name, if it is a secret."""
        self.learn_urls(value)
        if detection.in_suite(name, value, variable):
            self._add(value)

    def learn_urls(self, text: str) -> None:
        for secret in detection.url_secrets(text):
            self._add(secret)

    def learn_words(self, words: Iterable[str]) -> None:
        """Learns from a command line: `NAME=VALUE`, `--name VALUE` and URLs, also in the argument of `sh -c`."""
        words = list(words)
        for flag, value in pairwise(words):
            if flag.startswith("-") and "=" not in flag and not value.startswith("-"):
                self.learn(flag.lstrip("-"), value)
        for word in words:
            self.learn_urls(word)
            if match := ASSIGNMENT.fullmatch(word.removeprefix("--set=").lstrip("-")):
                self.learn(match[1], match[2])
            if " " in word:
                try:
                    inner = shlex.split(word)
                except ValueError:  # a quote is never closed
                    inner = [part.strip("'\"") for part in word.split()]
                if len(inner) > 1:
                    self.learn_words(inner)

    def __call__(self, record: Record) -> Record:
        """Returns a copy of a text, or of a record of any depth, with each secret replaced."""
        return self._redacted(record)

    def variable(self, name: str, value: str) -> str:
        """Returns a variable's value. That of a credential is hidden however short it is."""
        return PLACEHOLDER if value and (CREDENTIAL.search(name) or detection.PASSWORD.search(name)) else self(value)

    def masked(self, text: str) -> str:
        """Returns the text with stars for each secret, so that everything else stays in its column."""
        characters = list(text)
        for start, end in self._spans(text):
            characters[start:end] = re.sub(".", "*", text[start:end])
        return "".join(characters)

    def finds(self, text: str) -> bool:
        """Returns whether the text holds a secret. One search of a file is far quicker than one of each value."""
        return bool(self._spans(text))

    def _suspects(self, text: str) -> bool:
        if self._signs is None:
            ends = {end for form in self._spellings for end in (form[:MIN_SHORT], form[-MIN_SHORT:])}
            self._signs = re.compile("|".join(map(re.escape, {*ends, *PLACES, "--set"})))
        return bool(self._signs.search(text) or NAMED_SIGN.search(text.lower()))

    def _add(self, secret: str) -> None:
        if secret not in self._known:
            self._known.add(secret)
            self._spellings |= detection.spellings(secret)
            self._signs = None

    def _redacted(self, value: Any) -> Any:
        if not value or isinstance(value, (Enum, float)):
            return value
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, int):  # a suite reads a secret of digits as a number
            return PLACEHOLDER if str(value) in self._known else value
        if isinstance(value, dict):
            return {key if _is_short_word(key) else self._redacted(key): self(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return type(value)(map(self._redacted, value))
        if is_dataclass(value) and not isinstance(value, type):
            parts = {field.name: part for field in fields(value) if (part := getattr(value, field.name))}
            redacted = {name: part if name in OWN_FIELDS else self._redacted(part) for name, part in parts.items()}
            return value if redacted == parts else replace(value, **redacted)
        return value

    def _text(self, text: str) -> str:
        if "\x1b" in text and self._spans(plain := ESCAPE_SEQUENCE.sub("", text)):
            text = plain  # a highlighter may colour a part of a secret, and the reports drop the colours
        if not self._suspects(text):
            return text
        parts: list[str] = []
        done = 0
        for start, end in sorted(self._spans(text)):
            if start > done or not parts:
                parts += [text[done:start], PLACEHOLDER]
            done = max(done, end)
        return "".join([*parts, text[done:]]) if parts else text

    def _spans(self, text: str) -> list[Span]:
        if not self._suspects(text):
            return []
        spans = [span for form in self._spellings for span in _occurrences(form, text)]
        for mark, place in PLACES.items():
            spans += [match.span(match.lastindex or 0) for match in place.finditer(text)] if mark in text else []
        spans += [match.span(2) for match in detection.QUERY.finditer(text) if detection.in_query(*match.groups())]
        for match in re.finditer(NAMED, text) if NAMED_SIGN.search(text.lower()) else ():
            group = match.lastindex or 0
            if not detection.ORDINARY.fullmatch(match[group].rstrip(",.)")):
                spans.append(match.span(group))
        return spans + [match.span(2) for match in SET.finditer(text) if CREDENTIAL.search(match[1])]


def _is_short_word(key: object) -> bool:
    """Returns whether a key is one that code may look up, such as `error` or `python`."""
    return isinstance(key, str) and len(key) < MIN_LENGTH and key.isalpha()


def _occurrences(secret: str, text: str) -> Iterator[Span]:
    """Yields where the secret is, whole or as a start or an end that was cut off."""
    if len(secret) < MIN_LENGTH:
        pattern = re.escape(secret)
        if not detection.is_distinctive(secret):  # only as a whole word, and not as the digits of a decimal number
            pattern = rf"(?:(?<![^\W_])(?<!\d\.)|(?<=\\[nrt])){pattern}(?![^\W_]|\.\d)"
        yield from (match.span() for match in re.finditer(pattern, text))
        return
    for start in _positions(secret[:MIN_SHORT], text):
        end = start + _shared(secret, text[start : start + len(secret)])
        if _gives_away(secret, text[start:end]) or CUT.match(text, end):
            yield start, end
    for end in (position + MIN_SHORT for position in _positions(secret[-MIN_SHORT:], text)):
        start = end - _shared(secret[::-1], text[max(0, end - len(secret)) : end][::-1])
        if _gives_away(secret, text[start:end]) or text.endswith(("...", "…", "...]\n"), 0, start):
            yield start, end


def _shared(secret: str, text: str) -> int:
    """Returns the length of the common prefix of the secret and the text."""
    return next((index for index, character in enumerate(text) if character != secret[index]), len(text))


def _positions(part: str, text: str) -> Iterator[int]:
    position = -1
    while (position := text.find(part, position + 1)) >= 0:
        yield position


def _gives_away(secret: str, piece: str) -> bool:
    """Returns whether a piece of a secret is recognisable even with no sign of a cut beside it."""
    if piece == secret:
        return True
    if secret.startswith(("/", "~", "http")):  # the rest of a path or an address is found in many others
        return False
    return len(piece) >= (LONG_WORD if piece.isalpha() and piece[1:].islower() else MIN_LENGTH)
