from runner.core.contract import Context, Failure, Values, check
from runner.worker.models.model import Model
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.float64 import PassOptions
from runner.worker.verify.model import CheckOptions, ModelRun, missing_gradients, with_weights_of_reference


@check("backward")
def backward(
    ctx: Context,
    *,
    model: Model,
    dtype: str,
    unused: list[str],
    ops: str | None,
    layers: str,
    surrogate: list[str],
    reference: str | None = None,
) -> Values:
    """Every trainable parameter must get a finite gradient that matches float64 on the CPU."""
    options = PassOptions(PRECISIONS[dtype], gradients=True)
    model = with_weights_of_reference(ctx, model, options)
    run = ModelRun.on_target(ctx, model, options, CheckOptions(ops, layers, tuple(surrogate)))
    run.report_gradients()
    values = run.verify()
    if missing := missing_gradients(ctx, model, run.actual, unused):
        raise Failure(missing)
    return values
