"""The settings that choose an op's kernel or its precision, and may therefore be to blame for a wrong result."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runner.worker.pytorch.flags import REDUCED_SUMS, preserved_flags, set_switch, switch

# For each device type, this gives the most careful value of each switch. Those for the accumulator come first.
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
# With these switches a job trades precision for speed.
FOR_SPEED = {path for paths in CAREFUL.values() for path in paths if ".allow_" in path}
# These environment variables choose a kernel or its precision. Libraries read most of them only once, as they load.
VARIABLES = re.compile(
    r"NVIDIA_TF32_OVERRIDE|TORCH_(ALLOW_TF32|BLAS|CUBLAS|CUDNN|LINALG|MKLDNN|ROCM)\w+|DISABLE_ADDMM_\w+"
    r"|(CUBLAS(LT)?|CUDNN|MIOPEN|ROCBLAS|HIPBLASLT|ONEDNN|DNNL|MKL|OPENBLAS)_(?!\w*(VERSION|THREADS|PATH|DIR|HOME))\w+"
    r"|CUDA_(MPS_ACTIVE_THREAD_PERCENTAGE|FORCE_PTX_JIT|LAUNCH_BLOCKING|MODULE_LOADING)|HSA_OVERRIDE_GFX_VERSION"
    r"|PYTORCH_(\w*ALLOC_CONF|MPS_\w+|ENABLE_MPS_FALLBACK|TUNABLEOP_ENABLED|MIOPEN_\w+)|ATEN_CPU_CAPABILITY"
    r"|XLA_(USE|DOWNCAST)_BF16"
)


def switches(device_type: str) -> dict[str, Any]:
    """Returns the current value of each switch in CAREFUL that this torch has for the device type."""
    return {path: value for path in CAREFUL.get(device_type, ()) if (value := switch(path)) is not None}


@contextmanager
def switched(path: str, value: Any) -> Iterator[None]:
    """Sets one switch within it, and then restores both that switch and those that torch changes along with it."""
    before = switch(path)
    with preserved_flags():
        set_switch(path, value)
        try:
            yield
        finally:
            set_switch(path, before)
