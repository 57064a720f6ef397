"""Checks that NumPy and Accelerate work with this torch."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from runner.core.contract import Context, Failure
from runner.machine.settings import accelerate_cpu_config

DEVICE_VARIABLES = {"ACCELERATE_USE_CPU", "ACCELERATE_TORCH_DEVICE"}  # These override Accelerate's choice of device.

# If such a variable is set, Accelerate would join a process group or load a distributed engine.
DISTRIBUTED_VARIABLE = re.compile(
    r"LOCAL_RANK|WORLD_SIZE|PMI_SIZE|\w+_COMM_WORLD_SIZE|ACCELERATE_(?!USE_CPU$|TORCH_DEVICE$|MIXED_PRECISION$)\w+"
)


def require_numpy_round_trip() -> None:
    if not find_spec("numpy"):
        return
    import torch

    sent = [1.5, -2.0, 3.25]
    try:
        back = torch.from_numpy(torch.tensor(sent, device="cpu").numpy().copy()).tolist()
    except RuntimeError as error:
        raise Failure(f"torch {torch.__version__} cannot exchange arrays with NumPy: {error}") from error
    if back != sent:
        raise Failure(f"torch {torch.__version__} cannot exchange arrays with NumPy: {sent} came back as {back}")


def report_accelerate(ctx: Context, xla_works: bool) -> None:
    """Reports which device Accelerate would pick. Most checks do without Accelerate, so a problem only warns."""
    try:
        choice = _accelerate_choice(xla_works)
    except Exception as error:
        ctx.warn(f"Accelerate does not start here: {type(error).__name__}: {error}")
        return
    ctx.report(accelerate=choice)
    if "accelerator" not in ctx.backend.families:
        return
    if choice["device"] == "cpu" and (
        accelerate_knows(ctx.backend.device.type) or os.environ.keys() & DEVICE_VARIABLES
    ):
        ctx.warn("Accelerate picks the CPU; unset ACCELERATE_USE_CPU and ACCELERATE_TORCH_DEVICE")
    elif config := accelerate_cpu_config():
        ctx.warn(f"`accelerate launch` will train on the CPU; set `use_cpu: false` in {config}")


def accelerate_knows(device_type: str) -> bool:
    """Returns whether Accelerate finds such a device by itself. Any other must be named in ACCELERATE_TORCH_DEVICE."""
    import accelerate.utils

    in_tree = device_type in ("cpu", "cuda", "mps", "xpu", "xla")
    return in_tree or bool(getattr(accelerate.utils, f"is_{device_type}_available", bool)())


def _accelerate_choice(xla_works: bool) -> dict[str, str]:
    """Returns the device and the mixed precision that a plain `Accelerator()` has in a single process."""
    if xla_works and os.environ.get("USE_TORCH_XLA", "1").lower() in ("1", "y", "yes", "t", "true", "on"):
        # Accelerate then always takes XLA, and asking it would seize the device.
        return {"device": "xla", "mixed_precision": os.environ.get("ACCELERATE_MIXED_PRECISION", "no")}
    with _as_single_process():
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState, GradientState

        try:
            accelerator = Accelerator()
            return {"device": str(accelerator.device), "mixed_precision": str(accelerator.mixed_precision)}
        finally:  # Accelerate's state is global to the process, and there is no public way to reset it.
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


@contextmanager
def _as_single_process() -> Iterator[None]:
    from unittest import mock

    # Accelerate reads USE_TORCH_XLA when it is imported. A broken torch-xla could otherwise crash this process.
    with mock.patch.dict(os.environ, USE_TORCH_XLA="0"):
        for name in list(filter(DISTRIBUTED_VARIABLE.fullmatch, os.environ)):
            del os.environ[name]
        yield
