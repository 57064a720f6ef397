"""The three ways to form a group: a launcher's ranks, local ranks of our own, and torch-xla's replicas."""

import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

from torch import distributed as dist

from runner.core.contract import Failure
from runner.worker.backends import open_backend
from runner.worker.backends.xla import import_xla
from runner.worker.checks.collectives.exercises import GroupOptions, exercise
from runner.worker.checks.collectives.gather import gather_reports
from runner.worker.checks.collectives.links import TorchLink, XlaLink
from runner.worker.checks.collectives.rank_reports import RankReport, Verdict, blame
from runner.worker.pytorch import compat

Round = tuple[Verdict, list[RankReport]]
START_TIMEOUT = 120.0  # to import torch and open a device, however short the patience
MAX_ERROR = 600


def launched_rank() -> int | None:
    """Only a group's check under a launcher gets these variables from the engine."""
    return int(os.environ["RANK"]) if {"RANK", "WORLD_SIZE", "MASTER_PORT"} <= os.environ.keys() else None


def with_launched_ranks(target: str, options: GroupOptions) -> Round:
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=START_TIMEOUT)))
    return _take_part(store, target, rank, size, options)


def with_local_ranks(targets: list[str], options: GroupOptions) -> Round:
    """This process is rank 0. The ranks meet in a file and talk on loopback, so nothing listens on the network."""
    if sys.platform != "win32":
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, loopback)
    with ExitStack() as stack:
        path = str(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runner-")), "store"))
        others = []
        for rank in range(1, len(targets)):
            process = multiprocessing.get_context("spawn").Process(
                target=_local_rank, args=(path, targets, rank, options)
            )
            process.start()
            stack.callback(process.join, 10)
            stack.callback(process.kill)
            others.append(process)

        def dead() -> int:
            return sum(process.exitcode not in (None, 0) for process in others)

        return _take_part(dist.FileStore(path, -1), targets[0], 0, len(targets), options, dead)


def with_xla_replicas(options: GroupOptions) -> Round:
    """The replicas of this host. On a TPU slice, torch-xla joins them to those of the other hosts by itself."""
    os.environ.setdefault("XLA_THREAD_POOL_SIZE", str(max(64, os.cpu_count() or 0)))  # at least one for each device
    import_xla()
    heard = list(compat.xla_pjrt().run_multiprocess(_xla_replica, options).values())
    return blame(heard, []), heard


def _xla_replica(options: GroupOptions) -> RankReport:
    link = XlaLink()
    report = RankReport(link.rank)
    if link.size > 1:
        exercise(link, options, report)
    return report


def _local_rank(path: str, targets: list[str], rank: int, options: GroupOptions) -> None:
    _take_part(dist.FileStore(path, -1), targets[rank], rank, len(targets), options)
    os._exit(0)


def _take_part(
    store: dist.Store, target: str, rank: int, size: int, options: GroupOptions, dead: Callable[[], int] = lambda: 0
) -> Round:
    """The backend is not the context's: the worker probes that after a failure, and would hang behind a collective."""
    report = RankReport(rank)
    try:
        backend = open_backend(target)
    except (Exception, Failure) as error:
        report.error = _noted(error)
    verdict, heard = gather_reports(store, "ready", report, size, max(START_TIMEOUT, 2 * options.patience), dead)
    if verdict.culprits:
        return verdict, heard
    # gloo raises at its timeout. The others end the process at theirs, so that must come after the reports are in.
    raises = (name := backend.distributed_backend()) == "gloo"
    timeout = timedelta(seconds=options.patience * (1 if raises else 4))
    try:
        dist.init_process_group(name, store=store, rank=rank, world_size=size, timeout=timeout)
        exercise(TorchLink(backend, options.patience), options, report)
    except Exception as error:
        report.error = _noted(error)
    try:
        return gather_reports(store, "done", report, size, 2 * options.patience, dead)
    finally:
        if raises and dist.is_initialized():
            dist.destroy_process_group()


def _noted(error: BaseException) -> str:
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"[:MAX_ERROR]
