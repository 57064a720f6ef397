"""The host's own processor."""

import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from runner.core.trusted import trusted
from runner.machine.memory import host_memory
from runner.worker.backends.base import Backend, Memory
from runner.worker.pytorch.flags import preserved_flags

if TYPE_CHECKING:
    from torch.nn.attention import SDPBackend

INSTRUCTIONS = {"bf16": {"avx512_bf16", "amx_bf16", "bf16"}, "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"}}


class Cpu(Backend):
    family = "cpu"
    families = ("cpu",)
    priority = 0
    numbered = False
    host_memory = True
    collectives = "gloo"

    def __init__(self, index: int = 0) -> None:
        self.device = torch.device("cpu")

    @classmethod
    def offered(cls) -> bool:
        return True

    @classmethod
    def name_of(cls, index: int) -> str:
        return "cpu"

    def select(self) -> None:
        pass

    def host_fallbacks(self, watch: bool = False) -> AbstractContextManager[set[str]]:  # type: ignore[override]
        return nullcontext(set())

    def memory(self) -> Memory:
        return Memory(*host_memory())

    def describe(self, device: torch.device) -> dict[str, Any]:
        return {"name": _cpuinfo("model name") or platform.machine(), "memory": self.memory().limit}

    def native(self, dtype: str) -> bool:
        return dtype == "fp32" or not INSTRUCTIONS.get(dtype, set()).isdisjoint(_cpuinfo("flags|Features").split())

    def half(self) -> str:
        return "bf16"  # even emulated: fp16 can be twenty times slower

    @contextmanager
    def suited_to(self, module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
        with preserved_flags():
            if any(isinstance(part, nn.RNNBase) for part in module.modules()) and _refuses_recurrent(dtype):
                torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
            yield

    def attention_kernels(self) -> "dict[str, SDPBackend | None]":
        from torch.nn.attention import SDPBackend

        return {"math": SDPBackend.MATH, "flash": SDPBackend.FLASH_ATTENTION}


@cache
@trusted()
def _refuses_recurrent(dtype: torch.dtype) -> bool:
    """Returns whether oneDNN refuses a recurrent layer in the dtype, as on a CPU without the instructions."""
    if dtype.itemsize >= 4:
        return False
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), torch.autocast("cpu", dtype):
            nn.LSTM(2, 2)(torch.ones(1, 1, 2))[0].sum().backward()
    except RuntimeError:
        return True
    return False


@cache
def _cpuinfo(key: str) -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((match[1] for line in lines if (match := re.match(rf"(?:{key})\s*: (.*)", line))), "")
    return ""


BACKEND = Cpu
