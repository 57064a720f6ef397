"""`${name}` and `${env:NAME:-fallback}`, replaced throughout a document."""

import os
import re
from collections.abc import Mapping

from runner.core.documents import limits
from runner.core.documents.nodes import Node
from runner.core.documents.problems import Problems, quote, suggest
from runner.core.secrets.redaction import Redactor
from runner.suite.secrets import learn_value

# `$${` is a literal `${`. A fallback may itself hold one variable.
REFERENCE = re.compile(r"\$\$\{|\$\{((?:[^{}]|\{[^{}]*\})*)\}|\$\{")


class Variables:
    def __init__(
        self, declared: Mapping[str, Node], overrides: Mapping[str, Node], problems: Problems, redact: Redactor
    ) -> None:
        self._redact = redact
        self.known = {**declared, **overrides}
        self.used = set(declared)
        self.problems = problems
        self._done: dict[Node, Node] = {}  # aliases share nodes, so each is expanded once
        self._open: list[str] = []
        self._characters = 0
        self._learned: set[str] = set()

    def expand(self, node: Node, depth: int = 0) -> Node:
        if node.value is None or (isinstance(node.value, str) and "${" not in node.value):
            return node
        if node not in self._done:
            if depth > limits.MAX_DEPTH:
                raise self.problems.refuse(node.problem(limits.TOO_DEEP))
            done = self._done[node] = self._expand(node, depth + 1)
            if done.size > limits.MAX_VALUES or done.height > limits.MAX_DEPTH:
                message = limits.TOO_MANY_VALUES if done.size > limits.MAX_VALUES else limits.TOO_DEEP
                raise self.problems.refuse(node.problem(message))
        return self._done[node]

    def _expand(self, node: Node, depth: int) -> Node:
        if isinstance(node.value, list):
            return node.holding([self.expand(item, depth) for item in node.value])
        if isinstance(node.value, dict):
            return node.holding({key: self.expand(item, depth) for key, item in node.value.items()}, keys=node.keys)
        whole = REFERENCE.fullmatch(node.value)
        if whole and whole[1] is not None:
            found = self._look_up(whole[1], node, depth)
            return node.holding(found.value, found.plain, found.keys)
        before = self.problems.count
        text = REFERENCE.sub(lambda match: self._text(match, node, depth), node.value)
        return node.holding(text if self.problems.count == before else None, node.plain)

    def _text(self, match: re.Match[str], node: Node, depth: int) -> str:
        if match[1] is None:
            if match[0] == "${":
                self.problems.add(node.problem("${ is never closed; write $${ for the characters themselves"))
            return "${"
        value = self._look_up(match[1], node, depth).value
        if isinstance(value, (list, dict)):
            self.problems.add(node.problem(f"{quote(match[0])} is a list or mapping, so it must be the whole value"))
        text = value if isinstance(value, str) else ""
        self._characters += len(text)
        if self._characters > limits.MAX_BYTES:
            raise self.problems.refuse(node.problem("variables expand to more than 8 MiB of text"))
        return text

    def _look_up(self, reference: str, use: Node, depth: int) -> Node:
        name, has_fallback, fallback = reference.partition(":-")
        found = self._value(name.strip(), has_fallback, fallback, use, depth)
        if reference not in self._learned:
            self._learned.add(reference)
            learn_value(self._redact, name.strip().removeprefix("env:"), found)
        return found

    def _value(self, name: str, has_fallback: str, fallback: str, use: Node, depth: int) -> Node:
        if name.startswith("env:"):
            value = os.environ.get(name[4:].strip())
            if value or (value is not None and not has_fallback):
                return use.holding(value, plain=bool(value))
            message = f"the environment variable {quote(name[4:])} is not set; set it, or write ${{{name}:-fallback}}"
        elif name in self._open:
            message = f"variable {quote(name)} refers to itself: {' -> '.join([*self._open, name])}"
        elif name in self.known:
            self.used.add(name)
            self._open.append(name)
            found = self.expand(self.known[name], depth)
            self._open.pop()
            return found
        else:
            message = f"unknown variable {quote(name)}" + (suggest(name, self.known) or "; declare it under `vars`")
        if has_fallback:
            return self.expand(use.holding(fallback, plain=bool(fallback)), depth)
        self.problems.add(use.problem(message))
        return use.holding(None)
