"""The signs of eigenvectors and singular vectors are arbitrary, so the reference takes them from the target."""

from typing import Any

from torch import Tensor

# For each function: the results whose vectors flip together, each with the axis that counts those vectors.
# The first of them decides the signs. -1 stands for columns, and -2 for rows, which take the conjugate phase.
VECTORS = {
    "linalg_eigh": {1: -1},
    "linalg_svd": {0: -1, 2: -2},
    "svd": {0: -1, 2: -1},
    "linalg_qr": {0: -1, 1: -2},
}


def vectors_of(name: str, result: Any) -> Tensor:
    """Returns the result of this function that decides the signs."""
    return result[next(iter(VECTORS[name]))]


def with_signs_of(name: str, result: Any, target: Tensor) -> Any:
    """Returns the same factorisation, with each vector pointing the way that it does in `target`."""
    own = vectors_of(name, result).detach()
    if own.shape != target.shape or not own.numel():
        return result
    signs = (own.conj() * target.to(own.dtype)).sum(-2).sgn()
    signs = signs.where(signs.abs() > 0, 1)
    parts = list(result)
    for at, axis in VECTORS[name].items():
        count = parts[at].shape[axis]
        each = signs.new_ones(*signs.shape[:-1], count)  # a full matrix has more vectors than its partner
        each[..., : signs.shape[-1]] = signs[..., :count]
        parts[at] = parts[at] * (each.unsqueeze(-2) if axis == -1 else each.conj().unsqueeze(-1))
    return type(result)(parts)
