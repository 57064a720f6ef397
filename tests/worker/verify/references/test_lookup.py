"""The lookup from an op to its reference."""

import pytest
import torch

from runner.accelerators.arithmetic import IEEE
from runner.worker.verify.op import CallCheck, Role, traits_of
from runner.worker.verify.references import Source, reference_of
from runner.worker.verify.references.registry import REFERENCES, Reference, register, registered

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("op", "on_sparse", "source"),
    [
        (aten.gelu.default, False, Source.DEFINITION),
        (aten.gelu_.default, False, Source.DEFINITION),
        (aten.gelu.out, False, Source.KERNEL),
        (aten.native_dropout.default, False, Source.DROPOUT),
        (torch.ops.quantized.linear_dynamic.default, False, Source.QUANTISED),
        (aten.fill_.Scalar, True, Source.SPARSE),
        (aten.fill_.Scalar, False, Source.KERNEL),
        (aten._embedding_bag_backward.default, True, Source.SPARSE),
        (aten._embedding_bag_backward.default, False, Source.DEFINITION),
        (aten.add.Tensor, True, Source.KERNEL),
    ],
    ids=str,
)
def test_each_kind_of_op_finds_its_reference(op, on_sparse, source):
    assert reference_of(op, on_sparse).source is source


@pytest.fixture
def custom_op():
    library = torch.library.Library("lookup_test", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x + x, "CPU")
    yield torch.ops.lookup_test.twice.default
    del REFERENCES["lookup_test::twice", False]
    registered.cache_clear()


def test_a_custom_op_is_checked_once_it_has_a_reference(custom_op):
    register("lookup_test::twice", Reference(Source.DEFINITION, lambda op, args, kwargs, context: 2 * args[0]))
    assert traits_of(custom_op).role is Role.COMPUTES
    x = torch.randn(100)
    for factor, is_wrong in ((1, False), (1.01, True)):
        check = CallCheck(traits_of(custom_op), (x,), {}, x.device, IEEE)
        check.judge(custom_op(x) * factor)
        assert check.informative
        assert bool(check.wrong) is is_wrong
