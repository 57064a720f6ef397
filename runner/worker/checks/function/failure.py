"""Explains a mismatch: it finds the smallest sizes that fail and the nearest that pass, and words the failure."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from runner.core.contract import SAVED_CALL, Context, Failure, Handover
from runner.core.process.known_failure import explaining
from runner.core.reasons.blame import Blame
from runner.core.reasons.trouble import Trouble
from runner.worker.checks.function.script import Origin, script_for
from runner.worker.checks.function.shapes import Shapes, describe
from runner.worker.checks.function.subject import Subject, Trial
from runner.worker.checks.function.trials import Mismatch, Trials
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.compare import worst

SEARCH_SECONDS = 60  # The search takes at most this long, and at most half of the time that the case has left.
TF32 = (
    "the error is what TF32 explains, which is the default of `tl.dot`: "
    'pass it input_precision="ieee", or check with `dtype: tf32`'
)
MAX_NEIGHBOURS = 16
CLEAR_FAILURE = 2  # Smaller sizes count if they fail by this many times the limit, as a reproducer needs a margin.


def raise_unless_known(
    ctx: Context, subject: Subject, trials: Trials, shapes: Shapes, mismatch: Mismatch, origin: Origin | None
) -> None:
    """Raises the failure of the case, unless the error is one that torch is known to have.

    `origin` says how a reproducer imports the two functions.
    """
    lines = _describe(subject, mismatch)
    if not subject.compiled:  # Under the op checker it would run uncompiled, and stay so.
        with explaining("\n".join(lines), failing_sizes=mismatch.trial.sizes):
            checker = trials.check_ops(mismatch)
            if trials.excuse_if_torchs(mismatch, checker):
                return
        if checker.faults:
            lines += ["an op is wrong on its own inputs:", *checker.faults[0].lines(), *checker.report_faults(ctx)]
            raise Failure("\n".join(lines))
    raise _failure_of_kernel(ctx, subject, trials, shapes, mismatch, origin)


def _failure_of_kernel(
    ctx: Context, subject: Subject, trials: Trials, shapes: Shapes, mismatch: Mismatch, origin: Origin | None
) -> Failure:
    ctx.report(blame=Blame.KERNEL.value, library=subject.library, failing_sizes=mismatch.trial.sizes)
    deadline = time.monotonic() + min(SEARCH_SECONDS, ctx.time_left() / 2)

    def passes(trial: Trial) -> bool:
        return time.monotonic() < deadline and not trials.attempt(trial) and trial in trials.passed

    lines, clearly = [], min(mismatch.severity, CLEAR_FAILURE)
    # Another shape may break the device. The mismatch at hand then stands.
    with explaining("\n".join(_describe(subject, mismatch))), suppress(Failure):
        for name in mismatch.trial.sizes:
            smaller = (replace(mismatch.trial, sizes=sizes) for sizes in shapes.smaller(mismatch.trial.sizes, name))
            attempts = (trials.attempt(trial) for trial in smaller if time.monotonic() < deadline)
            mismatch = next((found for found in attempts if found and found.severity >= clearly), mismatch)
        trial = mismatch.trial
        if trial.manner and passes(Trial(trial.sizes)):
            lines.append("the same sizes pass in a plain call")
        near = shapes.near(trial.sizes)[:MAX_NEIGHBOURS]
        if sizes := next((sizes for sizes in near if passes(replace(trial, sizes=sizes))), None):
            ctx.report(passing_sizes=sizes)
            lines.append(
                f"these are the smallest sizes that were seen to fail; the nearest that pass are {describe(sizes)}"
            )
        elif near:
            lines.append("these are the smallest sizes that were seen to fail; none near them was seen to pass")
        if subject.precision.name == "fp32" and ctx.backend.native("tf32"):
            in_tf32 = Trials(ctx, replace(subject, precision=PRECISIONS["tf32"]))
            if not in_tf32.attempt(trial) and in_tf32.passed:
                lines.append(TF32)
        if passes(trial):
            lines.append("the same call passed when it was repeated, which points to a race or to unwritten memory")

    measure = worst(*mismatch.measures.values())
    ctx.report(failing_sizes=mismatch.trial.sizes, error=measure.error, limit=measure.limit)
    if origin and (handover := Handover.current):
        with suppress(OSError, ValueError):  # A full disk or a large tensor costs the script, but not the verdict.
            path = Path(handover.folder, str(time.time_ns()), f"{origin.stem}.py")
            path.parent.parent.mkdir(mode=0o700, exist_ok=True)
            path.parent.mkdir()
            path.write_text(script_for(subject, mismatch, origin, ctx.backend.device), encoding="utf-8")
            ctx.report(**{SAVED_CALL: {"path": str(path), "error": None}})
    elsewhere = "or in what torch.compile makes of it" if subject.compiled else "not in an op of torch's"
    lines.append(f"blame kernel: the fault is in the code of `{subject.library}`, {elsewhere}")
    return Failure("\n".join([*_describe(subject, mismatch), *lines]), trouble=Trouble.MODEL)


def _describe(subject: Subject, mismatch: Mismatch) -> list[str]:
    lines = [f"{subject.name} is wrong with {mismatch.trial}"]
    for name, measure in mismatch.measures.items():
        advice = ""
        if name.startswith("operand") and name not in mismatch.reference.written:
            advice = "; if that is meant, list it under `mutates`"
        elif name.startswith("gradient") and name not in mismatch.results:
            advice = "; if that is meant, give the input `grad: false`"
        lines.append(f"  {subject.label(name)}: {measure}{advice}")
    return lines
