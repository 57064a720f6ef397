"""The verdict on a model, from its witnesses: each op on its own inputs, the whole pass, and finite differences."""

from contextlib import suppress
from dataclasses import dataclass, replace

from runner.core.blame import Blame
from runner.core.contract import CannotCheck, Context, Failure, Skip, Values
from runner.core.trouble import Trouble
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.models.graphs import is_scripted
from runner.worker.models.model import Model
from runner.worker.models.quantised import has_packed_weights, is_quantised
from runner.worker.verify.compare import Comparison, Tolerance, measure
from runner.worker.verify.end_to_end import Limits, judge, other_mode
from runner.worker.verify.excuses import report_excused
from runner.worker.verify.inconclusive import doubt_in, gap_in, headline_of, require_digits, require_telling
from runner.worker.verify.layers import DIVERGES, Location, blame, check_layers, locate
from runner.worker.verify.ops import OpFault
from runner.worker.verify.other_mode import in_other_mode
from runner.worker.verify.pass_blame import blame_pass
from runner.worker.verify.passes import Pass, PassOptions, require_autocast, require_supported
from runner.worker.verify.reference import gradient_check
from runner.worker.verify.sizes import size_of
from runner.worker.verify.watched import Watcher, run_watched, with_decisions

MAX_NAMED = 5
BLIND = 0.5  # a tolerance this wide is more likely a slip than meant


@dataclass(frozen=True)
class Scrutiny:
    """The options that the model checks have in common."""

    ops: str | None = None  # `distinct`, `all` or `none`; None leaves it to the device
    layers: str = "failed"
    surrogate: tuple[str, ...] = ()

    def watcher(self, ctx: Context, options: PassOptions) -> Watcher:
        # Reading each op's result back makes a lazy device compile each op on its own.
        ops = self.ops or ("none" if ctx.backend.compiles_each_shape else "distinct")
        return Watcher.of(ctx.backend, options, ops, ctx.tolerance(options.precision.name))


def run_model(ctx: Context, model: Model, options: PassOptions, scrutiny: Scrutiny) -> tuple[Pass, Watcher]:
    if options.precision.name == "tf32":
        ctx.backend.require_tf32()
    require_autocast(ctx.backend, options)
    require_supported(ctx.backend, model, options)
    if options.gradients and not any(parameter.requires_grad for parameter in model.held.parameters()):
        why = " (it is frozen or quantised)" * _is_for_inference(model)
        raise ValueError(f"model {model.name!r} has no trainable parameter{why}, so there is no gradient to check")
    watcher = scrutiny.watcher(ctx, options)
    actual = run_watched(ctx.backend, model, options, watcher)
    if model.spread:
        ctx.report(devices=sorted(str(device) for device in watcher.devices if device.type == ctx.backend.device.type))
    if options.gradients and not actual.outputs:
        raise ValueError(f"model {model.name!r} returns no float tensor, so there is no gradient to check")
    return actual, watcher


def _is_for_inference(model: Model) -> bool:
    return is_scripted(model.held) or has_packed_weights(model.held) or any(map(is_quantised, model.held.parameters()))


def judge_on(
    backend: Backend, model: Model, options: PassOptions, actual: Pass, limits: Limits, other: Pass | None = None
) -> Comparison:
    """As `judge`, asking the target for its discrete decisions if they could be what differs."""
    comparison = judge(
        model, options, actual, replace(limits, margin=limits.margin * (actual.decisions is not None)), other
    )
    if actual.decisions is not None or (comparison.ok and not limits.in_advance):
        return comparison
    return judge(
        model, options, actual if comparison.ok else with_decisions(backend, model, options, actual), limits, other
    )


def require_match(
    ctx: Context, model: Model, options: PassOptions, actual: Pass, watcher: Watcher, scrutiny: Scrutiny
) -> Values:
    """Return `error` and `limit`, fail, or skip the case as inconclusive."""
    backend, given = ctx.backend, ctx.tolerance(options.precision.name)
    limits = Limits.for_model(model, options, given)
    if faults := wrong_ops(ctx, model, watcher):
        with suppress(CannotCheck):  # a wrong op needs no second witness
            comparison = judge(model, options, actual, replace(limits, margin=0))
            ctx.report(error=comparison.error, limit=comparison.limit)
            faults = "\n".join([*map(str, comparison.mismatches[:1]), faults])
        raise Failure(faults)

    # With no op checked this is the only witness, so its limits are settled before its errors are looked at.
    limits = replace(limits, in_advance=not watcher.compared and options.precision.name != "fp32")
    other = in_other_mode(ctx, model, options, actual, watcher)
    comparison = judge_on(backend, model, options, actual, limits, other)
    if not comparison.mismatches and doubt_in(comparison, actual) and scrutiny.ops is None and not watcher.compared:
        scrutiny = replace(scrutiny, ops="distinct")  # slow on this device, but nothing else can tell
        return require_match(ctx, model, options, *run_model(ctx, model, options, scrutiny), scrutiny)
    closest = headline_of(comparison, actual)
    closest = closest if closest.elements or closest.defect or not watcher.compared else watcher.closest
    values = {"error": closest.error, "limit": closest.limit}
    ctx.report(**values, too_loose=[m.name for m in comparison.measures if m.inconclusive][: 4 * MAX_NAMED])
    if given is not None and (name := _unguarded(actual, given)):
        ctx.warn(f"`tolerance` is so wide that {name} would pass at half its size; is a minus sign missing?")
    if comparison.mismatches:
        location = _located(ctx, model, options, actual, comparison, other)
        whose = _blamed(ctx, model, options, location, watcher, other)
        raise Failure("\n".join(filter(None, [str(comparison), location.text, whose])))
    if options.gradients:
        _require_true_gradients(ctx, model, watcher, scrutiny)
    if scrutiny.layers == "all":
        _require_layers(ctx, model, options)
    require_digits(model, options, actual, comparison)
    if (doubt := doubt_in(comparison, actual)) and (gap := gap_in(watcher)):
        raise Skip(f"inconclusive: {doubt}, and {gap}")
    require_telling(backend, model, options, actual)
    return values


def wrong_ops(ctx: Context, model: Model, watcher: Watcher) -> str:
    """Report what the op checker found. Returns the failure's text, if there is one."""
    ctx.report(ops=watcher.compared.total(), unchecked_ops=watcher.unchecked, same_bits=watcher.same_bits)
    report_excused(ctx, watcher.excused)
    if not watcher.faults:
        return ""
    from runner.worker.verify.known import known_fault_in  # a run in which nothing fails does not read that table

    first, others = watcher.faults[0], ", ".join(fault.op for fault in watcher.faults[1:])
    ctx.report(op=first.op, **({"blame": first.verdict.blame.value} if first.verdict else {}))
    notes = others and f"also wrong: {others}", first.verdict, known_fault_in(ctx, watcher.faults)
    return "\n".join([f"{DIVERGES} {_told(model, first)}", *map(str, filter(None, notes))])


def _blamed(
    ctx: Context, model: Model, options: PassOptions, location: Location, watcher: Watcher, other: Pass | None
) -> str:
    """Report whose fault a wrong pass is, by the default limits: a suite's own may be too tight for any machine."""
    limits = Limits.for_model(model, options, None)

    def right(result: Pass) -> bool:
        return judge_on(ctx.backend, model, options, watcher.noted_in(result), limits, other).ok

    if location.overflows:
        ctx.report(blame=Blame.MODEL.value)
    elif ctx.tolerance(options.precision.name) is None or location.diverges:
        if verdict := blame_pass(ctx.backend, model, options, right):
            ctx.report(blame=verdict.blame.value)
            return str(verdict)
        if location.diverges and not watcher.compared:
            ctx.report(blame=Blame.KERNEL.value)
    return ""


def _told(model: Model, fault: OpFault) -> str:
    modules = fault.source.modules
    place = (
        f"{fault.source.module_name() or model.name} ({type(modules[0]).__name__})"
        if modules
        else "an op outside the model"
    )
    return f"{place}, which is wrong on its own inputs:\n" + "\n".join(fault.lines())


def _located(
    ctx: Context, model: Model, options: PassOptions, actual: Pass, comparison: Comparison, other: Pass | None
) -> Location:
    wrong = {m.name for m in comparison.mismatches}
    if other and any((name in wrong) != (f"{name} {other_mode(options)}" in wrong) for name in actual.outputs):
        nested = "; without grad, TransformerEncoder drops the padded positions" * bool(actual.padding or other.padding)
        return Location(f"the outputs depend on whether grad is enabled{nested}")
    checked, where = locate(ctx.backend, model, options)
    ctx.report(layers=[layer.values() for layer in checked])
    return where


def _require_true_gradients(ctx: Context, model: Model, watcher: Watcher, scrutiny: Scrutiny) -> None:
    check = gradient_check(model)
    ctx.report(finite_differences=check.compared, unchecked_ops=watcher.unchecked | check.unchecked)
    for name, error in check.own.items():
        if name not in scrutiny.surrogate:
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
        raise Failure(blame(ctx.backend, wrong, options).text)


@trusted()
def _unguarded(actual: Pass, tolerance: Tolerance) -> str | None:
    outputs = ((name, output) for name, output in actual.outputs.items() if size_of(output).peak)
    return next((name for name, output in outputs if measure(name, output * BLIND, output, tolerance).ok), None)
