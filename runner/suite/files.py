"""Suite files and what they include, each read once: parsed, variables expanded, top level validated."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.accelerators import targets
from runner.core.documents import limits, scalars
from runner.core.documents.document import parse_document, read_document
from runner.core.documents.nodes import Node
from runner.core.documents.problems import Problem, Problems, Source, quote, suggest
from runner.core.documents.reader import Reader
from runner.core.documents.schema import suite_schema
from runner.core.resources import ready_suites
from runner.core.secrets.redaction import Redactor
from runner.core.watching import KERNEL_NAME
from runner.suite.models import ModelSpec, builtin_models, read_model
from runner.suite.secrets import learn_fields, learn_value
from runner.suite.variables import Variables


@dataclass(eq=False)
class SuiteFile:
    path: Path
    reader: Reader
    root: Node
    top: dict[str, Any]  # the top-level values, but for the four below
    models: dict[str, ModelSpec]
    plugins: list[Node]
    entries: list[Node]
    includes: list[tuple[Node, "SuiteFile"]] = field(default_factory=list)


class Files:
    def __init__(self, overrides: dict[str, str], problems: Problems, redact: Redactor) -> None:
        self.problems, self._redact = problems, redact
        self.overrides = {name: self._override(name, text) for name, text in overrides.items()}
        for name, node in self.overrides.items():
            redact.learn(name, overrides[name])
            learn_value(redact, name, node)
        self.variables: set[str] = set()  # declared or used by any file
        self._read: dict[tuple[Path, Path], SuiteFile | None] = {}
        self._open: list[Path] = []

    def open(self, name: str, included_at: Node | None = None) -> SuiteFile | None:
        """Returns the suite at a path, or the ready suite of that name."""
        folder = Path(included_at.source.name).parent if included_at else Path()
        path = Path(os.path.normpath(folder / os.path.expanduser(name)))  # noqa: PTH111 (raises for an unknown user)
        ready = ready_suites()
        if not os.path.exists(path) or os.path.isdir(path):  # noqa: PTH110, PTH112 (raise for a name that is too long)
            if scalars.fold(name) not in ready:
                beside = [str(Path(name).parent / file.name) for file in _suites_in(path.parent)]
                meant = next((file for file in beside if file.rpartition(".")[0] == name), name)
                message = f"no such suite file or ready suite{suggest(meant, [*ready, *beside])}"
                where = included_at.problem(f"{quote(name)}: {message}") if included_at else None
                self.problems.add(where or Problem(Source(name), message))
                return None
            path = ready[scalars.fold(name)]
        real = path.resolve()
        if included_at and real in self._open:
            cycle = " -> ".join(step.name for step in [*self._open[self._open.index(real) :], real])
            self.problems.add(included_at.problem(f"include cycle: {cycle}; remove one of these includes"))
            return None
        if included_at and len(self._open) >= limits.MAX_DEPTH:
            raise self.problems.refuse(included_at.problem(f"includes are {limits.TOO_DEEP}"))
        key = real, path.parent.resolve()  # through a link in another folder, its imports and paths are that folder's
        if key not in self._read:
            self._open.append(real)
            self._read[key] = self._load(path, read_document(path, str(path), self.problems))
            self._open.pop()
        return self._read[key]

    def read(self, source: Source) -> SuiteFile | None:
        """Returns a suite that has no file. Its paths and imports start from the working directory."""
        path = Path(source.name)
        suite = self._read[path, Path()] = self._load(path, parse_document(source, self.problems))
        return suite

    def roots(self) -> list[Node]:
        """Returns each file's tree as it is written."""
        return [suite.root for suite in self._read.values() if suite]

    def _override(self, name: str, text: str) -> Node:
        source = Source(f"--set {name}", text)
        if text.startswith(("[", "{", '"', "'")):
            return parse_document(source, self.problems) or Node(None, source, 0, 0)
        return Node(text, source, 0, 0, plain=bool(text))

    def _load(self, path: Path, root: Node | None) -> SuiteFile | None:
        if root is None:
            return None
        before = self.problems.count
        reader = Reader(path.absolute().parent, self.problems, targets.FORMATS)
        if not isinstance(root.value, dict):
            reader.fail(root, "a suite is a mapping; put its entries under `checks:`")
            return None
        # Keys that start with `x-` or `.` are a place for anchors, as in Compose and GitLab files.
        own = {key: node for key, node in root.value.items() if not key.startswith(("x-", "."))}
        fields = reader.fields(root.holding(own, keys=root.keys), suite_schema())
        learn_fields(self._redact, root.source, root.value)
        declared = reader.fields(fields.pop("vars"), {}) if "vars" in fields else {}
        variables = Variables(declared, self.overrides, self.problems, self._redact)
        if "${" in root.source.text:
            fields = {key: variables.expand(node) for key, node in fields.items()}
            learn_fields(self._redact, root.source, fields)
        self.variables |= variables.used

        nothing = root.holding("", plain=True)
        checks, models = fields.pop("checks", nothing), reader.fields(fields.pop("models", nothing), {})
        top = reader.read_fields(root, fields, suite_schema())
        includes, plugins = (fields[key].items if key in top else [] for key in ("include", "plugins"))
        if not checks.items and not includes and self.problems.count == before:
            reader.fail(root, "the suite has no checks; add some, such as `checks: [detect, forward]`")
        if "tolerance" in top.get("defaults", {}):
            top["defaults"]["tolerance"] = _by_dtype(reader, fields["defaults"], top["defaults"]["tolerance"])
        specs = builtin_models() | {name: read_model(reader, node) for name, node in models.items()}
        for name in top.get("references", ()):
            if not KERNEL_NAME.fullmatch(name):
                what = "is neither a custom op, as in `mine::rms`, nor a function, as in `kernels:softmax`"
                reader.fail(fields["references"], f"{quote(name)} {what}")
        if "references" in top:  # A check that has an option of this name takes it from there.
            top.setdefault("defaults", {})["references"] = top["references"]
        for spec in specs.values():
            if "path" in spec and top.get("references"):
                spec["references"] = top["references"]
        suite = SuiteFile(path, reader, root, top, specs, plugins, checks.items)
        suite.includes = [(node, other) for node in includes if (other := self.open(node.value, node))]
        return suite


def _suites_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.y*ml")) if os.path.isdir(folder) else []  # noqa: PTH112


def _by_dtype(reader: Reader, node: Node, tolerance: Any) -> dict[str, Any]:
    if isinstance(tolerance, dict) and not {"rtol", "atol"} & set(tolerance):
        return tolerance
    if isinstance(tolerance, dict) and set(tolerance) - {"rtol", "atol"}:
        reader.fail(node, "`tolerance` mixes rtol or atol with dtypes; put them under a dtype, such as fp32")
    return {"fp32": tolerance}
