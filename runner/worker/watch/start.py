"""Starting to watch, in a process of the job that has just imported torch."""

import atexit
import functools
import json
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from runner.core.watching import SETTINGS, Settings
from runner.machine import software
from runner.worker.watch import hooks, regions
from runner.worker.watch.hooks import Sight
from runner.worker.watch.watch import Watch, wanted

AfterImport = Callable[[str, Callable[[ModuleType], object]], None]


def start(folder: str, after_import: AfterImport) -> None:
    try:
        settings = Settings(**json.loads(Path(folder, SETTINGS).read_bytes()))
    except FileNotFoundError:  # this process has outlived the command that watched it
        return
    watch = Watch(Path(folder), settings)

    def guarded(doing: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            try:
                return work(*arguments)
            except Exception as error:
                watch.journal.trouble(error, doing)
                return None

        return run

    def region(name: str, which: int) -> Callable[[], None]:
        return guarded(f"timing {name}", guarded(f"timing {name}", watch.region)(name, which) or bool)

    def follow_the_compiler(_: ModuleType) -> None:
        regions.in_compiled_code(region)
        regions.after_compiling(lambda: watch.journal.work.warmed_up())  # a forked child has another journal
        watch.journal.work.warmed_up()  # the first call of a custom op imports the compiler

    def stop() -> None:
        watch.ended = True
        Sight.NONE.take()
        watch.journal.work.pause()
        watch.journal.flush()

    note_weights = guarded("finding weights", lambda tensors: watch.trails.note_weights(tensors))
    hooks.Interceptor(watch, watch.composite, note_weights, wanted, watch.lookouts)
    after_import("torch._dynamo", guarded("following torch.compile", follow_the_compiler))
    after_import("triton", guarded("following Triton", lambda _: regions.in_triton_kernels(region)))
    regions.around(torch.cuda.CUDAGraph, "replay", "CUDA graphs", region)
    regions.in_backward_passes(region, guarded("looking at the loss", watch.before_backward))
    # Within `torch.func.jvp`, one op hands wrapped numbers to others, which then must not be awaited.
    _before(torch.autograd.forward_ad.dual_level, "__enter__", watch.lookouts.retire_aten)
    atexit.register(guarded("ending", stop))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=hooks.rest_threads_of_torch, after_in_child=guarded("forking", watch.begin))
    _before(threading.Thread, "_bootstrap_inner", Sight.ALL.take)
    _in_earlier_pools(Sight.ALL.take)
    Sight.ALL.take()
    if threading.current_thread() is not threading.main_thread():
        watch.call_main_thread()
    facts = software()
    facts["packages"]["torch"] = torch.__version__  # the torch that was imported may not be the one that is installed
    watch.journal.send(torch=torch.__version__, software=facts)


def _before(owner: type, name: str, first: Callable[[], None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def preceded(instance: object) -> Any:
        first()
        return method(instance)

    setattr(owner, name, preceded)


def _in_earlier_pools(first: Callable[[], None]) -> None:
    """A thread that is already running can be reached only when it takes up its next piece of work."""
    earlier = set(threading.enumerate()) - {threading.current_thread(), threading.main_thread()}
    if not earlier or not (pools := sys.modules.get("concurrent.futures.thread")):
        return
    run = pools._WorkItem.run

    @functools.wraps(run)
    def watched(*arguments: Any) -> Any:
        if (thread := threading.current_thread()) in earlier:
            earlier.remove(thread)
            first()
        return run(*arguments)

    pools._WorkItem.run = watched
