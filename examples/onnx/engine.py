"""A small model, and the same model as ONNX Runtime runs it."""

import onnxruntime
import torch
from torch import nn


def classifier() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 10)
    )


def in_onnx_runtime():
    """Returns a plain function. Both models are built from the same seed, so they have the same weights."""
    program = torch.onnx.export(classifier().eval(), (torch.zeros(4, 3, 16, 16),), dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda images: session.run(None, {name: images.numpy()})
