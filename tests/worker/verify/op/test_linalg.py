"""Solvers, inverses and factorisations are held to their equations."""

import math

import pytest
import torch
from torch import linalg

from runner.accelerators.arithmetic import IEEE
from runner.core.reasons.excuses import Cause
from runner.worker.verify.op.call import OpCall
from runner.worker.verify.op.pieces import cutting
from runner.worker.verify.op.traits import traits_of
from tests.worker.verify.planted import checked, in_the_kernel, spoiling, wrong_ops

ATEN = torch.ops.aten
DTYPES = [torch.float32, torch.complex64]


def drawn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def sides(a, count=2):
    return drawn(*a.shape[:-1], count, dtype=a.dtype, seed=1)


def definite(a):
    return a @ a.mH + (a.abs().square().sum(-1) / 8).diag_embed()


def with_garbage(a):
    """Its upper triangle is not to be read."""
    return a.tril() + torch.full_like(a, math.nan).triu(1)


def lstsq(driver, rows=slice(None), columns=slice(4)):
    return lambda a: linalg.lstsq(a[..., rows, columns], sides(a)[..., rows, :], driver=driver)


def solve_into(a):
    outs = [a.new_empty(0), a.new_empty(0, dtype=torch.int32)]
    return linalg.solve_ex(a, sides(a), out=outs)


GELSY = lstsq("gelsy")
# The op, how to call it on a batch of square matrices, and its results that have values.
CALLS = [
    ("_linalg_svd", lambda a: linalg.svd(a[..., :4]), [0, 1, 2]),
    ("_linalg_svd", lambda a: linalg.svd(a[..., :4, :], full_matrices=False), [0, 1, 2]),
    ("_linalg_svd", linalg.svdvals, [1]),
    ("_linalg_eigh", lambda a: linalg.eigh(with_garbage(a + a.mH)), [0, 1]),
    ("_linalg_eigh", lambda a: linalg.eigvalsh(with_garbage(a + a.mH).mT, "U"), [0]),
    ("linalg_eig", linalg.eig, [0, 1]),
    ("_linalg_eigvals", lambda a: ATEN._linalg_eigvals(a), [0]),
    ("linalg_qr", lambda a: linalg.qr(a[..., :4], mode="complete"), [0, 1]),
    ("linalg_qr", lambda a: linalg.qr(a, mode="r"), [1]),
    ("linalg_qr", lambda a: linalg.qr(a, out=(a.new_empty(0), a.new_empty(0))), [0, 1]),
    ("geqrf", lambda a: torch.geqrf(a[..., :4]), [0, 1]),
    ("linalg_lu", lambda a: linalg.lu(a[..., :4]), [0, 1, 2]),
    ("linalg_lu_factor_ex", lambda a: linalg.lu_factor_ex(a[..., :4, :]), [0]),
    ("linalg_ldl_factor_ex", lambda a: linalg.ldl_factor_ex(with_garbage(a + a.mH), hermitian=True), [0]),
    ("linalg_cholesky_ex", lambda a: linalg.cholesky_ex(with_garbage(definite(a))), [0]),
    ("linalg_cholesky_ex", lambda a: linalg.cholesky_ex(definite(a), upper=True), [0]),
    ("_linalg_slogdet", linalg.slogdet, [0, 1, 2]),
    ("_linalg_det", lambda a: linalg.det(a[..., :3, :3]), [0, 1]),
    ("_linalg_solve_ex", lambda a: linalg.solve(a, sides(a)), [0, 1]),
    ("_linalg_solve_ex", lambda a: linalg.solve(a.mT, sides(a)[..., 0]), [0, 1]),
    ("_linalg_solve_ex", lambda a: linalg.solve(a, sides(a).mT, left=False), [0, 1]),
    ("_linalg_solve_ex", solve_into, [0]),
    ("linalg_lu_solve", lambda a: linalg.lu_solve(*linalg.lu_factor(a), sides(a).mT, left=False, adjoint=True), [0]),
    ("linalg_ldl_solve", lambda a: linalg.ldl_solve(*linalg.ldl_factor(a + a.mT), sides(a)), [0]),
    ("linalg_solve_triangular", lambda a: linalg.solve_triangular(with_garbage(a), sides(a), upper=False), [0]),
    ("triangular_solve", lambda a: torch.triangular_solve(sides(a), a, transpose=True), [0, 1]),
    ("cholesky_solve", lambda a: torch.cholesky_solve(sides(a), with_garbage(linalg.cholesky(definite(a)))), [0]),
    ("cholesky_inverse", lambda a: torch.cholesky_inverse(linalg.cholesky(definite(a)).mH, upper=True), [0]),
    ("linalg_inv_ex", linalg.inv, [0]),
    ("linalg_pinv", lambda a: linalg.pinv(a[..., :4]), [0]),
    ("linalg_pinv", lambda a: linalg.pinv(with_garbage(a + a.mH), rtol=0.1, hermitian=True), [0]),
    ("linalg_lstsq", lstsq("gels"), [0, 1]),
    ("linalg_lstsq", lstsq("gels", slice(4), slice(None)), [0]),
    ("linalg_lstsq", GELSY, [0]),
    ("linalg_lstsq", lstsq("gelsd"), [0, 1, 3]),
    ("linalg_lstsq", lstsq("gelss", slice(4), slice(None)), [0, 3]),
]
each_call = pytest.mark.parametrize(("op", "work", "results"), CALLS, ids=[call[0] for call in CALLS])
pytestmark = pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")


@pytest.fixture(autouse=True)
def _no_blame(monkeypatch):
    monkeypatch.setattr("runner.worker.verify.checker.tally.find_blame", lambda check: None)


def first_matrix(result):
    result[0] *= 1.02


@each_call
@pytest.mark.parametrize("dtype", DTYPES)
def test_two_percent_in_any_result_fails_beside_a_matrix_that_is_a_million_times_larger(op, work, results, dtype):
    a = drawn(3, 6, 6, dtype=dtype) * torch.tensor([1, 1e6, 1])[:, None, None]
    healthy = checked(lambda: work(a))
    assert (healthy.faults, healthy.why_not.get(f"aten.{op}"), healthy.compared[f"aten.{op}"]) == ([], None, 1)
    for result in results:
        assert op in wrong_ops(lambda: work(a), spoiling(op, first_matrix, result)), result


@pytest.mark.parametrize("outlier", [(2, slice(None)), (slice(None), 2)], ids=["row", "column"])
@pytest.mark.parametrize(
    ("op", "work"),
    [
        ("_linalg_solve_ex", lambda a: linalg.solve(a, sides(a))),
        ("linalg_inv_ex", linalg.inv),
        ("linalg_lu_factor_ex", linalg.lu_factor),
        ("linalg_cholesky_ex", lambda a: linalg.cholesky(a.square().sum(-1).diag_embed() + a @ a.mT)),
        ("linalg_solve_triangular", lambda a: linalg.solve_triangular(a, sides(a), upper=True)),
    ],
)
def test_a_huge_row_or_column_excuses_no_other(op, work, outlier):
    a = drawn(6, 6)
    a[outlier] *= 1e6
    healthy = checked(lambda: work(a))
    assert (healthy.faults, healthy.unchecked.keys() - {"aten.randn"}) == ([], set())
    assert wrong_ops(lambda: work(a), spoiling(op, lambda result: result[4:].mul_(1.02))) == [op]


def test_small_singular_values_that_are_lost_beside_a_huge_one_are_not_verified():
    a = drawn(6, 6)
    a[2] *= 1e7
    found = checked(lambda: linalg.svdvals(a), spoiling("_linalg_svd", lambda values: values[1:].mul_(1.02), 1))
    assert found.why_not["aten._linalg_svd"].cause is Cause.ILL_CONDITIONED


def hard_matrices(size):
    a, steps = drawn(size, size), torch.arange(size)
    yield from (a * 0, a * 0 + 0.1, a * 1e20, a * 1e-20, a[:, :3] @ a[:3], a.triu() + 1e-10 * a)
    yield from (a * torch.logspace(0, -6, size), 1 / (1 + steps + steps[:, None]), a.index_fill(1, steps[:1], 0))


@each_call
def test_a_healthy_kernel_passes_on_singular_and_badly_scaled_matrices(op, work, results):
    def attempt(a):
        try:
            work(a)
        except RuntimeError as error:  # torch refuses some of these
            assert "linalg" in str(error) or "singular" in str(error)

    if work is not GELSY:  # torch does not reset that driver's pivots, so it is really wrong for these
        assert [wrong_ops(lambda a=a: attempt(a)) for a in hard_matrices(12)] == [[]] * 9


@each_call
def test_empty_batches_pass(op, work, results):
    found = checked(lambda: work(torch.empty(0, 6, 6)))
    assert (found.faults, found.why_not.get(f"aten.{op}")) == ([], None)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "work",
    [linalg.svd, linalg.eig, linalg.qr, linalg.lu, linalg.slogdet, linalg.inv, linalg.pinv, lstsq("gelsd")],
)
def test_backward_passes_are_checked_and_pass(work, dtype):
    a = drawn(2, 6, 6, dtype=dtype).requires_grad_()
    found = checked(lambda: sum(t.abs().square().sum() for t in work(a) if t.requires_grad).backward())
    assert (found.faults, found.unchecked.keys() - {"aten.randn"}) == ([], set())


def test_a_wrong_solve_in_a_backward_pass_fails():
    a = drawn(6, 6).requires_grad_()
    fault = spoiling("linalg_lu_solve", lambda result: result.mul_(1.02))
    assert wrong_ops(lambda: linalg.solve(a, sides(a)).sum().backward(), fault) == ["linalg_lu_solve"]


@pytest.mark.parametrize(
    ("op", "work", "result"),
    [("_linalg_svd", linalg.svdvals, 1), ("_linalg_svd", linalg.pinv, 1), ("_linalg_eigh", linalg.eigvalsh, 0)],
)
def test_a_fault_that_float64_shares_fails(op, work, result):
    with in_the_kernel(op, lambda results: results[result].mul_(1.02)):
        assert wrong_ops(lambda: work(drawn(6, 6)))


def test_a_solution_that_proves_nothing_is_inconclusive_though_its_factors_are_right():
    a = drawn(8, 3) @ drawn(3, 8, seed=1)
    assert checked(lambda: linalg.solve(a, sides(a))).why_not["aten._linalg_solve_ex"].cause is Cause.ILL_CONDITIONED


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_garbage_cannot_set_its_own_limit(value):
    a = drawn(6, 6)
    for op, work in [("_linalg_solve_ex", lambda: linalg.solve(a, sides(a))), ("linalg_inv_ex", a.inverse)]:
        assert wrong_ops(work, spoiling(op, lambda result: result[0, :1].fill_(value))) == [op]


def test_a_nan_excuses_only_its_own_matrix_or_column():
    a, b = drawn(3, 6, 6), drawn(3, 6, 4)
    a[1, 0, 0] = b[0, 0, 3] = math.nan
    assert wrong_ops(lambda: linalg.solve_ex(a, b)) == []
    assert wrong_ops(lambda: linalg.solve_ex(a, b), spoiling("_linalg_solve_ex", first_matrix)) == ["_linalg_solve_ex"]


def test_least_squares_must_find_the_rank_and_the_least_norm():
    a = drawn(9, 4)
    a[:, 3] = a[:, 0]

    def work():
        return linalg.lstsq(a, sides(a), driver="gelsd")

    assert wrong_ops(work) == []
    along_the_null_space = spoiling("linalg_lstsq", lambda x: x.add_(torch.tensor([[0.01], [0], [0], [-0.01]])))
    assert "least norm" in str(checked(work, along_the_null_space).faults[0].measures[0])
    for change in (-1, 1):
        assert wrong_ops(work, spoiling("linalg_lstsq", lambda rank, by=change: rank.add_(by), 2))


@pytest.mark.parametrize(
    ("op", "work", "result", "change"),
    [
        ("linalg_lu_factor_ex", linalg.lu_factor_ex, 1, lambda pivots: pivots.fill_(6)),
        ("linalg_lu_factor_ex", linalg.lu_factor_ex, 2, lambda info: info.fill_(1)),
        ("linalg_inv_ex", linalg.inv_ex, 1, lambda info: info.fill_(1)),
        ("linalg_inv_ex", linalg.inv_ex, 0, torch.Tensor.zero_),
        ("linalg_cholesky_ex", lambda a: linalg.cholesky_ex(definite(a)), 1, lambda info: info.fill_(1)),
        ("linalg_cholesky_ex", lambda a: linalg.cholesky_ex(definite(a)), 0, torch.Tensor.neg_),
        ("_linalg_det", linalg.det, 0, torch.Tensor.neg_),
        ("_linalg_eigh", linalg.eigvalsh, 0, lambda values: values.copy_(values.flip(0))),
        ("_linalg_eigvals", ATEN._linalg_eigvals, 0, lambda values: values.copy_(values.real)),
    ],
)
def test_wrong_pivots_flags_signs_and_orders_fail(op, work, result, change):
    assert wrong_ops(lambda: work(drawn(6, 6)), spoiling(op, change, result)) == [op]


def test_two_percent_in_the_pseudoinverse_of_an_ill_conditioned_matrix_fails():
    a = linalg.qr(drawn(16, 16)).Q * torch.logspace(0, -4, 16) @ linalg.qr(drawn(16, 16, seed=1)).Q
    assert wrong_ops(lambda: linalg.pinv(a)) == []
    assert wrong_ops(lambda: linalg.pinv(a), spoiling("linalg_pinv", lambda x: x.mul_(1.02))) == ["linalg_pinv"]


def test_other_signs_of_eigenvectors_are_right():
    assert wrong_ops(lambda: linalg.eigh(drawn(6, 6)), spoiling("_linalg_eigh", lambda v: v[:, 2].neg_(), 1)) == []


def test_a_large_batch_is_checked_in_pieces(monkeypatch):
    monkeypatch.setattr(cutting, "PIECE", 512)
    a, fault = drawn(64, 6, 6), spoiling("_linalg_solve_ex", lambda x: x[50].mul_(1.02))
    assert wrong_ops(lambda: linalg.solve(a, sides(a))) == []
    assert "in the part from" in checked(lambda: linalg.solve(a, sides(a)), fault).faults[0].measures[0].name


def right_on(device, op, args, kwargs, returned):
    results = (info := traits_of(op)).results(args, kwargs, returned)
    return all(measure.ok for measure in OpCall(info, args, kwargs, device).judge(results, IEEE, lambda _: ()))


def test_an_accelerator_may_lose_what_a_jacobi_method_does_and_no_more():
    a = drawn(256, 256)
    u, s, vh = linalg.svd(a)
    drift, call = 1 + 4 * 256 * 2.0**-24, (ATEN._linalg_svd.default, [a], {})
    assert right_on("cuda", *call, (u * drift, s * drift, vh * drift))
    assert not right_on("cuda", *call, (u, s * 1.02, vh))


def test_an_accelerator_may_solve_by_inverting_a_triangle():
    a = drawn(32, 32).triu()
    b = a @ drawn(32, 2)
    call = ATEN.linalg_solve_triangular.default, [a, b], {"upper": True}
    by_inverse = linalg.solve_triangular(a, torch.eye(32), upper=True) @ b
    assert right_on("cuda", *call, by_inverse)
    assert not right_on("cpu", *call, by_inverse)


def test_checking_does_not_change_a_kernel_that_conjugates_lazily():
    a, results = drawn(4, 4, dtype=torch.complex64), []
    checked(lambda: results.append(linalg.pinv(a)))
    assert torch.equal(results[0], linalg.pinv(a))
