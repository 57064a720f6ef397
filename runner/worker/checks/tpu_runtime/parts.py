"""The parts of the check `tpu-runtime`. Each function checks one part, and returns its values or fails."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from runner.core.contract import Context, Failure, Values
from runner.worker.backends.xla import import_xla
from runner.worker.checks.shared.exhaustion import require_refusal
from runner.worker.checks.shared.xla_launch import this_host, twice_plus_one

BLOCK_BYTES = 2**24  # `memory_info` allocates this much, which the runtime must then report as used.
SIDE = 512
METRIC_SECONDS = 10  # A callback records an execution's time, possibly after the result is ready. This is the wait.
ATTRIBUTE_TYPES = {"coords": list, "core_on_chip": int, "num_cores": int}


def devices(ctx: Context) -> Values:
    """Checks that the runtime lists every device of this host, and that each of them computes."""
    host = this_host()  # This may start a process that needs the runtime, so it comes before `ctx.backend`.
    visible = os.environ.get("TPU_VISIBLE_CHIPS")
    if visible and "tpu" in ctx.backend.families:
        host = replace(host, chips=len(visible.split(",")))
    found = ctx.backend.devices()
    names = [str(device) for device in found]
    ctx.report(devices=names)
    expected = [f"xla:{index}" for index in range(host.devices)]
    if names != expected:
        raise Failure(f"the supported devices are {names}; expected {expected}")
    for index, device in enumerate(found):
        answer = twice_plus_one(index, device)
        if answer != 2 * index + 1:
            raise Failure(f"{device} is listed, but computes 2 * {index} + 1 as {answer}")
    return {}


def attributes(ctx: Context) -> Values:
    found = _local_attributes(ctx)
    ctx.report(attributes=list(found.values()))
    _require_distinct_cores(found, ATTRIBUTE_TYPES)
    return {}


def global_attributes(ctx: Context) -> Values:
    """Checks the attributes of the devices of all hosts, which must include this host's."""
    local = _local_attributes(ctx)
    runtime = import_xla().runtime
    found = runtime.global_runtime_device_attributes()
    count = runtime.global_runtime_device_count()
    ctx.report(attributes=found)
    if len(found) != count:
        raise Failure(f"there are {count} devices in all, but attributes for {len(found)}")
    _require_distinct_cores(
        {f"device {index}": entry for index, entry in enumerate(found)}, ATTRIBUTE_TYPES | {"name": str}
    )
    names = [entry["name"] for entry in found]
    if len(set(names)) < count:
        raise Failure(f"devices share a name: {names}")
    for device, entry in local.items():
        if _core_of(entry) not in map(_core_of, found):
            raise Failure(f"{device}, with {entry}, is not among the global attributes")
    return {}


def memory_info(ctx: Context) -> Values:
    block = torch.rand(BLOCK_BYTES // 4 // SIDE, SIDE, device=ctx.backend.device)
    ctx.backend.synchronize()
    info = import_xla().core.xla_model.get_memory_info(block.device)
    keys = {"used": "bytes_used", "peak": "peak_bytes_used", "limit": "bytes_limit"}
    if missing := [key for key in keys.values() if key not in info]:
        raise Failure(f"the memory info lacks {', '.join(missing)}: {info}")
    ctx.report(**{name: info[key] for name, key in keys.items()})
    if not BLOCK_BYTES <= info["bytes_used"] <= info["peak_bytes_used"] <= info["bytes_limit"]:
        raise Failure(f"the memory info is impossible while {block.device} holds {BLOCK_BYTES:,} bytes: {info}")
    return {}


def execute_time(ctx: Context) -> Values:
    """Checks that the ExecuteTime metric grows when a graph runs, and by no more than the wall time."""
    matrix = torch.ones(SIDE, SIDE).to(ctx.backend.device)
    ctx.backend.synchronize()
    before = _execute_seconds()
    began = time.perf_counter()
    total = (matrix @ matrix)[0].sum()
    ctx.backend.synchronize()
    if total.item() != SIDE**2:
        raise Failure(f"the timed product is wrong: got {total.item()}, expected {SIDE**2}")
    deadline = time.perf_counter() + METRIC_SECONDS
    while (seconds := _execute_seconds() - before) <= 0 and time.perf_counter() < deadline:
        time.sleep(0.01)
    wall = time.perf_counter() - began
    ctx.report(execute_seconds=seconds, wall_seconds=wall)
    if seconds <= 0:
        raise Failure("a graph was executed, but the ExecuteTime metric recorded no time")
    if seconds > wall:
        raise Failure(f"ExecuteTime is {seconds:.4g} s, longer than the wall time of {wall:.4g} s")
    return {}


def out_of_memory(ctx: Context) -> Values:
    return {"refusal": require_refusal(ctx.backend)}


def late_spawn(ctx: Context) -> Values:
    """Checks that a launch is refused, with a clear message, once the runtime has been initialised."""
    ctx.backend.synchronize()  # This initialises the runtime.
    try:
        import_xla().launch(int)  # Any function will do that can be pickled and takes an index.
    except Exception as error:
        refusal = f"{type(error).__name__}: {error}"
        if "initialized" not in refusal:
            raise Failure(f"spawning after initialisation fails without saying why: {refusal}") from error
        return {"refusal": refusal}
    raise Failure("spawning after initialisation was not refused")


def single_process(ctx: Context) -> Values:
    """Checks `launch` with `debug_single_process`. It avoids `ctx.backend`, which would initialise the runtime."""
    xla = import_xla()
    indices, answers = [], []

    def main(index: int) -> None:
        answers.append(twice_plus_one(20, xla.device()))
        indices.append(index)

    xla.launch(main, debug_single_process=True)
    if indices != [0]:
        raise Failure(f"a single-process launch called its function with the indices {indices}; expected [0]")
    if answers[0] != 41:
        raise Failure(f"a single-process launch computes 2 * 20 + 1 as {answers[0]}")
    return {"index": indices[0]}


@dataclass(frozen=True)
class Part:
    run: Callable[[Context], Values]
    tpu_only: str = ""  # if only a TPU has this part, what other XLA devices lack


PARTS = {
    "devices": Part(devices),
    "attributes": Part(attributes, "coordinates and cores"),
    "global-attributes": Part(global_attributes, "coordinates and cores"),
    "memory-info": Part(memory_info, "memory info"),
    "execute-time": Part(execute_time),
    "out-of-memory": Part(out_of_memory),
    "late-spawn": Part(late_spawn),
    "single-process": Part(single_process),
}


def _local_attributes(ctx: Context) -> dict[str, dict[str, Any]]:
    return {name: import_xla().runtime.runtime_device_attributes(name) for name in map(str, ctx.backend.devices())}


def _require_distinct_cores(found: dict[str, dict[str, Any]], wanted: dict[str, type]) -> None:
    """Requires that each device has the `wanted` attributes, and a core that no other device has."""
    seen: dict[str, str] = {}
    for device, entry in found.items():
        for key, kind in wanted.items():
            if not isinstance(entry.get(key), kind):
                raise Failure(f"{device} has no {kind.__name__} `{key}` among its attributes: {entry}")
        if not entry["coords"] or entry["core_on_chip"] < 0 or entry["num_cores"] < 1:
            raise Failure(f"{device} has impossible attributes: {entry}")
        first = seen.setdefault(_core_of(entry), device)
        if first != device:
            raise Failure(f"{first} and {device} claim the same core: {entry}")


def _core_of(entry: dict[str, Any]) -> str:
    return repr([entry.get(key) for key in ("slice_index", "coords", "core_on_chip")])


def _execute_seconds() -> float:
    """Returns the total time of all the executions so far."""
    data = import_xla().debug.metrics.metric_data("ExecuteTime")
    return float(data[1]) / 1e9 if data else 0.0
