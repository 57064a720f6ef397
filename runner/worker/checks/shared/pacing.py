"""Helps the checks that put a device under load: it submits and times their work, and limits their memory."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from runner.core.contract import Skip
from runner.worker.backends import Backend

# A test takes at most this much of the host's free memory. A host does not refuse an allocation but kills a process,
# and a container's limit may not be visible.
MAX_HOST_BYTES = 2**29
MAX_HOST_SHARE = 0.125
ASSUMED_FREE_BYTES = 2**28  # A device that does not report its memory is taken to have this much free.


def submit(backend: Backend) -> None:
    """Makes a lazy device run the ops queued so far. Otherwise its compiler would merge repeated work into one op."""
    if backend.compiles_each_shape:
        backend.synchronize()


def timed(backend: Backend, work: Callable[[], object]) -> float:
    """Returns the seconds that `work` takes, from an idle device until the device is idle again."""
    backend.synchronize()
    started = time.perf_counter()
    work()
    backend.synchronize()
    return time.perf_counter() - started


def memory_budget(backend: Backend, share: float) -> int:
    """Returns this share of the free memory in bytes, or less if the memory is the host's or is shared with a job."""
    # Half of a job's allowance is left for the libraries' workspaces and the allocator's rounding.
    try:
        free = backend.memory().free
    except Skip:
        return int(share * (backend.allowance // 2 if backend.allowance else ASSUMED_FREE_BYTES))
    if backend.allowance:
        return int(share * min(free, backend.allowance // 2))
    if backend.host_memory:
        return int(min(share * free, MAX_HOST_SHARE * free, MAX_HOST_BYTES))
    return int(share * free)


@contextmanager
def emptied_cache(backend: Backend) -> Iterator[None]:
    """Empties torch's memory cache before the block, so that it counts as free, and afterwards for other processes."""
    backend.release_memory()
    try:
        yield
    finally:
        backend.release_memory()
