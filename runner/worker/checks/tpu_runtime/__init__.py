from runner.core.contract import Context, Skip, Values, check
from runner.worker.backends.tpu import XlaTpu
from runner.worker.checks.tpu_runtime.parts import PARTS


@check("tpu-runtime")
def tpu_runtime(ctx: Context, *, part: str) -> Values:
    """Checks one part of the XLA runtime. A part that only a TPU has is skipped on other devices."""
    tpu_only = PARTS[part].tpu_only
    if tpu_only and not XlaTpu.offered():
        raise Skip(f"not applicable: only a TPU reports {tpu_only}; {XlaTpu.why_absent()}", applicable=False)
    return PARTS[part].run(ctx)
