"""Planting a fault in any result of an op, for the tests of solvers and of sparse ops."""

import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch

from runner.worker.faults.replacing import replacing
from runner.worker.pytorch import compat
from runner.worker.verify.checker.mode import OpChecker
from runner.worker.verify.op.traits import traits_of


def checked(work, fault=None):
    torch.manual_seed(0)
    with fault or nullcontext(), OpChecker(lambda device: True) as checker:
        work()
    return checker


def wrong_ops(work, fault=None):
    return [found.op.removeprefix("aten.") for found in checked(work, fault).faults]


def spoiling(name, change, result=0):
    """`change` alters that result of the op in place."""

    def wrong(op, /, *args, **kwargs):
        returned = op(*args, **kwargs)
        change(list(traits_of(op).results(args, kwargs, returned).values())[result])
        return returned

    return replacing(name, wrong)


@contextmanager
def in_the_kernel(name, change):
    """The CPU's own kernel is wrong, in every dtype and for the checker too."""
    if not hasattr(torch.library, "get_kernel"):
        pytest.skip("this torch cannot wrap a kernel")
    library, real = torch.library.Library("aten", "IMPL"), torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys, *args, **kwargs):
        change(returned := real.call_boxed(keys, *args, **kwargs))
        return returned

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(name, kernel, "CPU", with_keyset=True)
    try:
        yield
    finally:
        compat.remove_kernels(library)
