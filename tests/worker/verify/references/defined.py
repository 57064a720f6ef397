"""Holds each op that has a definition against it, for the tests and for benchmarks/definitions.py."""

from collections import Counter
from contextlib import nullcontext

import torch
from torch import Tensor

from runner.worker.pytorch.compat import DispatchMode, tree_leaves, tree_map_only
from runner.worker.verify.references.definitions import NoReference, definition_of
from runner.worker.verify.references.registry import written_by


def widened(tensor):
    if tensor.layout is not torch.strided:
        raise NoReference("sparse")
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()


def assert_defined(found, defined, tolerance=1e-9, side=False):
    if isinstance(defined, (tuple, list)):
        for at, pair in enumerate(zip(found, defined, strict=True)):
            assert_defined(*pair, tolerance, side=at > 0)
    elif defined is not None and defined.is_nested:
        assert_defined(found.unbind(), defined.unbind(), tolerance)
    elif defined is not None and not (side and (found is None or not found.numel())):
        found = found.detach().to(defined.dtype)
        size = float(found.abs().nan_to_num(0, 0, 0).max()) if found.numel() and found.is_floating_point() else 0
        torch.testing.assert_close(found, defined, rtol=tolerance, atol=tolerance * max(size, 0.01), equal_nan=True)


class Compared(DispatchMode):
    def __init__(self, tolerance=1e-9, around=nullcontext):
        super().__init__()
        self.around = around
        self.tolerance, self.calls, self.refusals, self.disagreements = tolerance, Counter(), Counter(), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not (definition := definition_of(op)):
            return op(*args, **kwargs)
        try:
            copies = tree_map_only(Tensor, widened, (args, kwargs))
        except NoReference:
            return op(*args, **kwargs)
        returned, name = op(*args, **kwargs), op.name().removeprefix("aten::")
        try:
            with self.around():
                defined = definition(*copies, "cpu")
            assert_defined(returned, defined, self.tolerance)
            # This holds what it writes, and shows that it changes nothing else.
            written = set(map(id, written_by(op, args, kwargs)))
            for own, copy in zip(tree_leaves((args, kwargs)), tree_leaves(copies), strict=True):
                if isinstance(own, Tensor) and own.dtype is not torch.uint8:  # a workspace
                    assert_defined(own, copy, self.tolerance * (id(own) in written or self.around is not nullcontext))
        except NoReference as reason:
            self.refusals[str(reason)] += 1
            return returned
        except Exception as error:
            given = tree_map_only(Tensor, lambda t: "nested" if t.is_nested else f"T{list(t.shape)}", (args, kwargs))
            self.disagreements.append((name, f"{given}: {' '.join(repr(error).split())[:300]}"))
        self.calls[name] += 1
        return returned


def backward(outputs):
    tensors = [out for out in tree_leaves(outputs) if isinstance(out, Tensor) and out.requires_grad]
    if tensors:
        sum((out * torch.randn_like(out)).sum().real for out in tensors).backward(retain_graph=True)
