from runner.core.contract import Context, Values, check
from runner.worker.models.model import Model
from runner.worker.pytorch.dtypes import PRECISIONS, dtype_name
from runner.worker.verify.float64 import PassOptions
from runner.worker.verify.model import CheckOptions, ModelRun, with_weights_of_reference


@check("forward")
def forward(
    ctx: Context, *, model: Model, dtype: str, ops: str | None, layers: str, reference: str | None = None
) -> Values:
    """Compare a forward pass on the target, and each op of it, with float64 on the CPU."""
    options = PassOptions(PRECISIONS[dtype])
    run = ModelRun.on_target(ctx, with_weights_of_reference(ctx, model, options), options, CheckOptions(ops, layers))
    outputs = (run.actual.outputs or run.actual.discrete or {}).values()
    ctx.report(shapes=[list(output.shape) for output in outputs], dtypes=[dtype_name(o.dtype) for o in outputs])
    return run.verify()
