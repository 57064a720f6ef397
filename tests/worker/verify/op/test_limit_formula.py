"""The limits are those that the docstring of `op.limits` gives."""

import math

import pytest
import torch

from runner.worker.verify.op import Kind, OpReference, measure_op

LENGTH, U = 4096, 2.0**-8
INNER = 2.0**-24 * (48 + math.sqrt(LENGTH) + LENGTH / 32)
UNIT = U * (LENGTH / 256) ** (1 / 8) + INNER


class Ones(OpReference):
    """Its result is 1 in every element, and no perturbation moves it, so its sensitivity is zero."""

    def __init__(self):
        self.ones = torch.ones(LENGTH, dtype=torch.float64)
        super().__init__(Kind.SUMMING, [self.ones])

    def run(self):
        return {"output": self.ones}


@pytest.mark.parametrize(
    ("errors", "symptom", "limit"),
    [
        ([0.125] + [0] * (LENGTH - 1), "1 of 4,096 elements are wrong", 3 * UNIT * (1 + 1)),
        ([2**-5, -(2**-5)] * (LENGTH // 2), "relative L2 error", 3 * UNIT),
        ([2**-7] * LENGTH, "times what it should be", 1.75 * U + 6**2 / LENGTH * 2**-7 + 3 * INNER),
    ],
    ids=["each element", "L2 norm", "scale"],
)
def test_each_test_has_its_documented_limit(errors, symptom, limit):
    measure = measure_op(Ones(), "output", (1 + torch.tensor(errors)).bfloat16())
    assert not measure.ok
    assert symptom in measure.where
    assert measure.limit == pytest.approx(limit)
