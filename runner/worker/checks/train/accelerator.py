"""Starts Hugging Face Accelerate on the target, under the settings that this machine's own training jobs get."""

import os
from contextlib import ExitStack
from typing import Any
from unittest import mock

from torch import nn

from runner.core.contract import Failure, Skip
from runner.machine.settings import accelerate_cpu_config
from runner.worker.backends import Backend
from runner.worker.checks.detect.packages import DEVICE_VARIABLES, accelerate_knows

# Accelerate refuses to start beside several RTX 40 cards without these variables, though one device uses no NCCL.
NCCL_SETTINGS = {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}


def start_accelerator(backend: Backend, dtype: str, accumulation: int) -> Any:
    """Returns an `Accelerator` that picks its own device, so that `require_on_target` finds a misleading setting."""
    on_xla = backend.device.type == "xla"
    if dtype == "fp16" and backend.device.type in ("cpu", "xla"):
        raise Skip(f"not applicable: Accelerate does not train in fp16 on {backend.device}", applicable=False)
    with ExitStack() as stack:
        # Accelerate sets XLA_USE_BF16, which makes a TPU hold even the weights in bf16. Leaving the patch undoes that.
        stack.enter_context(mock.patch.dict(os.environ, NCCL_SETTINGS | ({} if on_xla else {"USE_TORCH_XLA": "0"})))
        import accelerate.utils

        if not accelerate_knows(backend.device.type) and DEVICE_VARIABLES.isdisjoint(os.environ):
            os.environ["ACCELERATE_TORCH_DEVICE"] = str(backend.device)
        if on_xla:  # Without this patch, each step would wait for a replica on every other device of the host.
            stack.enter_context(mock.patch("torch_xla.core.xla_model.set_replication"))
        else:  # Accelerate picks XLA wherever it is installed, and transformers may have imported Accelerate already.
            accelerate.utils.imports._torch_xla_available = False
            accelerate.utils.is_torch_xla_available.cache_clear()
        try:
            accelerator = accelerate.Accelerator(
                cpu=backend.device.type == "cpu" or accelerate_cpu_config() is not None,
                mixed_precision="no" if dtype == "fp32" else dtype,
                gradient_accumulation_plugin=accelerate.utils.GradientAccumulationPlugin(num_steps=accumulation),
                dynamo_backend="no",
            )
        except ValueError as refusal:
            if dtype != "fp32" and any(words in str(refusal) for words in ("mixed precision", "Grad Scaler")):
                raise Skip(f"not applicable: Accelerate says: {refusal}", applicable=False) from None
            raise
    if on_xla and dtype == "bf16":  # Autocast takes the place of XLA_USE_BF16.
        accelerator.native_amp = True
    return accelerator


def require_on_target(backend: Backend, module: nn.Module) -> None:
    """Fails if Accelerate has put a parameter on another device, and names the settings that could be the cause."""
    misplaced = [(name, p.device) for name, p in module.named_parameters() if not backend.holds(p)]
    if not misplaced:
        return
    parameter, device = misplaced[0]
    lines = [f"after Accelerate's prepare, {parameter} is on {device}, not on {backend.device}"]
    variables = (*sorted(DEVICE_VARIABLES), "USE_TORCH_XLA")
    lines += [f"{name}={os.environ[name]} is set" for name in variables if name in os.environ]
    if config := accelerate_cpu_config():
        lines.append(f"`use_cpu: true` is in {config}, which `accelerate launch` obeys")
    raise Failure("\n".join(lines))
