"""References for the ops of torch's dynamic quantisation, in float64 on the same quantised weights.

A dynamically quantised product also rounds its activations to 8 bits as it runs. The reference of a whole pass leaves
that rounding out, and the simulation of rounding includes it. The reference of a single op includes it too, so its
limits can be as tight as those of any other op.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Kwargs
from runner.worker.pytorch.compat import OpOverload
from runner.worker.verify.references.definitions import recurrent
from runner.worker.verify.references.registry import Context, Reference, Source, arguments_by_name, register

# A float32 kernel may round an activation either way if it is within this fraction of a step of halfway (empirical).
NEAR_TIE = 2e-4
# After one such flip, a recurrent layer's results may drift by this many times the error of quantising (empirical).
MAX_DRIFT = 4
# In a result with at least this many elements, drift cannot be mistaken for a wrong scale (empirical).
MIN_ELEMENTS_FOR_SCALE = 64
CELLS = {"lstm": recurrent.LSTM, "gru": recurrent.GRU, "rnn_tanh": recurrent.TANH, "rnn_relu": recurrent.RELU}


class PackedLinear:
    """A packed linear layer that can stand in for a weight matrix: `x @ layer.T` applies the weight and the bias."""

    def __init__(self, packed: torch.ScriptObject, reduce_range: bool, coarseness: float) -> None:
        weight, bias = packed.unpack()  # type: ignore[attr-defined]
        self.T = self
        self._weight = _dequantised(weight)
        self._bias = None if bias is None else bias.detach().double()
        self._coarseness = coarseness if weight.is_quantized else 0.0  # With fp16 weights, activations are not rounded.
        self._reduce_range = reduce_range and torch.backends.quantized.engine != "qnnpack"
        self.slack: Tensor | float = 0.0  # This is how far the near ties can move the latest result.

    def __rmatmul__(self, x: Tensor) -> Tensor:
        if self._coarseness and x.numel():
            step, zero = compat.activation_grid(x.float(), self._reduce_range)
            step *= self._coarseness
            steps = x / step
            near = ((steps - steps.floor() - 0.5).abs() < NEAR_TIE).double()
            self.slack = step * (near @ self._weight.abs().T) if near.any() else 0.0
            x = steps.round().clamp(-zero, 255 - zero) * step
        return x @ self._weight.T if self._bias is None else x @ self._weight.T + self._bias


Unpack = Callable[[torch.ScriptObject, bool], Any]  # It takes packed weights and `reduce_range`.
Formula = Callable[[Kwargs, Unpack], Any]  # It takes the op's arguments by name.


def _compute(formula: Formula, op: OpOverload, args: Args, kwargs: Kwargs, context: Context) -> Any:
    """Computes a quantised op. Given the device's results, it returns the nearest that a healthy kernel may give."""
    arguments = arguments_by_name(op, args, kwargs)
    if not context.actual:
        return _evaluate(formula, arguments, context.coarseness)[0]
    found = list(context.actual.values())
    right, layers = _evaluate(formula, arguments, coarseness=1.0)
    if len(layers) < 2:  # The op is not recurrent, so the effect of a near tie is known for each element.
        slack = layers[0].slack if layers else 0.0
        return found[0].double().clamp(right - slack, right + slack) if right.shape == found[0].shape else right
    unrounded, _ = _evaluate(formula, arguments, coarseness=0.0)
    pairs = list(zip(_as_tuple(right), _as_tuple(unrounded), strict=True))
    slack = MAX_DRIFT * max(float((own - exact).abs().max()) for own, exact in pairs)
    results = [_with_drift(own, actual.double(), slack) for (own, _), actual in zip(pairs, found, strict=True)]
    return tuple(results) if isinstance(right, tuple) else results[0]


def _evaluate(formula: Formula, arguments: Kwargs, coarseness: float) -> tuple[Any, list[PackedLinear]]:
    """Returns the formula's result, and the linear layers that it used."""
    layers: list[PackedLinear] = []

    def unpack(packed: torch.ScriptObject, reduce_range: bool) -> PackedLinear:
        layers.append(PackedLinear(packed, reduce_range, coarseness))
        return layers[-1]

    return formula(arguments, unpack), layers


def _with_drift(right: Tensor, found: Tensor, slack: float) -> Tensor:
    """Moves each element of `right` towards `found`, by at most `slack`.

    Drift has no common direction, so it may account for an error of scale only up to its own relative size.
    """
    if right.shape != found.shape or not (norm := float(right.norm())):
        return right
    gain = float(((found - right) * right).sum()) / norm**2 if right.numel() >= MIN_ELEMENTS_FOR_SCALE else 0.0
    drift = (found - right * (1 + gain)).clamp(-slack, slack)
    max_gain = float(drift.norm()) / norm
    return right * (1 + max(-max_gain, min(gain, max_gain))) + drift


def _as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _dequantised(weight: Tensor) -> Tensor:
    """Returns a weight's values in float64. torch's own `dequantize` would round them to float32."""
    if not weight.is_quantized:
        return weight.detach().double()
    if weight.qscheme() == torch.per_tensor_affine:
        return (weight.int_repr().double() - weight.q_zero_point()) * weight.q_scale()
    zeros, scales = weight.q_per_channel_zero_points().double(), weight.q_per_channel_scales().double()
    return (weight.int_repr().double() - zeros[:, None]) * scales[:, None]


def _linear(given: Kwargs, unpack: Unpack) -> Tensor:
    return given["X"] @ unpack(given["W_prepack"], given.get("reduce_range", False))


def _linear_relu(given: Kwargs, unpack: Unpack) -> Tensor:
    return _linear(given, unpack).relu()


def _recurrent_layers(cell: str, given: Kwargs, unpack: Unpack) -> tuple[Tensor, ...]:
    weights = []
    for parameters in given["params"]:
        *_, settings, packed = parameters.__getstate__()[0]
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
        mode=CELLS[cell],
        batch_sizes=given["batch_sizes"].tolist() if "batch_sizes" in given else (),
    )
    return tuple(result for result in results if result is not None)


def _recurrent_cell(cell: str, given: Kwargs, unpack: Unpack) -> Tensor | tuple[Tensor, Tensor]:
    states = [state[None] for state in given["hx"]] if cell == "lstm" else given["hx"][None]
    weights = [unpack(given[part], False) for part in ("w_ih", "w_hh")]
    _, h, c = recurrent.layers(given["input"][None], weights, states, 1, False, 0, False, False, mode=CELLS[cell])
    assert h is not None
    return h[0] if c is None else (h[0], c[0])


def _embedding_table(given: Kwargs) -> Tensor:
    return _dequantised(torch.ops.quantized.embedding_bag_unpack(given["weight"]))


def _embedding_bag(given: Kwargs, unpack: Unpack) -> Tensor:
    """Sums each bag, as the kernel does whatever its `mode` says."""
    options = {key: given[key] for key in ("offsets", "per_sample_weights", "include_last_offset")}
    return torch.nn.functional.embedding_bag(given["indices"], _embedding_table(given), mode="sum", **options)


_FORMULAS: dict[str, Formula] = {
    "quantized::linear_dynamic": _linear,
    "quantized::linear_dynamic_fp16": _linear,
    "quantized::linear_relu_dynamic": _linear_relu,
    "quantized::linear_relu_dynamic_fp16": _linear_relu,
    "aten::quantized_lstm": partial(_recurrent_layers, "lstm"),
    "aten::quantized_gru": partial(_recurrent_layers, "gru"),
    **{f"quantized::quantized_{cell}_cell_dynamic": partial(_recurrent_cell, cell) for cell in CELLS},
    "quantized::embedding_byte": lambda given, unpack: _embedding_table(given)[given["indices"]],
    "quantized::embedding_bag_byte": _embedding_bag,
}
for _name, _formula in _FORMULAS.items():
    register(f"{_name}.*", Reference(Source.QUANTISED, partial(_compute, _formula)))
