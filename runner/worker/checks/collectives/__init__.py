from runner.core.contract import Context, DeviceError, Failure, Skip, Values, check
from runner.core.results.rank_names import named
from runner.worker.backends import Backend, best
from runner.worker.checks.collectives.exercises import GroupOptions
from runner.worker.checks.collectives.groups import (
    launched_rank,
    with_launched_ranks,
    with_local_ranks,
    with_xla_replicas,
)

CPU_RANKS = 2


@check("collectives")
def collectives(ctx: Context, *, ranks: int | None, sizes: list[int], patience: float) -> Values:
    """All-reduce, all-gather, reduce-scatter, broadcast and a data-parallel step must be exact on every rank."""
    target = ctx.target or "auto"
    kind = best(target.partition(":")[0])
    if kind is None:
        raise Failure(f"target {target} is missing")
    me, own = launched_rank(), "xla" in kind.families
    targets = [] if own or me is not None else _one_for_each_rank(ctx, kind, ranks)
    ctx.report(backend=kind.distributed_backend())
    options = GroupOptions(ctx.seed, sizes, patience)
    if own:
        me, (verdict, heard) = None, with_xla_replicas(options)
    else:
        verdict, heard = with_local_ranks(targets, options) if targets else with_launched_ranks(target, options)
    if verdict.culprits:
        if me is not None and me not in verdict.culprits:
            raise Skip(f"not judged: the fault is on {named(verdict.culprits)}")
        devices = [kind.name_of(rank) for rank in verdict.culprits] if me is None else []
        if verdict.errored:
            raise DeviceError(str(verdict), devices=devices)
        raise Failure(str(verdict), devices=devices)
    rates = [report.bus_bandwidth for report in heard if report.bus_bandwidth]
    if not rates:
        raise Skip("not applicable: collectives need two devices, and there is one", applicable=False)
    return {"ranks": len(heard), "bus_bandwidth": min(rates)}


def _one_for_each_rank(ctx: Context, kind: type[Backend], wanted: int | None) -> list[str]:
    if "accelerator" not in kind.families:
        return [kind.family] * (wanted or CPU_RANKS)
    count = kind.indexable()
    if count < 2:  # NCCL refuses two ranks on one GPU
        raise Skip("not applicable: collectives need two devices, and there is one", applicable=False)
    if wanted and wanted > count:
        ctx.warn(f"{wanted} ranks were asked for, but there are only {count} devices")
    return [f"{kind.family}:{index}" for index in range(min(wanted or count, count))]
