"""A suite's `models`, read into the descriptions that a worker builds from."""

import difflib
from typing import Any

from runner.core.documents import scalars
from runner.core.documents.nodes import Node
from runner.core.documents.problems import quote
from runner.core.documents.reader import INVALID, Reader
from runner.core.documents.schema import definition

ModelSpec = dict[str, Any]
SOURCES = ("builtin", "import", "huggingface", "exported")
CONTENTS = ("int", "lengths", "fill", "values", "file")  # the ways to say what a tensor holds


def builtin_models() -> dict[str, ModelSpec]:
    return {
        name: {"builtin": name, "args": _builtin_defaults(name)} for name in definition("builtin-args")["properties"]
    }


def _builtin_defaults(name: str) -> dict[str, Any]:
    arguments = definition("builtin-args")["properties"][name]["properties"]
    return {key: schema["default"] for key, schema in arguments.items()}


def read_model(reader: Reader, node: Node) -> ModelSpec:
    schema = definition("model")
    before = reader.problems.count
    fields = reader.fields(node, schema, "key {} for a model")
    arguments, inputs = fields.pop("args", None), fields.pop("inputs", None)
    sources = [key for key in SOURCES if key in fields]
    if len(sources) > 1 or (not sources and reader.problems.count == before):
        reader.fail(node, "a model needs exactly one of `builtin`, `import`, `huggingface` and `exported`")
    spec = reader.read_fields(node, fields, schema)
    if "class" in fields and "huggingface" not in fields:
        reader.fail(fields["class"], "`class` goes with `huggingface`; name your own class in `import`")
    if "builtin" in spec:
        known = definition("builtin-args")["properties"][spec["builtin"]]
        given = reader.read(arguments, known, "args") if arguments else {}
        spec["args"] = _builtin_defaults(spec["builtin"]) | ({} if given is INVALID else given)
    else:
        spec["path"] = [*spec.get("path", []), str(reader.folder)]
        spec["args"] = _arguments(reader, arguments) if arguments else []
    if "huggingface" in spec:
        spec["huggingface"] = _hub_name_or_folder(reader, fields["huggingface"])
        if arguments and spec["args"] and not isinstance(arguments.value, dict):
            reader.fail(arguments, "`args` for a Hugging Face model go by keyword")
        elif arguments and "trust_remote_code" in spec["args"]:
            reader.fail(arguments, "remote code stays off; load such a model through `import` and your own factory")
    if "huggingface" in spec and isinstance(spec["args"], dict) and spec["args"].get("device_map") == "auto":
        spec["device_map"] = spec["args"].pop("device_map")  # each copy is spread, and the model is held on the host
    if "exported" in fields:
        for given in filter(None, [arguments, *(fields.get(key) for key in ("mode", "device_map", "prompts", "chat"))]):
            reader.fail(
                given, "an `exported` model is a finished graph, which takes only `inputs`, `output` and `weights`"
            )
    for key in fields.keys() & {"prompts", "chat"}:
        if inputs:
            reader.fail(fields[key], f"`{key}` and `inputs` both say what the model is given; keep one")
        elif "builtin" in fields:
            reader.fail(fields[key], f"`{key}` is for a Hugging Face model; a built-in model has no tokenizer")
    if inputs:
        spec["inputs"] = _arguments(reader, inputs, tensors=True)
    return spec


def with_reference(
    reader: Reader, node: Node, models: list[tuple[str, ModelSpec]], name: str | None, known: dict[str, ModelSpec]
) -> list[tuple[str, ModelSpec]]:
    """Returns each labelled model with the description of its reference, which is None if the suite has no such one."""
    if name in dict(models):
        reader.fail(node, f"model {quote(name)} cannot be its own `reference`; without one it is run in float64 itself")
    return [(label, spec | {"reference": known[name] | {"name": name}}) for label, spec in models] if name else []


def _hub_name_or_folder(reader: Reader, node: Node) -> Any:
    try:
        return reader.path(node.value)
    except ValueError as error:
        is_path = node.value.startswith((".", "/", "~")) or node.value.count("/") > 1
        return reader.fail(node, str(error)) if is_path else node.value.strip()


def _arguments(reader: Reader, node: Node, tensors: bool = False) -> Any:
    """Returns a list or a mapping of arguments. One value is a list of one."""
    if isinstance(node.value, dict) and not (tensors and is_tensor(node)) and "import" not in node.value:
        return {key: read_argument(reader, item, tensors) for key, item in node.value.items()}
    return [read_argument(reader, item, tensors) for item in node.items]


def read_argument(reader: Reader, node: Node, tensors: bool) -> Any:
    if isinstance(node.value, list):
        return [read_argument(reader, item, tensors) for item in node.value]
    if not isinstance(node.value, dict):
        return reader.plain(node)
    if "import" in node.value:
        fields = reader.fields(node, definition("object"), "key {} for an object")
        arguments = {"args": _arguments(reader, fields.pop("args"))} if "args" in fields else {}
        return {"$object": reader.read_fields(node, fields, definition("object")) | arguments}
    if tensors and is_tensor(node):
        return {"$tensor": read_tensor(reader, node)}
    return {key: read_argument(reader, item, tensors) for key, item in node.value.items()}


def is_tensor(node: Node) -> bool:
    """Whether a mapping describes a tensor. A misspelt `shape` counts, or it would reach the model as a dict."""
    return any(
        scalars.fold(key) in ("shape", *CONTENTS)
        or difflib.get_close_matches(key[:20], ["shape", "values"], cutoff=0.8)
        for key, item in node.value.items()
        if not isinstance(item.value, dict)  # an argument that is merely called `lengths` or `values`
    )


def read_tensor(reader: Reader, node: Node) -> dict[str, Any]:
    before = reader.problems.count
    fields = reader.fields(node, definition("tensor"), "key {} for an input")
    spec = reader.read_fields(node, fields, definition("tensor"))
    if reader.problems.count > before or len(spec) < len(fields):
        return spec
    contents = [key for key in CONTENTS if key in spec]
    shape = spec.get("shape")
    if len(contents) > 1:
        reader.fail(
            fields[contents[1]], f"`{contents[0]}` and `{contents[1]}` both say what the tensor holds; keep one"
        )
    elif "key" in spec and "file" not in spec:
        reader.fail(fields["key"], "`key` goes with `file`")
    elif shape is None and contents not in (["values"], ["file"]):
        reader.fail(node, "this input needs a `shape`, such as [2, 16]")
    elif "int" in spec and spec["int"][0] >= spec["int"][1]:
        reader.fail(fields["int"], "`int` is [low, high] with high excluded, so high must be larger")
    elif "lengths" in spec and not (shape and shape[1:] and shape[0] == len(spec["lengths"])):
        reader.fail(fields["lengths"], "`lengths` needs a shape of [rows, columns], and one length for each row")
    elif "lengths" in spec and max(spec["lengths"], default=0) > spec["shape"][-1]:
        reader.fail(fields["lengths"], f"a length is larger than the {spec['shape'][-1]} columns of the shape")
    elif "values" in spec:
        _shape_of(reader, fields["values"])
    elif not contents and not spec.get("dtype", "fp32").startswith(("fp", "bf")) and spec["dtype"] != "bool":
        reader.fail(fields["dtype"], "random integers need a range: add `int: [low, high]`")
    return spec


def _shape_of(reader: Reader, node: Node) -> tuple[int, ...]:
    if not isinstance(node.value, list):
        if not isinstance(reader.plain(node), (int, float)):
            reader.fail(node, f"`values` holds numbers only, not {quote(reader.plain(node))}")
        return ()
    shapes = {_shape_of(reader, item) for item in node.value}
    if len(shapes) > 1:
        reader.fail(node, "the rows of `values` differ in length")
    return (len(node.value), *min(shapes, default=()))
