"""Solvers, factorisations and sparse ops in a watched job: faults, reproducers and saved workloads."""

from pathlib import Path

import pytest
import torch
from torch import linalg

from runner import Failure
from runner.core.watching import DECLINED
from runner.engine.watch.reproducers import Reproducers
from runner.testing import faulty, run_check
from runner.worker.verify.explain import reproducer
from tests.worker.verify.op import test_linalg, test_sparse
from tests.worker.verify.planted import spoiling
from tests.worker.watch.test_reproducer import script_for

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:torch.triangular_solve is deprecated")


def in_single_precision(op, result=0):
    def change(tensor):
        if tensor.dtype in (torch.float32, torch.complex64):
            test_sparse.two_percent(tensor)

    return lambda: spoiling(op, change, result)


@pytest.mark.parametrize(
    ("op", "work", "result"),
    [
        ("_linalg_solve_ex", lambda a: linalg.solve(a, a[0]), 0),
        ("_linalg_eigh", linalg.eigh, 0),
        ("_linalg_svd", linalg.svdvals, 1),
        ("_linalg_slogdet", linalg.slogdet, 1),
        ("linalg_lstsq", lambda a: linalg.lstsq(a[:, :3], a[:, 3:]), 0),
        ("linalg_cholesky_ex", lambda a: linalg.cholesky(test_linalg.definite(a)), 0),
        ("linalg_lu_solve", lambda a: linalg.lu_solve(*linalg.lu_factor(a), a.T), 0),
        ("linalg_pinv", linalg.pinv, 0),
        ("_to_sparse", torch.Tensor.to_sparse, 0),
    ],
)
def test_a_result_with_one_right_value_gets_a_reproducer(watched, op, work, result):
    assert f"aten.{op}." in script_for(watched, lambda: work(torch.randn(6, 6)), in_single_precision(op, result))


def test_wrong_eigenvectors_get_no_reproducer_and_no_complaint(watched):
    with in_single_precision("_linalg_eigh", 1)():
        (fault,) = watched(lambda: linalg.eigh(torch.randn(6, 6))).faults
        assert reproducer.main(fault.saved_call, str(fault.error)) == 0
    assert Path(fault.saved_call).with_suffix(DECLINED).exists()
    reproducers = Reproducers("")
    assert (reproducers._keep([fault], last_try=True), reproducers.troubles) == ("", {})


@pytest.mark.parametrize("op", ["mul_", "mul"])
def test_a_wrong_sparse_op_is_blamed_without_trouble(watched, op):
    with in_single_precision(op)():
        findings = watched(lambda: getattr(test_sparse.coo(), op)(3), keep_calls=True)
    assert ([(fault.blame, fault.saved_call) for fault in findings.faults], findings.troubles) == ([("kernel", "")], {})


def test_a_sparse_op_that_is_wrong_once_is_transient(watched):
    left = [True]
    with spoiling("mul_", lambda result: left and left.pop() and test_sparse.two_percent(result)):
        findings = watched(lambda: test_sparse.coo().mul_(3))
    assert ([fault.blame for fault in findings.faults], findings.troubles) == (["transient"], {})


def test_their_workload_replays_on_a_healthy_machine_and_fails_on_a_wrong_one(watched, tmp_path, monkeypatch):
    def job():
        for _, work, _ in test_linalg.CALLS:
            work(test_linalg.drawn(2, 6, 6))
        for _, work in test_sparse.CALLS:
            work()

    monkeypatch.setattr(test_linalg, "with_garbage", lambda a: a)
    findings = watched(job, keep_calls=True)
    assert (findings.faults, findings.troubles) == ([], {})
    (path := tmp_path / "workload.json").write_text(findings.workload.text(torch.__version__))
    unsupported = run_check("kernels", workload=str(path))["unsupported"]
    assert not unsupported.keys() & {f"aten.{op}" for op, _, _ in test_linalg.CALLS}
    with pytest.raises(Failure, match="linalg_cholesky_ex"):
        run_check("kernels", workload=str(path), during=faulty("linalg_cholesky_ex"))
