"""The op checker: a dispatch mode that checks each op as it runs, and the report of what it found."""

from runner.worker.verify.checker.kernel_gradients import BackwardPlan
from runner.worker.verify.checker.kernels import using_references
from runner.worker.verify.checker.known_faults import known_excuses, platform_of
from runner.worker.verify.checker.mode import MAX_TRIES, OpChecker, call_signature
from runner.worker.verify.checker.tally import MAX_FAULTS, OpFault, OpTally
