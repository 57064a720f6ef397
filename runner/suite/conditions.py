"""What `expect` and `when` say: conditions on typed values, read from a suite and held against what was found."""

import operator
import re
from dataclasses import dataclass, field
from typing import Any

from packaging.version import InvalidVersion, Version

from runner.accelerators.hardware import Hardware, parse_hardware
from runner.core.documents.nodes import Node
from runner.core.documents.problems import quote
from runner.core.documents.reader import Reader
from runner.core.documents.scalars import fold
from runner.core.documents.schema import Schema, types_of
from runner.core.units import format_bytes

OPERATORS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
CLAUSE = re.compile(rf"\s*({'|'.join(OPERATORS)})?\s*(.*?)\s*", re.DOTALL)


@dataclass(frozen=True)
class Condition:
    clauses: tuple[tuple[str, Any], ...]  # (operator, operand); all must hold
    text: str = field(compare=False)
    in_bytes: bool = False

    def holds(self, found: Any) -> bool:
        return found is not None and all(_holds(found, sign, operand) for sign, operand in self.clauses)


def _holds(found: Any, sign: str, operand: Any) -> bool:
    compare = OPERATORS[sign]
    try:
        if isinstance(operand, Hardware):
            return operand.describes(parse_hardware(found))
        if not isinstance(operand, Version):
            return bool(compare(found, operand))
        version = Version(str(found))
    except (TypeError, ValueError):  # a plugin reported something else than its schema says
        return False
    if compare in (operator.eq, operator.ne):  # 2.10 is every 2.10.x, and every build unless one is named
        same = (*version.release, 0, 0)[: len(operand.release)] == operand.release
        return compare(same and operand.local in (None, version.local), True)
    return compare(Version(version.base_version), Version(operand.base_version))  # vendors ship 2.5.0a0 as their 2.5


def read_condition(reader: Reader, node: Node, schema: Schema, owner: str = "") -> Any:
    """Returns a Condition, or a list or mapping of them in the shape of the value that `schema` describes."""
    types = types_of(schema)
    if isinstance(node.value, dict) and types in ([], ["object"]):
        if not node.value:
            reader.fail(node, "an empty mapping expects nothing; name a value, or remove it")
        rest = schema.get("additionalProperties")
        return {
            key: read_condition(reader, item, schema.get("properties", {}).get(key, rest or {}))
            for key, item in reader.fields(node, schema, f"value {{}}{owner}").items()
        }
    if node.null or node.value is None:
        return reader.fail(node, "a value is missing here: say what to expect")
    if types == ["array"] or (isinstance(node.value, list) and not types):
        inner = schema.get("items", {})
        flat = types_of(inner) == ["array"] and node.items and all(isinstance(i.value, str) for i in node.items)
        return [read_condition(reader, item, inner) for item in ([node] if flat else node.items)]
    if not isinstance(node.value, str) or types == ["object"]:
        return reader.fail(node, "expected a mapping of values" if types == ["object"] else "expected a single value")
    try:
        return Condition(_clauses(reader, node, schema), node.value.strip(), schema.get("format") == "bytes")
    except ValueError as error:
        return reader.fail(node, str(error))


def _clauses(reader: Reader, node: Node, schema: Schema) -> tuple[tuple[str, Any], ...]:
    kind, types = schema.get("format"), types_of(schema)
    if kind == "accelerator":
        return (("==", parse_hardware(node.value)),)
    if not types and node.value.lstrip().startswith(tuple(OPERATORS)):
        schema, types = {"type": "number"}, ["number"]
    if kind != "version" and not {"number", "integer"} & set(types):
        if node.value.lstrip().startswith(("!=", "==", ">=", "<=")):
            raise ValueError("only numbers, sizes and versions can be compared; here, write the value itself")
        return (("==", reader.scalar(node.value, schema) if types else reader.plain(node)),)
    clauses = []
    for clause in re.split(r",(?=\s*[<>=!])", node.value[:200]):
        sign, text = CLAUSE.fullmatch(clause).groups()  # type: ignore[union-attr]  # the pattern matches anything
        if kind == "bytes" and sign in (">", ">=") and re.fullmatch(r"[1-9]\d{0,2}(\.\d+)?", text):
            raise ValueError(f"{quote(text)} needs a unit: write {text} GiB, or {text} B if bytes are meant")
        clauses.append((sign or "==", _version(text) if kind == "version" else reader.scalar(text, schema)))
    return tuple(clauses)


def _version(text: str) -> Version:
    try:
        return Version(text.removesuffix(".*"))
    except InvalidVersion:
        raise ValueError(f'{quote(text)} is not a version; write one like 2.10 or ">=2.5,<3"') from None


def unmet(expected: Any, found: Any, path: str = "") -> list[str]:
    """Returns a line for each condition that `found` does not meet. Mappings match as subsets, lists exactly."""
    if isinstance(expected, dict) and isinstance(found, dict):
        loose = {fold(key): value for key, value in found.items()}
        return [
            line
            for key, inner in expected.items()
            for line in unmet(inner, found.get(key, loose.get(fold(key))), f"{path}.{key}".lstrip("."))
        ]
    if isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        if not any(unmet(*pair) for pair in zip(expected, found, strict=True)):
            return []
    elif isinstance(expected, Condition) and expected.holds(found):
        return []
    if found is None:
        return [f"{path}: expected {show(expected)}, but there is no such value here"]
    if isinstance(expected, Condition) and expected.in_bytes and isinstance(found, (int, float)):
        found = f"{format_bytes(found, unit='GiB')} ({found:,} bytes)"
    return [f"{path}: expected {show(expected)}, found {show(found)}"]


def on_reported(expected: Any, found: Any) -> Any:
    """`expected` without its conditions on names that `found` does not have at all."""
    if not isinstance(expected, dict) or not isinstance(found, dict):
        return expected
    loose = {fold(key): value for key, value in found.items()}
    known = {key: found.get(key, loose[fold(key)]) for key in expected if fold(key) in loose}
    return {key: on_reported(expected[key], value) for key, value in known.items()}


def show(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {show(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(show, value)) + "]"
    return value.text if isinstance(value, Condition) else str(value)
