"""Fused optimizer steps, by the algorithms in their docs, and the two ops of a `GradScaler`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from runner.worker.verify.references.definitions.registry import define

Tensors = list[Tensor]


def _gradients(
    x: Tensors, grads: Tensors, grad_scale: Tensor | None, found_inf: Tensor | None, maximize: bool, decay: float
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yields each parameter's index, the parameter, and its gradient with `maximize` and weight decay applied.

    As the kernels do, this unscales `grads` in place, and skips the whole step after an overflow.
    """
    if found_inf is not None and found_inf.any():
        return
    for at, (parameter, grad) in enumerate(zip(x, grads, strict=True)):
        if grad_scale is not None:
            grad /= float(grad_scale)
        direction = -grad if maximize else grad
        yield at, parameter, direction.add(parameter, alpha=decay) if decay else direction


def adam_update(
    parameter: Tensor,
    grad: Tensor,
    moments: Tensors,
    step: float,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    decoupled_decay: float | None = None,
) -> None:
    """Takes Adam's step number `step`, counted from 1. It updates the parameter and its moments in place.

    `moments` holds `exp_avg` and `exp_avg_sq`, and for AMSGrad also `max_exp_avg_sq`.
    """
    beta1, beta2 = betas
    mean = moments[0].mul_(beta1).add_(grad, alpha=1 - beta1)
    square = moments[1].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    if len(moments) > 2:
        square = moments[2].clamp_min_(square)
    if decoupled_decay is not None:
        parameter *= 1 - lr * decoupled_decay
    parameter -= (mean / (1 - beta1**step)).mul_(lr).div_((square / (1 - beta2**step)).sqrt_().add_(eps))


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
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
    ) -> None:
        coupled_decay = 0 if decoupled else weight_decay
        decoupled_decay = weight_decay if decoupled else None
        for at, parameter, direction in _gradients(x, grads, grad_scale, found_inf, maximize, coupled_decay):
            step = float(state_steps[at])  # The optimizer has already counted this step.
            moments = [exp_avgs[at], exp_avg_sqs[at]]
            if amsgrad:
                moments.append(max_exp_avg_sqs[at])
            adam_update(parameter, direction, moments, step, float(lr), (beta1, beta2), eps, decoupled_decay)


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
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    for at, parameter, direction in _gradients(x, grads, grad_scale, found_inf, maximize, weight_decay):
        if momentum:
            buffer = momentum_buffer_list[at]
            buffer.copy_(direction if is_first_step else momentum * buffer + (1 - dampening) * direction)
            direction = direction + momentum * buffer if nesterov else buffer
        parameter.sub_(direction, alpha=float(lr))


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
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    for at, parameter, direction in _gradients(x, grads, grad_scale, found_inf, maximize, weight_decay):
        rate = float(lr) / (1 + (float(state_steps[at]) - 1) * lr_decay)
        parameter.sub_(direction / state_sums[at].addcmul_(direction, direction).sqrt().add_(eps), alpha=rate)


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
