"""The settings that change what a machine computes. No other environment variable is ever recorded."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from runner.machine import files

RECORDED = """
    CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER NVIDIA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES
    ZE_AFFINITY_MASK ONEAPI_DEVICE_SELECTOR
    LD_LIBRARY_PATH LD_PRELOAD CUDA_FORCE_PTX_JIT CUDA_LAUNCH_BLOCKING CUDA_MODULE_LOADING HSA_OVERRIDE_GFX_VERSION
    NVIDIA_TF32_OVERRIDE TORCH_ALLOW_TF32_CUBLAS_OVERRIDE ONEDNN_DEFAULT_FPMATH_MODE DNNL_DEFAULT_FPMATH_MODE
    CUBLAS_WORKSPACE_CONFIG PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_HIP_ALLOC_CONF OMP_NUM_THREADS
    PYTORCH_ENABLE_MPS_FALLBACK PYTORCH_MPS_FAST_MATH PYTORCH_MPS_HIGH_WATERMARK_RATIO
    NCCL_P2P_DISABLE NCCL_IB_DISABLE NCCL_SOCKET_IFNAME GLOO_SOCKET_IFNAME
    PJRT_DEVICE XLA_USE_BF16 XLA_DOWNCAST_BF16 TPU_ACCELERATOR_TYPE TPU_TOPOLOGY TPU_VISIBLE_CHIPS TPU_PROCESS_BOUNDS
    TPU_PROCESS_ADDRESSES
    TORCH_COMPILE_DISABLE TORCHDYNAMO_DISABLE CXX
    ACCELERATE_USE_CPU ACCELERATE_TORCH_DEVICE ACCELERATE_MIXED_PRECISION ACCELERATOR
""".split()  # noqa: SIM905  # grouped by subject


def settings(env: Mapping[str, str] = os.environ) -> dict[str, str]:
    return {name: env[name] for name in RECORDED if name in env}


def accelerate_cpu_config(env: Mapping[str, str] = os.environ) -> str | None:
    """Returns the default configuration of `accelerate launch`, if it says `use_cpu`."""
    cache = env.get("XDG_CACHE_HOME", "~/.cache")
    home = os.path.expanduser(env.get("HF_HOME", f"{cache}/huggingface"))  # noqa: PTH111  # never raises
    path = Path(home, "accelerate", "default_config.yaml").absolute()
    return str(path) if re.search(r"(?mi)^\s*\"?use_cpu\"?:\s*true", files.read(path)) else None
