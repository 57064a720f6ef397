"""Checks Apple's MLX: compares a matrix product and a gradient on its default device with torch in float64."""

import os
from typing import Any

import torch

from runner.core.contract import Context, Values
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.compare import compare


def verify(ctx: Context, compute: bool) -> Values:
    os.environ.setdefault("MLX_ENABLE_TF32", "0")  # Here fp32 always means IEEE float32.
    import mlx.core as mx

    ctx.report(devices=[mx.default_device().type.name])
    generator = torch.Generator().manual_seed(ctx.seed)
    inputs, weights, direction = (torch.randn(shape, generator=generator) for shape in ((48, 96), (96, 64), (48, 64)))
    weights /= 10  # This keeps tanh from saturating.

    def loss(library: Any, weights: Any, inputs: Any, direction: Any) -> Any:
        return (library.tanh(inputs @ weights) * direction).sum()

    mx_weights, mx_inputs, mx_direction = (mx.array(tensor.tolist()) for tensor in (weights, inputs, direction))
    gradient_of = mx.grad(lambda *arrays: loss(mx, *arrays))
    found = {"product": mx_inputs @ mx_weights, "gradient": gradient_of(mx_weights, mx_inputs, mx_direction)}
    weights64 = weights.double().requires_grad_()
    loss(torch, weights64, inputs.double(), direction.double()).backward()
    assert weights64.grad is not None
    tolerance = ctx.tolerance()
    comparison = compare(
        {name: torch.tensor(array.tolist()) for name, array in found.items()},
        {"product": inputs.double() @ weights64, "gradient": weights64.grad},
        PRECISIONS["fp32"].builtin_limit if tolerance is None else tolerance,
    )
    ctx.report(error=comparison.error, limit=comparison.limit)
    comparison.require_match("MLX differs from float64 on the CPU:\n")
    return {"computed": True}
