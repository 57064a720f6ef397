"""Intel GPUs."""

from typing import Any

import torch

from runner.worker.backends.base import Backend, Memory


class Xpu(Backend):
    family = "xpu"
    priority = 60
    pinned_memory = True
    collectives = "xccl"

    def describe(self, device: torch.device) -> dict[str, Any]:
        return super().describe(device) | {"driver": torch.xpu.get_device_properties(device).driver_version}

    def native(self, dtype: str) -> bool | None:
        if dtype == "bf16":
            return getattr(torch.xpu.get_device_properties(self.device), "has_bfloat16_conversions", None)
        return dtype != "tf32"

    def memory(self) -> Memory:
        """Avoids `mem_get_info`, which raises on the cards whose driver cannot tell what is free."""
        limit = torch.xpu.get_device_properties(self.device).total_memory
        free = limit - torch.xpu.memory_reserved()
        return Memory(limit, free, torch.xpu.memory_allocated(), torch.xpu.max_memory_allocated())


BACKEND = Xpu
