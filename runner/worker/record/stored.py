"""A record on disk: a JSON file of names, shapes and versions, and a safetensors file of inputs and sketches."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jsonschema import Draft202012Validator
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from runner.core.resources import SCHEMAS
from runner.report.outputs import DestinationError, why
from runner.report.records import DESCRIPTION_LIMITS, TENSORS_KEY, TENSORS_LIMITS, files_of, read_description
from runner.worker.record.sketch import SIDE
from runner.worker.record.trace import SECTIONS, Sketch, Trace

FORMAT = 2
INPUT = "input "


class Unusable(Exception):
    """Its message completes "the record ..."."""


@dataclass(frozen=True)
class Record:
    case: dict[str, Any]  # what a case must have in common with it
    seed: int
    versions: dict[str, str]
    inputs: dict[str, Tensor]
    trace: Trace


def write(record: Record, path: str, overwrite: bool) -> None:
    shapes = {section: {name: one.shape for name, one in record.trace[section].items()} for section in SECTIONS}
    text = {"format": FORMAT, "record": record.case, "seed": record.seed, "versions": record.versions, **shapes}
    tensors = {INPUT + name: tensor.contiguous().clone() for name, tensor in record.inputs.items()}
    for section in SECTIONS:
        values = [one.values for one in record.trace[section].values()]
        tensors[section] = torch.stack(values) if values else torch.zeros(0, SIDE**2)
    described, held = files_of(path)
    description, data = json.dumps(text, indent=1) + "\n", save(tensors, {TENSORS_KEY: _digest(text, tensors)})
    for output, size, limits in ((described, len(description), DESCRIPTION_LIMITS), (held, len(data), TENSORS_LIMITS)):
        output.claim(overwrite)
        if size > limits.size:  # it could never be read
            raise DestinationError(f"{output.path} would be {limits.too_large}; give the model smaller inputs")
    held.write(data)
    described.write(description)


def read(path: str) -> Record:
    held = Path(files_of(path)[1].path)
    try:
        text = read_description(path)
        if isinstance(text, dict) and type(text.get("format")) is int and text["format"] > FORMAT:
            raise Unusable(f"has format {text['format']}, and this version of runner reads {FORMAT}; upgrade it")
        for error in Draft202012Validator(json.loads((SCHEMAS / "record.schema.json").read_bytes())).iter_errors(text):
            raise ValueError(f"{error.json_path}: {error.message[:100]}")
        with safe_open(held, "pt") as file:
            digest = (file.metadata() or {}).get(TENSORS_KEY)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118  # it is no mapping
    except FileNotFoundError as error:
        raise Unusable(f"is missing: there is no {Path(error.filename).name}") from None
    except OSError as error:
        raise Unusable(f"cannot be read: {why(error)}") from None
    except (ValueError, SafetensorError) as error:
        raise Unusable(f"is damaged: {error}") from None
    if digest != _digest(text, tensors):
        raise Unusable(f"is damaged: it and {held.name} do not match their checksum")
    trace = {
        section: {
            name: Sketch(shape, row) for (name, shape), row in zip(text[section].items(), tensors[section], strict=True)
        }
        for section in SECTIONS
        if section in text
    }
    inputs = {name.removeprefix(INPUT): tensor for name, tensor in tensors.items() if name.startswith(INPUT)}
    return Record(text["record"], text["seed"], text["versions"], inputs, trace)


def _digest(text: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    """Without the versions, in which two ranks that write the same record side by side may differ."""
    sections = [text[key] for key in SECTIONS if key in text]
    digest = hashlib.sha256(json.dumps([text["format"], text["record"], *sections]).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
