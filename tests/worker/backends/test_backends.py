import warnings
from types import SimpleNamespace

import pytest
import torch

from runner import Backend, Failure, Skip
from runner.testing import faulty, run_check
from runner.worker.backends import open_backend
from runner.worker.backends.cuda import Cuda
from runner.worker.backends.rocm import Rocm
from runner.worker.pytorch import compat
from runner.worker.pytorch.flags import preserved_flags


def test_a_device_that_computes_garbage_does_not_open():
    with faulty("mm", torch.zeros_like), pytest.raises(Failure, match="matrix product on cpu is wrong"):
        open_backend("cpu")


def test_facts_are_reported_before_a_target_turns_out_missing():
    facts = {}
    with pytest.raises(Failure, match="target xpu:99 is missing"):
        open_backend("xpu:99", lambda **values: facts.update(values))
    assert "cpu" in facts["available"]


def settings():
    backends = torch.backends
    return (
        torch.get_default_dtype(),
        torch.empty(0).device,
        torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(),
        (backends.cudnn.allow_tf32, backends.cudnn.benchmark, backends.mkldnn.enabled),
        backends.cuda.flash_sdp_enabled(),
        len(torch.nn.modules.module._global_forward_hooks),
    )


def test_settings_that_a_case_changes_are_put_back():
    before = settings()
    with preserved_flags():
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        torch.set_grad_enabled(False)
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
        torch.backends.mkldnn.enabled = False
        torch.backends.cuda.enable_flash_sdp(False)
        torch.nn.modules.module.register_module_forward_hook(print)
        assert all(now != then for now, then in zip(settings(), before, strict=True))
    assert settings() == before


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has only the older switches")
def test_float32_means_ieee_whichever_switch_a_model_has_set():
    before = settings()
    with preserved_flags():
        torch.backends.fp32_precision = "tf32"
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.backends.cudnn.fp32_precision = "tf32"
        with open_backend("cpu").float32():
            assert not torch.backends.cuda.matmul.allow_tf32
            assert not torch.backends.cudnn.allow_tf32
    assert settings() == before


@pytest.mark.parametrize(
    ("kind", "card", "half"),
    [
        (Cuda, (7, 5, ""), "fp16"),
        (Cuda, (8, 0, ""), "bf16"),
        (Rocm, (9, 0, "gfx906:xnack-"), "fp16"),
        (Rocm, (9, 4, "gfx942"), "bf16"),
    ],
)
def test_the_default_low_precision_is_one_that_the_card_has(monkeypatch, kind, card, half):
    properties = SimpleNamespace(major=card[0], minor=card[1], gcnArchName=card[2])
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert kind().half() == half


def test_on_cuda_only_a_recurrent_model_may_answer_bf16_autocast_with_fp16():
    cuda = Cuda.__new__(Cuda)
    assert cuda.autocast_dtypes(torch.nn.GRU(2, 2), torch.bfloat16) == {torch.bfloat16, torch.float16}
    assert cuda.autocast_dtypes(torch.nn.Linear(2, 2), torch.bfloat16) == {torch.bfloat16}


@pytest.mark.parametrize("refusal", ["raises", "warns"])
def test_a_torch_without_autocast_for_the_dtype_gives_a_skip_with_its_reason(monkeypatch, refusal):
    """As on MPS: torch 2.4 raises, and 2.5 turns bf16 autocast off with a warning."""
    real = torch.autocast

    def autocast(kind, dtype):
        if dtype is torch.bfloat16 and refusal == "raises":
            raise RuntimeError("the target dtype is not supported")
        if dtype is torch.bfloat16:
            warnings.warn("the target dtype is not supported", stacklevel=2)
        return real(kind, dtype, enabled=dtype is not torch.bfloat16)

    monkeypatch.setattr(torch, "autocast", autocast)
    with pytest.raises(Skip, match="no bf16 autocast on cpu: the target dtype is not supported"):
        run_check("autocast", dtype="bf16")


def test_an_op_that_warns_of_its_fallback_only_once_is_still_noticed():
    backend = open_backend("cpu")
    with Backend.host_fallbacks(backend) as first:
        warnings.warn("CAUTION: The operator 'aten::sin' will fall back to run on the CPU.", stacklevel=1)
    with Backend.host_fallbacks(backend, watch=True) as second:
        torch.ones(2).sin().cos()
    assert first == second == {"aten::sin"}


@pytest.mark.slow
def test_inductor_says_which_device_types_it_serves():
    assert compat.inductor_serves("cpu")
    assert not compat.inductor_serves("acme")
