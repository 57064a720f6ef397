"""Runs a table of ops: which trials, in what batches, and what came of them."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from runner.core.reasons.excuses import Finding
from runner.core.trusted import trusted
from runner.machine.known_faults import objections
from runner.worker.backends import Backend
from runner.worker.backends.refusal import is_refusal
from runner.worker.checks.kernels.layouts import EXPANDED
from runner.worker.checks.kernels.reference import Reference
from runner.worker.checks.kernels.table import Op, Sample
from runner.worker.checks.kernels.trial import Trial
from runner.worker.pytorch.dtypes import Precision
from runner.worker.verify.checker import known_excuses, platform_of
from runner.worker.verify.compare import Measure, apply_excuses, defect, within, worst
from runner.worker.verify.float64 import PassOptions
from runner.worker.verify.model import arithmetic_of

BATCH = 32  # trials in one graph, on a device that compiles each
SMALL = 2**13  # elements: a larger sample is there for its size, and is not repeated for an expanded gradient
MAX_NAMED = 5
MAX_REASON = 160


def variants(op: Op, sparing: bool, half: bool = False) -> Iterator[tuple[Sample, str, list[str]]]:
    """Each sample and range with its layouts. `sparing` is for devices that have no strides and compile each view."""
    turns = itertools.cycle(op.layouts)
    for sample in op.samples:
        yield sample, op.ranges[0], ["contiguous", *(itertools.islice(turns, 1) if sparing else op.layouts)]
    for sample in op.more:
        yield sample, op.ranges[0], ["contiguous", *itertools.islice(turns, 0 if sparing else 1)]
    for sample, values in itertools.product(op.samples[:1], op.ranges[1:]):
        yield sample, values, ["contiguous"]
    if not op.backward or sparing:
        return
    # The later ones make a norm's gradients cancel to zero, and in half precision only rounding would be left.
    for sample, layout in itertools.product(op.samples[:1], list(EXPANDED)[: 1 if half else None]):
        yield sample, op.ranges[0], [layout]
    if not half:  # another option often means another kernel
        others = (sample for sample in (*op.samples[1:], *op.more) if sample.size <= SMALL)
        for sample, layout in zip(others, itertools.cycle(reversed(EXPANDED))):
            yield sample, op.ranges[0], [layout]


class Sweep:
    def __init__(self, backend: Backend, precision: Precision, seed: int) -> None:
        self._backend, self._precision, self._seed = backend, precision, seed
        self._platform = platform_of(backend)
        self.compared: Counter[str] = Counter()  # trials, by op
        self.closest = within("nothing", 0, 0)
        self.failures: dict[str, str] = {}  # the first of each op
        self.known: dict[str, str] = {}  # faults of torch itself, by name
        self.excused: list[tuple[str, Finding]] = []  # each with the name of its fault
        self.lacking: set[str] = set()  # what was refused, though a model has no other way to compute it
        self._refused: dict[str, list[str]] = {}  # the reasons, for an op or for its backward pass
        self._tried: Counter[str] = Counter()

    def run(self, ops: Sequence[Op], progress: Callable[[str], None]) -> None:
        trials = self._trials(ops, progress)
        size = BATCH if self._backend.compiles_each_shape else 1
        with self._backend.float32(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch explains each kernel that it passes over
            while batch := list(itertools.islice(trials, size)):
                self._run(batch)

    @property
    def unsupported(self) -> dict[str, str]:
        return {
            what: f"{len(reasons)} of {self._tried[what]} samples: {reasons[0]}"
            for what, reasons in self._refused.items()
        }

    def verdict(self) -> str:
        """Empty if nothing failed."""
        named, rest = list(self.failures.values())[:MAX_NAMED], list(self.failures)[MAX_NAMED:]
        return "\n".join([*named, *([f"also wrong: {', '.join(rest)}"] if rest else [])])

    def _trials(self, ops: Sequence[Op], progress: Callable[[str], None]) -> Iterator[Trial]:
        dtype, arithmetic = self._precision.dtype, arithmetic_of(self._backend, PassOptions(self._precision))
        for op in ops:
            progress(op.name)  # names the op if it crashes or hangs
            for sample, values, layouts in variants(op, self._backend.compiles_each_shape, dtype.itemsize == 2):
                if op.name not in self.failures:
                    expanded = layouts[0] if layouts[0] in EXPANDED else ""
                    with trusted():
                        reference = Reference(op, sample, values, dtype, self._seed, expanded, arithmetic)
                    for layout in (layout for layout in layouts if op.name not in self.failures):
                        self._tried.update([op.name, *[f"{op.name} backward"] * op.backward])
                        yield Trial(self._backend, dtype, reference, layout)

    def _run(self, batch: list[Trial]) -> None:
        launched = [trial for trial in batch if self._launch(trial)]
        try:
            self._backend.synchronize()
            for trial in launched:
                trial.read()
        except Exception as error:
            for trial in launched:
                trial.forget()
            if not self._backend.compiles_each_shape:  # it has accepted the op, so this is no refusal
                raise self._broken(batch[0], error) from error
            if len(batch) == 1 and not batch[0].backward:
                self._unverified(batch[0], batch[0].op.name, error)
                return
            if len(batch) == 1:
                batch[0].give_up_backward(error)
            for trial in launched:  # find the trial, and then the pass, that spoils the graph
                self._run([trial])
        else:
            for trial in launched:
                self._record(trial)

    def _launch(self, trial: Trial) -> bool:
        try:
            trial.launch()
        except Exception as error:
            trial.forget()
            self._unverified(trial, trial.op.name, error)
            return False
        return True

    def _unverified(self, trial: Trial, what: str, error: Exception) -> None:
        """Note a pass that the device lacks. Any other error ends the sweep, as the device may be unusable."""
        if is_refusal(error, bool(self._backend.native(self._precision.name))):
            self._refused.setdefault(what, []).append(str(error).strip().partition("\n")[0][:MAX_REASON])
            self.lacking |= set() if trial.op.optional else {what}
        elif not self._is_known(*self._raised(trial, error)):
            raise self._broken(trial, error) from error

    def _broken(self, trial: Trial, error: Exception) -> RuntimeError:
        finding, wrong = self._raised(trial, error)
        return RuntimeError("\n".join([self.verdict(), f"{trial}: {wrong}", *self._near_misses(finding)]).strip())

    def _record(self, trial: Trial) -> None:
        self.compared[trial.op.name] += 1
        wrong = []
        for name, measure in trial.measures().items():
            if not measure.ok:
                size = measure.size or trial.size_of_error(name)
                finding = Finding(str(trial), self._precision.name, name, size, flaw=measure.flaw)
                if self._is_known(finding, replace(measure, name=name, size=size)):
                    continue
                wrong += [f"  {name}: {measure}", *self._near_misses(finding)]
            self.closest = worst(self.closest, measure)
        if wrong:
            self.failures.setdefault(trial.op.name, "\n".join([f"{trial}, seed {self._seed}", *wrong]))
        if trial.backward_error:
            self._unverified(trial, f"{trial.op.name} backward", trial.backward_error)

    def _is_known(self, finding: Finding, wrong: Measure) -> bool:
        rest = apply_excuses(wrong, known_excuses(self._platform, finding))
        for excused in rest.excused:
            self.known.setdefault(excused.why.name, f"{excused.why}\n  {finding.call}: {excused.mismatch}")
            self.excused.append((excused.why.name, finding))
        return rest.ok

    def _near_misses(self, finding: Finding) -> list[str]:
        alike = objections(self._platform, finding)
        return [f"    it is like the known fault {fault.name}, but {objection}" for fault, objection in alike][:1]

    def _raised(self, trial: Trial, error: Exception) -> tuple[Finding, Measure]:
        finding = Finding(str(trial), self._precision.name, raised=str(error))
        return finding, defect(f"raised {type(error).__name__}: {error}")
