"""Decides whether an error of the eager model only rules out one of the check's `ways`, or must fail the case.

The caller has already run the same call in float64 on the CPU. So it must work on the target too, unless the target
lacks the memory or an op, or the model is not written for autocast.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from runner.worker.backends import Backend
from runner.worker.backends.refusal import BROKEN, is_out_of_memory, is_refusal
from runner.worker.checks.compile.call_log import NotTried
from runner.worker.checks.compile.calls import error_summary
from runner.worker.verify.float64 import PassOptions

# This matches what torch, oneDNN or a model says when a half-precision tensor reaches code that does not expect one.
DTYPE_ERROR = re.compile(
    r"half|float16|\b(bf|fp?)16\b|dtype|scalar ?type|autocast|same type|could not create a primitive", re.IGNORECASE
)


@contextmanager
def skip_if_unsupported(backend: Backend, options: PassOptions) -> Iterator[None]:
    """Turns an error that only rules out this way of calling into `NotTried`, and lets any other error through."""
    try:
        yield
    except Exception as error:
        lacking = is_out_of_memory(error) or is_refusal(error, bool(backend.native(options.precision.name)))
        if lacking or (options.autocast and _refuses_autocast(error)):
            raise NotTried(f"eager raises {error_summary(error)}") from None
        raise


def _refuses_autocast(error: Exception) -> bool:
    """Returns whether an error may mean that the model does not support autocast.

    A model's own validation may use any words. A `RuntimeError` counts only if it is about a dtype.
    """
    text = str(error).strip().partition("\n")[0]
    if isinstance(error, (AssertionError, TypeError, ValueError)):
        return True
    return isinstance(error, RuntimeError) and bool(DTYPE_ERROR.search(text) and not BROKEN.search(text))
