"""Recognises quantised models: those of torch, which pack their weights, and those of torchao, which subclass them."""

import inspect
import re
from contextlib import suppress

import torch
from torch import Tensor, nn

from runner.core.trusted import trusted
from runner.worker.models.graphs import text_of_graphs
from runner.worker.pytorch.compat import plain_torch

# A torchao weight has one of these attributes if a product with it also quantises the activation.
ACTIVATION_ATTRIBUTES = ("act_quant_kwargs", "activation_quantization", "input_quant_func")


def has_packed_weights(module: nn.Module) -> bool:
    """Returns whether the module has torch's own quantised layers, which run on the CPU in float32, without grad."""
    own = any(re.match(r"torch\.ao\.nn\.(\w+\.)?quantized\.", type(part).__module__) for part in module.modules())
    return own or bool(re.search("quantized::|aten::quantized_", text_of_graphs(module)))


def is_quantised(tensor: Tensor) -> bool:
    return type(tensor).dequantize is not Tensor.dequantize


def can_be_cast(module: nn.Module, dtype: torch.dtype) -> bool:
    """Returns whether the quantised weights work in the dtype. Some of torchao's keep their original dtype."""
    kinds = {type(weight): weight.detach() for weight in module.parameters() if is_quantised(weight)}
    return all(_multiplies(weight, dtype) or not _multiplies(weight, weight.dtype) for weight in kinds.values())


@trusted()
def _multiplies(weight: Tensor, dtype: torch.dtype) -> bool:
    with suppress(Exception):
        nn.functional.linear(torch.ones(1, weight.shape[-1], dtype=dtype), weight.to(dtype))
        return True
    return False


def activation_quantisation(weight: Tensor) -> str:
    """Returns the weight's own description of how it quantises activations, or an empty string if it does not."""
    return next((repr(how) for name in ACTIVATION_ATTRIBUTES if (how := vars(weight).get(name)) is not None), "")


@plain_torch()
def dequantised(weight: Tensor) -> Tensor:
    """Returns the weight in float64.

    It is multiplied out in float32, which holds a small integer times a half-precision scale exactly.
    """
    upcast = weight.to(torch.float32)
    takes_dtype = "output_dtype" in inspect.signature(upcast.dequantize).parameters
    return (upcast.dequantize(output_dtype=torch.float32) if takes_dtype else upcast.dequantize()).double()  # type: ignore[call-arg]
