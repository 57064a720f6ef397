"""The settings that change how an op is computed: torch's switches, and environment variables."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch

from runner.worker.pytorch.flags import preserved_flags

# By device type: a switch under torch, and its most careful value. Those that shorten sums come first.
REDUCED_SUMS = tuple(f"backends.cuda.matmul.allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16"))
CAREFUL = {
    "cpu": {"backends.mkldnn.enabled": False},
    "xpu": {"backends.mkldnn.allow_tf32": False, "backends.mkldnn.deterministic": True},
    "cuda": {
        **dict.fromkeys(REDUCED_SUMS, False),
        "backends.cuda.matmul.allow_fp16_accumulation": False,
        "backends.cuda.matmul.allow_tf32": False,
        "backends.cudnn.allow_tf32": False,
        "backends.cudnn.benchmark": False,
        "backends.cudnn.deterministic": True,
        "backends.cudnn.enabled": False,
    },
}
# The switches by which a job trades precision for speed.
FOR_SPEED = {path for paths in CAREFUL.values() for path in paths if ".allow_" in path}
# Those that choose a kernel or its precision. Libraries read most of them only once, as they load.
VARIABLES = re.compile(
    r"NVIDIA_TF32_OVERRIDE|TORCH_(ALLOW_TF32|BLAS|CUBLAS|CUDNN|LINALG|MKLDNN|ROCM)\w+|DISABLE_ADDMM_\w+"
    r"|(CUBLAS(LT)?|CUDNN|MIOPEN|ROCBLAS|HIPBLASLT|ONEDNN|DNNL|MKL|OPENBLAS)_(?!\w*(VERSION|THREADS|PATH|DIR|HOME))\w+"
    r"|CUDA_(MPS_ACTIVE_THREAD_PERCENTAGE|FORCE_PTX_JIT|LAUNCH_BLOCKING|MODULE_LOADING)|HSA_OVERRIDE_GFX_VERSION"
    r"|PYTORCH_(\w*ALLOC_CONF|MPS_\w+|ENABLE_MPS_FALLBACK|TUNABLEOP_ENABLED|MIOPEN_\w+)|ATEN_CPU_CAPABILITY"
    r"|XLA_(USE|DOWNCAST)_BF16"
)


def switch(path: str) -> Any:
    """None if this torch lacks it, or if its old and new TF32 switches were mixed."""
    with suppress(AttributeError, RuntimeError, AssertionError):
        return attrgetter(path)(torch)


def set_switch(path: str, value: Any) -> None:
    owner, _, name = path.rpartition(".")
    setattr(attrgetter(owner)(torch), name, value)


def switches(device_type: str) -> dict[str, Any]:
    return {path: value for path in CAREFUL.get(device_type, ()) if (value := switch(path)) is not None}


@contextmanager
def switched(path: str, value: Any) -> Iterator[None]:
    before = switch(path)
    with preserved_flags():
        set_switch(path, value)
        try:
            yield
        finally:
            set_switch(path, before)
