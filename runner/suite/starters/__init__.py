"""The suites that `runner init` writes."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from runner.accelerators.targets import families
from runner.core.documents import scalars
from runner.suite.models import builtin_models

SCHEMA_FILE = "runner.schema.json"
MODEL_FILES = (".pt", ".pt2", ".pth", ".ckpt", ".bin", ".safetensors")
MEMORY_SHARE = 0.95  # what one model of device reports varies with its driver and its ECC mode


def pinned_suite(values: dict[str, Any]) -> str:
    """Returns a suite that passes where `detect` reported these values, and on machines like that one."""
    memory = values["memory"] and math.floor(values["memory"] * MEMORY_SHARE / 2**30)
    return _render(
        "machine",
        target=values["auto"] if values["auto"] in families() else "accelerator",
        accelerator=values["accelerator"],
        memory=memory,
        capability=values["capability"],
        driver=_release(values["driver"], 1),
        packages={name: _release(values["packages"].get(name), 2) for name in ("torch", "torch-xla")},
    )


def model_suite(reference: str, folder: Path) -> str:
    """Returns a suite for one model, to be saved in `folder`. Nothing is imported or fetched. Raises ValueError."""
    reference, path = reference.strip(), None
    if reference in builtin_models():
        source, name = "builtin", reference
    elif reference and os.path.isdir(reference):  # noqa: PTH112  # never raises
        source, name = "huggingface", Path(reference).resolve().name
        reference = _relative(reference, folder)
    elif file := re.fullmatch(r"(.+)\.py:(.*)", reference):
        if not os.path.isfile(f"{file[1]}.py"):  # noqa: PTH113
            raise ValueError(f"there is no file {file[1]}.py")
        reference, path = scalars.reference(f"{Path(file[1]).name}:{file[2]}"), Path(file[1]).parent
        source, name = "import", file[2]
    elif reference.endswith(".py"):
        raise ValueError(f"name the class or factory too, as in {reference}:Net")
    elif reference.endswith(MODEL_FILES) or os.path.isfile(reference):  # noqa: PTH113
        raise ValueError(
            f"{reference} is a file. For a state dict, name the model's class, as in net.py:Net, and give the file as "
            "its `weights`; a file of `torch.export.save` or `torch.jit.save` goes in a suite under `exported`"
        )
    elif ":" in reference or re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", reference):
        source, name, path = "import", re.split(r"[.:]", scalars.reference(reference))[-1], Path()
    elif re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", reference, re.ASCII):
        source, name = "huggingface", reference.rpartition("/")[2]
    else:
        raise ValueError(f"{reference!r} is not package.module:Class, a Hugging Face name or a folder that exists")
    return _render(
        "model",
        name=re.sub(r"[\W_]+", "-", name.lower()).strip("-") or "model",
        source=source,
        reference=reference,
        path=_relative(path, folder) if path and path.resolve() != folder.resolve() else None,
    )


def _relative(path: str | Path, folder: Path) -> str:
    """Returns the path as a suite in `folder` must write it, since a suite's paths start from its own folder."""
    if Path(path).is_absolute():
        return str(path)
    relative = Path(os.path.relpath(Path(path).resolve(), folder.resolve())).as_posix()
    return relative if relative.startswith(".") else f"./{relative}"


def _release(version: str | None, parts: int) -> str | None:
    found = re.match(r"\d+(\.\d+)*", version or "")
    return ".".join(found[0].split(".")[:parts]) if found else None


def _render(template: str, **values: Any) -> str:
    loader = FileSystemLoader(Path(__file__).parent)
    jinja = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    jinja.filters["quoted"] = lambda text: json.dumps(text, ensure_ascii=False).replace("${", "$${")
    return jinja.get_template(f"{template}.yaml.jinja").render(schema=SCHEMA_FILE, **values)
