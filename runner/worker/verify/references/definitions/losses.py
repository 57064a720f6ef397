"""Losses, by the formulas in their docs. A function that takes `grad` defines the backward op too."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from runner.worker.verify.references.definitions.activations import log_one_plus_exp
from runner.worker.verify.references.definitions.registry import define
from runner.worker.verify.references.definitions.tools import Outputs, blocks, joined, vjp

NONE, MEAN, SUM = range(3)
# This stands for the logarithm of a probability of 0. An infinity would make gradients NaN, and so would the
# perturbation of a value of larger magnitude.
LOG_ZERO = -1e8


def _reduced(losses: Tensor, reduction: int, weight: Tensor | None = None) -> Tensor:
    losses = losses if weight is None else losses * weight
    if reduction == NONE:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


def _reduced_backward(grad: Tensor, slopes: Tensor, reduction: int, weight: Tensor | None = None) -> Tensor:
    """Returns the gradient of `_reduced`, given the derivative of each element's own loss."""
    slopes = slopes if weight is None else slopes * weight
    return slopes * (grad / slopes.numel() if reduction == MEAN else grad)


def _targets(x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> tuple[int, Tensor, Tensor]:
    """Returns the axis of the classes, each sample's class along it, and each sample's weight."""
    dim = min(1, x.dim() - 1)
    target = target.long().view(*x.shape[:dim], 1, *x.shape[dim + 1 :])
    counted = target != ignore_index
    return dim, target * counted, counted.to(x.dtype) if weight is None else weight[target * counted] * counted


@define("nll_loss_forward nll_loss2d_forward")
def nll(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Outputs:
    dim, classes, weights = _targets(x, target, weight, ignore_index)
    ignored = target.view(classes.shape) == ignore_index
    losses = (x.gather(dim, classes) * -weights).masked_fill_(ignored, 0).squeeze(dim)
    if reduction == NONE:
        return (losses,)
    return losses.sum() / weights.sum() if reduction == MEAN else losses.sum(), weights.sum()


@define("nll_loss_backward nll_loss2d_backward")
def nll_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    dim, classes, weights = _targets(x, target, weight, ignore_index)
    if reduction == NONE:
        grad = grad.view(classes.shape)
    elif reduction == MEAN:
        grad = grad / total_weight
    slopes = (grad * -weights).masked_fill_(target.view(classes.shape) == ignore_index, 0)
    return torch.zeros_like(x).scatter_(dim, classes, slopes)


@define("binary_cross_entropy")
def bce(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    target = target.view(x.shape)
    losses = (target - 1) * (-x).log1p_().clamp_min_(-100) - target * x.log().clamp_min_(-100)
    return _reduced(losses, reduction, weight)


@define("binary_cross_entropy_backward")
def bce_backward(grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    return _reduced_backward(grad, (x - target.view(x.shape)) / (x * (1 - x)).clamp_min_(1e-12), reduction, weight)


@define("binary_cross_entropy_with_logits")
def bce_with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: int
) -> Tensor:
    # As in the kernels, the loss for a target of 0 is x plus the loss for a target of 1, so it is only as exact as x.
    loss_of_one = log_one_plus_exp(-x)
    positive = target if pos_weight is None else target * pos_weight
    return _reduced((1 - target) * (x + loss_of_one) + positive * loss_of_one, reduction, weight)


@define("mse_loss mse_loss_backward")
def mse(x: Tensor, target: Tensor, reduction: int, grad: Tensor | None = None) -> Tensor:
    gap = x - target
    return _reduced(gap * gap, reduction) if grad is None else _reduced_backward(grad, 2 * gap, reduction)


@define("huber_loss huber_loss_backward")
def huber(x: Tensor, target: Tensor, reduction: int, delta: float, grad: Tensor | None = None) -> Tensor:
    gap = x - target
    slopes = gap.clamp(-delta, delta)
    if grad is None:
        return _reduced(slopes * (gap - slopes / 2), reduction)
    return _reduced_backward(grad, slopes, reduction)


@define("smooth_l1_loss smooth_l1_loss_backward")
def smooth_l1(x: Tensor, target: Tensor, reduction: int, beta: float, grad: Tensor | None = None) -> Tensor:
    if beta:
        return huber(x, target, reduction, beta, grad) / beta
    if grad is None:
        return _reduced((x - target).abs(), reduction)
    return _reduced_backward(grad, (x - target).sign(), reduction)


@define("soft_margin_loss soft_margin_loss_backward")
def soft_margin(x: Tensor, target: Tensor, reduction: int, grad: Tensor | None = None) -> Tensor:
    minus_margin = -target * x
    if grad is None:
        return _reduced(log_one_plus_exp(minus_margin), reduction)
    return _reduced_backward(grad, -target * minus_margin.sigmoid(), reduction)


@define("multi_margin_loss multi_margin_loss_backward")
def multi_margin(
    x: Tensor,
    target: Tensor,
    p: float,
    margin: float,
    weight: Tensor | None,
    reduction: int,
    grad: Tensor | None = None,
) -> Tensor:
    def loss(x: Tensor) -> Tensor:
        rows, classes = torch.atleast_2d(x), target.view(-1, 1).clone()
        hinges = (margin - rows.gather(1, classes) + rows).relu().scatter(1, classes, 0) ** p
        losses = (hinges if weight is None else hinges * weight[classes]).mean(1)
        return _reduced(losses.view(target.shape if x.dim() == 2 else ()), reduction)

    return loss(x) if grad is None else vjp(loss, [x], [grad])[0]


@define("multilabel_margin_loss_forward multilabel_margin_loss_backward", unused="is_target")
def multilabel_margin(x: Tensor, target: Tensor, reduction: int, grad: Tensor | None = None) -> Tensor:
    def loss(x: Tensor) -> Tensor:
        rows, labels = torch.atleast_2d(x, target)
        listed = (labels >= 0).cumprod(1)  # A sample's labels end at the first -1.
        others = torch.zeros_like(labels).scatter_add_(1, labels * listed, listed) == 0
        most = int(listed.any(0).sum())
        scores = rows.gather(1, labels * listed)[:, :most, None]
        listed = listed[:, :most, None]
        sums = [
            ((1 - scores[block] + rows[block, None]).relu() * (listed[block] * others[block, None])).sum([1, 2])
            for block in blocks(len(rows), most * rows.shape[1])
        ]
        return _reduced(joined(sums, 0).view(x.shape[:-1]) / rows.shape[1], reduction)

    return loss(x) if grad is None else vjp(loss, [x], [grad])[0]


def _log_likelihoods(log_probs: Tensor, targets: Tensor, steps: list[int], lengths: list[int], blank: int) -> Tensor:
    """Returns the log-likelihood of each target, by CTC's forward algorithm.

    The states are a target's labels, with blanks before, between and after them. In each time step a path stays in its
    state, moves to the next one, or skips a blank between two different labels. It ends in one of the last two states.
    """
    rows = targets[: sum(lengths)].split(lengths) if targets.dim() == 1 else targets
    states = torch.full((len(lengths), 2 * max(lengths) + 1), blank)
    for state, row, length in zip(states, rows, lengths, strict=True):
        state[1 : 2 * length : 2] = row[:length]
    skips = states != pad(states, (2, 0), value=blank)[:, :-2]
    emitted = log_probs.clamp_min(LOG_ZERO).gather(2, states.expand(len(log_probs), -1, -1))
    paths = pad(log_probs.new_zeros(len(lengths), 1), (0, states.shape[1] - 1), value=LOG_ZERO)
    ends = torch.tensor(steps)
    for step, emission in enumerate(emitted[: max(steps)].unbind()):
        before = pad(paths, (2, 0), value=LOG_ZERO)
        arrivals = torch.stack([paths, before[:, 1:-1], before[:, :-2].where(skips, LOG_ZERO)]).logsumexp(0)
        paths = (arrivals + emission).where(step < ends[:, None], paths)
    last = 2 * torch.tensor(lengths)[:, None] + torch.arange(2)
    return pad(paths, (1, 0), value=LOG_ZERO).gather(1, last).logsumexp(1)


@define("_ctc_loss _ctc_loss.Tensor _ctc_loss_backward _ctc_loss_backward.Tensor", unused="log_alpha")
def ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | list[int],
    target_lengths: Tensor | list[int],
    blank: int,
    zero_infinity: bool,
    grad: Tensor | None = None,
    neg_log_likelihood: Tensor | None = None,
) -> Tensor:
    steps, lengths = (torch.as_tensor(each).flatten().tolist() for each in (input_lengths, target_lengths))
    likelihood = partial(_log_likelihoods, targets=targets, steps=steps, lengths=lengths, blank=blank)
    if grad is None:
        logs = likelihood(log_probs)
        return (-logs).masked_fill_(logs < LOG_ZERO / 2, math.inf)
    # Every backend adds the probabilities to the derivative, which the backward of the log_softmax before it removes.
    slopes = (log_probs.exp() - vjp(likelihood, [log_probs], [torch.ones_like(grad)])[0]) * grad[:, None]
    slopes[:, neg_log_likelihood == math.inf] = 0 if zero_infinity else math.nan
    return slopes.masked_fill_((torch.arange(len(slopes))[:, None] >= torch.tensor(steps))[..., None], 0)
