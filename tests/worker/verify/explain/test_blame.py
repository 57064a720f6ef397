"""Whose fault a wrong op is, and the `blame` of the model checks."""

import os
from itertools import count

import pytest
import torch

from runner import Failure
from runner.testing import faulty, run_check
from runner.worker.verify.checker.mode import OpChecker
from tests import standin


def verdict(work, fault):
    with fault, OpChecker(lambda device: True) as checker:
        work()
    (found,) = checker.faults
    return found.verdict


def once(change=lambda result: result.mul_(1.5), at=0):
    calls = count()
    return lambda result: change(result) if next(calls) == at else result


def test_an_op_that_is_right_when_repeated_is_transient_and_one_that_is_not_is_the_kernel():
    x = torch.randn(8, 8)
    assert verdict(lambda: x @ x, faulty("mm", once())).blame == "transient"
    assert verdict(lambda: x @ x, faulty("mm")).blame == "kernel"


def test_an_op_in_place_is_repeated_on_what_it_was_given_and_changes_nothing_of_the_callers():
    x = torch.full((8,), 3.0)

    def wrong_for_three(result):
        return result.mul_(torch.where(result == 4, 2, 1))

    assert verdict(lambda: x.add_(1), faulty("add_", wrong_for_three)).blame == "kernel"
    assert x.tolist() == [8] * 8


def test_repeating_an_op_that_draws_leaves_the_random_stream_as_it_was():
    def work():
        torch.manual_seed(0)
        torch.native_dropout(torch.ones(64), 0.5, True)

    work()
    expected = torch.rand(3)
    assert verdict(work, faulty("native_dropout")).blame == "kernel"
    assert torch.equal(torch.rand(3), expected)


def test_a_switch_that_makes_it_right_is_named_and_put_back():
    x = torch.randn(8, 8)
    found = verdict(lambda: x @ x, faulty("mm", lambda result: result * (1 + torch.backends.mkldnn.enabled)))
    assert str(found) == "blame setting: the call is right with torch.backends.mkldnn.enabled = False"
    assert torch.backends.mkldnn.enabled


def test_a_model_check_says_whose_fault_its_op_is():
    with pytest.raises(Failure, match="blame kernel: the call is wrong each time on cpu"):
        run_check("forward", model="mlp", during=faulty("addmm"))


def test_a_fault_that_strikes_only_the_plain_pass_is_transient():
    with pytest.raises(Failure, match="blame transient: the same pass on cpu was then right"):
        run_check("forward", model="mlp", during=faulty("addmm", once()))


def test_a_model_that_divides_by_zero_is_to_blame(project):
    project.write(
        "zero.py",
        """
        import torch
        class Zero(torch.nn.Linear):
            def forward(self, x):
                y = super().forward(x)
                return y + (x - x).sum() / (x - x).sum()
        """,
    )
    done = project.run("""
        targets: cpu
        models: {zero: {import: "zero:Zero", args: {in_features: 4, out_features: 4}, inputs: [{shape: [2, 4]}]}}
        checks: [{check: forward, model: zero}]
    """)
    assert [case["values"]["blame"] for case in done.cases.values()] == ["model"]


@pytest.mark.standin
@pytest.mark.parametrize(
    ("fault", "options", "blame"),
    [
        ("products:device=0,above=16", "", "device"),
        ("products:device=0,above=16", ", ops: none", "device"),
        ("products:above=16", "", "kernel"),
        ("products:above=16,while=CUBLAS_WORKSPACE_CONFIG", "", "setting"),
    ],
)
def test_the_blame_of_a_model_check_on_two_devices(project, fault, options, blame):
    env = standin.environment("cuda", faults=fault) | {"CUBLAS_WORKSPACE_CONFIG": ":16:8", "MKL_CBWR": "AUTO"}
    done = project.run(f"checks: [{{check: forward, model: mlp{options}}}]", env=os.environ | env)
    (case,) = done.cases.values()
    assert case["values"]["blame"] == blame
    assert ("right without CUBLAS_WORKSPACE_CONFIG=:16:8\n" in case["message"] + "\n") == (blame == "setting")
