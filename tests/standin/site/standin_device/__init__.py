"""The half of the stand-in that runs inside `import torch`, which finds it by the entry point beside this folder."""

import atexit
import os
import time


def activate() -> None:
    if "STANDIN_DEVICE" not in os.environ:
        return
    from standin_device import compiler, distributed, in_tree, native, out_of_tree, refusals

    if native.SETTINGS.card:  # These define their kernels as they are imported, which must precede the installation.
        from standin_device import arithmetic, cuda_ops, low_precision  # noqa: F401

    refusals.install()
    in_tree.SLOTS.get(native.SETTINGS.slot, out_of_tree.install)()
    compiler.install()
    if native.SETTINGS.collectives:
        distributed.install()
    atexit.register(let_autograd_finish)


def let_autograd_finish() -> None:
    """Keeps a plain torch script from aborting as it exits, for the reason in `runner/worker/pytorch/shutdown.py`."""
    time.sleep(0.1)


def waits() -> int:
    """Returns how many times the calling thread has waited for the device.

    A backward pass runs in autograd's own thread, except under `torch.autograd.set_multithreading_enabled(False)`.
    """
    from standin_device import native

    return native.library.standin_waits()


def set_latency(seconds: float) -> None:
    """Changes the time that the device takes for each launch from now on."""
    from standin_device import native

    native.call("set_latency", seconds)
