"""Decides whether an error of the eager model rules out a way of calling it, or must fail the case.

The same call has run in float64 on the CPU by then. So the target must take it too, unless it lacks the memory or the
op, or the model is not written for autocast.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from runner.worker.backends import Backend
from runner.worker.backends.refusal import BROKEN, is_out_of_memory, is_refusal
from runner.worker.checks.compile.calls import summary
from runner.worker.checks.compile.ledger import NotTried
from runner.worker.verify.float64 import PassOptions

# What torch, oneDNN and a model's own checks say of a half dtype that has reached code which does not expect it.
ABOUT_DTYPES = re.compile(
    r"half|float16|\b(bf|fp?)16\b|dtype|scalar ?type|autocast|same type|could not create a primitive", re.IGNORECASE
)


@contextmanager
def sparing_refusals(backend: Backend, options: PassOptions) -> Iterator[None]:
    """Turns an error that rules out this way into `NotTried`, and lets any other through."""
    try:
        yield
    except Exception as error:
        lacking = is_out_of_memory(error) or is_refusal(error, bool(backend.native(options.precision.name)))
        if lacking or (options.autocast and _refuses_autocast(error)):
            raise NotTried(f"eager raises {summary(error)}") from None
        raise


def _refuses_autocast(error: Exception) -> bool:
    """A model's own check may say anything. Any other error must be about a dtype."""
    text = str(error).strip().partition("\n")[0]
    if isinstance(error, (AssertionError, TypeError, ValueError)):
        return True
    return isinstance(error, RuntimeError) and bool(ABOUT_DTYPES.search(text) and not BROKEN.search(text))
