"""Recurrent layers and cells. A layer's workspace is private, so its backward op is its definition's derivative."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.worker.verify.references.definitions.registry import define
from runner.worker.verify.references.definitions.tools import Maybe, Several, vjp, without_dropout

RELU, TANH, LSTM, GRU = range(4)  # cuDNN, MIOpen and oneDNN number them alike


def _biased(gates: Tensor, bias: Maybe) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    let_in, keep, new, let_out = opened = [
        gate.tanh() if at == 2 else gate.sigmoid() for at, gate in enumerate(gates.chunk(4, -1))
    ]
    c = keep * c + let_in * new
    return let_out * c.tanh(), c, opened


def _gru(of_input: Tensor, of_hidden: Tensor, h: Tensor) -> tuple[Tensor, list[Tensor]]:
    size = 2 * h.shape[-1]
    reset, keep = (of_input[:, :size] + of_hidden[:, :size]).sigmoid().chunk(2, -1)
    new = (of_input[:, size:] + reset * of_hidden[:, size:]).tanh()
    return (1 - keep) * new + keep * h, [reset, keep, new, h, of_hidden[:, size:]]


@define("_thnn_fused_lstm_cell")
def lstm_cell(input_gates: Tensor, hidden_gates: Tensor, cx: Tensor, input_bias: Maybe, hidden_bias: Maybe) -> Several:
    h, c, saved = _lstm(_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias), cx)
    return h, c, torch.cat(saved, -1)


@define("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    grad_hy: Maybe, grad_cy: Maybe, cx: Tensor, cy: Tensor, workspace: Tensor, has_bias: bool
) -> Several:
    i, f, g, o = workspace.chunk(4, -1)
    of_h = torch.zeros_like(cy) if grad_hy is None else grad_hy
    of_c = _biased(of_h * o * (1 - cy.tanh() ** 2), grad_cy)
    slopes = of_c * g * i * (1 - i), of_c * cx * f * (1 - f), of_c * i * (1 - g * g), of_h * cy.tanh() * o * (1 - o)
    of_gates = torch.cat(slopes, -1)
    return of_gates, of_c * f, of_gates.sum(0) if has_bias else None


@define("_thnn_fused_gru_cell")
def gru_cell(input_gates: Tensor, hidden_gates: Tensor, hx: Tensor, input_bias: Maybe, hidden_bias: Maybe) -> Several:
    h, saved = _gru(_biased(input_gates, input_bias), _biased(hidden_gates, hidden_bias), hx)
    return h, torch.cat(saved, -1)


@define("_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad_hy: Tensor, workspace: Tensor, has_bias: bool) -> Several:
    reset, keep, new, h, hidden = workspace.chunk(5, -1)
    of_new = grad_hy * (1 - keep) * (1 - new * new)
    shared = of_new * hidden * reset * (1 - reset), grad_hy * (h - new) * keep * (1 - keep)
    of_gates = torch.cat([*shared, of_new], -1), torch.cat([*shared, of_new * reset], -1)
    return *of_gates, grad_hy * keep, *(grad.sum(0) for grad in of_gates if has_bias)


def _direction(
    x: Tensor, sizes: Sequence[int], h: Tensor, c: Tensor, weights: Sequence[Tensor], mode: int, reverse: bool
) -> Several:
    """`x` has the steps end to end, as a packed sequence does. The weights are two matrices, then two biases if it has
    any, then a projection if it has one."""
    biases: Sequence[Maybe] = weights[2:4] if len(weights) > 3 else (None, None)
    steps, outputs, order = _biased(x @ weights[0].T, biases[0]).split(list(sizes)), [], -1 if reverse else 1
    for of_input in steps[::order]:
        live = len(of_input)
        of_hidden = _biased(h[:live] @ weights[1].T, biases[1])
        if mode == LSTM:
            new, cell, _ = _lstm(of_input + of_hidden, c[:live])
            new, c = new @ weights[-1].T if len(weights) % 2 else new, _updated(c, cell)
        elif mode == GRU:
            new, _ = _gru(of_input, of_hidden, h[:live])
        else:
            new = (of_input + of_hidden).tanh() if mode == TANH else (of_input + of_hidden).relu()
        h = _updated(h, new)
        outputs.append(new)
    return torch.cat(outputs[::order]), h, c


def _updated(state: Tensor, live: Tensor) -> Tensor:
    return live if len(live) == len(state) else torch.cat([live, state[len(live) :]])


@define(
    "_cudnn_rnn miopen_rnn _lstm_mps _cudnn_rnn_backward miopen_rnn_backward lstm_mps_backward",
    unused="""weight_stride0 weight_buf hidden_size proj_size has_biases dropout_state output reserve z_state
        cell_state_fwd layersOutputs""",
)
def layers(
    x: Tensor,
    weight: list[Tensor],
    hx: Any,
    num_layers: int,
    batch_first: bool,
    dropout: float,
    training: bool,
    bidirectional: bool,
    cx: Maybe = None,
    mode: int = LSTM,
    batch_sizes: Sequence[int] = (),
    grad: Any = ...,
    grad_hy: Maybe = None,
    grad_cy: Maybe = None,
) -> Several:
    without_dropout(dropout * training * (num_layers > 1))
    paired, directions = not isinstance(hx, Tensor), 1 + bidirectional  # MPS takes and returns both states as a list
    states = hx if paired else (hx, hx if cx is None else cx)
    each, swapped = len(weight) // (num_layers * directions), batch_first and not batch_sizes

    def run(x: Tensor, h: Tensor, c: Tensor, *weights: Tensor) -> Several:
        x = x.transpose(0, 1) if swapped else x
        steps, sizes, ends = x.shape[:-1], batch_sizes or [x.shape[1]] * len(x), []
        x = x.flatten(0, -2)
        for first in range(0, num_layers * directions, directions):
            for at in range(first, first + directions):
                ends.append(_direction(x, sizes, h[at], c[at], weights[at * each :][:each], mode, at > first))
            x = torch.cat([end[0] for end in ends[first:]], -1)
        x, (_, hs, cs) = x.unflatten(0, steps), zip(*ends, strict=True)
        return x.transpose(0, 1) if swapped else x, torch.stack(hs), torch.stack(cs) if mode == LSTM else None

    if grad is ...:
        return run(x, *states, *weight)
    grads = grad, grad_hy, grad_cy if mode == LSTM else None
    of_x, of_h, of_c, *of_weights = vjp(run, [x, *states, *weight], grads)
    return (of_x, [of_h, of_c], of_weights) if paired else (of_x, of_h, of_c if mode == LSTM else None, of_weights)


ONEDNN = "batch_sizes hidden_size num_layers bidirectional batch_first train output hy_ cy_ workspace"


@define("mkldnn_rnn_layer", ONEDNN)
def onednn_layer(
    x: Tensor,
    weight0: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    weight3: Tensor,
    hx_: Tensor,
    cx_: Tensor,
    reverse: bool,
    mode: int,
    has_biases: bool,
) -> Several:
    """One direction of one layer. Time is its first axis, whatever `batch_first` says."""
    weights = (weight0, weight1, weight2, weight3)[: 4 if has_biases else 2]
    out, h, c = _direction(
        x.flatten(0, 1), [x.shape[1]] * len(x), hx_.flatten(0, -2), cx_.flatten(0, -2), weights, mode, reverse
    )
    return out.unflatten(0, x.shape[:2]), h.view(hx_.shape), c.view(cx_.shape)


@define("mkldnn_rnn_layer_backward", ONEDNN)
def onednn_layer_backward(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    weight3: Tensor,
    weight4: Tensor,
    hx_: Tensor,
    cx_tmp: Tensor,
    grad: Maybe,
    grad_hy: Maybe,
    grad_cy: Maybe,
    reverse: bool,
    mode: int,
    has_biases: bool,
) -> Several:
    layer = partial(onednn_layer, reverse=reverse, mode=mode, has_biases=has_biases)
    grads = vjp(layer, [x, weight1, weight2, weight3, weight4, hx_, cx_tmp], [grad, grad_hy, grad_cy])
    return grads if has_biases else (*grads[:3], None, None, *grads[5:])
