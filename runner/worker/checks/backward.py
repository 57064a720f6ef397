from runner.core.contract import Context, Failure, Values, check
from runner.worker.models import Model
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.float64 import PassOptions
from runner.worker.verify.model import CheckOptions, gradient_values, missing_gradients, run_model, verify_pass


@check("backward")
def backward(
    ctx: Context, *, model: Model, dtype: str, unused: list[str], ops: str | None, layers: str, surrogate: list[str]
) -> Values:
    """Every trainable parameter must get a finite gradient that matches float64 on the CPU."""
    options = PassOptions(PRECISIONS[dtype], gradients=True)
    check_options = CheckOptions(ops, layers, tuple(surrogate))
    actual, observer = run_model(ctx, model, options, check_options)
    ctx.report(**gradient_values(model, actual))
    values = verify_pass(ctx, model, options, actual, observer, check_options)
    if missing := missing_gradients(ctx, model, actual, unused):
        raise Failure(missing)
    return values
