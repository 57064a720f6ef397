"""The JSON schemas: loaded, with their references written out."""

from functools import cache
from typing import Any

from runner.core.resources import read_schema

Schema = dict[str, Any]


@cache
def _suite_file() -> Schema:
    return read_schema("suite")


def inline(schema: Any, local: Schema | None = None) -> Any:
    """Replaces each `$ref` by the definition it names, the schema's own or the suite's. Keys beside it win."""
    if isinstance(schema, list):
        return [inline(item, local) for item in schema]
    if not isinstance(schema, dict):
        return schema
    local = schema.get("$defs", local)
    written = {key: inline(value, local) for key, value in schema.items() if key not in ("$ref", "$defs")}
    if "$ref" not in schema:
        return written
    found = _suite_file()["$defs"] | (local or {})
    for step in schema["$ref"].partition("#/$defs/")[2].split("/"):
        found = found[step]
    return inline(found, local) | written


@cache
def suite_schema() -> Schema:
    return inline(_suite_file())


@cache
def definition(name: str) -> Schema:
    return inline(_suite_file()["$defs"][name])


def types_of(schema: Schema) -> list[str]:
    kind = schema.get("type", [])
    return [kind] if isinstance(kind, str) else kind
