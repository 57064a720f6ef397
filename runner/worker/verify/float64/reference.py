"""The reference: the same model and inputs in float64 on the CPU."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from runner.core.process import progress
from runner.core.trusted import trusted
from runner.worker.models.computation import Computation
from runner.worker.pytorch.modes import Run, unchanged
from runner.worker.verify.compare import Size, sizes_of
from runner.worker.verify.float64.cache import cache_of
from runner.worker.verify.float64.decisions import DivergedInputs
from runner.worker.verify.float64.gradcheck import GradientCheck
from runner.worker.verify.float64.gradient_stream import GradientStream, Receiver
from runner.worker.verify.float64.lazy import Deferred, Lazy
from runner.worker.verify.float64.passes import (
    Pass,
    PassOptions,
    buffers_of,
    changed_buffers,
    forward_and_backward,
    trainable,
)
from runner.worker.verify.float64.requested_dtypes import RequestedDtypes
from runner.worker.verify.float64.rounding import Rounding
from runner.worker.verify.float64.upcast import (
    float64_copy_of,
    float64_functions,
    float64_ops,
    upcast,
    with_float64_copy,
)


def float64_reference(model: Computation, options: PassOptions, actual: Pass | None = None) -> Pass:
    """With the discrete decisions of `actual`, if it is given. Without any it is the same for every case, and kept."""
    following = actual is not None and bool(actual.decisions)
    cache, key = cache_of(model), (options.gradients, options.input_gradient)
    if not following and key in cache.references:
        return cache.references[key]
    gradients: dict[str, Tensor] = {}
    sizes: dict[str, list[Size]] = {}

    def keep(name: str, gradient: Tensor) -> None:
        """float32 is exact enough, in half the memory."""
        sizes[name] = sizes_of(gradient)  # first, as factors that cancel no longer do in float32
        if isinstance(gradient, Deferred):
            gradients[name] = gradient.compact()
        else:
            gradients[name] = gradient if gradient.is_complex() else gradient.float()

    check = None
    if options.gradients and not options.input_gradient and model.check_finite_differences and not cache.gradient_check:
        check = GradientCheck()
    result = replace(in_float64(model, options, actual, keep, check=check), gradients=gradients, sizes=sizes)
    if check:
        cache.gradient_check = check
    if not following:
        cache.references[key] = result
    return result


def gradient_check(model: Computation) -> GradientCheck:
    """Returns what finite differences said. A reference with gradients must have been computed before."""
    check = cache_of(model).gradient_check
    assert check is not None
    return check


@trusted()
def in_float64(
    model: Computation,
    options: PassOptions,
    actual: Pass | None = None,
    receive: Receiver | None = None,
    rounding: Rounding | None = None,
    seed: int = 0xC0FFEE,
    check: GradientCheck | None = None,
    until: Collection[str] = (),
    around: Callable[[Run], Run] = lambda run: run,
) -> Pass:
    """Each gradient goes to `receive` as soon as it is complete, and is then dropped. With none, there is no backward.

    `seed` seeds what the model itself draws, so that its randomness is never taken for rounding. The backward pass ends
    early if `until` names parameters, once they all have their gradients. `around` wraps what runs each function.
    """
    progress.stage("simulating rounding" if rounding else "the reference in float64")
    backward = options.gradients and receive is not None
    scale = actual.loss_scale if actual and rounding else 1.0
    in_parts = cache_of(model).gradients_in_parts

    def run(module: nn.Module) -> Pass:
        diverged: DivergedInputs = {}
        follow: Run = unchanged
        follow_ops: Run = unchanged
        if actual and actual.decisions and actual.decisions.of_ops:
            follow_ops = actual.decisions.follower(diverged)
        elif actual and actual.decisions:
            follow = actual.decisions.follower(diverged)
        follow = rounding.quantising(follow) if rounding else follow
        with torch.set_grad_enabled(options.gradients), ExitStack() as stack:
            torch.default_generator.manual_seed(seed)
            given, asked = model.inputs(), RequestedDtypes()
            asked.note_values(given.tensors())
            leaves, inputs = trainable(module, given.map(partial(float64_copy_of, rounding)), options)
            gradients = GradientStream(receive, scale, until, in_parts)
            for name, leaf in leaves.items():
                stack.callback(leaf.register_post_accumulate_grad_hook(partial(gradients.take, name)).remove)
            before, unused = buffers_of(module), torch.get_rng_state()
            stack.enter_context(float64_ops(model, module, rounding, check, follow_ops, asked))
            if check:
                stack.enter_context(check.of_own_functions())
            in_wide = partial(float64_functions, around(check.around(follow) if check else follow), asked)
            outputs, discrete = forward_and_backward(
                model, module, inputs, scale * backward, in_wide, gradients.around_backward
            )
            gradients.take_the_rest(leaves)
        in_parts.update(gradients.too_soon)
        drew_random_numbers = not torch.equal(torch.get_rng_state(), unused)
        outputs = {name: t.whole() if isinstance(t, Lazy) else upcast(t) for name, t in outputs.items()}
        buffers = changed_buffers(module, before)
        return Pass(
            outputs,
            discrete=discrete,
            buffers=buffers,
            drew_random_numbers=drew_random_numbers,
            asked=frozenset(asked.dtypes),
            diverged=diverged,
        )

    while True:
        known, result = len(in_parts), with_float64_copy(model, run, rounding)
        if len(in_parts) == known:
            return result
