"""Measures how many bits a device keeps of a product's operands, from the product's error on random data."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from runner.core.trusted import trusted
from runner.worker.backends import Backend

# Each product has its function and the shapes of its operands, which are large enough for libraries to use tensor
# cores. The first axis of the first operand is the batch.
PRODUCTS: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], tuple[int, ...], tuple[int, ...]]] = {
    "matmul": (torch.mm, (64, 128), (128, 256)),
    "conv": (functional.conv2d, (2, 64, 18, 18), (64, 64, 3, 3)),
}
ROUNDING_ERROR = 0.6  # Rounding both random operands to p bits gives the product this relative error, times 2**-p.
# A product counts as computed in a format if it has at least this many effective bits.
MIN_BITS = {"fp32": 17.5, "bf16x3": 13, "tf32": 9.5, "bf16": 6.5}


def effective_bits(backend: Backend, product: str, dtype: torch.dtype, seed: int, batches: int = 1) -> float:
    """Returns the length of the significand whose rounding would explain the error, or 0 for a useless result."""
    call, (batch, *rest), weights = PRODUCTS[product]
    with trusted():
        generator = torch.Generator().manual_seed(seed)
        shapes = (batch * batches, *rest), weights
        operands = [torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype) for shape in shapes]
        expected = call(*(operand.double() for operand in operands))
        placed = [operand.to(backend.device) for operand in operands]
    actual = call(*placed)
    backend.synchronize()
    with trusted():
        error = float((actual.cpu().double() - expected).norm() / expected.norm())
    if not error < ROUNDING_ERROR:  # This includes NaN.
        return 0.0
    return round(math.log2(ROUNDING_ERROR / max(error, ROUNDING_ERROR * 2**-24)), 1)


def format_of(bits: float) -> str | None:
    return next((name for name, fewest in MIN_BITS.items() if bits >= fewest), None)
