import sys
from importlib import import_module

import pytest
import torch

from runner import Failure, SuiteError
from runner.core.contract import REGISTERED
from runner.testing import faulty, run_check

PLUGIN = """
    from runner import Failure, check, trusted

    @check("square", schema={"properties": {"size": {"type": "integer", "default": 4}}})
    def square(ctx, *, size):
        import torch  # not at the top, where each process that only describes the plugin would import it

        matrix = torch.arange(size * size, dtype=torch.float32).view(size, size)
        with trusted():
            expected = matrix @ matrix
        if not torch.equal((matrix.to(ctx.backend.device) @ matrix.to(ctx.backend.device)).cpu(), expected):
            raise Failure("the square is wrong")
        ctx.warn("it is small")
        return {"size": size}
"""


def test_a_plugin_runs_in_process_and_fails_under_a_spoiled_op(project, monkeypatch):
    monkeypatch.syspath_prepend(project.write("squares.py", PLUGIN).parent)
    import_module("squares")
    try:
        assert run_check("square", size=3) == {"size": 3, "warnings": ["it is small"]}
        with pytest.raises(Failure, match="the square is wrong"):
            run_check("square", during=faulty("mm"))
        with pytest.raises(SuiteError, match="did you mean 'size'"):
            run_check("square", sise=3)
    finally:
        del REGISTERED["square"], sys.modules["squares"]


def test_an_entry_of_several_cases_is_refused():
    with pytest.raises(ValueError, match="makes 2 cases"):
        run_check("forward", dtype=["fp32", "bf16"])


class Scaled(torch.nn.Module):
    def __init__(self, activation=torch.tanh, dtype=torch.float32):
        super().__init__()
        self.layer, self.activation = torch.nn.Linear(8, 8, dtype=dtype), activation
        self.dropout = torch.nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(self.activation(self.layer(x.mul_(2))))


def test_a_live_module_is_checked_on_live_tensors_and_neither_is_changed():
    model, x = Scaled().train(), torch.randn(4, 8)
    before, generator = x.clone(), torch.get_rng_state()
    assert run_check("forward", model=model, inputs=[x], dtype=torch.float32)["error"] < 1e-6
    assert model.training and model.dropout.p == 0.5
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), generator)
    with pytest.raises(Failure, match="tanh"):
        run_check("forward", model=model, inputs=x, during=faulty("tanh"))


def test_a_module_is_checked_with_the_weights_that_it_has_at_each_call():
    model = torch.nn.Linear(8, 8)
    run_check("forward", model=model, inputs=[{"shape": (4, 8)}])
    model.weight.data.fill_(torch.nan)
    with pytest.raises(Exception, match=r"NaN|finite"):
        run_check("forward", model=model, inputs=[{"shape": (4, 8)}])


def test_a_model_may_be_a_local_class_with_live_arguments():
    class Local(Scaled):
        pass

    arguments = {"activation": lambda x: x.sigmoid(), "dtype": torch.float32}
    models = {"mine": {"import": Local, "args": arguments, "inputs": {"x": torch.randn(4, 8)}}}
    with pytest.raises(Failure, match="sigmoid"):
        run_check("forward", model="mine", models=models, during=faulty("sigmoid"))


def test_live_references_and_a_live_original():
    def nearly_tanh(x):
        return 1.01 * x.tanh()

    x, original = torch.randn(4, 8), Scaled()
    run_check("backward", model=Scaled(lambda x: 2 * (2 * x).sigmoid() - 1), reference=original, inputs=[x])
    with pytest.raises(Failure):
        run_check("forward", model=Scaled(nearly_tanh), reference=original, inputs=[x])
    with pytest.raises(Failure, match="nearly_tanh"):
        run_check("forward", model=Scaled(nearly_tanh), inputs=[x], references={nearly_tanh: lambda x: x.tanh()})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_live_function_is_held_against_a_live_reference(dtype):
    def silu(x, scale):
        return scale * x * x.sigmoid()

    inputs = [torch.randn(4, 50, dtype=dtype), 2.0]
    values = run_check("function", function=lambda x, s: s * torch.nn.functional.silu(x), reference=silu, inputs=inputs)
    assert values["gradients"] == 1
    with pytest.raises(Failure, match=r"<lambda> is wrong"):
        run_check("function", function=lambda x, s: s * x * (1.2 * x).sigmoid(), reference=silu, inputs=inputs)
