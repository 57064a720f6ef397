"""Ops on sparse tensors are held against the same ops on dense ones."""

import pytest
import torch
from torch import nn

from runner.core.reasons.blame import Blame
from runner.core.reasons.excuses import Cause
from runner.worker.verify.op.sparse import Entries
from tests.worker.verify.planted import checked, spoiling, wrong_ops

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
HUGE = 10**6


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def coo(rows=8, columns=8, count=40, seed=0):
    """It is not coalesced, and a small one has repeated entries."""
    generator = torch.Generator().manual_seed(seed)
    indices = torch.stack([torch.randint(side, (count,), generator=generator) for side in (rows, columns)])
    return torch.sparse_coo_tensor(indices, drawn(count, seed=seed), (rows, columns))


def csr(*args, **kwargs):
    return coo(*args, **kwargs).to_sparse_csr()


def two_percent(result):
    layout = result.layout
    (result if layout is torch.strided else result._values() if result.is_sparse else result.values()).mul_(1.02)


def backward_of(function):
    leaf = coo().coalesce().requires_grad_()
    (function(leaf).to_dense() * drawn(8)).sum().backward()


def trained(table, optimizer):
    optimizer = optimizer(list(table.parameters()), lr=0.5)
    for _ in range(2):  # in the first step its state is all zeros
        (table(torch.tensor([[3, 5, 3], [7, 3, 1]])) * drawn(4)).sum().backward()
        optimizer.step()


def mean_of_neighbours():
    (torch.sparse.mm(csr().requires_grad_(), drawn(8, 3).requires_grad_(), "mean") * drawn(3)).sum().backward()


CALLS = [
    ("mul", lambda: coo() * drawn(8, 8)),
    ("mul", lambda: csr() * csr(seed=1)),
    ("mul_", lambda: coo().mul_(3)),
    ("add", lambda: drawn(8, 8) + coo()),
    ("add", lambda: torch.add(coo(), coo(seed=1), alpha=2, out=coo(count=0))),
    ("add_", lambda: csr().add_(csr(seed=1))),
    ("neg", lambda: -coo()),
    ("sin", lambda: coo().sin()),
    ("fill_", lambda: csr().fill_(3)),
    ("cat", lambda: torch.cat([coo(), coo(seed=1)], 1)),
    ("index_select", lambda: coo().index_select(0, torch.tensor([5, 1, 5]))),
    ("_coalesce", lambda: coo().coalesce()),
    ("_to_dense", lambda: coo().to_dense()),
    ("_to_sparse", lambda: drawn(4, 4, 3).to_sparse(2)),
    ("_to_sparse_bsc", lambda: drawn(2, 4, 6).to_sparse_bsc((2, 3))),
    ("mm", lambda: csr() @ drawn(8, 3)),
    ("mm", lambda: drawn(3, 8) @ coo().to_sparse_csc()),
    ("bmm", lambda: torch.stack([coo(), coo(seed=1)]).bmm(drawn(2, 8, 3))),
    ("_sparse_addmm", lambda: torch.sparse.addmm(drawn(8, 3), coo(), drawn(8, 3), beta=0.5, alpha=2)),
    ("_sparse_sparse_matmul", lambda: torch.sparse.mm(coo(), coo(seed=1))),
    ("hspmm", lambda: torch.hspmm(coo(), drawn(8, 3))),
    ("sspaddmm", lambda: torch.sspaddmm(coo(), coo(seed=1), drawn(8, 8))),
    ("_sparse_mm_reduce_impl", mean_of_neighbours),
    ("_sparse_mm_reduce_impl_backward", mean_of_neighbours),
    ("_sparse_mm_reduce_impl", lambda: torch.sparse.mm(csr(), drawn(8, 3), "amax")),
    ("sparse_sampled_addmm", lambda: torch.sparse.sampled_addmm(csr(), drawn(8, 3), drawn(3, 8))),
    ("sparse_mask", lambda: drawn(8, 8).sparse_mask(coo())),
    ("sparse_mask", lambda: coo(seed=1).sparse_mask(coo())),
    ("_sparse_mask_projection", lambda: backward_of(lambda x: x.sparse_mask(coo(seed=1)))),
    ("_sparse_sum", lambda: torch.sparse.sum(coo(), 1)),
    ("_sparse_sum_backward", lambda: backward_of(lambda x: torch.sparse.sum(x, 1))),
    ("_sparse_softmax", lambda: torch.sparse.softmax(coo(), 1)),
    ("_sparse_log_softmax", lambda: torch.sparse.log_softmax(coo(), 0)),
    ("_sparse_softmax_backward_data", lambda: backward_of(lambda x: torch.sparse.softmax(x, 1))),
    ("_sparse_log_softmax_backward_data", lambda: backward_of(lambda x: torch.sparse.log_softmax(x, 1))),
    ("add_", lambda: trained(nn.Embedding(10, 4, sparse=True), torch.optim.SGD)),
    ("sparse_mask", lambda: trained(nn.Embedding(10, 4, sparse=True), torch.optim.SparseAdam)),
    ("_embedding_bag_backward", lambda: trained(nn.EmbeddingBag(10, 4, sparse=True), torch.optim.SparseAdam)),
]


def assert_checked(op, work):
    healthy = checked(work)
    unchecked = {name: why for name, why in healthy.why_not.items() if why.cause is not Cause.RANDOM}
    assert (healthy.faults, unchecked) == ([], {})
    if f"aten.{op}" not in healthy.compared and op == "_embedding_bag_backward":
        pytest.skip("this torch makes it of other ops")
    faults = checked(work, spoiling(op, two_percent)).faults
    assert [(fault.op, fault.verdict.blame) for fault in faults] == [(f"aten.{op}", Blame.KERNEL)]


@pytest.mark.parametrize(("op", "work"), CALLS, ids=[op for op, _ in CALLS])
def test_two_percent_fails_and_a_healthy_op_passes(op, work):
    assert_checked(op, work)


@pytest.mark.parametrize(
    ("op", "work"),
    [
        ("mul", lambda x: x * 3),
        ("add_", lambda x: x.clone().add_(x)),
        ("_coalesce", lambda x: x.coalesce()),
        ("_to_sparse_csr", lambda x: x.to_sparse_csr()),
        ("_sparse_softmax", lambda x: torch.sparse.softmax(x, 1)),
        ("_sparse_addmm", lambda x: torch.sparse.mm(x, drawn(HUGE, 2))),
        ("add_", lambda x: trained(nn.Embedding(HUGE, 4, sparse=True), torch.optim.SGD)),
    ],
)
def test_a_huge_tensor_is_checked_in_part(op, work):
    x = coo(HUGE, HUGE, 3000)  # 4 TB as a dense one
    assert_checked(op, lambda: work(x))


def test_a_huge_call_that_cannot_be_cut_is_too_large():
    x = coo(HUGE, HUGE)
    assert checked(lambda: torch.cat([x, x])).why_not["aten.cat"].cause is Cause.TOO_LARGE


@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "bsc"])
def test_the_entries_of_a_batched_hybrid_tensor_add_up_to_it(layout):
    dense = drawn(2, 3, 4, 6, 5) * (drawn(4, 6, 1) > 0)
    blocks = (2, 3) if layout.startswith("b") else None
    sparse = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks, dense_dim=1)
    assert torch.equal(Entries.of(sparse, HUGE).dense()[0], dense)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("values", [drawn(9000), torch.full([9000], 0.1), torch.cat([drawn(4500), -drawn(4500)])])
def test_many_entries_in_one_place_raise_no_alarm(values, dtype):
    x = torch.sparse_coo_tensor(torch.arange(9000)[None] % 3, values.to(dtype), [4])
    assert wrong_ops(lambda: (x.coalesce(), x.to_dense(), x.abs(), x.floor(), torch.ones(4, dtype=dtype).add_(x))) == []


def test_an_outlier_excuses_no_other_value():
    x = coo().coalesce()
    x._values()[0] = 1e6
    assert wrong_ops(lambda: x * 3, spoiling("mul", lambda result: result._values()[1:].mul_(1.02))) == ["mul"]


def test_an_infinity_is_not_multiplied_where_nothing_is_stored():
    x = torch.eye(4).to_sparse()
    assert wrong_ops(lambda: x * torch.eye(4).reciprocal()) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda indices: indices[0, :1].fill_(99), "out of bounds"), (torch.Tensor.zero_, "repeated or out of order")],
)
def test_malformed_indices_fail(change, words):
    (fault,) = checked(lambda: coo().coalesce(), spoiling("_coalesce", lambda x: change(x._indices()))).faults
    assert words in str(fault.measures[0])
