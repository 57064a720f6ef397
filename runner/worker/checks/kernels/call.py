"""Calls an op and then its backward pass, in the same way for the device and for the reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runner.worker.checks.kernels.table import OpFunction, Sample
from runner.worker.verify.op import Results


class SampleCall:
    """One call of an op. The constructor runs the forward pass, and ignores any output that is not a tensor."""

    def __init__(self, function: OpFunction, sample: Sample, operands: Sequence[Tensor], backward: bool) -> None:
        self._leaves = {
            position: tensor.detach().requires_grad_()
            for position, (tensor, operand) in enumerate(zip(operands, sample.operands, strict=True))
            if backward and operand.gradient
        }
        arguments = [self._leaves.get(position, tensor) for position, tensor in enumerate(operands)]
        returned = function(*arguments, **sample.options)
        named = {"output": returned}
        if isinstance(returned, (tuple, list)):
            named = {f"output {number}": output for number, output in enumerate(returned)}
        tensors = {name: output for name, output in named.items() if isinstance(output, Tensor)}
        self.outputs = {name: output.detach() for name, output in tensors.items()}
        self.differentiable = {name: output for name, output in tensors.items() if output.requires_grad}

    def gradients(self, upstream: Results) -> Results:
        """Returns the gradients of the operands, given the upstream gradients of the differentiable outputs."""
        names = [name for name in self.differentiable if name in upstream]
        if not names or not self._leaves:
            return {}
        outputs = [self.differentiable[name] for name in names]
        leaves = list(self._leaves.values())
        found = torch.autograd.grad(outputs, leaves, [upstream[name] for name in names], allow_unused=True)
        pairs = zip(self._leaves, found, strict=True)
        return {f"gradient of operand {at}": gradient.detach() for at, gradient in pairs if gradient is not None}
