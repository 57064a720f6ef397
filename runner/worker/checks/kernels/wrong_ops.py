"""Finds the ATen op behind a failed sample, by running the sample again under the op checker.

The sweep judges a whole function with its gradients, so it cannot say which kernel is wrong. The op checker judges
each ATen call on its own inputs. It only adds to a failure. If it finds no wrong call, as when a kernel overwrote
memory outside its result or was wrong only once, the failure of the sweep stands as it is.
"""

import warnings
from contextlib import suppress
from dataclasses import replace

from runner.core.contract import Context
from runner.core.reasons.blame import Blame
from runner.worker.checks.kernels.device_run import DeviceRun
from runner.worker.checks.kernels.sweep import Sweep
from runner.worker.verify.checker import OpChecker, OpFault, known_excuses
from runner.worker.verify.explain import CallSite


def find_wrong_ops(ctx: Context, sweep: Sweep) -> list[OpFault]:
    """Returns the distinct ATen ops that are wrong in the samples which the sweep's failure describes."""
    found = [_first_wrong_op(ctx, sweep, run) for run in sweep.failed_runs]
    # Blaming a setting clears the machine, so a setting is blamed only if it explains all of these samples.
    not_from_a_setting = [fault for fault in found if not _blames_a_setting(fault)]
    by_op: dict[str, OpFault] = {}
    for fault in not_from_a_setting or found:
        if fault:
            by_op.setdefault(fault.op, fault)
    return list(by_op.values())


def _first_wrong_op(ctx: Context, sweep: Sweep, run: DeviceRun) -> OpFault | None:
    ctx.progress(run.op.name)
    checker = OpChecker(
        lambda device: device.type == ctx.backend.device.type,
        sweep.arithmetic,
        every=True,
        # The sweep has found that no known fault explains this sample, so one must not be named as its cause.
        excuses=lambda mismatch: known_excuses(sweep.platform, mismatch.finding),
    )
    with suppress(Exception), ctx.backend.float32(), warnings.catch_warnings(), checker:
        warnings.simplefilter("ignore")
        run.launch()
    run.forget()
    if not checker.faults:
        return None
    return replace(checker.faults[0], source=CallSite())  # No line of the user's code made this call.


def _blames_a_setting(fault: OpFault | None) -> bool:
    return fault is not None and fault.blame is Blame.SETTING
