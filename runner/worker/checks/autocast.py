from runner.core.contract import Context, Failure, Values, check
from runner.core.trouble import Trouble
from runner.worker.dtypes import PRECISIONS
from runner.worker.models import Model
from runner.worker.verify.gradients import gradient_values, missing_gradients
from runner.worker.verify.model import Scrutiny, require_match, run_model
from runner.worker.verify.passes import PassOptions


@check("autocast")
def autocast(
    ctx: Context,
    *,
    model: Model,
    dtype: str | None,
    unused: list[str],
    ops: str | None,
    layers: str,
    surrogate: list[str],
) -> Values:
    """Run forward and backward under autocast: the low precision must be used, and explain all of the error."""
    precision = PRECISIONS[dtype or ctx.backend.half()]
    ctx.report(dtype=precision.name)
    options = PassOptions(precision, gradients=True, autocast=True)
    scrutiny = Scrutiny(ops, layers, tuple(surrogate))
    actual, watcher = run_model(ctx, model, options, scrutiny)
    ctx.report(**gradient_values(model, actual))
    if actual.dtypes.isdisjoint(ctx.backend.autocast_dtypes(model.held, precision.dtype)):
        raise Failure(
            f"no op ran in {precision.name}: autocast has no effect on {ctx.backend.device}, "
            f"or model {model.name!r} has no op that it casts",
            trouble=Trouble.SETUP,
        )
    values = require_match(ctx, model, options, actual, watcher, scrutiny)
    if missing := missing_gradients(ctx, model, actual, unused):
        ctx.warn(missing)  # the reference has none either, so the precision is not at fault
    return values
