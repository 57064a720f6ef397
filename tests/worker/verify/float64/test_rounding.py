import pytest
import torch

from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.float64.passes import PassOptions
from runner.worker.verify.float64.rounding import Rounding


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_the_first_draw_rounds_as_the_real_dtype_does_and_later_ones_differ(name):
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 3, 1000)
    first, second = (Rounding(PassOptions(PRECISIONS[name]), draw).stored(values.double()) for draw in (0, 1))
    assert torch.equal(first, values.to(PRECISIONS[name].dtype).double())
    assert 0 < ((second - values) / values).abs().median() < PRECISIONS[name].roundoff
    assert not torch.equal(first, second)


def test_masks_and_small_integers_stay_as_they_are():
    values = torch.tensor([0, 1, 37, -torch.inf, torch.finfo(torch.float64).min], dtype=torch.float64)
    assert torch.equal(Rounding(PassOptions(PRECISIONS["bf16"]), 3).stored(values.clone()), values)


def test_the_half_precision_sums_of_a_layer_norms_backward_are_simulated():
    x, gradient = torch.randn(2, 2048, 16, generator=torch.Generator().manual_seed(0)).bfloat16()

    def gradients(dtype, run=lambda op, args, kwargs: op(*args)):
        weight = torch.ones(16, dtype=dtype)
        _, mean, rstd = torch.native_layer_norm(x.to(dtype), [16], weight, weight, 1e-5)
        args = (gradient.to(dtype), x.to(dtype), [16], mean, rstd, weight, weight, [True] * 3)
        return run(torch.ops.aten.native_layer_norm_backward.default, args, {})[1:]

    rounding = Rounding(PassOptions(PRECISIONS["bf16"]), 0)
    simulated = gradients(torch.float64, lambda *call: rounding.run(lambda op, args, _: op(*args), *call))
    for real, like, exact in zip(gradients(torch.bfloat16), simulated, gradients(torch.float64), strict=True):
        assert (real - exact).norm() < 3 * (like - exact).norm() < 0.3 * exact.norm()
