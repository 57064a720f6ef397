"""Estimates how many bytes training with Adam needs, without the activations."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Estimate:
    weights: int  # This includes the buffers, and counts tied weights once.
    gradients: int
    half_copies: int  # Autocast keeps a copy of each weight in half precision.

    @classmethod
    def of(cls, module: nn.Module) -> "Estimate":
        parameters = list(module.parameters())
        return cls(
            weights=_bytes([*parameters, *module.buffers()]),
            gradients=_bytes(parameter for parameter in parameters if parameter.requires_grad),
            half_copies=sum(2 * parameter.numel() for parameter in parameters if parameter.is_floating_point()),
        )

    @property
    def moments(self) -> int:
        return 2 * self.gradients

    def total(self, mixed: bool) -> int:
        return self.weights + self.gradients + self.moments + (self.half_copies if mixed else 0)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)
