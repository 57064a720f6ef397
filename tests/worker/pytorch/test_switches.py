from types import SimpleNamespace

import torch

from runner.worker.backends.accelerator import OutOfTree


def test_a_vendors_switch_is_set_and_restored_and_a_missing_one_is_passed_over(monkeypatch):
    class Acme(OutOfTree):
        def __init__(self):
            self.known = {"fast_float32": ["acme.matmul.allow_tf32", "acme.conv.allow_tf32"]}

    matmul = SimpleNamespace(allow_tf32=True)
    monkeypatch.setattr(torch, "acme", SimpleNamespace(matmul=matmul), raising=False)
    with Acme().float32(fast=False):
        assert matmul.allow_tf32 is False
    assert matmul.allow_tf32 is True
