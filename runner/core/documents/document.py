"""A YAML file as a tree of nodes.

The tree is built from the parser's events. PyYAML's own constructor would lose the typed text (`2.10`), let a
duplicate key win, and expand aliases or recurse before any limit could be checked.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from runner.core.documents import limits
from runner.core.documents.loader import LOADER
from runner.core.documents.nodes import Node
from runner.core.documents.problems import Problem, Problems, Source, quote
from runner.core.encoding import NotText, decode

# Slips that stop the parser: what to look for on its line, how to mend it so that reading can go on, what to say.
SLIPS = [
    (r"^ *\t[ \t]*", lambda m: m[0].expandtabs(2), "a tab is used to indent; use spaces"),
    (
        r"(?:(?<=: )|(?<=- )|(?<=, )|(?<=\[))(?:>=?|!=) *\d[^,\]}#]*?(?:, *[<>!]=? *\d[^,\]}#]*?)*(?= *(?:[,\]}#]|$))",
        lambda m: f'"{m[0]}"',
        'a comparison needs quotes: write "{}"',
    ),
    (
        r"(?<=[\[, ])[^\s,\[\]{}\"']*\$\{[^}]*\}[^\s,\[\]{}\"']*(?= *[,\]}])",
        lambda m: f'"{m[0]}"',
        'a variable inside brackets or braces needs quotes: write "{}"',
    ),
]
MENDING_BUDGET = 2**20  # characters parsed again for the sake of further errors


def read_document(path: Path, name: str, problems: Problems) -> Node | None:
    """Returns the file's tree, or None after reporting why there is none."""
    try:
        with path.open("rb") as file:
            data = file.read(limits.MAX_BYTES + 1)
    except OSError as error:
        problems.add(Problem(Source(name), f"cannot read the file: {error.strerror}"))
        return None
    if len(data) > limits.MAX_BYTES:
        raise problems.refuse(Problem(Source(name), "the file is larger than 8 MiB; split the suite", 0))
    try:
        return parse_document(Source(name, decode(data)), problems)
    except NotText as error:
        source = Source(name, decode(data, "replace"))  # only to show where the first bad byte is
        problems.add(_at_offset(source, source.text.find("\ufffd"), str(error)))
        return None


def parse_document(source: Source, problems: Problems) -> Node | None:
    if unprintable := yaml.reader.Reader.NON_PRINTABLE.search(source.text):
        problems.add(_at_offset(source, unprintable.start(), f"control character {unprintable[0]!r}; remove it"))
        return None
    text = source.text
    for _ in range(1 + min(50, MENDING_BUDGET // (len(text) + 1))):
        try:
            return _Builder(source, problems).build(text)
        except yaml.MarkedYAMLError as error:
            mended = _report(error, source, Source("", text).lines, problems)
            if mended is None:
                break
            text = mended
    return None


def _at_offset(source: Source, offset: int, message: str) -> Problem:
    before = Source("", source.text[:offset]).lines
    return Problem(source, message, len(before) - 1, len(before[-1]))


def _report(error: yaml.MarkedYAMLError, source: Source, lines: list[str], problems: Problems) -> str | None:
    """Says what stopped the parser. For a known slip, return the text without it."""
    mark: Any = error.problem_mark
    number = min(mark.line, len(lines) - 1)
    if "maximum nest" in str(error.problem):  # the scanner reads ahead of the events, up to a limit of its own
        raise problems.refuse(Problem(source, limits.TOO_DEEP, number, mark.column))
    for pattern, mend, message in SLIPS:
        for slip in re.finditer(pattern, lines[number][:1000]):
            if slip.start() <= mark.column <= slip.end():
                problems.add(Problem(source, message.format(slip[0]), number, slip.start()))
                lines[number] = lines[number][: slip.start()] + mend(slip) + lines[number][slip.end() :]
                return "\n".join(lines)
    for suspect in range(max(0, number - 1), number + 1):
        if "\xa0" in lines[suspect]:
            problems.add(Problem(source, "a no-break space; type a plain one", suspect, lines[suspect].index("\xa0")))
            lines[suspect] = lines[suspect].replace("\xa0", " ")
            return "\n".join(lines)
    context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    advice = "check the indentation and brackets, and quote text that holds ': ' or starts with a symbol"
    problems.add(Problem(source, f"not valid YAML: {error.problem}{context}; {advice}", number, mark.column))
    return None


class _Builder:
    def __init__(self, source: Source, problems: Problems) -> None:
        self.source = source
        self.problems = problems
        self.anchors: dict[str, Node] = {}

    def build(self, text: str) -> Node | None:
        if len(text) > 2 * limits.MAX_CASES:
            self._refuse_huge(text)
        children: list[Node] = []
        open_nodes: list[tuple[Any, list[Node]]] = []
        for event in iter(LOADER(text).get_event, None):
            kind = type(event)
            if kind is yaml.ScalarEvent:
                children.append(self._scalar(event))
            elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
                open_nodes.append((event, children))
                children = []
                if len(open_nodes) > limits.MAX_DEPTH:
                    raise self.problems.refuse(self._node(event, None).problem(limits.TOO_DEEP))
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                start, siblings = open_nodes.pop()
                siblings.append(self._collection(start, children))
                children = siblings
            elif kind is yaml.AliasEvent:
                children.append(self._alias(event))
        documents = [document for document in children if not document.null]
        for extra in documents[1:]:
            self.problems.add(extra.problem("a second YAML document; keep one a file, and join files with `include`"))
        if not documents:
            self.problems.add(Problem(self.source, "the file is empty; start with `checks: [detect]`", 0))
        return documents[0] if documents else None

    def _refuse_huge(self, text: str) -> None:
        """Count a large file's entries and values first, which is several times faster than building its tree."""
        depth = entries = 0
        for count, event in enumerate(iter(LOADER(text).get_event, None)):
            kind = type(event)
            if kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                depth -= 1
                continue
            if depth == 1:
                entries = 0
            elif depth == 2:
                entries += 1
            if kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
                depth += 1
            if depth > limits.MAX_DEPTH:
                raise self.problems.refuse(self._node(event, None).problem(limits.TOO_DEEP))
            if entries > limits.MAX_CASES:
                raise self.problems.refuse(self._node(event, None).problem(limits.TOO_MANY_CASES))
            if count > limits.MAX_VALUES:
                raise self.problems.refuse(self._node(event, None).problem(limits.TOO_MANY_VALUES))

    def _node(self, event: Any, value: Any, plain: bool = False) -> Node:
        mark = event.start_mark
        return Node(value, self.source, mark.line, mark.column, plain)

    def _scalar(self, event: Any) -> Node:
        node = self._node(event, event.value, not event.style and not event.tag)
        if event.style == ">" and not event.value.strip():
            typed = self.source.lines[node.line][node.column :].partition("#")[0].strip()
            return self._broken(node, f'a comparison needs quotes: write "{typed}"')
        if "\0" in event.value:
            return self._broken(node, "text cannot hold a NUL character")
        return self._finish(event, node)

    def _collection(self, start: Any, children: list[Node]) -> Node:
        node = self._node(start, children)
        if type(start) is yaml.MappingStartEvent:
            self._pair_up(node, children)
        node.measure()
        if node.size > limits.MAX_VALUES or node.height > limits.MAX_DEPTH:
            message = limits.TOO_MANY_VALUES if node.size > limits.MAX_VALUES else limits.TOO_DEEP
            raise self.problems.refuse(node.problem(message))
        return self._finish(start, node)

    def _finish(self, event: Any, node: Node) -> Node:
        if event.tag and event.tag != "tag:yaml.org,2002:str":
            node = self._broken(
                node, f"the YAML tag {quote(event.tag)} is not supported; quote text that starts with !"
            )
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _alias(self, event: Any) -> Node:
        if event.anchor in self.anchors:
            return self.anchors[event.anchor]
        message = f"*{event.anchor} names no finished anchor; define &{event.anchor} earlier, or quote the text"
        return self._broken(self._node(event, None), message)

    def _pair_up(self, node: Node, children: list[Node]) -> None:
        values: dict[str, Node] = {}
        keys: dict[str, Node] = {}
        merged: list[Node] = []
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                self._broken(key, "a key must be text; variables are written ${name}")
            elif key.value == "<<" and key.plain:
                merged += value.items
            elif key.value in values:
                self._broken(key, f"duplicate key {quote(key.value)}; keep this or line {keys[key.value].line + 1}")
            else:
                values[key.value], keys[key.value] = value, key
        if sum(other.size for other in merged) > limits.MAX_VALUES:
            raise self.problems.refuse(node.problem(limits.TOO_MANY_VALUES))
        for other in merged:
            if isinstance(other.value, dict):
                values, keys = other.value | values, (other.keys or {}) | keys
            else:
                self._broken(other, "<< merges mappings only")
        node.value, node.keys = values, keys

    def _broken(self, node: Node, message: str) -> Node:
        self.problems.add(node.problem(message))
        return node.holding(None)
