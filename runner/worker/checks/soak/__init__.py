from contextlib import ExitStack

import torch

from runner.core.contract import Context, Failure, Values, check
from runner.machine.telemetry import sensors
from runner.worker.checks.shared.pacing import borrowing, room
from runner.worker.checks.shared.products import chosen_precision, fitted
from runner.worker.checks.soak.load import Load
from runner.worker.checks.soak.patterns import BadMemory, Patterns
from runner.worker.pytorch.dtypes import Precision

HOST_THREADS = 2


@check("soak")
def soak(ctx: Context, *, duration: float, dtype: str | None, memory: float) -> Values:
    """Multiply at full load, comparing every product bit for bit, while patterns lie in the device's memory."""
    precision = chosen_precision(ctx.backend, dtype)
    ctx.report(dtype=precision.name)
    if ctx.backend.device.type != "cpu":  # the host only checks, and may share its power and memory with the device
        torch.set_num_threads(min(torch.get_num_threads(), HOST_THREADS))
    with borrowing(ctx.backend), ctx.backend.float32(fast=precision.name == "tf32"):
        try:
            return _soak(ctx, precision, duration, memory)
        except Failure as failure:
            ctx.report(fault="memory contents" if isinstance(failure, BadMemory) else f"{precision.name} matmul")
            raise


def _soak(ctx: Context, precision: Precision, duration: float, memory: float) -> Values:
    backend = ctx.backend
    products = fitted(backend, precision, ctx.seed)
    uuid = None if torch.version.hip else backend.facts().get("uuid")  # NVML would not know an AMD card's
    with sensors(uuid) as read, ExitStack() as stack:
        load = Load(ctx, products, read, duration)
        patterns = Patterns(backend, room(backend, memory), ctx.seed)
        stack.callback(patterns.free)
        first = products.comparison
        ctx.report(shape=products.shape, error=first.error, limit=first.limit, memory_tested=patterns.bytes)
        for inverted, until in ((False, duration / 2), (True, duration)):
            with patterns.held(inverted):
                load.run_until(until)
        return load.finish()
