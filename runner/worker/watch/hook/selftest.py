"""Tests the hook at start-up, since a later release of torch may change the private names that it uses."""

import warnings
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Kwargs
from runner.worker.watch.hook.kernels import Hook, Run
from runner.worker.watch.hook.keys import ChosenOps, hidden, include


def hook_works(hook: Hook, chosen: ChosenOps) -> bool:
    """Returns whether, in a few calls, the hook sees what it should and nothing else, and changes no result."""
    handler, hook.handler = hook.handler, (probe := _Probe())
    keeps_all, chosen.keeps_all = chosen.keeps_all, False
    ones = torch.ones(2, device="cpu")
    try:
        include(all_ops=True)
        results = [ones + 1]
        with hidden():
            results.append(ones + ones)
        compat.push_mode(probe)
        try:
            results.append(ones * 2)
        finally:
            compat.pop_mode()
        chosen.stop_awaiting("aten::neg")
        with warnings.catch_warnings():  # torch warns once that a kernel is laid over another.
            warnings.simplefilter("ignore")
            chosen.leave_hook(window=False)
        ones.neg()
        chosen.await_calls("aten::neg", 1)
        ones.neg()
    finally:
        include(all_ops=False, chosen_ops=False)
        hook.handler, chosen.keeps_all = handler, keeps_all
    for name in ("aten::add.Tensor", "aten::mul.Tensor", "aten::neg"):  # The job's own first calls are still to come.
        chosen.await_calls(name, 1)
    right = all(result.tolist() == [2, 2] for result in results)
    return right and probe.seen == ["aten.add.Tensor", "mode", "aten.mul.Tensor", "aten.neg.default"]


class _Probe(compat.DispatchMode):
    """Notes what it sees, both as the hook's handler and as a mode of the job."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def call(self, op: Any, args: Args, kwargs: Kwargs, run: Run) -> Any:
        self.seen.append(str(op))
        return run()

    composite = call

    def passed_unseen(self) -> None:
        pass

    def wrappers(self, tensors: list[Tensor]) -> None:
        pass

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append("mode")
        return op(*args, **(kwargs or {}))
