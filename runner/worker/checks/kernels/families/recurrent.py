"""Recurrent layers, which most devices run as one fused op, and their cells."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.checks.kernels.table import Op, Operand, Sample, of
from runner.worker.pytorch.dtypes import Precision

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
STEPS, BATCH, FEATURES, HIDDEN = 3, 4, 12, 17  # XLA unrolls the steps, and takes minutes to compile more of them
PACKED = (4, 3, 1)  # how many sequences reach each step
LAYOUTS = ("transposed first", "sliced first")  # cuDNN takes states and weights only if they are contiguous


def _weights(name: str, features: int, state: int, bias: bool) -> list[Operand]:
    rows = GATES[name] * HIDDEN
    shapes = [(rows, features), (rows, state), *[(rows,)] * (2 * bias), *[(state, HIDDEN)] * (state != HIDDEN)]
    return [of("weights", *shape) for shape in shapes]


def _layer_sample(name: str, state: int = HIDDEN, **options: Any) -> Sample:
    """The input, the states and each layer's weights. A `state` other than HIDDEN is an LSTM's projection."""
    layers, ways = options.get("layers", 1), 1 + options.get("bidirectional", False)
    steps = (sum(PACKED),) if "packed" in options else (BATCH, STEPS) if "batch_first" in options else (STEPS, BATCH)
    states = [(layers * ways, BATCH, size) for size in (state, HIDDEN)[: 1 + (name == "lstm")]]
    widths = [FEATURES if layer == 0 else state * ways for layer in range(layers) for _ in range(ways)]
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
    """What `nn.LSTM` and its kin call."""
    state, weights = (operands[:2], operands[2:]) if name == "lstm" else (operands[0], operands[1:])
    settings = state, weights, bias, layers, 0.0, x.requires_grad, bidirectional
    call = getattr(torch, name)
    return call(x, torch.tensor(PACKED), *settings) if packed else call(x, *settings, batch_first)


def _lstm_cell(x: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor) -> Any:
    return torch.lstm_cell(x, (hidden, cell), *weights)


def recurrent(backend: Backend, precision: Precision) -> Iterator[Op]:
    with trusted():
        any_layer = nn.RNN(1, 1)

    def suited(call: Callable[..., Any], *operands: Tensor, **options: Any) -> Any:
        with backend.suited_to(any_layer, precision.dtype):
            return call(*operands, **options)

    for name in GATES:
        call, sample = partial(_layer, name), partial(_layer_sample, name)
        more = [sample(layers=2, bidirectional=True, batch_first=True), sample(bias=False), sample(packed=True)]
        if name == "lstm":
            more.append(sample(state=8))
        # A sum near zero may fall on either side of ReLU's kink, so its gradient has no one answer.
        backward = name != "rnn_relu"
        op = Op(name, partial(suited, call), [sample()], more, layouts=LAYOUTS, backward=backward, reference=call)
        yield op
        if backward:
            yield op.also(more[0], layouts=(), backward=False)  # inference keeps no workspace, and has other kernels
    for name, cell in (("lstm", _lstm_cell), ("gru", torch.gru_cell)):
        states = [(BATCH, HIDDEN)] * (1 + (name == "lstm"))
        stepped = Sample((BATCH, FEATURES), *states, *_weights(name, FEATURES, HIDDEN, bias=True))
        yield Op(f"{name}_cell", cell, [stepped], layouts=("transposed", "sliced"))
