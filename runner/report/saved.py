"""Results as JSON and back, in the format of `schemas/report.schema.json`."""

import json
from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from runner import __version__
from runner.core.encoding import NotText, json_safe
from runner.core.results import ExitCode, Outcome, Results
from runner.core.secrets.redaction import Redactor
from runner.core.stored.reading import Limits, OverLimit

FORMAT = 1
LIMITS = Limits(size=2**30, depth=100, pipes=True)
KINDS = {
    str: "text",
    int: "a whole number",
    float: "a time in seconds",
    bool: "true or false",
    list: "a list",
    dict: "a mapping",
}

Reader = Callable[[Any], Any]


class NotResults(ValueError):
    """The text is not saved results that this version can read."""


class _Misfit(Exception):
    """A value of the wrong type. The path grows as it rises, so that good files pay nothing for it."""

    path = ""


def render(results: Results, merged_from: Sequence[str] = ()) -> str:
    """Returns the results as JSON. `merged_from` names the files from which `runner report` has made them."""
    counts = results.counts
    document = {
        "format": FORMAT,
        "runner": __version__,
        **({"derived": True, "merged_from": merged_from} if merged_from else {}),
        "exit_code": results.exit_code,
        "summary": {outcome.value: counts[outcome] for outcome in Outcome},
        **_fields(results),
    }
    return json.dumps(document, default=_fields) + "\n"


def merged_from(path: str) -> set[str]:
    """Returns what `render` was given as `merged_from` for this file. It is empty for any other file."""
    try:
        return set(LIMITS.parse(LIMITS.read(path))["merged_from"])
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def parse(text: str) -> Results:
    """Reads what `render` has written. Keys that this version does not know are ignored."""
    try:
        document = LIMITS.parse(text)
    except OverLimit as error:
        raise NotResults(str(error)) from None
    except ValueError as error:
        raise NotResults(f"not JSON ({error}); results are saved with --json") from None
    if not isinstance(document, dict) or type(document.get("format")) is not int or document["format"] < 1:
        raise NotResults("not saved results: there is no format number; results are saved with `runner run --json`")
    if document["format"] > FORMAT:
        raise NotResults(f"saved in format {document['format']}, and this runner reads up to {FORMAT}; upgrade it")
    try:
        results: Results = _read_results(document)
    except _Misfit as error:
        raise NotResults(f"damaged results: {error.path.lstrip('.')} {error}") from None
    if results.stopped is ExitCode.OK:
        raise NotResults("damaged results: stopped is 0, which would pass any failure")
    return results


def load(path: str, redact: Redactor | None = None) -> Results:
    """Reads saved results. `redact` removes the secrets that the release or machine which wrote them missed."""
    try:
        text = LIMITS.read(path)
        return redact(parse(text)) if redact and redact.finds(text) else parse(text)
    except OSError as error:
        raise NotResults(f"cannot read {path}: {error.strerror}") from None
    except (NotResults, OverLimit, NotText) as error:
        raise NotResults(f"{path}: {error}") from None


def _fields(record: Any) -> dict[str, Any]:
    """Returns a record's fields. Only a case's `values` and a host's `facts` can hold a NaN, which JSON cannot."""
    found = {name: getattr(record, name) for name in record.__match_args__}
    for name in found.keys() & {"values", "facts"}:
        found[name] = json_safe(found[name])
    return found


def _reader(kind: Any) -> Reader:
    """Checks and converts JSON by the records' own annotations: jsonschema would take a minute over a large cluster."""
    if is_dataclass(kind):
        return _record_reader(kind)
    if get_origin(kind) is UnionType:
        (present,) = (_reader(option) for option in get_args(kind) if option is not NoneType)
        return lambda value: None if value is None else present(value)
    if get_origin(kind) is tuple:
        item = _reader(get_args(kind)[0])
        return lambda value: tuple([_at(index, item, each) for index, each in enumerate(_plain(list, value))])
    if get_origin(kind) is dict and get_args(kind)[1] is not Any:
        item = _reader(get_args(kind)[1])
        return lambda value: {key: _at(key, item, each) for key, each in _plain(dict, value).items()}
    if get_origin(kind) is None and issubclass(kind, Enum):
        return lambda value: _member(kind, value)
    plain = get_origin(kind) or kind
    return lambda value: _plain(plain, value)


def _record_reader(kind: Any) -> Reader:
    readers = {field.name: _reader(field.type) for field in fields(kind)}
    ready = {(field.name, plain) for field in fields(kind) for plain in _needs_no_reading(field.type)}
    required = {field.name for field in fields(kind) if field.default is field.default_factory is MISSING}

    def read(value: Any) -> Any:
        if absent := required - _plain(dict, value).keys():
            raise _Misfit(f"has no {min(absent)!r}")
        known = {key: item for key, item in value.items() if key in readers}
        for key, item in known.items():
            if (key, type(item)) not in ready:
                known[key] = _at(key, readers[key], item)
        return kind(**known)

    return read


def _needs_no_reading(kind: Any) -> list[type]:
    """Returns the JSON types that a field takes as they are. That covers most of a file, so it is worth a short cut."""
    options = get_args(kind) if get_origin(kind) is UnionType else [dict if kind == dict[str, Any] else kind]
    return [option for option in options if option in (str, int, bool, dict, NoneType)]


def _at(key: str | int, read: Reader, value: Any) -> Any:
    try:
        return read(value)
    except _Misfit as error:
        error.path = (f"[{key}]" if isinstance(key, int) else f".{key}") + error.path
        raise


def _plain(kind: type, value: Any) -> Any:
    if (type(value) in (int, float) and 0 <= value < 1e15) if kind is float else type(value) is kind:
        return value
    raise _Misfit(f"is not {KINDS[kind]}")


def _member(kind: type[Enum], value: Any) -> Enum:
    try:
        return kind(value)
    except ValueError:
        raise _Misfit(f"is not one of {', '.join(str(member.value) for member in kind)}") from None


_read_results = _reader(Results)
