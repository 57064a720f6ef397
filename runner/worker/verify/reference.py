"""The reference: the same model and inputs in float64 on the CPU."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from runner.core.trusted import trusted
from runner.worker.models.model import Model
from runner.worker.modes import Run, unchanged
from runner.worker.verify import progress
from runner.worker.verify.asked import Asked
from runner.worker.verify.decisions import Strayed
from runner.worker.verify.delivery import Delivery, Receiver
from runner.worker.verify.gradcheck import GradientCheck
from runner.worker.verify.lazy import Deferred, Lazy
from runner.worker.verify.passes import Pass, PassOptions, buffers_of, changed_buffers, forward_and_backward, trainable
from runner.worker.verify.rounding import Rounding
from runner.worker.verify.sizes import Size, sizes_of
from runner.worker.verify.wide import converted, exact_ops, float64, widened, with_wide_copy


def reference(model: Model, options: PassOptions, actual: Pass | None = None) -> Pass:
    """With the discrete decisions of `actual`, if it is given. Without any it is the same for every case, and kept."""
    following = actual is not None and bool(actual.decisions)
    key = options.gradients, options.input_gradient
    if not following and (kept := model.kept.get(key)):
        return kept
    gradients: dict[str, Tensor] = {}
    sizes: dict[str, list[Size]] = {}

    def keep(name: str, gradient: Tensor) -> None:
        """float32 is exact enough, in half the memory."""
        sizes[name] = sizes_of(gradient)  # first, as factors that cancel no longer do in float32
        if isinstance(gradient, Deferred):
            gradients[name] = gradient.compact()
        else:
            gradients[name] = gradient if gradient.is_complex() else gradient.float()

    check = (
        GradientCheck()
        if options.gradients and not options.input_gradient and GradientCheck not in model.kept
        else None
    )
    result = replace(in_float64(model, options, actual, keep, check=check), gradients=gradients, sizes=sizes)
    model.kept.update({GradientCheck: check} if check else {})
    model.kept.update({} if following else {key: result})
    return result


def gradient_check(model: Model) -> GradientCheck:
    """What finite differences said, in the first reference with gradients."""
    return model.kept[GradientCheck]


@trusted()
def in_float64(
    model: Model,
    options: PassOptions,
    actual: Pass | None = None,
    receive: Receiver | None = None,
    rounding: Rounding | None = None,
    luck: int = 0xC0FFEE,
    check: GradientCheck | None = None,
    until: Collection[str] = (),
    around: Callable[[Run], Run] = lambda run: run,
) -> Pass:
    """Each gradient goes to `receive` as soon as it is complete, and is then dropped. With none, there is no backward.

    `luck` seeds what the model itself draws, so that its randomness is never taken for rounding. The backward pass ends
    early if `until` names parameters, once they all have their gradients. `around` wraps what runs each function.
    """
    progress.stage("simulating rounding" if rounding else "the reference in float64")
    backward = options.gradients and receive is not None
    scale = actual.loss_scale if actual and rounding else 1.0
    in_parts: set[str] = model.kept.setdefault(Delivery, set())  # what a first pass finds out

    def run(module: nn.Module) -> Pass:
        strayed: Strayed = {}
        follow: Run = unchanged
        follow_ops: Run = unchanged
        if actual and actual.decisions and actual.decisions.of_ops:
            follow_ops = actual.decisions.follower(strayed)
        elif actual and actual.decisions:
            follow = actual.decisions.follower(strayed)
        follow = rounding.quantising(follow) if rounding else follow
        with torch.set_grad_enabled(options.gradients), ExitStack() as stack:
            torch.default_generator.manual_seed(luck)
            given, asked = model.inputs(), Asked()
            asked.note_values(given.tensors())
            leaves, inputs = trainable(module, given.map(partial(converted, rounding)), options)
            gradients = Delivery(receive, scale, until, in_parts)
            for name, leaf in leaves.items():
                stack.callback(leaf.register_post_accumulate_grad_hook(partial(gradients.take, name)).remove)
            before, unused = buffers_of(module), torch.get_rng_state()
            stack.enter_context(exact_ops(model, module, rounding, check, follow_ops, asked))
            if check:
                stack.enter_context(check.of_own_functions())
            in_wide = partial(float64, around(check.around(follow) if check else follow), asked)
            outputs, discrete = forward_and_backward(
                model, module, inputs, scale * backward, in_wide, gradients.around_backward
            )
            gradients.take_the_rest(leaves)
        in_parts.update(gradients.too_soon)
        drew = not torch.equal(torch.get_rng_state(), unused)
        outputs = {name: t.whole() if isinstance(t, Lazy) else widened(t) for name, t in outputs.items()}
        buffers = changed_buffers(module, before)
        return Pass(
            outputs, discrete=discrete, buffers=buffers, drew=drew, asked=frozenset(asked.dtypes), strayed=strayed
        )

    while True:
        known, result = len(in_parts), with_wide_copy(model, run, rounding)
        if len(in_parts) == known:
            return result
