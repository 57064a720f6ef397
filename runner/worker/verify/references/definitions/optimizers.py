"""Fused optimizer steps, by the algorithms in their docs, and the two ops of a `GradScaler`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from runner.worker.verify.references.definitions.registry import define
from runner.worker.verify.references.definitions.tools import Maybe

Tensors = list[Tensor]


def _slopes(
    x: Tensors, grads: Tensors, grad_scale: Maybe, found_inf: Maybe, maximize: bool, decay: float
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each parameter and what it descends along. The gradients are left unscaled; an overflow skips the step."""
    if found_inf is not None and found_inf.any():
        return
    for at, (parameter, grad) in enumerate(zip(x, grads, strict=True)):
        if grad_scale is not None:
            grad /= float(grad_scale)
        slope = -grad if maximize else grad
        yield at, parameter, slope.add(parameter, alpha=decay) if decay else slope


def _define_adam(name: str, decoupled: bool) -> None:
    @define(f"{name} {name}.tensor_lr")
    def adam(
        x: Tensors,
        grads: Tensors,
        exp_avgs: Tensors,
        exp_avg_sqs: Tensors,
        max_exp_avg_sqs: Tensors,
        state_steps: Tensors,
        lr: float,
        beta1: float,
        beta2: float,
        weight_decay: float,
        eps: float,
        amsgrad: bool,
        maximize: bool,
        grad_scale: Maybe,
        found_inf: Maybe,
    ) -> None:
        for at, parameter, slope in _slopes(
            x, grads, grad_scale, found_inf, maximize, 0 if decoupled else weight_decay
        ):
            step = float(state_steps[at])  # the optimizer has counted this one already
            mean = exp_avgs[at].mul_(beta1).add_(slope, alpha=1 - beta1)
            square = exp_avg_sqs[at].mul_(beta2).addcmul_(slope, slope, value=1 - beta2)
            if amsgrad:
                square = max_exp_avg_sqs[at].clamp_min_(square)
            if decoupled:
                parameter *= 1 - float(lr) * weight_decay
            parameter -= (mean / (1 - beta1**step)).mul_(float(lr)).div_((square / (1 - beta2**step)).sqrt_().add_(eps))


_define_adam("_fused_adam_", decoupled=False)
_define_adam("_fused_adamw_", decoupled=True)


@define("_fused_sgd_ _fused_sgd_.tensor_lr")
def sgd(
    x: Tensors,
    grads: Tensors,
    momentum_buffer_list: Tensors,
    weight_decay: float,
    momentum: float,
    lr: float,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Maybe,
    found_inf: Maybe,
) -> None:
    for at, parameter, slope in _slopes(x, grads, grad_scale, found_inf, maximize, weight_decay):
        if momentum:
            buffer = momentum_buffer_list[at]
            buffer.copy_(slope if is_first_step else momentum * buffer + (1 - dampening) * slope)
            slope = slope + momentum * buffer if nesterov else buffer
        parameter.sub_(slope, alpha=float(lr))


@define("_fused_adagrad_ _fused_adagrad_.tensor_lr")
def adagrad(
    x: Tensors,
    grads: Tensors,
    state_sums: Tensors,
    state_steps: Tensors,
    lr: float,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Maybe,
    found_inf: Maybe,
) -> None:
    for at, parameter, slope in _slopes(x, grads, grad_scale, found_inf, maximize, weight_decay):
        rate = float(lr) / (1 + (float(state_steps[at]) - 1) * lr_decay)
        parameter.sub_(slope / state_sums[at].addcmul_(slope, slope).sqrt().add_(eps), alpha=rate)


@define("_amp_foreach_non_finite_check_and_unscale_")
def unscale(x: Tensors, found_inf: Tensor, inv_scale: Tensor) -> None:
    for grad in x:
        if not grad.isfinite().all():
            found_inf.fill_(1)
        grad *= float(inv_scale)


@define("_amp_update_scale_")
def update_scale(
    x: Tensor,
    growth_tracker: Tensor,
    found_inf: Tensor,
    scale_growth_factor: float,
    scale_backoff_factor: float,
    growth_interval: int,
) -> Tensor:
    successes = 0 if found_inf.any() else int(growth_tracker) + 1
    growth_tracker.fill_(0 if successes == growth_interval else successes)
    if not successes:
        return x.mul_(scale_backoff_factor)
    grows = successes == growth_interval and float(x) * scale_growth_factor <= torch.finfo(torch.float32).max
    return x.mul_(scale_growth_factor) if grows else x
