"""The verdict on a model, from its witnesses: each op on its own inputs, the whole pass, and finite differences."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from runner.core.blame import Blame
from runner.core.contract import CannotCheck, Context, Failure, Skip, Values
from runner.core.trouble import Trouble
from runner.core.trusted import trusted
from runner.worker.backends import Backend
from runner.worker.models.graphs import is_scripted
from runner.worker.models.model import Model
from runner.worker.models.quantised import has_packed_weights, is_quantised
from runner.worker.verify.compare import CEILING, Comparison, Measure, Tolerance, measure, size_of, worst
from runner.worker.verify.decisions import INPUT_OF
from runner.worker.verify.end_to_end import GRADIENT, Limits, judge, other_mode
from runner.worker.verify.exact import as_real, same_bits, same_tensors
from runner.worker.verify.layers import DIVERGES, OVERFLOWS, blame, check_layers, locate
from runner.worker.verify.op_info import Role
from runner.worker.verify.ops import OpFault
from runner.worker.verify.pass_blame import blame_pass
from runner.worker.verify.passes import Pass, PassOptions, one_pass, require_autocast, require_supported
from runner.worker.verify.reference import gradient_check
from runner.worker.verify.watched import Watcher, run_watched, same_outputs, with_decisions

MAX_NAMED = 5
BLIND = 0.5  # a tolerance this wide is more likely a slip than meant


@dataclass(frozen=True)
class Scrutiny:
    """The options that the model checks have in common."""

    ops: str | None = None  # `distinct`, `all` or `none`; None leaves it to the device
    layers: str = "failed"
    surrogate: tuple[str, ...] = ()

    def watcher(self, backend: Backend, options: PassOptions) -> Watcher:
        # Reading each op's result back makes a lazy device compile each op on its own.
        return Watcher.of(backend, options, self.ops or ("none" if backend.compiles_each_shape else "distinct"))


def run_model(ctx: Context, model: Model, options: PassOptions, scrutiny: Scrutiny) -> tuple[Pass, Watcher]:
    if options.precision.name == "tf32":
        ctx.backend.require_tf32()
    require_autocast(ctx.backend, options)
    require_supported(ctx.backend, model, options)
    if options.gradients and not any(parameter.requires_grad for parameter in model.held.parameters()):
        why = " (it is frozen or quantised)" * _is_for_inference(model)
        raise ValueError(f"model {model.name!r} has no trainable parameter{why}, so there is no gradient to check")
    watcher = scrutiny.watcher(ctx.backend, options)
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
    if faults := wrong_ops(ctx, model, watcher, given):
        with suppress(CannotCheck):  # a wrong op needs no second witness
            comparison = judge(model, options, actual, replace(limits, margin=0))
            ctx.report(error=comparison.error, limit=comparison.limit)
            faults = "\n".join([*map(str, comparison.mismatches[:1]), faults])
        raise Failure(faults)

    # With no op checked this is the only witness, so its limits are settled before its errors are looked at.
    limits = replace(limits, in_advance=not watcher.compared and options.precision.name != "fp32")
    other = _in_other_mode(ctx, model, options, actual, watcher)
    comparison = judge_on(backend, model, options, actual, limits, other)
    if not comparison.mismatches and doubt_in(comparison, actual) and scrutiny.ops is None and not watcher.compared:
        scrutiny = replace(scrutiny, ops="distinct")  # slow on this device, but nothing else can tell
        return require_match(ctx, model, options, *run_model(ctx, model, options, scrutiny), scrutiny)
    closest = worst(*(m for m in comparison.measures if (m.elements and not m.inconclusive) or not m.ok))
    closest = closest if closest.elements or closest.defect or not watcher.compared else watcher.closest
    values = {"error": closest.error, "limit": closest.limit}
    ctx.report(**values, too_loose=[m.name for m in comparison.measures if m.inconclusive][: 4 * MAX_NAMED])
    if given is not None and (name := _unguarded(actual, given)):
        ctx.warn(f"`tolerance` is so wide that {name} would pass at half its size; is a minus sign missing?")
    if comparison.mismatches:
        told = _explained(ctx, model, options, actual, comparison, other)
        raise Failure(told + _blamed(ctx, model, options, told, watcher, other))
    if options.gradients:
        _require_true_gradients(ctx, model, watcher, scrutiny)
    if scrutiny.layers == "all":
        _require_layers(ctx, model, options)
    if (doubt := doubt_in(comparison, actual)) and (gap := gap_in(watcher)):
        raise Skip(f"inconclusive: {doubt}, and {gap}")
    require_telling(backend, model, options, actual)
    return values


def require_telling(backend: Backend, model: Model, options: PassOptions, actual: Pass) -> None:
    if _is_constant(backend, model, options, actual):
        raise Skip(
            f"inconclusive: the outputs of model {model.name!r} are constant, which proves nothing of the device"
        )


def wrong_ops(ctx: Context, model: Model, watcher: Watcher, given: Tolerance | None) -> str:
    """Report what the op checker found. Returns the failure's text, if there is one."""
    ctx.report(ops=watcher.compared.total(), unchecked_ops=watcher.unchecked, same_bits=watcher.same_bits)
    bound = given.get("rtol", 0) if isinstance(given, dict) else given or 0
    faults = []
    for fault in watcher.faults:
        if bound < CEILING and all(wrong.error <= bound for wrong in fault.measures):
            ctx.warn(f"an op is further off than rounding explains, though within `tolerance`:\n{_told(model, fault)}")
        else:
            faults.append(fault)
    if not faults:
        return ""
    ctx.report(op=faults[0].op)
    others = f"\nalso wrong: {', '.join(fault.op for fault in faults[1:])}" if faults[1:] else ""
    if verdict := faults[0].verdict:
        ctx.report(blame=verdict.blame.value)
    return f"{DIVERGES} {_told(model, faults[0])}{others}" + (f"\n{verdict}" if verdict else "")


def _blamed(ctx: Context, model: Model, options: PassOptions, told: str, watcher: Watcher, other: Pass | None) -> str:
    """Report whose fault a wrong pass is, by the default limits: a suite's own may be too tight for any machine."""
    limits = Limits.for_model(model, options, None)

    def right(result: Pass) -> bool:
        return judge_on(ctx.backend, model, options, watcher.noted_in(result), limits, other).ok

    if OVERFLOWS in told:
        ctx.report(blame=Blame.MODEL.value)
    elif ctx.tolerance(options.precision.name) is None or DIVERGES in told:
        if verdict := blame_pass(ctx.backend, model, options, right):
            ctx.report(blame=verdict.blame.value)
            return f"\n{verdict}"
        if DIVERGES in told and not watcher.compared:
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


def _in_other_mode(ctx: Context, model: Model, options: PassOptions, actual: Pass, watcher: Watcher) -> Pass | None:
    """The forward pass with autograd the other way, unless that gives the very same bits."""
    if actual.discrete is None:
        return None
    flipped, noting = replace(options, gradients=not options.gradients), Watcher.of(ctx.backend, options)
    nests = any(isinstance(part, torch.nn.TransformerEncoder) for part in model.held.modules())
    try:
        other = one_pass(
            ctx.backend, model, flipped, 0, whole=lambda: noting if nests else nullcontext(), fetch_gradients=False
        )
    except (RuntimeError, ValueError, TypeError, AssertionError, AttributeError) as refusal:
        watcher.unchecked[f"the model {other_mode(options)}"] = f"it raises: {refusal}".partition("\n")[0][:160]
        ctx.report(unchecked_ops=watcher.unchecked)
        return None
    return None if same_outputs(actual, other) else replace(noting.noted_in(other), discrete=None)


def _explained(
    ctx: Context, model: Model, options: PassOptions, actual: Pass, comparison: Comparison, other: Pass | None
) -> str:
    wrong = {m.name for m in comparison.mismatches}
    if other and any((name in wrong) != (f"{name} {other_mode(options)}" in wrong) for name in actual.outputs):
        nested = "; without grad, TransformerEncoder drops the padded positions" * bool(actual.padding or other.padding)
        return f"{comparison}\nthe outputs depend on whether grad is enabled{nested}"
    checked, where = locate(ctx.backend, model, options)
    ctx.report(layers=[layer.values() for layer in checked])
    return f"{comparison}\n{where}".strip()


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
        raise Failure(blame(ctx.backend, wrong, options))


def doubt_in(comparison: Comparison, actual: Pass) -> str:
    """Why the whole pass proves too little, if it does: an output, or most of the gradients, cannot be held tight."""
    loose = [
        m for m in comparison.measures if m.inconclusive and (m.name in actual.outputs or m.name.startswith(INPUT_OF))
    ]
    gradients = [m for m in comparison.measures if m.name.startswith(GRADIENT)]
    if not loose and 2 * _elements(m for m in gradients if m.inconclusive) > _elements(gradients):
        loose = [m for m in gradients if m.inconclusive]
    if loose:
        return f"{loose[0].name} is {loose[0].error:.2g} off, which its limit allows, but so it would a wrong result"
    return "" if _elements(m for m in comparison.measures if not m.inconclusive) else "no output can be compared"


def _elements(measures: Iterable[Measure]) -> int:
    return sum(measure.elements for measure in measures)


def gap_in(watcher: Watcher) -> str:
    """Why the ops do not make up for that, if they do not."""
    if not watcher.compared:
        return "no op was checked; try `ops: distinct`, or a higher precision"
    if watcher.faults:
        return f"{watcher.faults[0].op} is further off than rounding explains"
    gaps = ((op, why) for op, why in watcher.unchecked.items() if why != Role.RANDOM.value and " " not in op)
    return next((f"{op} could not be checked: {why}" for op, why in gaps), "")


@trusted()
def _is_constant(backend: Backend, model: Model, options: PassOptions, actual: Pass) -> bool:
    """Whether other inputs give the same results or, where the suite spells them out, each output is one value."""
    if model.builtin or actual.discrete is None:
        return False
    first, others = model.inputs().tensors(), model.inputs(1)
    if actual.outputs and not all(map(same_bits, first, others.tensors())):
        varied = replace(model, given=others, kept={})
        if not same_tensors(actual.outputs, one_pass(backend, varied, options, 0, fetch_gradients=False).outputs):
            return False
        return same_tensors(actual.gradients, one_pass(backend, varied, options, actual.loss_scale).gradients)
    outputs = [*actual.outputs.values(), *actual.discrete.values()]
    return all(map(_is_uniform, outputs)) and not any(size_of(g).peak for g in actual.gradients.values())


def _is_uniform(tensor: Tensor) -> bool:
    values = as_real(tensor).flatten()
    return not values.any() or (len(values) > 1 and bool((values == values[0]).all()))


@trusted()
def _unguarded(actual: Pass, tolerance: Tolerance) -> str | None:
    outputs = ((name, output) for name, output in actual.outputs.items() if size_of(output).peak)
    return next((name for name, output in outputs if measure(name, output * BLIND, output, tolerance).ok), None)
