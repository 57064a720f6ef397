"""Computes the reference of a whole pass: the same model and inputs, in float64 on the CPU."""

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
from runner.worker.verify.float64.own_kernels import OwnKernels
from runner.worker.verify.float64.passes import (
    BufferSnapshot,
    Float64Pass,
    Pass,
    PassOptions,
    forward_and_backward,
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

# What the model itself draws at random has a fixed seed, so that its randomness is never mistaken for rounding.
DEFAULT_SEED = 0xC0FFEE


def float64_reference(model: Computation, options: PassOptions, actual: Pass | None = None) -> Float64Pass:
    """Returns what the pass should give. It follows the discrete decisions of `actual`, if that has any.

    A reference that follows no decisions is the same for every case, so it is cached. The first reference with
    gradients also checks those gradients against finite differences.
    """
    follows_decisions = actual is not None and bool(actual.decisions)
    cache, key = cache_of(model), (options.gradients, options.input_gradient)
    if not follows_decisions and key in cache.references:
        return cache.references[key]
    gradients: dict[str, Tensor] = {}
    sizes: dict[str, list[Size]] = {}

    def keep(name: str, gradient: Tensor) -> None:
        # The sizes are taken in float64, where a gradient that should be zero still cancels to zero.
        sizes[name] = sizes_of(gradient)
        # float32 is exact enough for the comparison, and takes half the memory.
        if isinstance(gradient, Deferred):
            gradients[name] = gradient.compact()
        else:
            gradients[name] = gradient if gradient.is_complex() else gradient.float()

    check = None
    if options.gradients and not options.input_gradient and model.check_finite_differences and not cache.gradient_check:
        check = GradientCheck()
    result = in_float64(model, options, actual, keep, check=check)
    result = replace(result, gradients=gradients, gradient_sizes=sizes)
    if check:
        cache.gradient_check = check
    if not follows_decisions:
        cache.references[key] = result
    return result


def gradient_check(model: Computation) -> GradientCheck:
    """Returns what finite differences found. A reference with gradients must have been computed before."""
    check = cache_of(model.reference or model).gradient_check
    assert check is not None
    return check


@trusted()
def in_float64(
    model: Computation,
    options: PassOptions,
    actual: Pass | None = None,
    receive: Receiver | None = None,
    rounding: Rounding | None = None,
    seed: int = DEFAULT_SEED,
    check: GradientCheck | None = None,
    until: Collection[str] = (),
    around: Callable[[Run], Run] = lambda run: run,
) -> Float64Pass:
    """Runs one pass in float64 on the CPU, and returns all of its results but the gradients.

    Args:
        actual: The target's pass, whose discrete decisions are followed.
        receive: Gets each gradient as soon as it is complete. Without it there is no backward call.
        rounding: Simulates a lower precision. Without it the pass is exact.
        seed: Seeds the random numbers that the model itself draws.
        check: Checks each function that the model calls against finite differences.
        until: Names of parameters. The backward call ends as soon as they all have their gradients.
        around: Wraps the code that runs each torch function, for a caller that wants to see their results.
    """
    progress.stage("simulating rounding" if rounding else "the reference in float64")
    loss_scale = actual.loss_scale if actual and rounding else 1.0
    backward_scale = loss_scale if options.gradients and receive is not None else 0
    gradients_in_parts = cache_of(model).gradients_in_parts

    def run(module: nn.Module) -> Float64Pass:
        diverged: DivergedInputs = {}
        run_function, run_op = _followers(actual, diverged)
        if rounding:
            run_function = rounding.quantising(run_function)
        if check:
            run_function = check.around(run_function)

        with torch.set_grad_enabled(options.gradients), model.surroundings(), model.uncompiled(), ExitStack() as stack:
            torch.default_generator.manual_seed(seed)
            given, requested = model.inputs(), RequestedDtypes()
            requested.note_values(given.tensors())
            leaves, inputs = options.trainable(module, given.map(partial(float64_copy_of, rounding)))
            gradients = GradientStream(receive, loss_scale, until, gradients_in_parts)
            for name, leaf in leaves.items():
                stack.callback(leaf.register_post_accumulate_grad_hook(partial(gradients.take, name)).remove)
            buffers, random_state_before = BufferSnapshot(module), torch.get_rng_state()

            own_kernels = OwnKernels(is_exact=not rounding, is_other_model=model.output_names is not None)
            own_kernels.note([] if model.builtin else inputs.tensors())
            stack.enter_context(own_kernels.refusing_triton())
            stack.enter_context(float64_ops(model, module, rounding, check, run_op, requested, own_kernels))
            if check:
                stack.enter_context(check.of_own_functions())
            around_forward = partial(float64_functions, own_kernels.around(around(run_function)), requested)
            outputs, discrete = forward_and_backward(
                model, module, inputs, backward_scale, around_forward, gradients.around_backward
            )
            gradients.take_the_rest(leaves)

        own_kernels.require_no_foreign_write(list(outputs.values()))
        gradients_in_parts.update(gradients.sent_too_soon)
        return Float64Pass(
            {name: t.whole() if isinstance(t, Lazy) else upcast(t) for name, t in outputs.items()},
            discrete=discrete,
            buffers=buffers.changed(),
            drew_random_numbers=not torch.equal(torch.get_rng_state(), random_state_before),
            requested_dtypes=frozenset(requested.dtypes),
            diverged=diverged,
        )

    # If a gradient turns out to arrive in parts, `receive` got only the first of them, and the pass is run again.
    while True:
        known_before = len(gradients_in_parts)
        result = with_float64_copy(model, run, rounding)
        if len(gradients_in_parts) == known_before:
            return result


def _followers(actual: Pass | None, diverged: DivergedInputs) -> tuple[Run, Run]:
    """Returns how to run each torch function, and each ATen op, so that the target's decisions are followed."""
    if not actual or not actual.decisions:
        return unchanged, unchanged
    follower = actual.decisions.follower(diverged)
    return (unchanged, follower) if actual.decisions.of_ops else (follower, unchanged)
