"""The checks that a suite may name, known to the parent by their schemas alone."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, SchemaError

from runner.accelerators.targets import families
from runner.core.contract import BUILT_IN
from runner.core.documents.scalars import fold
from runner.core.documents.schema import Schema, definition, inline
from runner.core.resources import SCHEMAS, read_schema
from runner.suite.plugins import Origin, PluginError, describe, installed_plugins


class Scope(str, Enum):
    TARGET = "target"
    HOST = "host"
    GROUP = "group"


class Process(str, Enum):
    SHARED = "shared"
    FRESH = "fresh"
    EXCLUSIVE = "exclusive"


@dataclass(frozen=True)
class CheckSpec:
    """A check's schema, read. `schemas/check.schema.json` says what each field means."""

    name: str
    origin: Origin
    description: str = field(compare=False)
    options: dict[str, Schema] = field(compare=False)
    required: list[str] = field(compare=False)
    values: dict[str, Schema] = field(compare=False)
    scope: Scope
    process: Process
    backends: tuple[str, ...]
    name_options: tuple[str, ...]
    takes_tolerance: bool
    needs_expectation: bool
    without_target: bool
    all_devices: bool
    duration_option: str | None
    records: str | None
    timeout: float | None

    @classmethod
    def from_schema(cls, name: str, origin: Origin, written: Schema) -> "CheckSpec":
        schema = inline(written)
        how, options = schema.get("x-runner", {}), schema.get("properties", {})
        return cls(
            name=name,
            origin=origin,
            description=schema.get("description", ""),
            options=options,
            required=schema.get("required", []),
            values=how.get("values", {}),
            scope=Scope(how.get("scope", "target")),
            process=Process(how.get("process", "shared")),
            backends=tuple(how.get("backends", ())),
            name_options=tuple(how.get("name", [key for key in ("model", "dtype") if key in options])),
            takes_tolerance=how.get("tolerance", False),
            needs_expectation=how.get("needs_expectation", False),
            without_target=how.get("without_target", False),
            all_devices=how.get("all_devices", False),
            duration_option=how.get("duration"),
            records=how.get("records") if "model" in options or name == "workload" else None,
            timeout=how.get("timeout"),
        )

    @cached_property
    def entry_schema(self) -> Schema:
        entry = definition("entry")
        return entry | {"properties": entry["properties"] | self.options, "required": self.required}

    @cached_property
    def values_schema(self) -> Schema:
        return {"type": "object", "properties": self.values, "additionalProperties": False}

    @property
    def takes_model(self) -> bool:
        return "model" in self.options

    def lasts(self, options: dict[str, Any]) -> float:
        """Returns the seconds that a case is meant to take, which its default timeout must not count."""
        return (options[self.duration_option] or 0) if self.duration_option else 0


class Registry:
    def __init__(self, stopped: Callable[[], object] = bool) -> None:
        """`stopped` ends the wait for a plugin that is slow to import."""
        self._stopped = stopped
        self.complete = True  # False once a plugin has failed to load: its checks are then not "unknown"
        self._files = {path.stem: path for path in sorted((SCHEMAS / "checks").glob("*.json"))}
        self._checks: dict[str, CheckSpec] = {}
        self._plugins: dict[Origin, list[CheckSpec]] = {}
        self.broken: list[str] = []  # why installed plugins did not load

    def find(self, typed: str) -> CheckSpec | None:
        name = fold(typed)
        if name in self._files and name not in self._checks:
            origin = Origin(BUILT_IN + name.replace("-", "_"))
            self._checks[name] = CheckSpec.from_schema(name, origin, json.loads(self._files[name].read_bytes()))
        if name not in self._checks:
            self._load_installed()
        return self._checks.get(name)

    def all(self) -> list[CheckSpec]:
        self._load_installed()
        return [check for name in dict.fromkeys([*self._files, *self._checks]) if (check := self.find(name))]

    def names(self) -> list[str]:
        return [check.name for check in self.all()]

    def add_plugin(self, module: str, folder: Path, env: dict[str, str]) -> None:
        """Loads a plugin. Its checks take the place of those of another folder's plugin of the same name."""
        try:
            self._checks |= {fold(check.name): check for check in self._load(Origin(module, str(folder)), env)}
        except PluginError:
            self.complete = False
            raise

    def _load_installed(self) -> None:
        """Loads the installed plugins. Each costs a process, so this waits until no built-in check will do."""
        for origin in installed_plugins():
            try:
                for check in self._load(origin, {}):
                    self._checks.setdefault(fold(check.name), check)
            except PluginError as error:
                self.broken.append(str(error))

    def _load(self, origin: Origin, env: dict[str, str]) -> list[CheckSpec]:
        if origin not in self._plugins:
            self._plugins[origin] = []  # one that fails is reported once
            schemas = describe(origin, env, self._stopped)
            checks = [_plugin_check(name, origin, schema) for name, schema in schemas.items()]
            for check in checks:
                known = self._checks.get(fold(check.name))
                if fold(check.name) in self._files or (known and known.origin.module != origin.module):
                    why = f"a check named {check.name!r} exists already; rename it"
                    raise PluginError(f"plugin {origin.module!r}: {why}")
            self._plugins[origin] = checks
        return self._plugins[origin]


def _plugin_check(name: str, origin: Origin, schema: Schema) -> CheckSpec:
    def refuse(why: str) -> PluginError:
        return PluginError(f"plugin {origin.module!r}, check {name!r}: {why}")

    if not re.fullmatch(r"[\w-]+", name):
        raise refuse("a name is letters, digits and dashes")
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise refuse(f"{error.json_path} in its schema: {error.message}") from None
    for fault in Draft202012Validator(read_schema("check")).iter_errors(schema):
        raise refuse(f"{fault.json_path} in its schema: {fault.message}")
    try:
        check = CheckSpec.from_schema(name, origin, schema)
    except (KeyError, RecursionError):
        raise refuse("a $ref in its schema names no finite definition; write #/$defs/NAME") from None
    if taken := check.options.keys() & definition("entry")["properties"].keys():
        raise refuse(f"{min(taken)!r} is a key of every entry, so it cannot be an option")
    if missing := {*check.name_options, *check.required, check.duration_option} - {None, *check.options}:
        raise refuse(f"its schema refers to {missing.pop()!r}, which is not among its properties")
    if unknown := check.backends and set(check.backends) - {*families(), "accelerator"}:
        raise refuse(f"x-runner.backends in its schema: there is no backend {min(unknown)!r}")
    if check.takes_model and "model" not in check.name_options:
        raise refuse("`model` must be listed in x-runner.name")
    return check
