"""Calling an op and then its backward pass, in the same way for the device and for the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.worker.checks.kernels.table import Sample
from runner.worker.verify.op import Results


class Call:
    """Making one runs the forward pass. What is not a tensor is no result."""

    def __init__(self, op: Callable[..., Any], sample: Sample, operands: Sequence[Tensor], backward: bool) -> None:
        self._leaves = {
            position: tensor.detach().requires_grad_()
            for position, (tensor, operand) in enumerate(zip(operands, sample.operands, strict=True))
            if backward and operand.gradient
        }
        returned = op(*(self._leaves.get(at, tensor) for at, tensor in enumerate(operands)), **sample.options)
        named = {"output": returned}
        if isinstance(returned, (tuple, list)):
            named = {f"output {number}": output for number, output in enumerate(returned)}
        self.outputs = {name: output.detach() for name, output in named.items() if isinstance(output, Tensor)}
        self.live = {name: named[name] for name in self.outputs if named[name].requires_grad}

    def gradients(self, upstream: Results) -> Results:
        """Those of the operands that get one, given the gradients of the live outputs."""
        outputs = {name: output for name, output in self.live.items() if name in upstream}
        if not outputs or not self._leaves:
            return {}
        seeds, leaves = [upstream[name] for name in outputs], list(self._leaves.values())
        found = torch.autograd.grad(list(outputs.values()), leaves, seeds, allow_unused=True)
        pairs = zip(self._leaves, found, strict=True)
        return {f"gradient of operand {at}": gradient for at, gradient in pairs if gradient is not None}
