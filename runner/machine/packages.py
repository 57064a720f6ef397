"""Installed distributions, from their files: nothing is imported."""

import re
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from runner.machine import files

COMPANIONS = ("torchvision", "torchaudio", "torch-xla")  # compiled against one release of torch
WATCHED = (
    *("torch", *COMPANIONS, "libtpu", "triton", "numpy", "accelerate", "transformers"),
    *("mlx", "max", "snowflake-ml-python", "spaces"),
)
BUILD_TAG = re.compile(r"\+(cpu|xpu|cu\d+|rocm[\d.]*\d)")


@cache
def installed_version(name: str) -> str | None:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version(name)
    except (PackageNotFoundError, KeyError, ValueError, OSError):  # the last three: a half-removed package
        return None


def packages() -> dict[str, str]:
    return {name: version for name in WATCHED if (version := installed_version(name))}


def torch_build() -> str | None:
    """Returns such as `cpu`, `cuda 12.8` or `rocm 6.4`, from torch/version.py: PyPI's wheels have no build tag."""
    spec = PathFinder.find_spec("torch")
    source = files.read(Path(spec.origin).absolute().with_name("version.py")) if spec and spec.origin else ""
    found = dict(re.findall(r"(?m)^(cuda|hip|xpu)\b[^=\n]*= *['\"](\d+(?:\.\d+)?)", source))
    if "hip" in found:
        return f"rocm {found['hip']}"
    if "cuda" in found:
        return f"cuda {found['cuda']}"
    if found:
        return "xpu"
    return "cpu" if source else None


def conflicts(installed: dict[str, str]) -> list[str]:
    """Returns a line for each companion package that was built for another torch than the installed one."""
    if not (torch := installed.get("torch")):
        return []
    return [
        f"{name} {installed[name]} is built for torch {wanted}, but torch is {torch}"
        for name in COMPANIONS
        if name in installed and (wanted := _other_torch(name, installed[name], torch))
    ]


def _other_torch(name: str, version: str, torch: str) -> str | None:
    from importlib.metadata import requires

    pins = (re.match(r"torch *\(?==(\d+\.\d+)", line) for line in requires(name) or ())
    # torch-xla declares nothing, and is numbered after the torch that it needs.
    release = _release(version) if name == "torch-xla" else next((pin[1] for pin in pins if pin), None)
    if release and release != _release(torch):
        return release
    own, torchs = BUILD_TAG.search(version), BUILD_TAG.search(torch)
    return f"{_release(torch)}+{own[1]}" if own and torchs and own[1] != torchs[1] else None


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])
