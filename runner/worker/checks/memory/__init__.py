from contextlib import nullcontext

import torch

from runner.core.contract import Context, Failure, Values, check
from runner.core.reasons.trouble import Trouble
from runner.core.units import format_bytes
from runner.machine.memory import capped
from runner.worker.backends.refusal import is_out_of_memory
from runner.worker.checks.memory.estimate import Estimate
from runner.worker.checks.memory.measure import measure_training
from runner.worker.checks.shared.exhaustion import require_refusal
from runner.worker.checks.shared.training import training_options
from runner.worker.models import Model

HOST_SHARE = 0.9  # of the host's free memory: the rest is for other processes


@check("memory")
def memory(ctx: Context, *, model: Model, dtype: str) -> Values:
    """Training must fit on the target and take what the estimate says; an impossible allocation must be refused."""
    backend, estimate = ctx.backend, Estimate.of(model.module)
    options, device = training_options(backend, model, dtype), backend.memory()
    ctx.report(dtype=options.precision.name, limit=device.limit, free=device.free)
    ctx.report(weights=estimate.weights, gradients=estimate.gradients, moments=estimate.moments)
    ctx.report(estimate_fp32=estimate.total(mixed=False), estimate_mixed=estimate.total(mixed=True))

    needed = estimate.total(mixed=options.autocast)
    room = int(HOST_SHARE * device.free) if backend.host_memory else device.limit
    sizes = (
        f"its weights, gradients and Adam's moments take {format_bytes(needed)} in {options.precision.name}, "
        f"and {backend.device} has {format_bytes(device.free)} free of {format_bytes(device.limit)}"
    )
    if needed > room:
        raise Failure(f"model {model.name!r} is too large to train: {sizes}", trouble=Trouble.MEMORY)
    torch.ones(2**20).sum()  # starts torch's threads now: their stacks are mostly unused, but would count under the cap
    try:
        with capped(room) if backend.host_memory else nullcontext():
            usage = measure_training(backend, model, options)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        exhausted = f"a training step of model {model.name!r} ran out of memory: {sizes}"
        raise Failure(exhausted, trouble=Trouble.MEMORY) from error

    ctx.report(meter=usage.meter, used=usage.used, peak=usage.peak)
    if usage.peak is not None and not usage.held <= (usage.used or 0) <= usage.peak <= device.limit:
        raise Failure(
            f"the memory figures of {backend.device} are impossible: it holds {usage.held:,} bytes of training "
            f"state, and reports {usage.used or 0:,} used, a peak of {usage.peak:,} and a limit of {device.limit:,}"
        )
    return {"refusal": require_refusal(backend)}
