"""The verdict on a model, from its witnesses: each op on its own inputs, the whole pass, and finite differences."""

from contextlib import suppress
from dataclasses import dataclass, replace

from runner.core.contract import CannotCheck, Context, Failure, Skip, Values
from runner.core.reasons.blame import Blame
from runner.core.reasons.trouble import Trouble
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.models.graphs import is_scripted
from runner.worker.models.model import Model
from runner.worker.models.quantised import has_packed_weights, is_quantised
from runner.worker.verify.compare import Comparison, Tolerance, measure, size_of
from runner.worker.verify.float64 import Pass, PassOptions, gradient_check
from runner.worker.verify.model.blame import blame_pass
from runner.worker.verify.model.inconclusive import (
    measure_to_report,
    skip_if_digits_are_lost,
    skip_if_trivial,
    why_ops_are_inconclusive,
    why_pass_is_inconclusive,
)
from runner.worker.verify.model.layers import Location, check_layers, describe_wrong_layer, locate
from runner.worker.verify.model.observer import PassObserver, run_observed, with_decisions
from runner.worker.verify.model.on_target import require_autocast, require_supported
from runner.worker.verify.model.other_mode import in_other_mode
from runner.worker.verify.whole_pass import Limits, judge_pass, other_grad_mode

MAX_NAMED = 5
BLIND = 0.5  # a tolerance this wide is more likely a slip than meant


@dataclass(frozen=True)
class CheckOptions:
    """The options that the model checks have in common."""

    ops: str | None = None  # `distinct`, `all` or `none`; None leaves it to the device
    layers: str = "failed"
    surrogate: tuple[str, ...] = ()

    def observer(self, ctx: Context, options: PassOptions) -> PassObserver:
        # Reading each op's result back makes a lazy device compile each op on its own.
        ops = self.ops or ("none" if ctx.backend.compiles_each_shape else "distinct")
        return PassObserver.of(ctx.backend, options, ops, ctx.tolerance(options.precision.name))


def run_model(
    ctx: Context, model: Model, options: PassOptions, check_options: CheckOptions
) -> tuple[Pass, PassObserver]:
    if options.precision.name == "tf32":
        ctx.backend.require_tf32()
    require_autocast(ctx.backend, options)
    require_supported(ctx.backend, model, options)
    if options.gradients and not any(parameter.requires_grad for parameter in model.held.parameters()):
        why = " (it is frozen or quantised)" * _is_for_inference(model)
        raise ValueError(f"model {model.name!r} has no trainable parameter{why}, so there is no gradient to check")
    observer = check_options.observer(ctx, options)
    actual = run_observed(ctx.backend, model, options, observer)
    if model.spread:
        ctx.report(devices=sorted(str(device) for device in observer.devices if device.type == ctx.backend.device.type))
    if options.gradients and not actual.outputs:
        raise ValueError(f"model {model.name!r} returns no float tensor, so there is no gradient to check")
    return actual, observer


def _is_for_inference(model: Model) -> bool:
    return is_scripted(model.held) or has_packed_weights(model.held) or any(map(is_quantised, model.held.parameters()))


def judge_with_decisions(
    backend: Backend, model: Model, options: PassOptions, actual: Pass, limits: Limits, other: Pass | None = None
) -> Comparison:
    """As `judge_pass`, asking the target for its discrete decisions if they could be what differs."""
    comparison = judge_pass(
        model, options, actual, replace(limits, margin=limits.margin * (actual.decisions is not None)), other
    )
    if actual.decisions is not None or (comparison.ok and not limits.in_advance):
        return comparison
    return judge_pass(
        model, options, actual if comparison.ok else with_decisions(backend, model, options, actual), limits, other
    )


def verify_pass(
    ctx: Context, model: Model, options: PassOptions, actual: Pass, observer: PassObserver, check_options: CheckOptions
) -> Values:
    """Return `error` and `limit`, fail, or skip the case as inconclusive."""
    backend, given = ctx.backend, ctx.tolerance(options.precision.name)
    limits = Limits.for_model(model, options, given)
    if faults := observer.report(ctx, model):
        with suppress(CannotCheck):  # a wrong op needs no second witness
            comparison = judge_pass(model, options, actual, replace(limits, margin=0))
            ctx.report(error=comparison.error, limit=comparison.limit)
            faults = "\n".join([*map(str, comparison.mismatches[:1]), faults])
        raise Failure(faults)

    # With no op checked this is the only witness, so its limits are settled before its errors are looked at.
    limits = replace(limits, in_advance=not observer.compared and options.precision.name != "fp32")
    other = in_other_mode(ctx, model, options, actual, observer)
    comparison = judge_with_decisions(backend, model, options, actual, limits, other)
    if (
        not comparison.mismatches
        and why_pass_is_inconclusive(comparison, actual)
        and check_options.ops is None
        and not observer.compared
    ):
        check_options = replace(check_options, ops="distinct")  # slow on this device, but nothing else can tell
        return verify_pass(ctx, model, options, *run_model(ctx, model, options, check_options), check_options)
    closest = measure_to_report(comparison, actual)
    closest = closest if closest.elements or closest.defect or not observer.compared else observer.closest
    values = {"error": closest.error, "limit": closest.limit}
    ctx.report(**values, too_loose=[m.name for m in comparison.measures if m.inconclusive][: 4 * MAX_NAMED])
    if given is not None and (name := _unguarded(actual, given)):
        ctx.warn(f"`tolerance` is so wide that {name} would pass at half its size; is a minus sign missing?")
    if comparison.mismatches:
        location = _located(ctx, model, options, actual, comparison, other)
        whose = _blamed(ctx, model, options, location, observer, other)
        raise Failure("\n".join(filter(None, [str(comparison), location.text, whose])))
    if options.gradients:
        _require_true_gradients(ctx, model, observer, check_options)
    if check_options.layers == "all":
        _require_layers(ctx, model, options)
    skip_if_digits_are_lost(model, options, actual, comparison)
    if (doubt := why_pass_is_inconclusive(comparison, actual)) and (gap := why_ops_are_inconclusive(observer)):
        raise Skip(f"inconclusive: {doubt}, and {gap}")
    skip_if_trivial(backend, model, options, actual)
    return values


def _blamed(
    ctx: Context, model: Model, options: PassOptions, location: Location, observer: PassObserver, other: Pass | None
) -> str:
    """Report whose fault a wrong pass is, by the default limits: a suite's own may be too tight for any machine."""
    limits = Limits.for_model(model, options, None)

    def right(result: Pass) -> bool:
        return judge_with_decisions(ctx.backend, model, options, observer.noted_in(result), limits, other).ok

    if location.overflows:
        ctx.report(blame=Blame.MODEL.value)
    elif ctx.tolerance(options.precision.name) is None or location.diverges:
        if verdict := blame_pass(ctx.backend, model, options, right):
            ctx.report(blame=verdict.blame.value)
            return str(verdict)
        if location.diverges and not observer.compared:
            ctx.report(blame=Blame.KERNEL.value)
    return ""


def _located(
    ctx: Context, model: Model, options: PassOptions, actual: Pass, comparison: Comparison, other: Pass | None
) -> Location:
    wrong = {m.name for m in comparison.mismatches}
    if other and any((name in wrong) != (f"{name} {other_grad_mode(options)}" in wrong) for name in actual.outputs):
        nested = "; without grad, TransformerEncoder drops the padded positions" * bool(actual.padding or other.padding)
        return Location(f"the outputs depend on whether grad is enabled{nested}")
    checked, where = locate(ctx.backend, model, options)
    ctx.report(layers=[layer.values() for layer in checked])
    return where


def _require_true_gradients(ctx: Context, model: Model, observer: PassObserver, check_options: CheckOptions) -> None:
    check = gradient_check(model)
    ctx.report(finite_differences=check.compared, unchecked_ops=observer.unchecked | check.unchecked)
    for name, error in check.own.items():
        if name not in check_options.surrogate:
            ctx.warn(
                f"the backward of the autograd Function {name} is not the derivative of its forward: it is {error:.1e} "
                f"off finite differences; if that is meant, add `surrogate: [{name}]`"
            )
    if wrong := [f"{name}: relative error {error:.1e}" for name, error in check.wrong.items()]:
        lines = ["a gradient differs from finite differences, even in float64 on the CPU", *wrong]
        raise Failure("\n".join(lines), trouble=Trouble.SETUP)


def _require_layers(ctx: Context, model: Model, options: PassOptions) -> None:
    unchecked: dict[str, str] = {}
    checked = list(check_layers(ctx.backend, model, options, unchecked))
    ctx.report(layers=[layer.values() for layer in checked], unchecked_layers=unchecked)
    if not checked:
        raise ValueError(f"no layer of model {model.name!r} can be checked on its own")
    if wrong := next((layer for layer in checked if layer.comparison.mismatches), None):
        raise Failure(describe_wrong_layer(ctx.backend, wrong, options).text)


@trusted()
def _unguarded(actual: Pass, tolerance: Tolerance) -> str | None:
    outputs = ((name, output) for name, output in actual.outputs.items() if size_of(output).peak)
    return next((name for name, output in outputs if measure(name, output * BLIND, output, tolerance).ok), None)
