"""NVIDIA GPUs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from runner.machine.memory import host_memory
from runner.worker.backends.base import Backend, Graph, Memory, Work

if TYPE_CHECKING:
    from torch.nn.attention import SDPBackend


class Cuda(Backend):
    family = "cuda"
    priority = 80
    pinned_memory = True
    collectives = "nccl"

    def __init__(self, index: int = 0) -> None:
        super().__init__(index)
        # Jetson, GB10 and AMD's APUs have no memory of their own.
        self.host_memory = bool(getattr(torch.cuda.get_device_properties(self.device), "is_integrated", False))

    @classmethod
    def why_absent(cls) -> str:
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} is not compiled with CUDA"
        try:
            torch.cuda.init()  # `is_available` keeps the reason to itself
        except RuntimeError as error:
            return str(error)
        return super().why_absent()

    def describe(self, device: torch.device) -> dict[str, Any]:
        card = torch.cuda.get_device_properties(device)
        return {
            "name": card.name,
            "memory": card.total_memory,
            "capability": f"{card.major}.{card.minor}",
            "architecture": f"sm_{card.major}{card.minor}",
            "built_for": torch.cuda.get_arch_list(),
            "uuid": str(getattr(card, "uuid", "")) or None,
        }

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def native(self, dtype: str) -> bool:
        first = {"tf32": (8, 0), "bf16": (8, 0), "fp16": (5, 3)}.get(dtype, (0, 0))
        return torch.cuda.get_device_capability(self.device) >= first

    def autocast_dtypes(self, module: nn.Module, dtype: torch.dtype) -> set[torch.dtype]:
        """Adds fp16 for a recurrent layer, which autocast hands to cuDNN in fp16 whatever it was asked for."""
        recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())
        return {dtype, torch.float16} if recurrent else {dtype}

    def attention_kernels(self) -> "dict[str, SDPBackend | None]":
        from torch.nn.attention import SDPBackend

        return {
            "math": SDPBackend.MATH,
            "flash": SDPBackend.FLASH_ATTENTION,
            "efficient": SDPBackend.EFFICIENT_ATTENTION,
            "cudnn": SDPBackend.CUDNN_ATTENTION,
        }

    def memory(self) -> Memory:
        memory = super().memory()
        # The driver leaves out the page cache, which the host would give up, and knows nothing of a container's limit.
        return replace(memory, free=min(memory.limit, host_memory()[1])) if self.host_memory else memory

    @contextmanager
    def for_capture(self) -> Iterator[None]:
        """Uses a side stream. Autograd remembers the stream of the warm-up, and a capture must avoid the default."""
        gc.collect()  # an earlier graph that is freed during a capture breaks it
        self.synchronize()
        with torch.cuda.stream(self._capture_stream):
            yield

    def capture(self, work: Work) -> Graph:
        return CudaGraph(work, self._capture_stream)

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)


class CudaGraph:
    mechanism = "cuda-graph"

    def __init__(self, work: Work, stream: torch.cuda.Stream) -> None:
        self._work = work
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self._results = work()

    def replay(self) -> dict[str, Tensor]:
        self._graph.replay()
        return self._results

    def eager(self) -> dict[str, Tensor]:
        return self._work()


BACKEND = Cuda
