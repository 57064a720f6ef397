"""Nodes to validated values.

The schema says what type each value has, so `2.10` stays a version, `"3"` becomes a number and `CUDA` a target.
The values are then validated against the same schema, and each error is traced back to its node.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from runner.core.documents import scalars
from runner.core.documents.nodes import Node
from runner.core.documents.problems import Problems, quote, suggest
from runner.core.documents.schema import Schema, types_of
from runner.core.stored.workload import read_calls

INVALID: Any = object()  # a value whose error has been reported
Trail = tuple[str | int, ...]
NOUNS = {"object": "a mapping", "array": "a list", "string": "text", "boolean": "true or false", "integer": "a number"}
COMPLAINTS = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be more than {}",
    "minItems": "needs at least {} value(s)",
    "maxItems": "takes at most {} value(s)",
    "minLength": "is empty",
    "minProperties": "is empty",
    "maxLength": "is longer than {} characters",
}


class Reader:
    """Reads the nodes of one file; `folder` is what its paths are relative to."""

    def __init__(
        self, folder: Path, problems: Problems, formats: Mapping[str, Callable[[str], Any]] | None = None
    ) -> None:
        self.formats = {**scalars.FORMATS, **(formats or {})}
        self.folder = folder
        self.problems = problems
        self._validators: dict[int, tuple[Draft202012Validator, set[str]]] = {}
        self._spellings: dict[int, tuple[Schema, dict[str, str]]] = {}

    def fail(self, node: Node, message: str) -> Any:
        if node.value is not None:
            self.problems.add(node.problem(message))
        return INVALID

    def fields(self, node: Node, schema: Schema, unknown: str = "key {}") -> dict[str, Node]:
        """Returns a mapping's values under their proper keys. `unknown` words the error about any other key."""
        if not isinstance(node.value, dict):
            if not node.null:
                self.fail(node, f"expected a mapping of keys to values, found {_noun(node)}")
            return {}
        known = schema.get("properties", {})
        closed = schema.get("additionalProperties", "properties" not in schema) is False  # listed keys are all the keys
        fields: dict[str, Node] = {}
        for typed, value in node.value.items():
            key = typed if typed in known else self._spelling(schema).get(scalars.fold(typed)) or typed
            if key in fields:
                self.fail(node.key(typed), f"duplicate key: {quote(typed)} is another spelling of {key!r}; keep one")
            elif closed and key not in known:
                spaced = f"; write {typed.replace(':', ': ', 1)!r}" if ":" in typed[:40] and value.null else ""
                self.fail(node.key(typed), f"unknown {unknown.format(quote(typed))}{spaced or suggest(typed, known)}")
            else:
                fields[key] = value
        return fields

    def read(self, node: Node, schema: Schema, label: str) -> Any:
        """Returns the node's value, or INVALID."""
        places: dict[Trail, Node] = {}
        value = self._typed(node, schema, (), places)
        return value if value is not INVALID and self._accepts(value, schema, label, places) else INVALID

    def read_fields(self, parent: Node, fields: dict[str, Node], schema: Schema) -> dict[str, Any]:
        """Returns the valid ones among `fields`, as values."""
        values = {key: self.read(node, _child(schema, key), key) for key, node in fields.items()}
        for key in schema.get("required", ()):
            if key not in fields:
                self.fail(parent, f"`{key}` is missing")
        return {key: value for key, value in values.items() if value is not INVALID}

    def plain(self, node: Node) -> Any:
        """Returns the value of a node that no schema describes."""
        if isinstance(node.value, list):
            return [self.plain(item) for item in node.value]
        if isinstance(node.value, dict):
            return {key: self.plain(item) for key, item in node.value.items()}
        if node.null:
            return None
        return scalars.untyped(node.value) if node.plain and node.value else node.value

    def path(self, text: str) -> str:
        path = self.folder / os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
            beside = [entry.name for entry in self.folder.glob("*")]
            close = suggest(text, beside)
            raise ValueError(f"no such file: {quote(text)}" + (close if "?" in close else "; paths start at this file"))
        return str(path.resolve())

    def scalar(self, text: str, schema: Schema) -> Any:
        """Converts text to the schema's type. Raises ValueError."""
        kind = schema.get("format")
        if kind == "catalog" and scalars.fold(text) in ("default", "gcp"):
            return scalars.fold(text)
        if kind in ("path", "catalog"):
            return self.path(text)
        if kind == "workload":
            read_calls(path := self.path(text))
            return path
        if kind in self.formats:
            return self.formats[kind](text)
        types = types_of(schema)
        if "enum" in schema and types in ([], ["string"]):
            word = scalars.fold(text).removeprefix("torch.")
            word = schema.get("x-spellings", {}).get(word, word)
            for choice in schema["enum"]:
                if scalars.fold(str(choice)) == word:
                    return choice
            raise ValueError(f"{quote(text)} is not a choice here{suggest(text, schema['enum'])}")
        error = None
        for name in reversed([name for name in scalars.TYPES if name in types and name != "string"]):
            try:
                return scalars.TYPES[name](text)
            except ValueError as refusal:
                error = refusal
        if "string" in types:
            return text
        raise error or ValueError(f"expected {_wanted(schema)}, found {quote(text)}")

    def _spelling(self, schema: Schema) -> dict[str, str]:
        if id(schema) not in self._spellings:
            known = schema.get("properties", {})
            aliases = {scalars.fold(a): key for key, child in known.items() for a in child.get("x-aliases", ())}
            self._spellings[id(schema)] = schema, aliases | {scalars.fold(key): key for key in known}
        return self._spellings[id(schema)][1]

    def _typed(self, node: Node, schema: Schema, trail: Trail, places: dict[Trail, Node]) -> Any:
        places[trail] = node
        types = types_of(schema)
        before = self.problems.count
        value: Any
        if node.value is None:
            return INVALID
        if not types and "enum" not in schema:
            return self.plain(node)
        if "object" in types and (isinstance(node.value, dict) or node.null):
            fields = self.fields(node, schema)
            value = {key: self._typed(item, _child(schema, key), (*trail, key), places) for key, item in fields.items()}
            parts = value.values()
        elif types == ["array"] or ("array" in types and isinstance(node.value, list)):
            items = enumerate(node.items)
            value = parts = [self._typed(item, schema.get("items", {}), (*trail, i), places) for i, item in items]
        elif node.null:
            return None if "null" in types else self.fail(node, f"a value is missing here: give {_wanted(schema)}")
        elif isinstance(node.value, str):
            try:
                return self.scalar(node.value, schema)
            except ValueError as error:
                return self.fail(node, str(error))
        else:
            return self.fail(node, f"expected {_wanted(schema)}, found {_noun(node)}")
        return INVALID if self.problems.count > before or any(part is INVALID for part in parts) else value

    def _accepts(self, value: Any, schema: Schema, label: str, places: dict[Trail, Node]) -> bool:
        if id(schema) not in self._validators:
            self._validators[id(schema)] = Draft202012Validator(schema), set()
        validator, accepted = self._validators[id(schema)]
        if repr(value) in accepted:  # the entries of a large suite repeat one another
            return True
        errors = list(validator.iter_errors(value))
        for error in errors:
            trail = tuple(error.absolute_path)
            name = next((step for step in reversed(trail) if isinstance(step, str)), label)
            while trail not in places:
                trail = trail[:-1]
            self.fail(places[trail], _complaint(error, name))
        if not errors:
            accepted.add(repr(value))
        return not errors


def _child(schema: Schema, key: str) -> Schema:
    other = schema.get("additionalProperties")
    return schema.get("properties", {}).get(key, other if isinstance(other, dict) else {})


def _wanted(schema: Schema) -> str:
    return " or ".join(NOUNS.get(name, f"a {name}") for name in types_of(schema)) or "one of its choices"


def _noun(node: Node) -> str:
    if isinstance(node.value, str):
        return quote(node.value)
    return "a list" if isinstance(node.value, list) else "a mapping"


def _complaint(error: ValidationError, name: str) -> str:
    if error.validator in COMPLAINTS:
        return f"{name or 'this'} {COMPLAINTS[str(error.validator)].format(error.validator_value)}"
    return f"{name}: {error.message[:200]}" if name else error.message[:200]
