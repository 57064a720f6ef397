"""The family `recurrent`: recurrent layers, which most devices run as one fused op, and their cells."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.checks.kernels.table import Op, Operand, OpFunction, Sample, Shape, of
from runner.worker.pytorch.dtypes import Precision

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
# The steps are few because XLA unrolls them, and takes minutes to compile more.
STEPS = 3
BATCH = 4
FEATURES = 12
HIDDEN = 17
# In a packed batch, this many sequences reach each step.
PACKED_BATCH_SIZES = (4, 3, 1)
# Only the input is strided, since cuDNN requires contiguous states and weights.
LAYOUTS = ("transposed first", "sliced first")


def _weights(name: str, features: int, state: int, bias: bool) -> list[Operand]:
    rows = GATES[name] * HIDDEN
    shapes: list[Shape] = [(rows, features), (rows, state)]
    if bias:
        shapes += [(rows,), (rows,)]
    if state != HIDDEN:
        shapes.append((state, HIDDEN))
    return [of("weights", *shape) for shape in shapes]


def _state_sizes(name: str, state: int = HIDDEN) -> list[int]:
    return [state, HIDDEN] if name == "lstm" else [state]


def _layer_sample(name: str, state: int = HIDDEN, **options: Any) -> Sample:
    """Returns a sample of the input, the states and the weights. A `state` other than HIDDEN projects an LSTM."""
    layers = options.get("layers", 1)
    directions = 2 if options.get("bidirectional") else 1
    steps: Shape = (BATCH, STEPS) if "batch_first" in options else (STEPS, BATCH)
    if "packed" in options:
        steps = (sum(PACKED_BATCH_SIZES),)
    states = [(layers * directions, BATCH, size) for size in _state_sizes(name, state)]
    widths = [FEATURES if layer == 0 else state * directions for layer in range(layers) for _ in range(directions)]
    weights = [weight for width in widths for weight in _weights(name, width, state, options.get("bias", True))]
    return Sample((*steps, FEATURES), *states, *weights, **options)


def _layer(
    name: str,
    x: Tensor,
    *operands: Tensor,
    layers: int = 1,
    bias: bool = True,
    bidirectional: bool = False,
    batch_first: bool = False,
    packed: bool = False,
) -> Any:
    """Calls the function that `nn.LSTM`, `nn.GRU` or `nn.RNN` calls."""
    state, weights = (operands[:2], operands[2:]) if name == "lstm" else (operands[0], operands[1:])
    settings = state, weights, bias, layers, 0.0, x.requires_grad, bidirectional
    call = getattr(torch, name)
    return call(x, torch.tensor(PACKED_BATCH_SIZES), *settings) if packed else call(x, *settings, batch_first)


def _lstm_cell(x: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor) -> Any:
    return torch.lstm_cell(x, (hidden, cell), *weights)


def recurrent(backend: Backend, precision: Precision) -> Iterator[Op]:
    with trusted():
        any_layer = nn.RNN(1, 1)

    def with_backend_settings(call: OpFunction, *operands: Tensor, **options: Any) -> Any:
        with backend.suited_to(any_layer, precision.dtype):
            return call(*operands, **options)

    for name in GATES:
        call = partial(_layer, name)
        sample = partial(_layer_sample, name)
        more = [sample(layers=2, bidirectional=True, batch_first=True), sample(bias=False), sample(packed=True)]
        if name == "lstm":
            more.append(sample(state=8))
        # A sum near zero may fall on either side of ReLU's kink, so more than one gradient is right.
        backward = name != "rnn_relu"
        on_device = partial(with_backend_settings, call)
        op = Op(name, on_device, [sample()], more, layouts=LAYOUTS, backward=backward, reference=call)
        yield op
        if backward:
            yield op.also(more[0], layouts=(), backward=False)  # inference keeps no workspace, and has other kernels
    for name, cell in (("lstm", _lstm_cell), ("gru", torch.gru_cell)):
        states = [(BATCH, size) for size in _state_sizes(name)]
        stepped = Sample((BATCH, FEATURES), *states, *_weights(name, FEATURES, HIDDEN, bias=True))
        yield Op(f"{name}_cell", cell, [stepped], layouts=("transposed", "sliced"))
