from runner.core.contract import Context, Values, check
from runner.worker.models import Model
from runner.worker.pytorch.dtypes import PRECISIONS, dtype_name
from runner.worker.verify.float64 import PassOptions
from runner.worker.verify.model import CheckOptions, run_model, verify_pass


@check("forward")
def forward(ctx: Context, *, model: Model, dtype: str, ops: str | None, layers: str) -> Values:
    """Compare a forward pass on the target, and each op of it, with float64 on the CPU."""
    options, check_options = PassOptions(PRECISIONS[dtype]), CheckOptions(ops, layers)
    actual, observer = run_model(ctx, model, options, check_options)
    outputs = (actual.outputs or actual.discrete or {}).values()
    ctx.report(shapes=[list(output.shape) for output in outputs], dtypes=[dtype_name(o.dtype) for o in outputs])
    return verify_pass(ctx, model, options, actual, observer, check_options)
