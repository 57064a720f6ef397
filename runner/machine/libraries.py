"""Where the GPU libraries come from: those that a process has loaded, and those that LD_LIBRARY_PATH puts first."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from runner.machine import files

GPU_LIBRARY = re.compile(r"lib(cuda|cudart|cublas|cublasLt|cudnn|nvJitLink|nccl|amdhip64|rocblas|MIOpen)\.so[.\d]*")
NOTE = "loaded GPU libraries: "


def loaded_libraries() -> list[str]:
    """Returns the GPU libraries that this process has loaded. Only Linux says."""
    paths = {line[line.index("/") :] for line in files.read("proc/self/maps").splitlines() if "/" in line}
    return sorted(path for path in paths if GPU_LIBRARY.fullmatch(path.rpartition("/")[2]))


def loaded_note() -> str:
    """Returns a line for a failing worker's stderr, from which diagnosis reads it. Empty if none is loaded."""
    loaded = loaded_libraries()
    return f"{NOTE}{', '.join(loaded)}\n" if loaded else ""


def libraries_on(search_path: str) -> list[str]:
    """Returns the first file of each GPU library in a list of folders, under its real name."""
    first: dict[str, str] = {}
    for folder in _folders(search_path):
        for name in _names(folder):
            if match := GPU_LIBRARY.fullmatch(name):
                first.setdefault(match[1], os.path.realpath(Path(folder, name)))
    return list(first.values())


def driver_folders(search_path: str) -> list[str]:
    """Returns the folders that hold the host's own driver, as on Colab and GKE. A compat folder has no NVML."""
    return [folder for folder in _folders(search_path) if {"libcuda.so.1", "libnvidia-ml.so.1"} <= {*_names(folder)}]


def _folders(search_path: str) -> Iterable[str]:
    return filter(None, search_path.split(os.pathsep))


def _names(folder: str) -> list[str]:
    with suppress(OSError):
        return sorted(path.name for path in Path(folder).iterdir())
    return []
