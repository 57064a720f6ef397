"""Pairs the weights of a model with those of the model that is its reference."""

import torch
from torch import Tensor, nn

from runner.worker.models.quantised import dequantised, is_quantised

# A quantised weight that is further than this from the reference's, in the L2 norm, was made from another one.
MAX_QUANTISATION_ERROR = 0.5


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Returns what a checkpoint would hold. Other buffers are computed by the model, and may be what is wrong."""
    state = module.state_dict(keep_vars=True).items()
    return {name: value for name, value in state if isinstance(value, Tensor) and not value.is_quantized}


def paired_names(own: dict[str, Tensor], theirs: dict[str, Tensor]) -> dict[str, str]:
    """Returns the reference's name for each weight that it has too.

    That is the same name, or the same but for a wrapper's prefix. Failing that, it is the one weight with equal values.
    """
    names = {name: name for name in own if name in theirs and own[name].shape == theirs[name].shape}
    for fits in (_same_but_for_prefix, _equal_in_one_layer, _equal):
        taken = set(names.values())
        left = [(name, tensor) for name, tensor in theirs.items() if name not in taken]
        found = {
            name: [other for other, value in left if value.shape == tensor.shape and fits(name, tensor, other, value)]
            for name, tensor in own.items()
            if name not in names
        }
        claimed = [other for others in found.values() for other in others]
        names |= {name: others[0] for name, others in found.items() if len(others) == 1 == claimed.count(others[0])}
    return names


def differing_weights(own: dict[str, Tensor], theirs: dict[str, Tensor], names: dict[str, str]) -> list[str]:
    """Names the paired weights that copying would change."""
    plain = (name for name in names if not is_quantised(own[name]) and not is_quantised(theirs[names[name]]))
    return [name for name in plain if not own[name].equal(theirs[names[name]].to(own[name].dtype))]


def unrelated_weights(own: dict[str, Tensor], theirs: dict[str, Tensor], names: dict[str, str]) -> list[str]:
    """Names the weights that cannot be copied, and that are neither quantised, joined nor cut from the reference's."""

    def is_related(name: str, tensor: Tensor) -> bool:
        if name in names:
            other = theirs[names[name]]
            if not is_quantised(tensor) and not is_quantised(other):
                return True
            return bool(_values(tensor).dist(_values(other)) <= MAX_QUANTISATION_ERROR * _values(other).norm())
        alike = (other for other in theirs.values() if (other.ndim > 1) == (tensor.ndim > 1) and other.numel())
        rows = [_rows(other, axis) for other in map(_values, alike) for axis in (0, -1)]
        return bool(rows) and any(torch.isin(_rows(_values(tensor), axis), torch.cat(rows)).all() for axis in (0, -1))

    # torch's own quantised layers keep a scale of one element beside their packed weights.
    floats = {name: tensor for name, tensor in own.items() if tensor.is_floating_point() and tensor.numel() > 1}
    return [name for name, tensor in floats.items() if not is_related(name, tensor)]


def _rows(values: Tensor, axis: int) -> Tensor:
    """Returns a number for each row or column. Single values would not do, as models with one seed share those."""
    return values.flatten() if values.ndim < 2 else (values.select(axis, 0) + 3 * values.select(axis, -1)).flatten()


def _values(tensor: Tensor) -> Tensor:
    return dequantised(tensor.detach()) if is_quantised(tensor) else tensor.detach().real.double()


def _same_but_for_prefix(name: str, tensor: Tensor, other_name: str, other: Tensor) -> bool:
    return name.endswith(f".{other_name}") or other_name.endswith(f".{name}")


def _equal_in_one_layer(name: str, tensor: Tensor, other_name: str, other: Tensor) -> bool:
    return name.rpartition(".")[0] == other_name.rpartition(".")[0] and _equal(name, tensor, other_name, other)


def _equal(name: str, tensor: Tensor, other_name: str, other: Tensor) -> bool:
    return not is_quantised(tensor) and not is_quantised(other) and tensor.equal(other.to(tensor.dtype))
