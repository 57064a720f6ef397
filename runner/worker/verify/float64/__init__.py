"""Runs a whole function or model in float64 on the CPU, exactly or with simulated rounding."""

from runner.worker.verify.float64.decisions import INPUT_OF, NON_SMOOTH, Decisions
from runner.worker.verify.float64.graph_decisions import recording_decisions
from runner.worker.verify.float64.lazy import Deferred, Lazy
from runner.worker.verify.float64.own_kernels import TARGET, KernelIsItsOwnReference
from runner.worker.verify.float64.passes import (
    BUFFER,
    INPUT,
    BufferSnapshot,
    DeviceUse,
    Float64Pass,
    Pass,
    PassOptions,
    forward_and_backward,
)
from runner.worker.verify.float64.reference import float64_reference, gradient_check, in_float64
from runner.worker.verify.float64.rounding import Rounding
from runner.worker.verify.float64.upcast import UPCAST, float64_functions
