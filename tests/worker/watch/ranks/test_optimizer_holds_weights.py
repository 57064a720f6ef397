"""An optimizer whose steps find no gradient. Each way of training runs in a forked process with a rank of its own."""

import sys

import pytest

from tests.worker.watch.test_jobs import watch

JOB = """
    import copy, multiprocessing, os, torch, torch._dynamo
    from torch import nn, optim

    def backward(model):
        model(torch.randn(4, 8)).square().mean().backward()

    def loop(model, *optimizers, steps=3, between=lambda: None, set_to_none=True):
        for _ in range(steps):
            backward(model)
            between()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none)

    def copied(model):
        loop(copy.deepcopy(model), optim.SGD(model.parameters()), steps=1)

    def replaced_later(model):
        loop(model, optimizer := optim.AdamW(model.parameters()))
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        loop(model, optimizer, steps=9)

    def replaced_with_zeros_left(model):
        loop(model, optimizer := optim.AdamW(model.parameters()), set_to_none=False)
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        loop(model, optimizer, steps=9, set_to_none=False)

    def zero_loss(model):
        optimizer, teacher = optim.SGD(model.parameters()), copy.deepcopy(model)
        for _ in range(9):
            (0 * (model(x := torch.randn(4, 8)) + teacher(x)).sum()).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    def cleared(model):
        loop(model, optim.SGD(model.parameters()), between=model.zero_grad)

    def one_of_two(model):
        loop(model, optim.SGD(model[0].parameters()), optim.SGD(copy.deepcopy(model[1]).parameters()))

    def unused_head(model):
        loop(model, optim.SGD(nn.Linear(8, 6).parameters()), optim.SGD(model.parameters()), steps=9)

    def closure(model):
        optimizer = optim.LBFGS(model.parameters(), max_iter=1)
        for _ in range(3):
            optimizer.zero_grad()
            optimizer.step(lambda: backward(model) or 1.0)

    def skipped_batches(model):
        optimizer = optim.SGD(model[1].parameters())  # The first layer gets gradients, and is never trained.
        loop(model, optimizer, between=optimizer.zero_grad)
        loop(model, optimizer)
        loop(model, optimizer, between=optimizer.zero_grad, steps=9)

    def by_hand(model):
        def update():
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad

        loop(model, optim.SGD([torch.zeros(1, requires_grad=True)]), between=update, steps=9)

    def master_weights(model):
        masters = [parameter.detach().double().requires_grad_() for parameter in model.parameters()]

        def hand_over():
            for master, parameter in zip(masters, model.parameters()):
                master.grad = parameter.grad.double()

        loop(model, optim.SGD(masters), between=hand_over)

    def new_head(model):
        optimizer = optim.SGD(model.parameters())
        model[1] = nn.Linear(6, 3)
        loop(model, optimizer, steps=5)

    def unused_layer(model):
        spare = nn.Linear(2, 2)
        loop(model, optim.SGD([*model[1].parameters(), *spare.parameters()]))

    def run(rank, way):
        os.environ["RANK"] = str(rank)
        way(nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 2)))

    ways = copied, replaced_later, cleared, one_of_two, unused_head, closure, skipped_batches, by_hand, master_weights
    for arguments in enumerate([*ways, unused_layer, new_head, replaced_with_zeros_left, zero_loss]):
        (process := multiprocessing.get_context("fork").Process(target=run, args=arguments)).start()
        process.join()
        assert not process.exitcode
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_job_fails_if_its_optimizer_never_gets_the_gradients_and_only_then(project):
    project.write("train.py", JOB)
    done = watch(project, sys.executable, "train.py")
    assert (done.code, done.outcomes["job[rank0]"], done.cases["job[rank0]"]["warnings"]) == (1, "passed", []), (
        done.stderr
    )
    cases = [done.cases[f"workload[cpu,rank{rank}]"] for rank in range(11)]
    assert [case["outcome"] for case in cases] == ["failed"] * 4 + ["passed"] * 7, done.stderr
    assert [len(case["warnings"]) for case in cases[4:]] == [0] * 6 + [1]
    assert "a replaced parameter is not trained: `1." in cases[-1]["warnings"][0]
    copied, replaced, cleared, one_of_two = (case["message"] for case in cases[:4])
    assert "the steps of SGD find no gradient at all" in copied
    assert "optimizer.step()" in copied
    assert "has a gradient, and no optimizer holds it" in replaced
    assert "`0.weight` had a gradient after the backward pass" in cleared
    assert "`1." in one_of_two
    assert "no optimizer holds it" in done.cases["workload[cpu,rank11]"]["message"]
    assert done.outcomes["workload[cpu,rank12]"] == "passed"
