from statistics import median

from runner.accelerators.hardware import peak_rates
from runner.core.contract import Context, Values, check
from runner.worker.checks.shared.pacing import borrowing
from runner.worker.checks.shared.products import BURST, chosen_precision, fitted
from runner.worker.checks.throughput.streams import memory_bandwidth, transfer_rates
from runner.worker.pytorch.dtypes import Precision

FEWEST_BURSTS = 3
LOW_SHARE = 0.15  # a healthy card held back by its power cap still reaches about twice this


@check("throughput")
def throughput(ctx: Context, *, dtype: str | None, duration: float) -> Values:
    """Measure the rates of matrix products, of memory and of copies to and from the host, verifying each result."""
    backend = ctx.backend
    precision = chosen_precision(backend, dtype)
    ctx.report(dtype=precision.name, native=backend.native(precision.name))
    with borrowing(backend), backend.float32(fast=precision.name == "tf32"):
        values = {"tflops": _matmul_rate(ctx, precision, duration), "bandwidth": memory_bandwidth(backend, ctx.seed)}
        if backend.device.type != "cpu":
            values |= transfer_rates(backend, ctx.seed)
    facts = backend.facts()
    peaks = peak_rates(facts["name"], facts.get("memory"))
    for name, key, unit in (("tflops", precision.name, "TFLOP/s"), ("bandwidth", "bandwidth", "GB/s")):
        if peak := peaks.get(key):
            share = values[f"{name}_share"] = values[name] / peak
            if share < LOW_SHARE:
                ctx.warn(f"{values[name]:.3g} {unit} is only {share:.0%} of this device's peak, {peak:g} {unit}")
    return values


def _matmul_rate(ctx: Context, precision: Precision, duration: float) -> float:
    products = fitted(ctx.backend, precision, ctx.seed)
    ctx.report(shape=products.shape, error=products.comparison.error, limit=products.comparison.limit)
    bursts: list[float] = []
    spent = 0.0
    while len(bursts) < FEWEST_BURSTS or spent < duration:
        bursts.append(products.bare())
        spent += bursts[-1]
    return products.tflops(BURST, median(bursts))
