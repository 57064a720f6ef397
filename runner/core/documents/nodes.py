"""A YAML tree that remembers where each value stood and how it was typed."""

from dataclasses import dataclass
from typing import Any

from runner.core.documents.problems import Problem, Source


@dataclass(slots=True, eq=False)
class Node:
    value: Any  # str, list[Node] or dict[str, Node]; None where an error has been reported already
    source: Source
    line: int
    column: int
    plain: bool = False  # a scalar without quotes
    size: int = 1  # the number of values below, aliases expanded
    height: int = 0
    keys: dict[str, "Node"] | None = None  # a mapping's keys, for their positions

    @property
    def null(self) -> bool:
        return self.plain and self.value in ("", "~", "null", "Null", "NULL")

    @property
    def items(self) -> list["Node"]:
        """The node as a list: one value is as good as a list of one."""
        if isinstance(self.value, list):
            return self.value
        return [] if self.null else [self]

    def key(self, name: str) -> "Node":
        return (self.keys or {}).get(name, self)

    def holding(self, value: Any, plain: bool = False, keys: dict[str, "Node"] | None = None) -> "Node":
        """Returns another value at this node's position."""
        node = Node(value, self.source, self.line, self.column, plain, keys=keys)
        if isinstance(value, (list, dict)):
            node.measure()
        return node

    def measure(self) -> None:
        size, height = 1, 0
        for child in self.value.values() if isinstance(self.value, dict) else self.value:
            size += child.size
            if child.height > height:
                height = child.height
        self.size, self.height = size, height + 1

    def problem(self, message: str) -> Problem:
        return Problem(self.source, message, self.line, self.column)
