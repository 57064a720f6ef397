"""Verifies a suite's model on the target. `verdict.py` has the steps in order."""

from runner.worker.verify.model.gradients import gradient_values, missing_gradients
from runner.worker.verify.model.inconclusive import (
    measure_to_report,
    skip_if_digits_are_lost,
    skip_if_trivial,
    why_ops_are_inconclusive,
    why_pass_is_inconclusive,
)
from runner.worker.verify.model.observer import (
    PassObserver,
    judge_with_decisions,
    record_decisions,
    run_observed,
    same_outputs,
)
from runner.worker.verify.model.on_target import (
    arithmetic_of,
    autocast_for,
    copied_to_host,
    on_device,
    require_autocast,
    require_supported,
    run_pass,
    unrepeated_nan,
)
from runner.worker.verify.model.overflow import fp16_overflow
from runner.worker.verify.model.verdict import CheckOptions, report_error, run_model, verify_pass
