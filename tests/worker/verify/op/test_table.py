"""The table of what is special about each op."""

import pytest
import torch

from runner.worker.verify.op import Kind, table, traits_of
from runner.worker.verify.op.pieces.axes import SPLITTERS
from runner.worker.verify.op.row import Cut, Row, Saved
from runner.worker.verify.op.traits import dense_traits_of

aten = torch.ops.aten


@pytest.fixture
def strict(monkeypatch):
    monkeypatch.setattr(table, "FIRST_UNKNOWN_TORCH", "99")


def test_every_name_is_an_op(strict):
    assert table.resolve(table.TABLE).keys() >= table.NOT_IN_EVERY_TORCH


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="only this version has every op of the table")
def test_so_is_each_name_that_some_versions_lack(monkeypatch):
    monkeypatch.setattr(table, "NOT_IN_EVERY_TORCH", set())
    table.resolve(table.TABLE)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"mm admm": Row()}, "admm, which is not in torch.ops.aten"),
        ({"mm": Row(saved=Saved("admm", "_"))}, "admm, which is not in torch.ops.aten"),
        ({"mm addmm": Row(), "addmm": Row()}, "addmm has two rows"),
    ],
)
def test_a_typo_or_a_second_row_is_refused(strict, rows, message):
    with pytest.raises(LookupError, match=message):
        table.resolve(rows)


def test_a_later_torch_may_remove_an_op(monkeypatch):
    monkeypatch.setattr(table, "FIRST_UNKNOWN_TORCH", "2.0")
    assert "removed" in table.resolve({"removed": Row()})


def test_a_row_covers_every_form_of_its_op():
    for op in (aten.add.Tensor, aten.add.out, aten.add_.Scalar, aten._foreach_add_.List):
        assert traits_of(op).cancels
    assert not traits_of(aten.sin.default).cancels


def test_a_sparse_op_takes_the_row_of_its_dense_analogue():
    traits = dense_traits_of(aten.hspmm.default)
    assert (traits.packet, traits.cut, traits.kind) == ("aten.hspmm", Cut.MATMUL, Kind.SUMMING)


def test_every_way_to_cut_has_a_function():
    assert SPLITTERS.keys() == set(Cut)
