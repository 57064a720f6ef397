"""Checks Modular's MAX: lists its devices and, with `compute`, compiles and runs a matrix product on each."""

import os
from typing import Any

from runner.core.contract import Context, Failure, Values

SHAPES = ((32, 64), (64, 48))


def verify(ctx: Context, compute: bool) -> Values:
    os.environ.update(MODULAR_TELEMETRY_ENABLED="0", MODULAR_CRASH_REPORTING_ENABLED="0")
    from max import driver

    devices = [driver.CPU(), *(driver.Accelerator(index) for index in range(driver.accelerator_count()))]
    names = [f"{device.label}:{device.id}" for device in devices]
    ctx.report(devices=names)
    for name, device in zip(names, devices, strict=True):
        if not device.is_compatible:
            raise Failure(f"MAX lists {name}, but cannot run on it")
        if compute:
            ctx.progress(f"compiling a product for {name}")
            _require_product(ctx, name, device)
    return {"computed": compute}


def _require_product(ctx: Context, name: str, device: Any) -> None:
    """The operands hold only -1, 0 and 1, so the product is exact even in TF32, which MAX uses on a GPU."""
    import torch

    from runner.worker.verify.compare import compare

    generator = torch.Generator().manual_seed(ctx.seed)
    left, right = (torch.randint(-1, 2, shape, generator=generator).float() for shape in SHAPES)
    found = torch.from_dlpack(_product(device, left, right))
    compare({"product": found}, {"product": left.double() @ right.double()}, 0.0).require_match(f"MAX on {name}: ")


def _product(device: Any, left: Any, right: Any) -> Any:
    from max import driver
    from max.dtype import DType
    from max.engine import InferenceSession
    from max.graph import DeviceRef, Graph, TensorType

    types = [TensorType(DType.float32, shape, DeviceRef.from_device(device)) for shape in SHAPES]
    model = InferenceSession(devices=[device]).load(Graph("product", lambda a, b: a @ b, types))
    buffer = getattr(driver, "Buffer", None) or driver.Tensor  # Up to MAX 25 it was called `Tensor`.
    (result,) = model.execute(*(buffer.from_dlpack(matrix).to(device) for matrix in (left, right)))
    return result.to(driver.CPU())
