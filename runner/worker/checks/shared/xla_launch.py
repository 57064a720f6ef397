"""Launches replicas through torch-xla in each process layout, without initialising the runtime in this process."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar
from unittest import mock

import torch

from runner.machine.tpu import tpu_chips
from runner.worker.backends.tpu import XlaTpu
from runner.worker.backends.xla import import_xla
from runner.worker.checks.shared.xla_ordinals import Host, Layout, Replica
from runner.worker.pytorch import compat

Result = TypeVar("Result")
CHIP_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}  # the shape of the grid of chips, by their number
_one_at_a_time = threading.Lock()


def _in_new_process(function: Callable[..., Result], *args: Any) -> Result:
    """A process that has initialised the runtime can launch nothing, and it holds the TPU until it ends."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _chip_count() -> int:
    """On a runtime that is not a TPU's, all the devices count as one chip."""
    return len(tpu_chips()) if XlaTpu.offered() else 1


def layouts() -> list[Layout]:
    return list(Layout) if XlaTpu.offered() else [Layout.PROCESS_PER_CHIP, Layout.THREADS]


def this_host() -> Host:
    """Returns what a launch should find. That comes from the hardware or the settings, and never from a launch."""
    if not XlaTpu.offered():
        configured = os.environ.get("CPU_NUM_DEVICES", "") if os.environ.get("PJRT_DEVICE", "CPU") == "CPU" else ""
        return Host(1, int(configured) if configured.isdigit() else _in_new_process(_device_count))
    import_xla()
    return Host(_chip_count(), 2 if compat.xla_tpu_version() in (2, 3, 7) else 1)


def launch(layout: Layout) -> list[Replica]:
    import_xla()
    with mock.patch.dict(os.environ, _environment_for(layout)):
        if layout is Layout.THREADS:
            return _in_new_process(_in_threads)
        return list(compat.xla_pjrt().run_multiprocess(_replica).values())


def twice_plus_one(number: int, device: torch.device) -> float:
    """Computes `2 * number + 1` on the device, to show that the device works."""
    return (torch.tensor(float(number)).to(device) * 2 + 1).item()


def _environment_for(layout: Layout) -> dict[str, str]:
    if layout is Layout.PROCESS_PER_CHIP or not XlaTpu.offered():
        return {}
    count = 1 if layout is Layout.ONE_CHIP else _chip_count()
    return {
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": CHIP_BOUNDS[count],
        "TPU_VISIBLE_CHIPS": ",".join(map(str, range(count))),
    }


def _device_count() -> int:
    return int(import_xla().runtime.addressable_device_count())


def _in_threads() -> list[Replica]:
    import_xla()
    replicas: list[Replica] = []
    compat.xla_pjrt().spawn_threads(lambda index: replicas.append(_replica(index)))
    return replicas


def _replica(index: int | None = None) -> Replica:
    xla = import_xla()
    ordinal = xla.runtime.global_ordinal() if index is None else index
    with _one_at_a_time:
        answer = twice_plus_one(ordinal, xla.device())
    world = xla.runtime.global_device_count()
    return Replica(ordinal, xla.runtime.local_ordinal(), str(xla.device()), os.getpid(), world, answer)
