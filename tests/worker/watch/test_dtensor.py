"""Jobs that use DTensor, under the real command and the real hooks."""

import sys

import pytest

from tests.worker.watch.test_jobs import WRONG_TANH, python, watch

JOB = """
    import sys, torch, torch.distributed.fsdp
    from torch import distributed, nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor, parallel

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    torch.manual_seed(0)
    sharded, split = (nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(2))
    distributed.fsdp.fully_shard(sharded, mesh=mesh)
    parallel.parallelize_module(split, mesh, {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()})
    for model in (sharded, split):
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(2):
            model(torch.randn(4, 8)).square().mean().backward()
            print(nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor().item())
            optimizer.step()
            optimizer.zero_grad()
    if sys.argv[1:]:
        import wrong
    distribute_tensor(torch.randn(6, 4), mesh, [Shard(0)]).tanh()
    distributed.destroy_process_group()
"""
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_fsdp_and_tensor_parallelism_keep_their_results_and_the_ops_on_each_shard_are_checked(project):
    project.write("wrong.py", WRONG_TANH)
    project.write("train.py", JOB)
    plain = python(project, "train.py", env=LOOPBACK)
    healthy = watch(project, sys.executable, "train.py", env=LOOPBACK)
    assert (plain.returncode, healthy.code) == (0, 0), plain.stderr + healthy.stderr
    assert healthy.stdout == plain.stdout
    assert not healthy.cases["job"]["warnings"]

    faulty = watch(project, sys.executable, "train.py", "wrong", env=LOOPBACK)
    assert (faulty.code, faulty.cases["workload[cpu]"]["values"]["op"]) == (1, "aten.tanh")
