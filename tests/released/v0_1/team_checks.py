import torch

from runner import Context, Failure, Skip, check, trusted

SCHEMA = {
    "description": "A model's first output must be the same on the device as on the host.",
    "properties": {
        "model": {"$ref": "#/$defs/models"},
        "scale": {"type": "number", "default": 1},
        "offset": {"type": "number", "default": 0},
    },
    "x-runner": {"tolerance": True, "backends": ["cpu", "cuda"], "values": {"parameters": {"type": "integer"}}},
}


@check("same-on-device", schema=SCHEMA)
def same_on_device(ctx: Context, *, model, scale, offset):
    backend = ctx.backend
    if not backend.native("fp32") or not backend.memory().free or not ctx.machine["platforms"]:
        raise Skip("there is no room")
    ctx.progress(f"seed {ctx.seed} on {ctx.target}")
    inputs = model.inputs().map(lambda tensor: tensor * scale)
    with trusted():
        expected = model.module(*inputs.args, **inputs.kwargs)[0]
    with backend.float32():
        found = inputs.map(lambda tensor: tensor.to(backend.device)).call(model.on(backend))[0] + offset
        backend.synchronize()
    ctx.report(parameters=sum(parameter.numel() for parameter in model.module.parameters()))
    if not torch.allclose(found.cpu(), expected, atol=ctx.tolerance("fp32") or 1e-5):
        raise Failure("the outputs differ")
    return {}
