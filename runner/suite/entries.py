"""One item under `checks`, read against its own check's schema and expanded into cases."""

import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.core.documents import limits, scalars
from runner.core.documents.nodes import Node
from runner.core.documents.problems import quote, suggest
from runner.core.documents.reader import Reader
from runner.core.documents.schema import definition
from runner.suite.conditions import read_condition
from runner.suite.function_inputs import read_inputs
from runner.suite.models import ModelSpec, builtin_models, with_reference
from runner.suite.plan import DEFAULT_TIMEOUT, Case, Entry
from runner.suite.registry import CheckSpec, Registry, Scope


@dataclass
class Setting:
    """What a suite's entries inherit from it."""

    suite: str
    prefix: str
    targets: list[str]
    env: dict[str, str]
    defaults: dict[str, Any]
    models: dict[str, ModelSpec]
    unused: list[str]  # of those models
    seed: int | None  # from the command line, so above every other
    earlier: dict[str, None] = field(default_factory=dict)  # the entries that `needs` may name


def read_entry(reader: Reader, node: Node, registry: Registry, setting: Setting) -> list[Case]:
    if isinstance(node.value, str) and not node.null:
        node = node.holding({"check": node})
    check = _find_check(reader, node, registry)
    if check is None:
        return []
    before = reader.problems.count
    fields = reader.fields(node, check.entry_schema, f"option {{}} for check {check.name!r}")
    understood = reader.problems.count == before
    expect, when = fields.pop("expect", None), fields.pop("when", None)
    values = reader.read_fields(node, fields, check.entry_schema)
    options = {key: values.get(key, schema.get("default")) for key, schema in check.options.items()}
    paths = (key for key, schema in check.options.items() if schema.get("format") == "path" and key not in values)
    options |= {key: str((reader.folder / str(options[key])).resolve()) for key in paths if options[key]}
    replaced = {other: key for key in values for other in check.options.get(key, {}).get("x-replaces", ())}
    for key, given in replaced.items():
        options[key] = None
        if key in fields:
            reader.fail(fields[key], f"`{key}` has no meaning beside `{given}`; remove it")
    for key in filter(check.options.__contains__, values):
        if lacking := [other for other in check.options[key].get("x-needs", ()) if other not in fields]:
            reader.fail(fields[key], f"`{key}` needs `{lacking[0]}` beside it")
        if check.options[key].get("x-imported"):  # A worker looks for it in the suite's folder.
            options[key] = {"import": values[key], "path": [str(reader.folder)]}
        if keys := check.options[key].get("x-inputs"):
            options[key] = read_inputs(reader, fields[key], keys, fields.get("sizes"))
    if "references" in options and "references" not in values:
        options["references"] = setting.defaults.get("references")
    name = values.get("name", check.name)
    if name == "target":
        reader.fail(fields["name"], "the name 'target' is kept for a target that cannot be used; choose another")
    if expect and "raises" in fields:
        reader.fail(fields["raises"], "`raises` and `expect` cannot both hold; keep one")
    if check.needs_expectation and understood and not expect and "raises" not in fields:
        reader.fail(node, f"check {check.name!r} verifies nothing by itself; add `expect` or `raises`")
    if scalars.fold(values.get("xfail", "")) in scalars.FLAGS:
        reader.fail(fields["xfail"], "`xfail` takes the reason for the failure, as text; remove it to expect a pass")

    patience = setting.defaults.get("timeout", check.timeout or DEFAULT_TIMEOUT)
    entry = Entry(
        name=setting.prefix + name,
        suite=setting.suite,
        check=check,
        timeout=values.get("timeout") or patience + check.lasts(options),
        seed=values.get("seed", setting.defaults.get("seed", 0)) if setting.seed is None else setting.seed,
        tolerances={"*": values["tolerance"]} if "tolerance" in values else setting.defaults.get("tolerance", {}),
        env=setting.env,
        expect=read_condition(reader, expect, check.values_schema, f" of check {check.name!r}") if expect else {},
        raises=values.get("raises", ""),
        when=_read_when(reader, when, check) if when else {},
        needs=_read_needs(reader, fields["needs"], setting) if "needs" in values else (),
        tags=tuple(values.get("tags", ())),
        hint=values.get("hint", "").strip(),
        retries=values.get("retries", setting.defaults.get("retries", 0)),
        xfail=values.get("xfail", ""),
        severity=values.get("severity", "fail"),
        notes=_notes(check, values, setting),
    )
    setting.earlier[entry.name] = None
    axes = _axes(reader, fields.get("model", node), check, options, setting)
    if len(values) < len(fields) or any(options[key] is None for key in check.entry_schema["required"]):
        return []  # names built from the valid rest would only collide
    targets = [None] if check.scope is Scope.HOST else values.get("targets", setting.targets)
    if len(targets) * math.prod(map(len, axes.values())) > limits.MAX_CASES:
        raise reader.problems.refuse(node.problem(limits.TOO_MANY_CASES))
    return [
        Case(
            entry,
            target,
            tuple(label for label, _ in chosen),
            options | {key: value for key, (_, value) in zip(axes, chosen, strict=True)},
        )
        for target, *chosen in itertools.product(targets, *axes.values())
    ]


def _find_check(reader: Reader, node: Node, registry: Registry) -> CheckSpec | None:
    if not isinstance(node.value, dict):
        reader.fail(node, "an entry is a check's name, or a mapping with `check`")
        return None
    named = next((item for key, item in node.value.items() if scalars.fold(key) == "check"), None)
    if named is None:
        guess = next((key for key in node.value if registry.find(key)), "forward")
        reader.fail(node, f"this entry names no check; write `check: {guess}`, with its options beside it")
    elif not isinstance(named.value, str):
        reader.fail(named, "`check` takes one name; write an entry for each check")
    elif check := registry.find(named.value):
        return check
    elif registry.complete:
        message = f"unknown check {quote(named.value)}{suggest(named.value, registry.names())}"
        reader.fail(named, "; ".join([message, *registry.broken]))
    return None


def _axes(
    reader: Reader, models: Node, check: CheckSpec, options: dict[str, Any], setting: Setting
) -> dict[str, list[tuple[str, Any]]]:
    """For each option that enters the case's name: its values, each with its label."""
    axes = {}
    for key in check.name_options:
        if options[key] is not None:
            listed = options[key] if isinstance(options[key], list) else [options[key]]
            axes[key] = [(_label(value, check.options[key]), value) for value in listed]
    if check.takes_model and "model" in axes:
        nodes = models.items if len(models.items) == len(axes["model"]) else [models] * len(axes["model"])
        found = (_find_model(reader, node, name, setting) for node, (name, _) in zip(nodes, axes["model"], strict=True))
        axes["model"] = [(name, setting.models[name] | {"name": name}) for name in found if name]
        if "reference" in axes and check.options["reference"].get("x-model"):
            other = _find_model(reader, models, options["reference"], setting)
            axes["model"] = with_reference(reader, models, axes["model"], other, setting.models)
    return axes


def _label(value: Any, schema: dict[str, Any]) -> str:
    """Returns what stands for an option's value in the name of a case."""
    if schema.get("x-imported"):
        return str(value["import"])
    return Path(value).stem if schema.get("format") == "workload" else str(value)


def _find_model(reader: Reader, node: Node, typed: str, setting: Setting) -> str | None:
    if typed in setting.models:
        return typed
    alike = [name for name in setting.models if scalars.fold(name) == scalars.fold(typed)]
    if len(alike) == 1:
        return alike[0]
    reader.fail(node, f"unknown model {quote(typed)}{suggest(typed, setting.models)}")
    return None


def _read_when(reader: Reader, node: Node, check: CheckSpec) -> dict[str, list[Any]]:
    schema = definition("when")
    when = {}
    for key, value in reader.fields(node, schema, "fact {}").items():
        if key in ("target", "capability") and check.scope is Scope.HOST:
            reader.fail(value, f"check {check.name!r} has no target; use `available` to ask about the machine")
        when[key] = [read_condition(reader, item, schema["properties"][key]) for item in value.items or [value]]
    return when


def _read_needs(reader: Reader, node: Node, setting: Setting) -> tuple[str, ...]:
    needs = []
    for item in node.items:
        spellings = (setting.prefix + item.value, setting.prefix + scalars.fold(item.value))
        if name := next((name for name in spellings if name in setting.earlier), None):
            needs.append(name)
        else:
            earlier = [name.removeprefix(setting.prefix) for name in setting.earlier]
            reader.fail(item, f"no earlier entry is named {quote(item.value)}{suggest(item.value, earlier)}")
    return tuple(needs)


def unused_models(models: dict[str, ModelSpec], entries: list[Node]) -> list[str]:
    """Returns the suite's own models that no entry names."""
    fields = (item for node in entries if isinstance(node.value, dict) for item in node.value.items())
    named = {
        scalars.fold(str(i.value))
        for key, node in fields
        if scalars.fold(key) in ("model", "models", "reference")
        for i in node.items
    }
    return [name for name in models if name not in builtin_models() and scalars.fold(name) not in named]


def _notes(check: CheckSpec, values: dict[str, Any], setting: Setting) -> tuple[str, ...]:
    idle = {"tolerance": not check.takes_tolerance, "targets": check.scope is Scope.HOST}
    notes = [f"`{key}` has no effect on check {check.name!r}; remove it" for key in values if idle.get(key)]
    if check.takes_model and "model" not in values and setting.unused:
        notes.append(f"this checks the default model, and nothing checks yours; add `model: {setting.unused[0]}`")
    return tuple(notes)
