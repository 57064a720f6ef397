"""Runs the collectives in one of three kinds of group: a launcher's ranks, our own processes, or XLA replicas."""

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
from runner.worker.checks.collectives.rank_reports import GroupResult, RankReport, blame
from runner.worker.pytorch import compat

START_TIMEOUT = 120.0  # A rank has this many seconds to import torch and open its device, however short `patience` is.
MAX_ERROR_LENGTH = 600  # A report has at most this many characters of an error's message.


def launched_rank() -> int | None:
    """Returns this process's rank under a launcher. The engine passes these variables only to a check of the group."""
    return int(os.environ["RANK"]) if {"RANK", "WORLD_SIZE", "MASTER_PORT"} <= os.environ.keys() else None


def with_launched_ranks(target: str, options: GroupOptions) -> GroupResult:
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=START_TIMEOUT)))
    return _take_part(store, target, rank, size, options)


def with_local_ranks(targets: list[str], options: GroupOptions) -> GroupResult:
    """Starts a process for each rank but 0, which is this one. They meet through a file and talk only on loopback."""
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

        def count_dead() -> int:
            return sum(process.exitcode not in (None, 0) for process in others)

        return _take_part(dist.FileStore(path, -1), targets[0], 0, len(targets), options, count_dead)


def with_xla_replicas(options: GroupOptions) -> GroupResult:
    """Launches this host's replicas. On a TPU slice, torch-xla itself joins them to those of the other hosts."""
    os.environ.setdefault("XLA_THREAD_POOL_SIZE", str(max(64, os.cpu_count() or 0)))  # Each device needs a thread.
    import_xla()
    reports = list(compat.xla_pjrt().run_multiprocess(_xla_replica, options).values())
    return GroupResult(blame(reports, []), reports)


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
    store: dist.Store,
    target: str,
    rank: int,
    size: int,
    options: GroupOptions,
    count_dead: Callable[[], int] = lambda: 0,
) -> GroupResult:
    """Does one rank's part: opens its device, waits until all are ready, runs the collectives and exchanges reports."""
    report = RankReport(rank)
    try:
        # The worker probes `ctx.backend` after a failure, and would hang behind a stuck collective if it were this one.
        backend = open_backend(target)
    except (Exception, Failure) as error:
        report.error = _print_and_summarise(error)
    ready = gather_reports(store, "ready", report, size, max(START_TIMEOUT, 2 * options.patience), count_dead)
    if ready.faults.culprits:
        return ready
    # At its timeout gloo raises, but other libraries end the process. Theirs must be later than the reports' exchange.
    library = backend.distributed_backend()
    timeout = timedelta(seconds=options.patience if library == "gloo" else 4 * options.patience)
    try:
        dist.init_process_group(library, store=store, rank=rank, world_size=size, timeout=timeout)
        exercise(TorchLink(backend, options.patience), options, report)
    except Exception as error:
        report.error = _print_and_summarise(error)
    try:
        return gather_reports(store, "done", report, size, 2 * options.patience, count_dead)
    finally:
        if library == "gloo" and dist.is_initialized():
            dist.destroy_process_group()


def _print_and_summarise(error: BaseException) -> str:
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"[:MAX_ERROR_LENGTH]
