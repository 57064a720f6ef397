"""Keeps torch from aborting a process that exits soon after a backward pass on an accelerator.

Autograd runs such a pass in a thread of its own, which releases the pass's Python objects only after `backward` has
returned. If Python has begun to shut down by then, the process aborts with "terminate called without an active
exception". torch has no way to wait for that thread, so the process sleeps for a moment, which frees the GIL for it.
"""

import atexit
import time
from functools import cache

SECONDS = 0.1


@cache
def let_autograd_finish_at_exit() -> None:
    atexit.register(time.sleep, SECONDS)
