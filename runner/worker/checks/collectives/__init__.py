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
from runner.worker.checks.collectives.rank_reports import RankFaults

DEFAULT_CPU_RANKS = 2
ONE_DEVICE = "not applicable: collectives need two devices, and there is one"


@check("collectives")
def collectives(ctx: Context, *, ranks: int | None, sizes: list[int], patience: float) -> Values:
    """Checks that all-reduce, all-gather, reduce-scatter, broadcast and a data-parallel step are exact on each rank."""
    target = ctx.target or "auto"
    kind = best(target.partition(":")[0])
    if kind is None:
        raise Failure(f"target {target} is missing")
    is_xla = "xla" in kind.families
    my_rank = None if is_xla else launched_rank()  # It is None if this process starts the ranks itself.
    local_targets = [] if is_xla or my_rank is not None else _one_for_each_rank(ctx, kind, ranks)
    ctx.report(backend=kind.distributed_backend())

    options = GroupOptions(ctx.seed, sizes, patience)
    if is_xla:
        faults, reports = with_xla_replicas(options)
    elif local_targets:
        faults, reports = with_local_ranks(local_targets, options)
    else:
        faults, reports = with_launched_ranks(target, options)

    _require_no_fault(faults, kind, my_rank)
    rates = [report.bus_bandwidth for report in reports if report.bus_bandwidth]
    if not rates:
        raise Skip(ONE_DEVICE, applicable=False)
    return {"ranks": len(reports), "bus_bandwidth": min(rates)}


def _one_for_each_rank(ctx: Context, kind: type[Backend], wanted: int | None) -> list[str]:
    """Returns the target of each rank that this process is to start."""
    if "accelerator" not in kind.families:
        return [kind.family] * (wanted or DEFAULT_CPU_RANKS)
    count = kind.indexable()
    if count < 2:  # NCCL refuses two ranks on one GPU.
        raise Skip(ONE_DEVICE, applicable=False)
    if wanted and wanted > count:
        ctx.warn(f"{wanted} ranks were asked for, but there are only {count} devices")
    return [f"{kind.family}:{index}" for index in range(min(wanted or count, count))]


def _require_no_fault(faults: RankFaults, kind: type[Backend], my_rank: int | None) -> None:
    """Under a launcher each rank has a case of its own, and only the cases of the faulty ranks fail."""
    if not faults.culprits:
        return
    if my_rank is not None and my_rank not in faults.culprits:
        raise Skip(f"not judged: the fault is on {named(faults.culprits)}")
    devices = [kind.name_of(rank) for rank in faults.culprits] if my_rank is None else []
    if faults.errored:
        raise DeviceError(str(faults), devices=devices)
    raise Failure(str(faults), devices=devices)
