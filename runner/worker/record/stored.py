"""Writes and reads a record: a JSON file of names, shapes and versions, and a safetensors file of the numbers."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch
from jsonschema import Draft202012Validator
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from runner.core.resources import read_schema
from runner.report.outputs import DestinationError, why
from runner.report.records import DESCRIPTION_LIMITS, TENSORS_KEY, TENSORS_LIMITS, files_of, read_description
from runner.worker.record.sketch import SIDE
from runner.worker.record.trace import SECTIONS, Sketch, Trace

FORMAT = 2  # This version writes this format, and reads the earlier ones too.
INPUT = "input "  # In the safetensors file, the name of each input starts with this.


class UnusableRecord(Exception):
    """A record cannot be compared with. The message continues the words "the record ..."."""


class InputsDescription(TypedDict, total=False):
    """What the suite says about a model's inputs. Their values are taken from the record."""

    inputs: dict[str, str]  # the dtype and shape of each
    prompts: list[str]
    chat: bool
    new_tokens: int


class CaseDescription(TypedDict):
    """What a case must have in common with a record to be compared with it."""

    case: str
    keeps: str
    given: InputsDescription


@dataclass(frozen=True)
class Record:
    case: CaseDescription
    seed: int
    versions: dict[str, str]
    inputs: dict[str, Tensor]
    trace: Trace


def write(record: Record, path: str, overwrite: bool) -> None:
    shapes = {section: {name: sketch.shape for name, sketch in record.trace[section].items()} for section in SECTIONS}
    description = {"format": FORMAT, "record": record.case, "seed": record.seed, "versions": record.versions, **shapes}
    tensors = {INPUT + name: tensor.contiguous().clone() for name, tensor in record.inputs.items()}
    for section in SECTIONS:
        rows = [sketch.values for sketch in record.trace[section].values()]
        tensors[section] = torch.stack(rows) if rows else torch.zeros(0, SIDE**2)
    text = json.dumps(description, indent=1) + "\n"
    data = save(tensors, {TENSORS_KEY: _digest(description, tensors)})
    json_file, tensors_file = files_of(path)
    for file, size, limits in ((json_file, len(text), DESCRIPTION_LIMITS), (tensors_file, len(data), TENSORS_LIMITS)):
        file.claim(overwrite)
        if size > limits.size:  # Such a file could never be read again.
            raise DestinationError(f"{file.path} would be {limits.too_large}; give the model smaller inputs")
    tensors_file.write(data)
    json_file.write(text)


def read(path: str) -> Record:
    """Reads the record whose JSON file is at `path`. Raises `UnusableRecord` if it is missing, damaged or too new."""
    tensors_path = Path(files_of(path)[1].path)
    try:
        description = _validated(read_description(path))
        with safe_open(tensors_path, "pt") as file:
            digest = (file.metadata() or {}).get(TENSORS_KEY)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118  # It is no mapping.
    except FileNotFoundError as error:
        raise UnusableRecord(f"is missing: there is no {Path(error.filename).name}") from None
    except OSError as error:
        raise UnusableRecord(f"cannot be read: {why(error)}") from None
    except (ValueError, SafetensorError) as error:
        raise UnusableRecord(f"is damaged: {error}") from None
    if digest != _digest(description, tensors):
        raise UnusableRecord(f"is damaged: it and {tensors_path.name} do not match their checksum")
    trace: Trace = {}
    for section in SECTIONS:
        if section in description:
            entries = zip(description[section].items(), tensors[section], strict=True)
            trace[section] = {name: Sketch(shape, row) for (name, shape), row in entries}
    inputs = {name.removeprefix(INPUT): tensor for name, tensor in tensors.items() if name.startswith(INPUT)}
    return Record(description["record"], description["seed"], description["versions"], inputs, trace)


def _validated(description: Any) -> dict[str, Any]:
    version = description.get("format") if isinstance(description, dict) else None
    if type(version) is int and version > FORMAT:
        raise UnusableRecord(f"has format {version}, and this version of runner reads {FORMAT}; upgrade it")
    schema = read_schema("record")
    for error in Draft202012Validator(schema).iter_errors(description):
        raise ValueError(f"{error.json_path}: {error.message[:100]}")
    return description


def _digest(description: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    """Returns a checksum of both files. It omits the versions, which may differ between ranks that write one record."""
    sections = [description[section] for section in SECTIONS if section in description]
    digest = hashlib.sha256(json.dumps([description["format"], description["record"], *sections]).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
