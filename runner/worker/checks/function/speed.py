"""Times the function against its reference, both on the target and in the dtype of the case."""

import statistics

import torch

from runner.core.contract import Context
from runner.worker.checks.function.first_call import operands_on
from runner.worker.checks.function.inputs import Sizes
from runner.worker.checks.function.subject import Function, Subject
from runner.worker.checks.shared.pacing import submit, timed

# The two take turns for this many rounds, so that a change in the machine's load meets both.
ROUNDS = 5
# A round has as many calls as fit into these seconds, so that waiting for the device is a small part of it.
ROUND_SECONDS, MAX_CALLS = 0.01, 100


def speedup(ctx: Context, subject: Subject, sizes: Sizes, backward: bool) -> float:
    """Returns the reference's time over the function's."""
    operands = operands_on(ctx.backend.device, subject, sizes, ctx.seed, grad=backward)
    arguments = subject.inputs.arguments(operands, sizes)
    leaves = [operand for operand in operands if operand.requires_grad]

    def run(function: Function, calls: int) -> None:
        for _ in range(calls):
            if backward:
                named = subject.outputs_of(function, operands, sizes)
                outputs = [named[name] for name in subject.differentiable if named[name].requires_grad]
                torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)), allow_unused=True)
            else:
                arguments.call(function)
            submit(ctx.backend)

    def seconds(function: Function, calls: int = 1) -> float:
        return timed(ctx.backend, lambda: run(function, calls))

    pair = subject.function, subject.reference
    for function in pair:
        seconds(function)  # The first call may compile.
    calls = max(1, min(MAX_CALLS, int(ROUND_SECONDS / max(map(seconds, pair)))))
    ratios = [seconds(subject.reference, calls) / seconds(subject.function, calls) for _ in range(ROUNDS)]
    return float(f"{statistics.median(ratios):.3g}")
