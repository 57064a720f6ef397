"""The `inputs` of the check `function`. They are written as a model's are, but a size may be the name of an axis."""

import re
from dataclasses import dataclass, field
from typing import Any

from runner.core.documents.nodes import Node
from runner.core.documents.problems import quote, suggest
from runner.core.documents.reader import Reader
from runner.core.documents.schema import Schema, definition
from runner.suite.models import CONTENTS, is_tensor, read_argument, read_tensor

AXIS = re.compile(r"(?:([1-9]\d{,8})\s*\*\s*)?([A-Za-z_]\w*)")  # as in `width` or `2*width`
MAX_AXES = 12


def read_inputs(reader: Reader, node: Node, keys: Schema, sizes: Node | None) -> Any:
    """Returns a list or a mapping of arguments, in which an axis is `{"$axis": NAME, "times": N}`.

    `keys` has the schemas of the keys that a tensor has here and not in a model, or that differ from a model's.
    """
    tensor = definition("tensor")
    inputs = _Inputs(reader, tensor | {"properties": tensor["properties"] | keys})
    before = reader.problems.count
    by_keyword = isinstance(node.value, dict) and not is_tensor(node) and "import" not in node.value
    arguments = inputs.argument(node if by_keyword else node.holding(node.items))
    if reader.problems.count > before:
        return arguments
    if len(inputs.axes) > MAX_AXES:
        reader.fail(node, f"these inputs name {len(inputs.axes)} axes, and {MAX_AXES} is the most; fix some sizes")
    for name in sizes.value if sizes and isinstance(sizes.value, dict) else ():
        if sizes and name not in inputs.axes:
            reader.fail(sizes.key(name), f"no input has an axis {quote(name)}{suggest(name, inputs.axes)}")
    return arguments


@dataclass
class _Inputs:
    reader: Reader
    schema: Schema  # of a tensor
    axes: dict[str, None] = field(default_factory=dict)  # the names that have been read so far

    def argument(self, node: Node) -> Any:
        if isinstance(node.value, list):
            return [self.argument(item) for item in node.value]
        if not isinstance(node.value, dict) or "import" in node.value:
            return read_argument(self.reader, node, tensors=False)
        if list(node.value) == ["axis"]:
            return self._size(node.value["axis"], self.reader.plain(node.value["axis"]))
        if is_tensor(node):
            return {"$tensor": self._tensor(node)}
        return {key: self.argument(item) for key, item in node.value.items()}

    def _tensor(self, node: Node) -> dict[str, Any]:
        reader = self.reader
        before = reader.problems.count
        fields = reader.fields(node, self.schema, "key {} for an input")
        spec = reader.read_fields(node, fields, self.schema)
        if reader.problems.count > before or len(spec) < len(fields):
            return spec
        as_in_a_model = {key: item for key, item in fields.items() if key not in ("range", "grad")}
        for key in fields.keys() & {"shape", "int"}:
            spec[key] = [self._size(item, size) for item, size in zip(fields[key].items, spec[key], strict=True)]
            if any(isinstance(size, dict) for size in spec[key]):
                if fixed := fields.keys() & {"lengths", "values", "file"}:
                    reader.fail(fields[key], f"a tensor with `{min(fixed)}` has one shape, so it can name no axis")
                    return spec
                as_in_a_model[key] = node.holding([node.holding(number, plain=True) for number in "12"])
        read_tensor(reader, node.holding(as_in_a_model))  # It reports the keys that do not go together.
        is_float = spec.get("dtype", "fp32").startswith(("fp", "bf"))
        if "range" in spec and (spec.keys() & set(CONTENTS) or not is_float):
            reader.fail(fields["range"], "`range` is for random floats; integers take `int: [low, high]`")
        elif "range" in spec and not spec["range"][0] < spec["range"][1]:
            reader.fail(fields["range"], "`range` is [low, high], so high must be larger")
        return spec

    def _size(self, node: Node, size: Any) -> Any:
        if isinstance(size, int):
            return size
        if not (match := AXIS.fullmatch(str(size).strip())):
            return self.reader.fail(node, f"{quote(str(size))} is no size; write a number, a name, or such as 2*width")
        self.axes[match[2]] = None
        return {"$axis": match[2], "times": int(match[1] or 1)}
