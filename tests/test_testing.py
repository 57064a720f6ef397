import sys
from importlib import import_module

import pytest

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
