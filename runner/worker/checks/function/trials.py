"""Runs one trial on the target and judges it, and keeps count of what the trials have verified."""

from contextlib import suppress
from dataclasses import dataclass, replace

from torch import Tensor

from runner.core.contract import CannotCheck, Context, Failure
from runner.core.process.known_failure import doing
from runner.core.reasons.trouble import Trouble
from runner.core.trusted import trusted
from runner.worker.checks.function.allocations import GuardedAllocations
from runner.worker.checks.function.reference import FunctionReference
from runner.worker.checks.function.rounding import explained_by_rounding
from runner.worker.checks.function.subject import Subject, Trial
from runner.worker.checks.kernels.device_run import DeviceRun
from runner.worker.checks.kernels.layouts import PlacedOperand
from runner.worker.pytorch.compat import storage_key
from runner.worker.pytorch.device_errors import trouble_of
from runner.worker.pytorch.modes import Ops
from runner.worker.verify.checker import OpChecker, known_excuses, platform_of
from runner.worker.verify.compare import Measure, defect, same_bits, within, worst
from runner.worker.verify.op import Results
from runner.worker.verify.references import by_definition


class Refused(Exception):
    """The trial cannot be judged, as the function or its reference does not take these inputs.

    It has no message if these are values of our own choice that do not suit the reference, which is not worth a report.
    """


class FunctionRun(DeviceRun):
    """A run of the sweep's that may follow an `earlier` one in the same memory."""

    earlier: "FunctionRun | None" = None

    @property
    def results(self) -> Results:
        return self._results

    def own_results(self) -> Results:
        """Returns the results that are not in the memory of an input."""
        inputs = {storage_key(placed.buffer) for placed in self._operands}
        return {name: result for name, result in self._results.items() if storage_key(result) not in inputs}

    def _place_operands(self) -> list[PlacedOperand]:
        placed = super()._place_operands()
        if not self.earlier:
            return placed
        pairs = zip(placed, self.earlier._operands, strict=True)
        return [replace(new, buffer=old.buffer.copy_(new.buffer)) for new, old in pairs]


@dataclass(frozen=True)
class Mismatch:
    """A trial that has failed."""

    trial: Trial
    reference: FunctionReference
    results: Results
    measures: dict[str, Measure]  # of the results that are wrong

    @property
    def severity(self) -> float:
        return worst(*self.measures.values()).severity


class Trials:
    def __init__(self, ctx: Context, subject: Subject) -> None:
        self._ctx, self._subject = ctx, subject
        self.passed: list[Trial] = []
        self.refused: dict[str, str] = {}
        self.excused: dict[str, str] = {}
        self.ties: dict[str, str] = {}  # These are excused too, and need no warning, as either answer is right.
        self.verified: dict[str, bool] = {}  # for each result that is not always zero, whether some trial has proved it
        self.closest = within("nothing", 0, 0)

    def attempt(self, trial: Trial) -> Mismatch | None:
        """Runs a trial and counts it. Returns its mismatch, or None if it passed or was refused."""
        try:
            if trial.again:
                return self._call_twice(trial)
            run, reference, defects = self._launch(trial)
            return self._judge(trial, run, reference, defects)
        except Refused as refusal:
            if str(refusal):
                self.refused[str(trial)] = str(refusal)
            return None

    def check_ops(self, mismatch: Mismatch) -> OpChecker:
        """Runs a failed trial again, and holds each op of torch's that the function uses against float64."""
        backend = self._ctx.backend
        checker = OpChecker(
            lambda device: device.type == backend.device.type,
            backend.arithmetic_in(self._subject.precision),
            every=True,
            excuses=lambda found: known_excuses(platform_of(backend), found.finding),
        )
        with suppress(Exception), GuardedAllocations().active(), checker:
            FunctionRun(backend, mismatch.reference, mismatch.trial.layout).launch()
        return checker

    def excuse_if_torchs(self, mismatch: Mismatch, checker: OpChecker) -> bool:
        """Returns whether all of the error arises in ops of torch's that the checker has accepted, and notes it if so.

        The trial must pass once those ops are computed by their definitions. It must also repeat bit for bit under a
        mode that changes nothing, or a race could pass by chance.
        """
        trial, reference = mismatch.trial, mismatch.reference
        if checker.faults or not mismatch.measures.keys() <= mismatch.results.keys():
            return False
        control, exact = (FunctionRun(self._ctx.backend, reference, trial.layout) for _ in range(2))
        try:
            for run, mode in ((control, Ops()), (exact, Ops(by_definition))):
                with GuardedAllocations().active(), mode:
                    run.launch()
            control.read()
            repeats = all(same_bits(control.results[name], mismatch.results[name]) for name in mismatch.measures)
        except Exception:
            return False
        if not repeats or exact.backward_error or self._judge(trial, exact, reference, {}):
            return False
        why = next((why for _, why in checker.excused), "it arises in an op of torch's, within that op's limits")
        for name, measure in mismatch.measures.items():
            self.excused[f"{trial}: {self._subject.label(name)}"] = f"{measure} ({why})"
        return True

    def announce(self, trial: Trial) -> None:
        self._ctx.progress(str(trial))
        doing(f"{self._subject.name} with {trial}")

    def refusal(self, trial: Trial, error: Exception, who: str = "the function") -> Refused:
        """Returns the refusal that an error stands for. Raises Failure if the error has broken the device."""
        said = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        try:
            self._ctx.backend.synchronize()
            is_broken = trouble_of(error) in (Trouble.DEVICE_ERROR, Trouble.MODEL)
        except Exception:
            is_broken = True
        if is_broken:
            self._ctx.report(failing_sizes=trial.sizes, library=self._subject.library)
            text = f"{self._subject.name} leaves {self._ctx.backend.name} unusable with {trial}\n  {said}"
            raise Failure(text, blame="kernel", trouble=Trouble.MODEL) from error
        return Refused(f"{who} raised {said}")

    def _call_twice(self, trial: Trial) -> Mismatch | None:
        once = replace(trial, again=False)
        first, reference, defects = self._launch(once)
        kept = {name: (result, result.to("cpu", copy=True)) for name, result in first.own_results().items()}
        if mismatch := self._judge(once, first, reference, defects):
            return mismatch
        second, reference, defects = self._launch(trial, first)
        for name, (result, before) in kept.items():
            if not same_bits(result.cpu(), before):
                defects[f"first call's {name}"] = defect("the second call has overwritten it")
        return self._judge(trial, second, reference, defects)

    def _launch(
        self, trial: Trial, earlier: FunctionRun | None = None
    ) -> tuple[FunctionRun, FunctionReference, dict[str, Measure]]:
        self.announce(trial)
        reference = self._reference(trial)
        run, allocations = FunctionRun(self._ctx.backend, reference, trial.layout), GuardedAllocations()
        run.earlier = earlier
        try:
            with allocations.active():
                run.launch()
            self._ctx.backend.synchronize()
        except Exception as error:
            raise self.refusal(trial, error) from None
        if run.backward_error:
            self.refused[f"{trial}, backward"] = str(self.refusal(trial, run.backward_error, "its backward pass"))
        if count := allocations.count_overwritten():
            return run, reference, {"memory": defect(f"it writes past the end of {count} tensor(s) that it allocates")}
        return run, reference, {}

    @trusted()
    def _reference(self, trial: Trial) -> FunctionReference:
        subject = self._subject
        arithmetic = self._ctx.backend.arithmetic_in(subject.precision)
        try:
            reference = FunctionReference(subject, trial, self._ctx.seed, arithmetic)
        except Exception as error:
            raise self.refusal(trial, error, "the reference") from None
        if any(result.is_complex() for result in reference.results.values()):
            raise CannotCheck("the reference gives a complex tensor; return `torch.view_as_real` of it from both")
        if unlisted := reference.written - {f"operand {position}" for position in subject.mutable}:
            raise CannotCheck(f"the reference overwrites {subject.label(min(unlisted))}; list it under `mutates`")
        has_nan = any(tensor.isnan().any() for tensor in reference.operands)
        if not has_nan and any(result.isnan().any() for result in reference.results.values()):
            advice = "the reference gives NaN; give each input a `range` in which it is defined"
            raise Refused(advice if trial.values == "unit" else "")
        return reference

    @trusted()
    def _judge(
        self, trial: Trial, run: FunctionRun, reference: FunctionReference, defects: dict[str, Measure]
    ) -> Mismatch | None:
        run.read()
        scratch = {f"operand {position}" for position in self._subject.mutable} - reference.written
        wrong = {}
        for name, measure in (run.measures() | defects).items():
            actual, expected = run.results.get(name), reference.results.get(name)
            is_zero = expected is not None and not expected.any()
            needless = is_zero and actual is None and name.startswith("gradient")
            if name in scratch or needless or not reference.applies_to(name):
                continue
            if measure.ok:
                self.closest = worst(self.closest, measure)
                self._note_verified(name, reference, actual)
            else:
                wrong[name] = measure
        for name, is_tie in sorted(explained_by_rounding(reference, run.results, wrong).items()):
            (self.ties if is_tie else self.excused)[f"{trial}: {self._subject.label(name)}"] = str(wrong.pop(name))
            self.verified.setdefault(name, False)
        if wrong:
            return Mismatch(trial, reference, run.results, wrong)
        self.passed.append(trial)
        return None

    def _note_verified(self, name: str, reference: FunctionReference, actual: Tensor | None) -> None:
        expected = reference.results.get(name)
        if actual is not None and expected is not None and expected.any() and not self.verified.get(name):
            self.verified[name] = reference.would_notice_error(name, actual.dtype)
