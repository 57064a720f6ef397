"""`with runner.watch():`"""

import threading
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import runner
from runner import Failure, Skip
from runner.testing import faulty


def train(device="cpu", steps=2, compile=lambda model: model):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 48), nn.GELU(), nn.Dropout(0.1), nn.Linear(48, 8)).to(device)
    optimizer, call = torch.optim.SGD(model.parameters(), 0.1), compile(model)
    for _ in range(steps):
        call(torch.randn(16, 24, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def test_a_healthy_block_passes_and_computes_the_same_bits(device):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "runner.watch")
        with runner.watch() as values:
            watched = train(device)
    assert torch.equal(watched, train(device))
    assert values["ops"] > 20 and 0 < values["error"] < values["limit"]


@pytest.mark.parametrize("op, where", [("gelu", "in 1 (GELU)"), ("gelu_backward", "in the backward pass of")])
def test_a_wrong_op_raises_at_the_end_of_the_block(device, op, where):
    finished = False
    with faulty(op), pytest.raises(Failure) as failure, runner.watch() as values:
        train(device)
        finished = True
    assert finished
    assert where in str(failure.value) and "test_block.py" in str(failure.value)
    assert (values["op"], values["blame"]) == (f"aten.{op}", "kernel")


def test_a_later_call_of_the_same_shape_is_checked_too():
    def wrong_for_large_values(result):
        return result * 1.01 if result.abs().max() > 50 else result

    x = torch.randn(64)
    with faulty("silu", wrong_for_large_values), pytest.raises(Failure, match="silu"), runner.watch():
        nn.functional.silu(x)
        nn.functional.silu(100 * x)


def test_the_wrong_op_is_reported_when_it_makes_the_block_raise():
    x = torch.randn(64)
    with faulty("silu"), pytest.raises(Failure, match="silu") as failure, runner.watch():
        assert torch.allclose(nn.functional.silu(x), x * x.sigmoid())
    assert isinstance(failure.value.__cause__, AssertionError)


def test_nothing_stays_active_after_an_error_of_the_blocks_own():
    def state():
        keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        patched = torch.compile, torch.cuda.CUDAGraph.replay
        return str(keys), torch._C._len_torch_dispatch_stack(), set(threading.enumerate()), patched

    before = state()
    with pytest.raises(KeyError), runner.watch():
        train()
        raise KeyError
    assert state() == before


def test_the_precision_that_the_block_asks_for_is_no_fault(device):
    with runner.watch(), torch.autocast(device, torch.bfloat16):
        train(device)
    torch.set_float32_matmul_precision("high")
    try:
        with runner.watch() as values:
            torch.randn(128, 128, device=device) @ torch.randn(128, 128, device=device)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert values["ops"] == 1


def test_a_block_with_a_kernel_that_has_no_reference_is_inconclusive():
    @torch.library.custom_op("block_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2.1 * x

    with pytest.raises(Skip, match="double"), runner.watch():
        double(torch.randn(8)).sum()


def test_a_block_that_checked_nothing_says_so():
    with pytest.warns(RuntimeWarning, match="no op"), runner.watch():
        pass


@pytest.mark.slow
def test_compiled_code_runs_compiled_and_is_checked(device):
    with runner.watch() as values:
        watched = train(device, compile=torch.compile)
    assert values["graphs"] == 4  # Each of two steps has a forward and a backward pass.
    assert torch.equal(watched, train(device, compile=torch.compile))


def test_a_miscompile_fails_though_it_was_compiled_before_the_block():
    def wrong_backend(graph, _):
        return lambda *args: [1.01 * result for result in graph(*args)]

    function = torch.compile(lambda x: (x.sin() + 1).tanh(), backend=wrong_backend)
    x = torch.randn(32)
    before = function(x)
    for _ in range(2):
        with pytest.raises(Failure, match="compiled"), runner.watch():
            function(x)
    assert torch.equal(function(x), before)  # It is compiled afterwards too.


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_function_is_held_against_its_reference(factor):
    def kernel(x):
        return torch.from_numpy(factor * x.numpy() ** 2)

    def unused(x):
        return x

    outcome = nullcontext() if factor == 1 else pytest.raises(Failure, match="kernel")
    with outcome, runner.watch(references={kernel: torch.square}):
        kernel(torch.randn(64))
    with pytest.raises(Skip, match="unused"), runner.watch(references={unused: torch.square}):
        torch.randn(64).sum()


@pytest.mark.parametrize(
    ("returned", "expected", "outcome"),
    [
        (lambda x: x, lambda x: None, Skip),
        (lambda x: x, lambda x: x.numpy(), Skip),
        (lambda x: (x, 2 * x), lambda x: (x,), Skip),
        (lambda x: (x, 2 * x), lambda x: (x, None), Skip),
        (lambda x: (x, None), lambda x: (x, 2 * x), Failure),
    ],
)
def test_an_output_that_only_the_kernel_or_its_reference_has_is_no_pass(returned, expected, outcome):
    def kernel(x):
        return returned(x * x)

    references = {kernel: lambda x: expected(x.square())}
    with pytest.raises(outcome, match=r"returns no tensor for|it is missing"), runner.watch(references=references):
        kernel(torch.randn(64))


def test_a_kernel_that_dynamo_traces_is_not_taken_as_verified():
    def kernel(x):
        return 1.19 * x * x

    for call, outcome in ((kernel, Skip), (torch.compiler.disable(kernel), Failure)):
        compiled = torch.compile(lambda x, call=call: call(x + 1).sin(), backend="eager")
        with pytest.raises(outcome, match="kernel"), runner.watch(references={kernel: torch.square}):
            compiled(torch.randn(64))


def test_references_must_be_a_mapping():
    with pytest.raises(ValueError, match="cannot be a list"), runner.watch(references=[torch.square]):
        pass


def test_a_custom_op_without_tensors_needs_no_reference():
    @torch.library.custom_op("block_test::version", mutates_args=())
    def version() -> int:
        return 13

    with runner.watch() as values:
        torch.randn(version()).exp()
    assert "block_test.version" not in values["unchecked_ops"]
