"""Recognising quantised models: those of torch, which pack their weights, and those of torchao, which subclass them."""

import inspect
import re
from contextlib import suppress

import torch
from torch import Tensor, nn

from runner.core.trusted import trusted
from runner.worker.models.graphs import text_of_graphs
from runner.worker.pytorch.compat import plain_torch

# Where torchao's tensors say that a product also quantises its other operand.
OF_ACTIVATIONS = ("act_quant_kwargs", "activation_quantization", "input_quant_func")


def has_packed_weights(module: nn.Module) -> bool:
    """Such layers run on the CPU, in float32, and have no gradient."""
    own = any(re.match(r"torch\.ao\.nn\.(\w+\.)?quantized\.", type(part).__module__) for part in module.modules())
    return own or bool(re.search("quantized::|aten::quantized_", text_of_graphs(module)))


def is_quantised(tensor: Tensor) -> bool:
    return type(tensor).dequantize is not Tensor.dequantize


def can_be_cast(module: nn.Module, dtype: torch.dtype) -> bool:
    """Some of torchao's weights stay in the dtype from which they were quantised, whatever they are told."""
    kinds = {type(weight): weight.detach() for weight in module.parameters() if is_quantised(weight)}
    return all(_multiplies(weight, dtype) or not _multiplies(weight, weight.dtype) for weight in kinds.values())


@trusted()
def _multiplies(weight: Tensor, dtype: torch.dtype) -> bool:
    with suppress(Exception):
        nn.functional.linear(torch.ones(1, weight.shape[-1], dtype=dtype), weight.to(dtype))
        return True
    return False


def activation_quantisation(weight: Tensor) -> str:
    """As the weight describes it, if it has any."""
    return next((repr(how) for name in OF_ACTIVATIONS if (how := vars(weight).get(name)) is not None), "")


@plain_torch()
def dequantised(weight: Tensor) -> Tensor:
    """In float64. It is multiplied out in float32, which holds a small integer times a half-precision scale exactly."""
    wide = weight.to(torch.float32)
    takes_dtype = "output_dtype" in inspect.signature(wide.dequantize).parameters
    return (wide.dequantize(output_dtype=torch.float32) if takes_dtype else wide.dequantize()).double()  # type: ignore[call-arg]
