import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runner.core.contract import Context, DeviceError, Failure, Values, check
from runner.worker.checks.transfer.copies import Copier

MAX_LISTED = 8


@check("transfer")
def transfer(ctx: Context, *, size: int) -> Values:
    """Checks that data survives a copy to each device and back, and a copy between every ordered pair of devices."""
    devices = ctx.backend.devices()
    # Under a launcher, the ranks of a host divide its devices between them.
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    mine = devices[local_rank::local_ranks] or devices
    copier = Copier(ctx.backend, size, ctx.seed)
    ctx.report(devices=len(mine), pinned=ctx.backend.pinned_memory)
    count = ctx.backend.indexable()
    if len(devices) < count and "LOCAL_RANK" not in os.environ:
        ctx.warn(f"a process can use only {ctx.backend.name} of the {count} devices, so the others are not verified")

    rates = []
    for device in mine:
        ctx.progress(f"host and {device}")
        with _blaming(ctx.backend.name if device == ctx.backend.device else device):
            copier.check_round_trip(device)
            _check_non_blocking(ctx, copier, device)
            rates.append(copier.rates(device))
    ctx.report(to_device=min(up for up, _ in rates), to_host=min(down for _, down in rates))

    pairs = [(source, destination) for source in mine for destination in devices if source != destination]
    _check_pairs(ctx, copier, pairs, devices)
    return {"pairs": len(pairs)}


def _check_pairs(
    ctx: Context, copier: Copier, pairs: list[tuple[torch.device, torch.device]], devices: list[torch.device]
) -> None:
    """Tries every pair before failing, since the set of broken pairs tells a bad link from a bad device."""
    broken = {}
    for source, destination in pairs:
        ctx.progress(f"{source} to {destination}")
        try:
            with _blaming(source, destination):
                copier.check_between(source, destination)
        except Failure as failure:
            broken[source, destination] = str(failure)
    if broken:
        lines = [f"{len(broken)} of {len(pairs)} copies between devices failed", *list(broken.values())[:MAX_LISTED]]
        in_every_pair = [device for device in devices if all(device in pair for pair in broken)]
        raise Failure("\n".join(lines), devices=in_every_pair or [device for pair in broken for device in pair])


def _check_non_blocking(ctx: Context, copier: Copier, device: torch.device) -> None:
    """Where torch is known to read a freed source, that only warns, as long as the copy works with a kept source."""
    try:
        copier.check_non_blocking(device)
    except Failure:
        if not ctx.backend.reads_source_late:
            raise
        copier.check_non_blocking(device, keep_sources=True)
        ctx.warn(
            f"known fault of torch: a non-blocking copy to {device} reads its source after that is freed; "
            "keep the source until you have synchronized, or pass non_blocking=False"
        )


@contextmanager
def _blaming(*devices: torch.device | str) -> Iterator[None]:
    """Names these devices in any failure or error that the block raises."""
    try:
        yield
    except Failure as failure:
        raise Failure(str(failure), devices=devices) from None
    except RuntimeError as error:
        raise DeviceError(f"a copy with {' and '.join(map(str, devices))} raised: {error}", devices=devices) from error
