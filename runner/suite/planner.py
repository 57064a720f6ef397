"""Suite files to one plan."""

import hashlib
import math
from collections.abc import Callable

from runner.accelerators.targets import read_target
from runner.core.documents import limits
from runner.core.documents.nodes import Node
from runner.core.documents.problems import Problem, Problems, Source, SuiteError, quote, suggest
from runner.core.process.collector import collector_paused
from runner.core.secrets.redaction import Redactor
from runner.suite.entries import Setting, read_entry, unused_models
from runner.suite.files import Files, SuiteFile
from runner.suite.plan import Case, Plan, Request, each_of
from runner.suite.plugins import PluginError
from runner.suite.registry import Registry
from runner.suite.secrets import without_secrets
from runner.suite.selection import select

AXES = ("model", "models", "dtype", "dtypes", "accelerator")


def make_plan(request: Request, identified: bool = False, stopped: Callable[[], object] = bool) -> Plan:
    """Reads, validate, expand and select. Raises SuiteError with every problem found. `identified` sets `suite_id`."""
    redact = Redactor()
    redact.learn_words((*request.suites, *request.keywords, *request.tags, *request.targets))
    with collector_paused():  # collecting would double the time that a large suite takes to read
        try:
            planner = _Planner(request, redact, Registry(stopped))
            cases, warnings = select(planner.cases(), request)
        except SuiteError as error:
            raise without_secrets(error, redact) from None
        suite_id = _suite_id(planner.files.roots(), cases) if identified else ""
        return Plan(request, cases, warnings, _required(planner.targets, cases), suite_id, redact)


def _required(targets: list[str], cases: tuple[Case, ...]) -> tuple[str, ...]:
    """Returns the targets that must exist: all but `cpu`, `auto` and those under `when: {available: ...}`."""
    spared = {case.target for case in cases if "available" in case.entry.when} | {"cpu", "auto", "auto:*"}
    spared |= set(map(each_of, spared))
    return tuple(target for target in targets if target not in spared)


def _suite_id(roots: list[Node], cases: tuple[Case, ...]) -> str:
    """Hashes the suites and the selection. Variables and device numbers may differ by rank, and are left out."""

    def written(node: Node) -> object:
        if isinstance(node.value, dict):
            return {key: written(item) for key, item in node.value.items()}
        return list(map(written, node.value)) if isinstance(node.value, list) else node.value

    selected = [(case.entry.check.name, f"{case.target}".partition(":")[0], case.parts) for case in cases]
    return hashlib.sha256(ascii((list(map(written, roots)), selected)).encode()).hexdigest()[:12]


class _Planner:
    def __init__(self, request: Request, redact: Redactor, registry: Registry) -> None:
        self.request = request
        self.problems = Problems()
        self.registry = registry
        self.targets = self._command_line()
        self.files = Files(request.variables, self.problems, redact)
        self.found: dict[str, tuple[Case, Node]] = {}
        self._counts: dict[tuple[SuiteFile, int], int] = {}

    def cases(self) -> list[Case]:
        files = self.files
        suites = [suite for name in self.request.suites if (suite := self._open(name))]
        for name in files.overrides.keys() - files.variables if not self.problems.count else ():
            message = f"no suite has a variable {quote(name)}{suggest(name, sorted(files.variables))}"
            self.problems.add(Problem(Source("--set"), message))
        total = 0
        for suite in suites:
            total += self._count(suite, 1)
            if total > limits.MAX_CASES:
                raise self.problems.refuse(suite.root.problem(limits.TOO_MANY_CASES))
        prefixes: set[str] = set()
        for suite in suites:
            prefix = f"{suite.path.stem}/" if len(self.request.suites) > 1 else ""
            if self._is_new(prefix, prefixes, suite.root):
                self._expand(suite, prefix, ["auto"], {})
        self.problems.raise_any()
        return [case for case, _ in self.found.values()]

    def _open(self, name: str) -> SuiteFile | None:
        text = self.request.texts.get(name)
        return self.files.open(name) if text is None else self.files.read(Source(name, text))

    def _command_line(self) -> list[str]:
        if not self.request.suites:
            self.problems.add(Problem(Source("runner"), "no suite was given"))
        if not 0 <= (self.request.seed or 0) < 2**32:
            self.problems.add(Problem(Source("--seed"), "must be between 0 and 4294967295"))
        targets = {}
        for text in self.request.targets:
            try:
                targets[read_target(text)] = True
            except ValueError as error:
                self.problems.add(Problem(Source("--target"), str(error)))
        return list(targets)

    def _count(self, suite: SuiteFile, inherited: int) -> int:
        """Returns how many cases the suite will have at least, without validating any."""
        if (suite, inherited) not in self._counts:
            targets = len(self.targets or suite.top.get("targets", ())) or inherited
            total = sum(max(1, self._count(other, targets)) for _, other in suite.includes)
            for node in suite.entries:
                fields = node.value if isinstance(node.value, dict) else {}
                own = fields.get("targets", fields.get("target"))
                width = len(own.items) if own else targets
                if "accelerator" in fields:
                    width = 1
                total += max(1, width * math.prod(len(fields[key].items) for key in AXES if key in fields))
                if total > limits.MAX_CASES:
                    raise self.problems.refuse(node.problem(limits.TOO_MANY_CASES))
            self._counts[suite, inherited] = total
        return self._counts[suite, inherited]

    def _is_new(self, prefix: str, prefixes: set[str], node: Node) -> bool:
        if prefix in prefixes:
            self.problems.add(node.problem(f"two suites would both name their cases {prefix}...; rename or drop one"))
            return False
        prefixes.add(prefix)
        return True

    def _expand(self, suite: SuiteFile, prefix: str, targets: list[str], env: dict[str, str]) -> Setting:
        setting = Setting(
            suite=suite.top.get("name", suite.path.stem),
            prefix=prefix,
            targets=self.targets or suite.top.get("targets", targets),
            env=env | suite.top.get("env", {}),
            defaults=suite.top.get("defaults", {}),
            models=suite.models,
            unused=unused_models(suite.models, suite.entries),
            seed=self.request.seed,
        )
        self._use_plugins(suite, setting)
        prefixes: set[str] = set()
        for node, other in suite.includes:
            inner = f"{prefix}{other.path.stem}/"
            if self._is_new(inner, prefixes, node):
                setting.earlier |= self._expand(other, inner, setting.targets, setting.env).earlier
                self._use_plugins(suite, setting)  # the included suite may have had a plugin of the same name
        for node in suite.entries:
            self._add(read_entry(suite.reader, node, self.registry, setting), node)
        return setting

    def _use_plugins(self, suite: SuiteFile, setting: Setting) -> None:
        for node in suite.plugins:
            try:
                self.registry.add_plugin(node.value, suite.reader.folder, setting.env)
            except PluginError as error:
                suite.reader.fail(node, str(error))

    def _add(self, cases: list[Case], node: Node) -> None:
        for case in cases:
            if first := self.found.get(case.name):
                message = f"duplicate case name {quote(case.name)}, first made on line {first[1].line + 1}"
                self.problems.add(node.problem(f"{message}; give one entry its own `name`, or drop the repeat"))
                return
            self.found[case.name] = case, node
        if len(self.found) > limits.MAX_CASES:
            raise self.problems.refuse(node.problem(limits.TOO_MANY_CASES))
