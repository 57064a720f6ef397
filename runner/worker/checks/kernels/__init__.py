from runner.core.contract import Context, Failure, Skip, Values, check
from runner.worker.checks.kernels.families import table
from runner.worker.checks.kernels.replay import replay
from runner.worker.checks.kernels.sweep import Sweep
from runner.worker.pytorch.dtypes import PRECISIONS


@check("kernels")
def kernels(ctx: Context, *, family: str, dtype: str, known_faults: str, workload: str | None) -> Values:
    """Compare a family of ops, forward and backward, over shapes, layouts and values, with float64 on the CPU."""
    if workload:
        return replay(ctx, workload, known_faults)
    precision = PRECISIONS[dtype]
    sweep = Sweep(ctx.backend, precision, ctx.seed)
    sweep.run(table(family, ctx.backend, precision), ctx.progress)
    ctx.report(ops=len(sweep.compared), samples=sweep.compared.total(), unsupported=sweep.unsupported)
    ctx.report(error=sweep.closest.error, limit=sweep.closest.limit, known_faults=sorted(sweep.known))
    faults = [sweep.verdict()]
    for known in sweep.known.values():
        (ctx.warn if known_faults == "warn" else faults.append)(known)
    if any(faults):
        if not sweep.failures:
            ctx.report(known_fault=min(sweep.known))
        raise Failure("\n".join(filter(None, faults)))
    if not sweep.compared:
        name, reason = next(iter((sweep.unsupported | sweep.known).items()))
        raise Skip(f"unsupported: {ctx.backend.device} has no {family} op in {dtype} ({name}, {reason})")
    if sweep.lacking:
        lines = (f"  {what}: {reason}" for what, reason in sweep.unsupported.items() if what in sweep.lacking)
        ctx.warn("\n".join([f"not verified, as {ctx.backend.device} does not run them in {dtype}:", *lines]))
    return {}
