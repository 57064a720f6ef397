"""Verifies a suite's model on the target. `verdict.py` has the steps in order."""

from runner.worker.verify.model.against import explain_difference, with_weights_of_reference
from runner.worker.verify.model.case_references import suite_references
from runner.worker.verify.model.compiled import CompilerError, Miscompiled, judge_compiled, verify_compiled_parts
from runner.worker.verify.model.gradients import missing_gradients
from runner.worker.verify.model.graph_checks import GraphChecks
from runner.worker.verify.model.inconclusive import (
    measure_to_report,
    skip_if_digits_are_lost,
    skip_if_trivial,
    why_pass_is_inconclusive,
)
from runner.worker.verify.model.observer import PassObserver, judge_with_decisions, record_decisions, run_observed
from runner.worker.verify.model.on_target import on_device, require_supported, run_pass, unrepeated_nan
from runner.worker.verify.model.overflow import fp16_overflow
from runner.worker.verify.model.verdict import CheckOptions, ModelRun, report_error
