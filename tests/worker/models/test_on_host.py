import pytest
import torch
from torch.utils.checkpoint import checkpoint

from runner.worker.models.on_host import on_host
from runner.worker.verify.float64.upcast import float64_functions
from tests.standin import environment


def tripled(x):
    return x * torch.full((2,), 3.0, device="cuda")


class Tripling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return tripled(gradient)


def hooked(x):
    y = x.clone()
    y.register_hook(tripled)
    return y


@pytest.mark.parametrize(
    "model",
    [
        Tripling.apply,
        hooked,
        lambda x: checkpoint(tripled, x, use_reentrant=False),
        lambda x: checkpoint(lambda x: Tripling.apply(x), x, use_reentrant=True),
    ],
    ids=["custom function", "hook", "checkpoint", "reentrant checkpoint"],
)
def test_code_that_runs_in_the_backward_pass_may_name_a_device(model):
    x = torch.ones(2, requires_grad=True)
    with on_host():
        model(x).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_the_reference_writes_to_a_copy_of_what_the_model_sends_to_a_device():
    kept = torch.zeros(2)
    with float64_functions():
        sent = kept.cuda()
        sent += 1
    assert (kept.tolist(), sent.tolist(), sent.dtype) == ([0, 0], [1, 1], torch.float64)


@pytest.mark.standin
def test_a_model_may_use_a_generator_and_streams_of_its_device(project):
    source = """
        import torch

        class Drawing(torch.nn.Tanh):
            def forward(self, x):
                seeded = torch.Generator("cuda").manual_seed(3)
                x.record_stream(torch.cuda.current_stream())
                noise = torch.randn(64, device=x.device, generator=seeded) + x.clone().uniform_(generator=seeded)
                return super().forward(x + noise)[torch.randperm(64, device="cuda", generator=seeded)]
    """
    project.write("drawing.py", source)
    suite = "{models: {m: {import: 'drawing:Drawing', inputs: [{shape: [64]}]}}, checks: [{check: forward, model: m}]}"
    assert project.run(suite, env=environment("cuda")).code == 0
    assert project.run(suite, env=environment("cuda", faults="scale:op=tanh,factor=1.01")).code == 1
