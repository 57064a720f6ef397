"""The loss from which a check's backward pass starts: a sum of a model's outputs with random weights."""

import math

import torch
from torch import Tensor

from runner.core.trusted import trusted
from runner.worker.pytorch.compat import without_dispatch_modes

# This is added to the model's seed, so that the loss's weights are not the numbers that its inputs were drawn from.
LOSS_SEED_OFFSET = 0x7F4A7C15


@trusted()
def loss_weights(outputs: dict[str, Tensor], seed: int) -> dict[str, Tensor]:
    """Draws a random weight for each output element.

    The loss is a weighted sum, because a plain mean would leave most gradients zero after a LayerNorm.
    """
    generator = torch.Generator().manual_seed(seed + LOSS_SEED_OFFSET)
    with without_dispatch_modes():  # the reference's modes would draw in float64, which gives other numbers
        return {
            name: torch.randn(tensor.shape, generator=generator, dtype=torch.float32) / math.sqrt(tensor.numel() or 1)
            for name, tensor in outputs.items()
        }


def weighted_loss(outputs: dict[str, Tensor], weights: dict[str, Tensor]) -> Tensor:
    """Returns the sum of all output elements, each times its weight."""
    sums = []
    for name, output in outputs.items():
        weighted = output * weights[name].to(output.device)
        if weighted.is_complex():
            weighted = weighted.real + weighted.imag
        sums.append(weighted.sum())
    return torch.stack(sums).sum()
