from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from runner.core.contract import Context, Values, check
from runner.worker.checks.compile.calls import Change, is_random, variations
from runner.worker.checks.compile.dropout import judge_dropout, without_dropout
from runner.worker.checks.compile.ledger import Ledger, NotTried, Verdict
from runner.worker.checks.compile.series import Series
from runner.worker.checks.compile.settings import Settings
from runner.worker.models import Model
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.float64 import PassOptions
from runner.worker.verify.model import CheckOptions, run_model, run_pass, verify_pass

WAYS = ("gradients", "no_grad", "autocast_fp16", "autocast_bf16", "autocast_no_grad", "dropout")


@check("compile")
def compile_(
    ctx: Context,
    *,
    model: Model,
    dtype: str,
    ways: list[str] | None,
    vary: list[str],
    options: dict[str, object] | None,
) -> Values:
    """However it is called, a compiled model must give what the eager one does: both must match float64 on the CPU."""
    backend, precision = ctx.backend, PRECISIONS[dtype]
    settings = Settings.read(options or {}, backend)
    ctx.report(compiler=settings.compiler)
    if dtype == "tf32":
        backend.require_tf32()
    own = PassOptions(precision, gradients=any(parameter.requires_grad for parameter in model.held.parameters()))
    floats = bool(run_pass(backend, model, own, 0).outputs)
    own = replace(own, gradients=own.gradients and floats)
    steady = without_dropout(model) if is_random(model) else model
    repeats = steady is model or not is_random(steady)
    if repeats:
        eager, observer = run_model(ctx, steady, own, check_options := CheckOptions(ops="none"))
        ctx.report(eager_error=verify_pass(ctx, steady, own, eager, observer, check_options)["error"])

    order = [way for way in WAYS if way in (ways or WAYS)]
    if not own.gradients:
        order.sort(key=lambda way: way != "no_grad")
    ledger = Ledger(ctx, order, required=ways is not None)
    changes = cache(partial(variations, steady))
    for way in order:
        if way == "dropout":
            ledger.attempt(way, way, partial(judge_dropout, ctx, model, settings, not ledger.tried))
            continue
        how, passes = _way(ctx, way, own)
        if not repeats:
            ledger.skip(way, "the model's outputs are random, even in eval mode")
        elif passes.gradients and not (floats and (own.gradients or _first_is_float(model))):
            ledger.skip(way, "the model has no gradient")
        elif passes.autocast and precision.dtype.itemsize < 4 and not ways:
            ledger.skip(way, f"autocast is for weights in fp32, and this case casts them to {dtype}")
        else:
            with Series(ctx, steady, passes, settings, how, first=not ledger.tried) as series:
                _call_in_turn(ledger, way, series, passes, vary, changes)
    ledger.require_proof()
    return {}


def _first_is_float(model: Model) -> bool:
    return any(tensor.is_floating_point() for tensor in model.inputs().tensors()[:1])


def _way(ctx: Context, way: str, own: PassOptions) -> tuple[str, PassOptions]:
    """Its words in a message, and its pass. A model with no parameter to train has the gradient of its input taken."""
    gradients = not way.endswith("no_grad")
    passes = replace(own, gradients=gradients, input_gradient=gradients and not own.gradients)
    if not way.startswith("autocast"):
        return "with gradients" if gradients else "under no_grad", passes
    half = way.removeprefix("autocast_") if gradients else ctx.backend.half()
    how = f"under {half} autocast" + (", with gradients" if gradients else " and no_grad")
    return how, replace(passes, precision=PRECISIONS[half], autocast=True)


def _call_in_turn(
    ledger: Ledger,
    way: str,
    series: Series,
    passes: PassOptions,
    vary: list[str],
    changes: Callable[[str], list[Change] | str],
) -> None:
    def judge(kind: str, turn: int) -> Verdict:
        if isinstance(found := changes(kind), str):
            raise NotTried(found)
        return series.judge(replace(found[turn], step=passes.gradients and kind == "values"))

    if not ledger.attempt(way, way, partial(series.judge, Change())):
        return
    # Other numbers and shapes cost a compilation each, so autocast goes without.
    for kind in ("values",) if passes.autocast else ("values", "numbers", "shapes"):
        for turn in (0, 1) if kind in vary else ():
            if not ledger.attempt(way, f"{way}, other {kind}", partial(judge, kind, turn)):
                break
