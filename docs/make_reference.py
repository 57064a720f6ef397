"""Writes docs/reference.md from the schemas: `python docs/make_reference.py`."""

import json
from pathlib import Path
from typing import Any

from runner.core.documents.schema import Schema, definition, suite_schema, types_of
from runner.core.resources import SCHEMAS
from runner.suite.registry import CheckSpec, Process, Registry, Scope

PAGE = Path(__file__).with_name("reference.md")
WORDS = {"string": "text", "boolean": "true or false", "object": "mapping", "array": "list"}
SCOPES = {Scope.HOST: "Runs once for the host.", Scope.GROUP: "Runs once for all devices or ranks, last."}
PROCESSES = {Process.FRESH: "Gets a new process.", Process.EXCLUSIVE: "Gets a new process, with no other worker alive."}


def render() -> str:
    checks = [Registry().find(path.stem) for path in sorted((SCHEMAS / "checks").glob("*.json"))]
    top, builtins = suite_schema()["properties"], definition("builtin-args")["properties"]
    parts = [
        "# Reference",
        "Generated from `schemas/` by `python docs/make_reference.py`. One value is as good as a list of one.",
        "Checks: " + ", ".join(f"[{check.name}](#{check.name})" for check in checks if check) + ".",
        *("## Suite", table("Key", top)),
        *("### Defaults", table("Key", top["defaults"]["properties"])),
        *("### Keys of every entry", table("Key", definition("entry")["properties"])),
        *("### Facts for `when`", table("Fact", definition("when")["properties"])),
        *("## Models", table("Key", definition("model")["properties"])),
        *("### Tensors among `inputs`", table("Key", definition("tensor")["properties"])),
        *("### Objects among `args` and `inputs`", table("Key", definition("object")["properties"])),
        "### Built-in models",
        rows(
            ["Name", "What it is", "Default `args`"],
            [[f"`{name}`", model["description"], defaults(model)] for name, model in builtins.items()],
        ),
        "## Checks",
        *(part for check in checks if check for part in section(check)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def section(check: CheckSpec) -> list[str]:
    only = f"Applies to {' and '.join(check.backends)}." if check.backends else None
    summary = " ".join(filter(None, [check.description, only, SCOPES.get(check.scope), PROCESSES.get(check.process)]))
    return [f"### {check.name}", summary, table("Option", check.options), table("Value for `expect`", check.values)]


def table(title: str, properties: dict[str, Schema]) -> str:
    return rows([title, "Type", "Meaning"], [[f"`{key}`", kind(s), meaning(s)] for key, s in properties.items()])


def rows(header: list[str], body: list[list[str]]) -> str:
    if not body:
        return ""
    lines = [header, ["---"] * len(header), *body]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def kind(schema: Schema) -> str:
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    if types_of(schema) == ["array"] and "items" in schema:
        return f"list of {kind(schema['items'])}"
    return schema.get("format") or " or ".join(WORDS.get(name, name) for name in types_of(schema)) or "any"


def meaning(schema: Schema) -> str:
    default = f" Default: `{typed(schema['default'])}`." if schema.get("default") not in (None, []) else ""
    return schema.get("description", "") + default


def defaults(model: Schema) -> str:
    return ", ".join(f"`{key}: {argument['default']}`" for key, argument in model["properties"].items())


def typed(value: Any) -> str:
    return json.dumps(value).replace('"', "")


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
