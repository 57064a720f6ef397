"""Runs a whole function or model in float64 on the CPU, exactly or with simulated rounding."""

from runner.worker.verify.float64.decisions import (
    INDEX_FUNCTIONS,
    INPUT_OF,
    NON_SMOOTH,
    ROUNDING_FUNCTIONS,
    Decisions,
    DivergedInputs,
)
from runner.worker.verify.float64.heap import keep_heap, trim_heap
from runner.worker.verify.float64.lazy import Deferred, Lazy
from runner.worker.verify.float64.passes import (
    BUFFER,
    ContextFactory,
    DeviceUse,
    Float64Pass,
    Pass,
    PassOptions,
    buffers_of,
    changed_buffers,
    forward_and_backward,
    loss_weights,
    trainable,
    weighted_loss,
)
from runner.worker.verify.float64.reference import float64_reference, gradient_check, in_float64
from runner.worker.verify.float64.requested_dtypes import HALVES, autocast_dtype, coarsest
from runner.worker.verify.float64.rounding import Rounding
