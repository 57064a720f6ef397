"""The ops of torch's dynamic quantisation, in float64 on the very same quantised weights.

Such a product also rounds its other operand to 8 bits as it runs. The reference of a whole pass leaves that out, and
the simulation of rounding has it. So has the reference of one op, which can therefore be as tight as any other.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch import compat
from runner.worker.verify.references.definitions import recurrent

NEAR_TIE = 2e-4  # of a step: float32 may round a value that is so close to halfway either way
SPREAD = 4  # after one such turn, a recurrent layer's results stray by up to so many times what quantising costs
MANY = 64  # elements, among which a stray cannot pass for a wrong scale
CELLS = {"lstm": recurrent.LSTM, "gru": recurrent.GRU, "rnn_tanh": recurrent.TANH, "rnn_relu": recurrent.RELU}


class Packed:
    """A packed linear layer, which stands where the transposed weight does: `x @ packed.T` has the bias too."""

    def __init__(self, packed: Any, reduce_range: bool, coarseness: float) -> None:
        weight, bias = packed.unpack()
        self._weight, self._bias, self.T = _exact(weight), None if bias is None else bias.detach().double(), self
        self._coarseness = coarseness * weight.is_quantized  # fp16 weights leave the other operand as it is
        self._reduce_range = reduce_range and torch.backends.quantized.engine != "qnnpack"
        self.slack: Tensor | float = 0.0  # how far the near ties can move the last result

    def __rmatmul__(self, x: Tensor) -> Tensor:
        if self._coarseness and x.numel():
            step, zero = compat.activation_grid(x.float(), self._reduce_range)
            step *= self._coarseness
            steps = x / step
            near = ((steps - steps.floor() - 0.5).abs() < NEAR_TIE).double()
            self.slack = step * (near @ self._weight.abs().T) if near.any() else 0.0
            x = steps.round().clamp(-zero, 255 - zero) * step
        return x @ self._weight.T if self._bias is None else x @ self._weight.T + self._bias


Unpack = Callable[[Any, bool], Any]


@cache
def is_quantised_op(op: Any) -> bool:
    return hasattr(op, "overloadpacket") and str(op.overloadpacket) in DEFINED


def run_quantised(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], coarseness: float = 0.0) -> Any:
    """`coarseness` is the step to which activations are rounded, as a share of the kernel's own; 0 for none."""
    return _computed(op, args, kwargs, coarseness)[0]


def nearest_quantised(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], found: list[Tensor]) -> Any:
    """Of the results that a healthy kernel may give, those closest to `found`."""
    right, layers = _computed(op, args, kwargs, 1.0)
    if len(layers) < 2:
        slack = layers[0].slack if layers else 0.0
        return found[0].double().clamp(right - slack, right + slack) if right.shape == found[0].shape else right
    pairs = list(zip(_several(right), _several(run_quantised(op, args, kwargs)), strict=True))
    slack = SPREAD * max(float((own - exact).abs().max()) for own, exact in pairs)
    results = [_strayed(own, actual.double(), slack) for (own, _), actual in zip(pairs, found, strict=True)]
    return tuple(results) if isinstance(right, tuple) else results[0]


def _strayed(right: Tensor, found: Tensor, slack: float) -> Tensor:
    """Straying has no common direction, so it excuses a wrong scale only by as much as it is itself."""
    if right.shape != found.shape or not (norm := float(right.norm())):
        return right
    gain = float(((found - right) * right).sum()) / norm**2 if right.numel() >= MANY else 0.0
    stray = (found - right * (1 + gain)).clamp(-slack, slack)
    reach = float(stray.norm()) / norm
    return right * (1 + max(-reach, min(gain, reach))) + stray


def _several(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _computed(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], coarseness: float) -> tuple[Any, list[Packed]]:
    layers: list[Packed] = []

    def unpack(packed: Any, reduce_range: bool) -> Packed:
        layers.append(Packed(packed, reduce_range, coarseness))
        return layers[-1]

    schema = compat.schema_of(op).arguments
    given = {a.name: a.default_value for a in schema} | dict(zip((a.name for a in schema), args, strict=False)) | kwargs
    return DEFINED[str(op.overloadpacket)](str(op.overloadpacket), given, unpack), layers


def _exact(weight: Tensor) -> Tensor:
    if not weight.is_quantized:
        return weight.detach().double()
    if weight.qscheme() == torch.per_tensor_affine:
        return (weight.int_repr().double() - weight.q_zero_point()) * weight.q_scale()
    zeros, scales = weight.q_per_channel_zero_points().double(), weight.q_per_channel_scales().double()
    return (weight.int_repr().double() - zeros[:, None]) * scales[:, None]


def _linear(name: str, given: dict[str, Any], unpack: Unpack) -> Tensor:
    result = given["X"] @ unpack(given["W_prepack"], given.get("reduce_range", False))
    return result.relu() if "relu" in name else result


def _layers(name: str, given: dict[str, Any], unpack: Unpack) -> tuple[Tensor, ...]:
    weights = []
    for cell in given["params"]:
        *_, settings, packed = cell.__getstate__()[0]
        weights += [unpack(layer, any(settings)) for layer in packed]
    results = recurrent.layers(
        given["data"] if "data" in given else given["input"],
        weights,
        given["hx"],
        given["num_layers"],
        given.get("batch_first", False),
        given["dropout"],
        given["train"],
        given["bidirectional"],
        mode=CELLS[name.rpartition("_")[2]],
        batch_sizes=given["batch_sizes"].tolist() if "batch_sizes" in given else (),
    )
    return tuple(result for result in results if result is not None)


def _cell(name: str, given: dict[str, Any], unpack: Unpack) -> Any:
    mode = CELLS[name.removeprefix("quantized.quantized_").removesuffix("_cell_dynamic")]
    states = [state[None] for state in given["hx"]] if mode == recurrent.LSTM else given["hx"][None]
    weights = [unpack(given[part], False) for part in ("w_ih", "w_hh")]
    _, h, c = recurrent.layers(given["input"][None], weights, states, 1, False, 0, False, False, mode=mode)
    assert h is not None
    return h[0] if c is None else (h[0], c[0])


def _embedding(name: str, given: dict[str, Any], unpack: Unpack) -> Tensor:
    table = _exact(torch.ops.quantized.embedding_bag_unpack(given["weight"]))
    if "bag" not in name:
        return table[given["indices"]]
    options = {key: given[key] for key in ("offsets", "per_sample_weights", "include_last_offset")}
    return torch.nn.functional.embedding_bag(given["indices"], table, mode="sum", **options)  # whatever its `mode`


DEFINED: dict[str, Callable[[str, dict[str, Any], Unpack], Any]] = {
    **{f"quantized.linear{relu}_dynamic{fp16}": _linear for relu in ("", "_relu") for fp16 in ("", "_fp16")},
    **dict.fromkeys(["aten.quantized_lstm", "aten.quantized_gru"], _layers),
    **{f"quantized.quantized_{cell}_cell_dynamic": _cell for cell in CELLS},
    **dict.fromkeys(["quantized.embedding_byte", "quantized.embedding_bag_byte"], _embedding),
}
