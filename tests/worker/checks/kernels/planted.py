"""Faults that strike one kind of call alone, as real ones do, and small sweeps to find them with."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from runner.worker.backends import open_backend
from runner.worker.checks.kernels.families import table
from runner.worker.checks.kernels.sweep import Sweep
from runner.worker.pytorch.dtypes import PRECISIONS


def swept(ops, dtype="fp32", during=None, seed=0, target="cpu"):
    sweep = Sweep(open_backend(target) if isinstance(target, str) else target, PRECISIONS[dtype], seed)
    with during or nullcontext():
        sweep.run(ops, lambda name: None)
    return sweep


def ops_named(family, name, dtype="fp32", target="cpu"):
    ops = [op for op in table(family, open_backend(target), PRECISIONS[dtype]) if op.name == name]
    assert ops, f"{family} has no op {name}"
    return ops


def caught(family, name, dtype, fault):
    """The failure of the op `name`, which must be the only thing wrong."""
    sweep = swept(ops_named(family, name, dtype), dtype, fault)
    assert list(sweep.failures) == [name]
    return sweep.failures[name]


def spoiling(change, which=0):
    """`change` edits one of the op's results in place."""

    def wrong(op, *args, **kwargs):
        results = op(*args, **kwargs)
        result = tree_leaves(args if results is None else results)[which]
        if isinstance(result, Tensor) and result.numel():
            change(result)
        return results

    return wrong


def scale(result):
    result.mul_(1.01)


def poison(result):
    result.fill_(math.nan)


def one_element(result):
    """The last one is off by a tenth of the largest."""
    result[(-1,) * result.dim()] += result.abs().max() / 10 if result.is_floating_point() else 1


def dropped(op, target, *args, **kwargs):
    """The op writes into a copy, which is lost."""
    op(target.clone(memory_format=torch.contiguous_format), *args, **kwargs)
    return target


def as_if_contiguous(tensor):
    """What a kernel reads if it takes an expanded tensor for a contiguous one, where its storage is long enough."""
    if not isinstance(tensor, Tensor) or all(tensor.stride()):
        return tensor
    if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + tensor.numel()) * tensor.itemsize:
        return tensor if tensor.stride(0) else as_if_contiguous(tensor[0]).expand_as(tensor)  # broadcast once more
    return tensor.as_strided((tensor.numel(),), (1,)).view(tensor.shape)


def transposed(tensor, *args, **kwargs):
    return tensor.dim() > 1 and tensor.stride(-1) > tensor.stride(-2)


def gapped(tensor, *args, **kwargs):
    return tensor.dim() > 0 and tensor.stride(-1) == 2


def offset(tensor, *args, **kwargs):
    return tensor.is_contiguous() and tensor.storage_offset() > 0


def channels_last(tensor, *args, **kwargs):
    return tensor.dim() == 4 and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


def longer(than, axis, operand=0):
    return lambda *args, **kwargs: args[operand].dim() >= max(axis + 1, -axis) and args[operand].shape[axis] > than
