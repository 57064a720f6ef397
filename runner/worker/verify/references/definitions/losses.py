"""Losses, by the formulas in their docs."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from runner.worker.verify.references.definitions.activations import log_one_plus_exp
from runner.worker.verify.references.definitions.registry import define
from runner.worker.verify.references.definitions.tools import Maybe, Several, blocks, joined, vjp

NONE, MEAN, SUM = range(3)
NEVER = -1e8  # the log of a probability of 0; an infinity would make gradients NaN, as would a nudge to a larger one


def _reduced(losses: Tensor, reduction: int, weight: Maybe = None) -> Tensor:
    losses = losses if weight is None else losses * weight
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _spread(grad: Tensor, slopes: Tensor, reduction: int, weight: Maybe = None) -> Tensor:
    slopes = slopes if weight is None else slopes * weight
    return slopes * (grad / slopes.numel() if reduction == MEAN else grad)


def _picks(x: Tensor, target: Tensor, weight: Maybe, ignore_index: int) -> tuple[int, Tensor, Tensor]:
    """The axis of the classes, each sample's class along it, and each sample's weight."""
    dim = min(1, x.dim() - 1)
    target = target.long().view(*x.shape[:dim], 1, *x.shape[dim + 1 :])
    counted = target != ignore_index
    return dim, target * counted, counted.to(x.dtype) if weight is None else weight[target * counted] * counted


@define("nll_loss_forward nll_loss2d_forward")
def nll(x: Tensor, target: Tensor, weight: Maybe, reduction: int, ignore_index: int) -> Several:
    dim, classes, weights = _picks(x, target, weight, ignore_index)
    losses = (
        (x.gather(dim, classes) * -weights).masked_fill_(target.view(classes.shape) == ignore_index, 0).squeeze(dim)
    )
    if reduction == NONE:
        return (losses,)
    return losses.sum() / weights.sum() if reduction == MEAN else losses.sum(), weights.sum()


@define("nll_loss_backward nll_loss2d_backward")
def nll_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Maybe, reduction: int, ignore_index: int, total_weight: Tensor
) -> Tensor:
    dim, classes, weights = _picks(x, target, weight, ignore_index)
    grad = grad.view(classes.shape) if reduction == NONE else grad / total_weight if reduction == MEAN else grad
    slopes = (grad * -weights).masked_fill_(target.view(classes.shape) == ignore_index, 0)
    return torch.zeros_like(x).scatter_(dim, classes, slopes)


@define("binary_cross_entropy")
def bce(x: Tensor, target: Tensor, weight: Maybe, reduction: int) -> Tensor:
    target = target.view(x.shape)
    losses = (target - 1) * (-x).log1p_().clamp_min_(-100) - target * x.log().clamp_min_(-100)
    return _reduced(losses, reduction, weight)


@define("binary_cross_entropy_backward")
def bce_backward(grad: Tensor, x: Tensor, target: Tensor, weight: Maybe, reduction: int) -> Tensor:
    return _spread(grad, (x - target.view(x.shape)) / (x * (1 - x)).clamp_min_(1e-12), reduction, weight)


@define("binary_cross_entropy_with_logits")
def bce_with_logits(x: Tensor, target: Tensor, weight: Maybe, pos_weight: Maybe, reduction: int) -> Tensor:
    """A negative's loss is written as x plus a positive's, as kernels do, so it is only as exact as x is."""
    surprise = log_one_plus_exp(-x)
    positive = target if pos_weight is None else target * pos_weight
    return _reduced((1 - target) * (x + surprise) + positive * surprise, reduction, weight)


@define("mse_loss mse_loss_backward")
def mse(x: Tensor, target: Tensor, reduction: int, grad: Maybe = None) -> Tensor:
    gap = x - target
    return _reduced(gap * gap, reduction) if grad is None else _spread(grad, 2 * gap, reduction)


@define("huber_loss huber_loss_backward")
def huber(x: Tensor, target: Tensor, reduction: int, delta: float, grad: Maybe = None) -> Tensor:
    gap = x - target
    slopes = gap.clamp(-delta, delta)
    return _reduced(slopes * (gap - slopes / 2), reduction) if grad is None else _spread(grad, slopes, reduction)


@define("smooth_l1_loss smooth_l1_loss_backward")
def smooth_l1(x: Tensor, target: Tensor, reduction: int, beta: float, grad: Maybe = None) -> Tensor:
    if beta:
        return huber(x, target, reduction, beta, grad) / beta
    return _reduced((x - target).abs(), reduction) if grad is None else _spread(grad, (x - target).sign(), reduction)


@define("soft_margin_loss soft_margin_loss_backward")
def soft_margin(x: Tensor, target: Tensor, reduction: int, grad: Maybe = None) -> Tensor:
    wrong = -target * x
    if grad is None:
        return _reduced(log_one_plus_exp(wrong), reduction)
    return _spread(grad, -target * wrong.sigmoid(), reduction)


@define("multi_margin_loss multi_margin_loss_backward")
def multi_margin(
    x: Tensor, target: Tensor, p: float, margin: float, weight: Maybe, reduction: int, grad: Maybe = None
) -> Tensor:
    def loss(x: Tensor) -> Tensor:
        rows, classes = torch.atleast_2d(x), target.view(-1, 1).clone()
        hinges = (margin - rows.gather(1, classes) + rows).relu().scatter(1, classes, 0) ** p
        losses = (hinges if weight is None else hinges * weight[classes]).mean(1)
        return _reduced(losses.view(target.shape if x.dim() == 2 else ()), reduction)

    return loss(x) if grad is None else vjp(loss, [x], [grad])[0]


@define("multilabel_margin_loss_forward multilabel_margin_loss_backward", unused="is_target")
def multilabel_margin(x: Tensor, target: Tensor, reduction: int, grad: Maybe = None) -> Tensor:
    def loss(x: Tensor) -> Tensor:
        rows, labels = torch.atleast_2d(x, target)
        listed = (labels >= 0).cumprod(1)  # a sample's labels end at the first -1
        others = torch.zeros_like(labels).scatter_add_(1, labels * listed, listed) == 0
        most = int(listed.any(0).sum())
        scores, listed = rows.gather(1, labels * listed)[:, :most, None], listed[:, :most, None]
        some = blocks(len(rows), most * rows.shape[1])
        sums = [((1 - scores[at] + rows[at, None]).relu() * (listed[at] * others[at, None])).sum([1, 2]) for at in some]
        return _reduced(joined(sums, 0).view(x.shape[:-1]) / rows.shape[1], reduction)

    return loss(x) if grad is None else vjp(loss, [x], [grad])[0]


def _alignments(log_probs: Tensor, targets: Tensor, steps: list[int], lengths: list[int], blank: int) -> Tensor:
    """The log of the probability of all ways to spell each target, with blanks before, between and after its labels."""
    rows = targets[: sum(lengths)].split(lengths) if targets.dim() == 1 else targets
    states = torch.full((len(lengths), 2 * max(lengths) + 1), blank)
    for state, row, length in zip(states, rows, lengths, strict=True):
        state[1 : 2 * length : 2] = row[:length]
    skips = states != pad(states, (2, 0), value=blank)[:, :-2]  # past a blank, if the labels around it differ
    emitted = log_probs.clamp_min(NEVER).gather(2, states.expand(len(log_probs), -1, -1))
    paths, ends = pad(log_probs.new_zeros(len(lengths), 1), (0, states.shape[1] - 1), value=NEVER), torch.tensor(steps)
    for step, emission in enumerate(emitted[: max(steps)].unbind()):
        before = pad(paths, (2, 0), value=NEVER)
        arrivals = torch.stack([paths, before[:, 1:-1], before[:, :-2].where(skips, NEVER)]).logsumexp(0)
        paths = (arrivals + emission).where(step < ends[:, None], paths)
    last = 2 * torch.tensor(lengths)[:, None] + torch.arange(2)
    return pad(paths, (1, 0), value=NEVER).gather(1, last).logsumexp(1)


@define("_ctc_loss _ctc_loss.Tensor _ctc_loss_backward _ctc_loss_backward.Tensor", unused="log_alpha")
def ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    zero_infinity: bool,
    grad: Maybe = None,
    neg_log_likelihood: Any = None,
) -> Tensor:
    steps, lengths = (torch.as_tensor(each).flatten().tolist() for each in (input_lengths, target_lengths))
    likelihood = partial(_alignments, targets=targets, steps=steps, lengths=lengths, blank=blank)
    if grad is None:
        logs = likelihood(log_probs)
        return (-logs).masked_fill_(logs < NEVER / 2, math.inf)
    # Every backend adds the probabilities to the derivative, which the backward of the log_softmax before it removes.
    slopes = (log_probs.exp() - vjp(likelihood, [log_probs], [torch.ones_like(grad)])[0]) * grad[:, None]
    slopes[:, neg_log_likelihood == math.inf] = 0 if zero_infinity else math.nan
    return slopes.masked_fill_((torch.arange(len(slopes))[:, None] >= torch.tensor(steps))[..., None], 0)
