"""Verifies a model on the target. This is the path of a `forward`, `backward` or `autocast` case.

1. `ModelRun.on_target` runs the model twice: plainly, and under the op checker, which compares each op with
   float64 on that op's own inputs.
2. `ModelRun.verify` fails the case if an op was wrong. Otherwise it compares the plain pass with the whole model in
   float64, and its gradients with finite differences. It also runs the model in the other grad mode, where torch may
   take other code paths.
3. A mismatch is explained by the first layer that diverges, and by whose fault it is. A match that proves too little
   skips the case as inconclusive.
4. So far, any part that the model compiles itself has run uncompiled. If there are such parts, the pass is now run and
   judged with them compiled.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from runner.core.contract import CannotCheck, Context, Failure, Skip, Tolerance, Values
from runner.core.process.known_failure import explaining
from runner.core.reasons.blame import Blame
from runner.core.reasons.trouble import Trouble
from runner.core.trusted import trusted
from runner.worker.models.graphs import is_scripted
from runner.worker.models.loss import loss_weights, weighted_loss
from runner.worker.models.model import Model
from runner.worker.pytorch.tensors import finite
from runner.worker.verify.compare import Comparison, measure, size_of
from runner.worker.verify.explain import Attribution
from runner.worker.verify.float64 import KernelIsItsOwnReference, Pass, PassOptions, gradient_check
from runner.worker.verify.model.against import explain_difference, reference_for, skip_if_gradients_are_unpaired
from runner.worker.verify.model.compiled import verify_compiled_parts
from runner.worker.verify.model.inconclusive import (
    far_off_gradients,
    has_quantised_weights,
    measure_to_report,
    skip_if_digits_are_lost,
    skip_if_trivial,
    why_pass_is_inconclusive,
)
from runner.worker.verify.model.layers import require_right_layers
from runner.worker.verify.model.mismatch import explain_mismatch
from runner.worker.verify.model.observer import PassObserver, judge_with_decisions, run_observed
from runner.worker.verify.model.on_target import require_supported
from runner.worker.verify.model.other_mode import run_in_other_grad_mode
from runner.worker.verify.whole_pass import Limits, judge_pass

# The value `too_loose` names at most this many tensors.
MAX_TOO_LOOSE = 20


@dataclass(frozen=True)
class CheckOptions:
    """The options that the model checks have in common, as a suite gives them."""

    ops: str | None = None  # `distinct`, `all` or `none`; None leaves the choice to the device
    layers: str = "failed"  # `all` checks each layer even if the whole pass is right
    surrogate: tuple[str, ...] = ()  # the autograd Functions whose backward is meant not to be their derivative

    def observer(self, ctx: Context, options: PassOptions) -> PassObserver:
        """Returns the op checker that these options ask for."""
        # By default no op is checked on a lazy device, since reading each result back makes it compile each op alone.
        ops = self.ops or ("none" if ctx.backend.compiles_each_shape else "distinct")
        return PassObserver(ctx.backend, options, ops, ctx.tolerance(options.precision.name))


@dataclass(frozen=True)
class ModelRun:
    """A model's pass on the target, which is yet to be judged."""

    ctx: Context
    model: Model
    options: PassOptions
    check_options: CheckOptions
    actual: Pass  # the results of the plain pass
    observer: PassObserver  # the op checker, with what it found

    @classmethod
    def on_target(cls, ctx: Context, model: Model, options: PassOptions, check_options: CheckOptions) -> "ModelRun":
        """Runs the model on the target, plainly and under the op checker."""
        require_supported(ctx.backend, model, options)
        if options.gradients and not model.is_trainable:
            why = " (it is frozen or quantised)" if is_scripted(model.held) or has_quantised_weights(model) else ""
            raise ValueError(f"model {model.name!r} has no trainable parameter{why}, so there is no gradient to check")
        observer = check_options.observer(ctx, options)
        actual = run_observed(ctx.backend, model, options, observer)
        if model.reference:
            model = replace(model, reference=reference_for(model, actual))
        if options.gradients and not actual.outputs:
            raise ValueError(f"model {model.name!r} returns no float tensor, so there is no gradient to check")
        return cls(ctx, model, options, check_options, actual, observer)

    def verify(self) -> Values:
        """Judges the pass. Returns the values `error` and `limit`, or raises Failure or Skip."""
        ctx, model, options, actual, observer = self.ctx, self.model, self.options, self.actual, self.observer
        given = ctx.tolerance(options.precision.name)
        limits = Limits.for_model(model, options, given)
        self._require_right_ops(limits)

        # If no op was checked, only the whole pass is evidence. So except in fp32, rounding is always simulated.
        limits = replace(limits, always_simulate=not observer.compared and options.precision.name != "fp32")
        other = run_in_other_grad_mode(ctx, model, options, actual, observer)
        # This runs the float64 reference, and compares the plain pass with it.
        comparison = judge_with_decisions(ctx.backend, model, options, actual, limits, other)
        doubt = why_pass_is_inconclusive(comparison, actual)
        if doubt and not comparison.mismatches and self.check_options.ops is None and not observer.compared:
            # Checking the ops is slow on this device, but nothing else can give a verdict.
            return ModelRun.on_target(ctx, model, options, replace(self.check_options, ops="distinct")).verify()

        values = report_error(ctx, comparison, actual, observer)
        if given is not None:
            _warn_of_a_wide_tolerance(ctx, actual, given)
        if comparison.mismatches:
            first, precision = comparison.mismatches[0], options.precision.name
            notes = [explain_difference(ctx, model, first, precision)] if model.reference else []
            with explaining(str(comparison)):
                message = explain_mismatch(ctx, model, options, actual, observer, comparison, other)
                raise Failure("\n".join([message, *notes]))
        if options.gradients:
            self._require_true_gradients()
        if self.check_options.layers == "all":
            require_right_layers(ctx, model, options)

        self._warn_of_far_off_gradients(comparison, limits)
        skip_if_digits_are_lost(model, options, actual, comparison)
        if doubt and (gap := observer.why_inconclusive()):
            raise Skip(f"inconclusive: {doubt}, and {gap}")
        for gradient in far_off_gradients(comparison) if doubt else ():
            if gradient.name in observer.unlike_gradients:
                raise Skip(f"inconclusive: {doubt}, and the pass whose ops were checked gave another {gradient.name}")
        skip_if_gradients_are_unpaired(model, actual)
        skip_if_trivial(ctx.backend, model, options, actual)
        if actual.has_compiled_parts:
            values |= verify_compiled_parts(ctx, model, options, actual, limits)
            ctx.report(**values)
        return values

    @trusted()
    def report_gradients(self) -> None:
        """Reports the case's values `loss`, `gradients` and `max_gradient`."""
        outputs = {name: finite(output) for name, output in self.actual.outputs.items()}
        loss = float(weighted_loss(outputs, loss_weights(outputs, self.model.seed)))
        peaks = [size_of(gradient).peak for gradient in self.actual.gradients.values()]
        self.ctx.report(loss=loss, gradients=len(peaks), max_gradient=max(peaks, default=0.0))

    def _require_right_ops(self, limits: Limits) -> None:
        """Fails if the op checker found a wrong op. The message also says how far that has moved the results."""
        message = self.observer.report_ops(self.ctx, self.model)
        if not message:
            return
        # A wrong op fails the case even if the whole model has no reference.
        with suppress(CannotCheck, KernelIsItsOwnReference), explaining(message):
            comparison = judge_pass(self.model, self.options, self.actual, replace(limits, margin=0))
            self.ctx.report(error=comparison.error, limit=comparison.limit)
            if comparison.mismatches:
                message = f"{comparison.mismatches[0]}\n{message}"
        raise Failure(message, trouble=self.observer.trouble)

    def _warn_of_far_off_gradients(self, comparison: Comparison, limits: Limits) -> None:
        """Warns of a gradient that is far off, unless ordinary rounding explains that and no op is in doubt.

        The allowance for a GPU's running sums is a worst case, and can be so wide that it admits a gradient of zeros.
        """
        far_off, actual = far_off_gradients(comparison), self.actual
        if far_off and not (self.observer.compared and self.observer.why_inconclusive()):
            if not actual.arithmetic.running_sums:
                return
            without_sums = replace(actual, arithmetic=replace(actual.arithmetic, running_sums={}))
            wrong = {each.name for each in judge_pass(self.model, self.options, without_sums, limits).mismatches}
            far_off = [gradient for gradient in far_off if gradient.name in wrong]
        if far_off:
            first, more = far_off[0], f" (and {len(far_off) - 1} more)" if far_off[1:] else ""
            self.ctx.warn(
                f"the {first.name}{more} is not verified: it is {max(first.l2, first.peak):.0%} off, which rounding "
                f"in {comparison.precision} could explain, but so could a fault; check it in a higher precision"
            )

    def _require_true_gradients(self) -> None:
        """Fails if one of torch's backward formulas disagrees with finite differences, and warns of the model's own."""
        check = gradient_check(self.model)
        self.ctx.report(finite_differences=check.compared, unchecked_ops=self.observer.unchecked | check.unchecked)
        for name, error in check.wrong_in_model.items():
            if name not in self.check_options.surrogate:
                self.ctx.warn(
                    f"the backward of the autograd Function {name} is not the derivative of its forward: it is "
                    f"{error:.1e} off finite differences; if that is meant, add `surrogate: [{name}]`"
                )
        for name, error in check.wrong_ops.items():
            self.ctx.report(op=name)
            blame = Attribution(Blame.KERNEL, f"the backward belongs to {name.partition('.')[0]}, and not to torch")
            message = f"the backward of {name} is {error:.1e} off finite differences of its own CPU kernel\n{blame}"
            raise Failure(message, blame=Blame.KERNEL, trouble=Trouble.MODEL)
        if check.wrong:
            lines = ["a gradient differs from finite differences, even in float64 on the CPU"]
            lines += [f"{name}: relative error {error:.1e}" for name, error in check.wrong.items()]
            raise Failure("\n".join(lines), trouble=Trouble.SETUP)


def report_error(ctx: Context, comparison: Comparison, actual: Pass, observer: PassObserver) -> Values:
    """Reports the case's `error`, `limit` and `too_loose`, and returns the first two."""
    closest = measure_to_report(comparison, actual)
    if not closest.elements and not closest.defect and observer.compared:  # only the ops were conclusive
        closest = observer.closest
    values = {"error": closest.error, "limit": closest.limit}
    too_loose = [measure.name for measure in comparison.measures if measure.inconclusive]
    ctx.report(**values, too_loose=too_loose[:MAX_TOO_LOOSE])
    return values


@trusted()
def _warn_of_a_wide_tolerance(ctx: Context, actual: Pass, tolerance: Tolerance) -> None:
    """A tolerance that would pass an output at half its size is more likely a typo than meant."""
    for name, output in actual.outputs.items():
        if size_of(output).peak and measure(name, output * 0.5, output, tolerance).ok:
            ctx.warn(f"`tolerance` is so wide that {name} would pass at half its size; is a minus sign missing?")
            return
