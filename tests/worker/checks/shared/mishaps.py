"""What the tests of `soak` and `throughput` share: small sizes, and a device that goes wrong once."""

import pytest
import torch

from runner.core.trusted import is_trusted
from runner.worker.backends.cpu import Cpu
from runner.worker.checks.shared import pacing, products
from runner.worker.pytorch.modes import Ops


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(products, "MAX_SIZE", products.MIN_SIZE)
    monkeypatch.setattr(pacing, "MAX_HOST_BYTES", 2**20)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # threads that wait for one another make tiny ops slow on a busy machine
    yield
    torch.set_num_threads(threads)


class FaultyCall(Ops):
    """Replaces call number `at` of an op by `instead(op, args, kwargs)`, and all later calls too if `lasting`."""

    def __init__(self, name, instead, at=1, lasting=False):
        self.calls = 0

        def run(op, args, kwargs):
            if op.overloadpacket.__name__ == name and not is_trusted():
                self.calls += 1
                if self.calls == at or (lasting and self.calls > at):
                    return instead(op, args, kwargs)
            return op(*args, **kwargs)

        super().__init__(run)


def lowest_bit_flips(op, args, kwargs):
    result = op(*args, **kwargs)
    result.view(torch.uint8).view(-1)[result.nbytes // 2] ^= 1
    return result


def does_nothing(op, args, kwargs):
    return kwargs.get("out", args[0])


def described_as(monkeypatch, **facts):
    monkeypatch.setattr(Cpu, "describe", lambda self, device: {"name": "", **facts})
