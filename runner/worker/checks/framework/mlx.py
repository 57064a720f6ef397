"""Apple's MLX: a product and a gradient on its default device."""

import os
from typing import Any

import torch

from runner.core.contract import Context, Values
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.compare import compare


def verify(ctx: Context, compute: bool) -> Values:
    os.environ.setdefault("MLX_ENABLE_TF32", "0")  # fp32 means IEEE float32
    import mlx.core as mx

    ctx.report(devices=[mx.default_device().type.name])
    generator = torch.Generator().manual_seed(ctx.seed)
    inputs, weights, direction = (torch.randn(shape, generator=generator) for shape in ((48, 96), (96, 64), (48, 64)))
    weights /= 10  # keeps tanh off its flat ends

    def loss(library: Any, weights: Any, inputs: Any, direction: Any) -> Any:
        return (library.tanh(inputs @ weights) * direction).sum()

    arrays = [mx.array(tensor.tolist()) for tensor in (weights, inputs, direction)]
    found = {"product": arrays[1] @ arrays[0], "gradient": mx.grad(lambda *given: loss(mx, *given))(*arrays)}
    wide = weights.double().requires_grad_()
    loss(torch, wide, inputs.double(), direction.double()).backward()
    assert wide.grad is not None
    tolerance = ctx.tolerance()
    comparison = compare(
        {name: torch.tensor(array.tolist()) for name, array in found.items()},
        {"product": inputs.double() @ wide, "gradient": wide.grad},
        PRECISIONS["fp32"].builtin_limit if tolerance is None else tolerance,
    )
    ctx.report(error=comparison.error, limit=comparison.limit)
    comparison.require_match("MLX differs from float64 on the CPU:\n")
    return {"computed": True}
