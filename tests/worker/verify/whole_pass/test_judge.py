"""The judge of a whole pass takes any callable and its inputs."""

import gc
import weakref

import pytest
import torch

from runner.worker.models.computation import Computation
from runner.worker.models.inputs import Arguments
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.float64 import Pass, PassOptions, float64_reference
from runner.worker.verify.whole_pass import Limits, judge_pass


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def judged(function, dtype, spoil=lambda result: result):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(8, 256, generator=generator), torch.randn(256, generator=generator)
    options = PassOptions(PRECISIONS[dtype])
    result = spoil(function(*(tensor.to(options.storage) for tensor in inputs)))
    call = Computation.of_call("norm", function, Arguments(inputs, {}))
    return judge_pass(call, options, Pass({"output": result}), Limits.for_model(call, options))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("function", [rms_norm, torch.fx.symbolic_trace(rms_norm)], ids=["function", "graph"])
def test_a_function_or_a_graph_is_judged_without_a_model(function, dtype):
    right = judged(function, dtype)
    assert right.ok and right.error > 0
    wrong = judged(function, dtype, lambda result: result * 1.05)
    assert [measure.name for measure in wrong.mismatches] == ["output"]


def test_a_reference_is_cached_for_its_own_computation_and_freed_with_it():
    options = PassOptions(PRECISIONS["fp32"])
    first, second = (Computation.of_call("exp", torch.exp, Arguments((torch.full((2,), x),), {})) for x in (0.0, 1.0))
    assert float64_reference(first, options) is float64_reference(first, options)
    assert float64_reference(second, options).outputs["output"].tolist() == pytest.approx([torch.e] * 2)
    cached = weakref.ref(float64_reference(first, options))
    del first
    gc.collect()
    assert cached() is None
