"""Starts watching, in a process of the job that has just imported torch."""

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

from runner.core.process import signals
from runner.core.watching import SETTINGS, Settings
from runner.machine import software
from runner.worker.pytorch import wrapping
from runner.worker.pytorch.shutdown import let_autograd_finish_at_exit
from runner.worker.watch.hook import compiled, keys, regions
from runner.worker.watch.hook.kernels import Hook
from runner.worker.watch.hook.selftest import hook_works
from runner.worker.watch.judge import stop_openmp_threads
from runner.worker.watch.ranks import Ranks
from runner.worker.watch.watch import Watch, wanted

AfterImport = Callable[[str, Callable[[ModuleType], object]], None]


def start(folder: str, after_import: AfterImport) -> None:
    try:
        settings = Settings(**json.loads(Path(folder, SETTINGS).read_bytes()))
    except FileNotFoundError:  # This process has outlived the command that watched it.
        return
    watch = Watch(Path(folder), settings)
    facts = software()
    facts["packages"]["torch"] = torch.__version__  # The torch that was imported may not be the installed one.
    watch.journal.send(torch=torch.__version__, software=facts)
    if not hook_works(Hook(watch, wanted, watch.chosen), watch.chosen):
        watch.journal.send(unwatched=f"runner's hooks do not work as they should in torch {torch.__version__}")
        return

    def unnoticed(doing: str, step: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a step of ours outside of the hook, so that neither the job's signals nor its profiler meet it."""
        return signals.postponing(True, keys.recording, False, watch.guarded, doing, step, *arguments)

    def region(name: str, which: Any, *group: Any) -> Callable[[], None]:
        end = unnoticed(f"timing {name}", watch.region, name, which, *group)
        return functools.partial(unnoticed, f"timing {name}", end or bool)

    def before_backward(outputs: Any) -> None:
        if graphs.cache_info().currsize:
            watch.guarded("following torch.compile", lambda: graphs().before_backward())
        unnoticed("looking at the loss", watch.before_backward, outputs)

    def launching(arguments: list[Any]) -> None:
        if watch.tracer.in_detail and not watch.journal.work.thread.regions:
            unnoticed("following Triton", watch.trace, watch.tracer.kernel, "a Triton kernel", arguments)

    # A job that has no graphs need not import the code that checks them.
    @functools.cache
    def graphs() -> Any:
        from runner.worker.watch.graphs import Graphs

        return Graphs(watch, unnoticed, region)

    @functools.cache
    def captures() -> Any:
        from runner.worker.watch.graphs import Captures

        return Captures(watch, graphs())

    def follow_the_compiler() -> None:
        if not unnoticed("following torch.compile", lambda: graphs().follow_the_compiler()):
            watch.journal.send(unwatched=f"runner cannot follow torch.compile in torch {torch.__version__}")

    def await_the_compiler() -> None:
        compiled.before_first_use(follow_the_compiler)
        watch.journal.work.warmed_up()  # The first call of a custom op imports the compiler.

    if settings.references:
        from runner.worker.watch.references import References

        watch.before_call = References(watch, unnoticed, region).look_for_kernels
    ranks = Ranks(watch, after_import)

    def fork_between_checks(fork: Callable[[], int]) -> int:
        stop_openmp_threads()
        with watch.judge.busy:
            return fork()

    def end() -> None:
        ranks.end()
        watch.guarded("ending", watch.end)

    def begin_in_child() -> None:
        watch.begin(forked=True)
        watch.judge.start()
        if not hasattr(os._exit, "__wrapped__"):  # A child of `multiprocessing` ends this way, without `atexit`.
            wrapping.before(os, "_exit", end)

    after_import("torch._dynamo", lambda _: watch.guarded("following torch.compile", await_the_compiler))
    after_import("triton", lambda _: watch.guarded("following Triton", regions.in_triton_kernels, region, launching))
    regions.in_cuda_graphs(captures, unnoticed)
    regions.in_backward_passes(region, before_backward)
    signals.handler_context = keys.with_autograd
    regions.in_transforms(watch.chosen.sees_transform)
    let_autograd_finish_at_exit()
    atexit.register(end)
    if hasattr(os, "register_at_fork"):
        # Python drops what a signal handler raises in a `before` callback, so the waiting is done outside of one.
        os.fork = functools.partial(fork_between_checks, os.fork)
        os.register_at_fork(after_in_child=lambda: watch.guarded("forking", begin_in_child))
    open_window = functools.partial(keys.include, all_ops=True)
    wrapping.before(threading.Thread, "_bootstrap_inner", open_window)
    _in_earlier_pools(open_window)
    if threading.current_thread() is not threading.main_thread():
        signals.in_the_main_thread(open_window)
    watch.journal.work.resume(window=True)
    open_window()


def _in_earlier_pools(first: Callable[[], None]) -> None:
    """Calls a function in each thread of a pool that is already running, when that takes up its next piece of work."""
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
