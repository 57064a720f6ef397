"""What is known of a family of devices before one is opened: its names, whether it is here, and how many there are.

The answers come from the device's own torch module, such as `torch.xpu`; a family overrides what differs.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch

from runner.core.contract import Skip

DEFAULT_PRIORITY = 20
# The functions of a device's module that `torch.accelerator` has too, with their names there.
ACCELERATOR_NAMES = {
    "set_device": "set_device_index",
    "current_device": "current_device_index",
    "mem_get_info": "get_memory_info",
    **{name: name for name in ("is_available", "device_count", "synchronize", "empty_cache")},
    **{
        name: name
        for name in ("memory_allocated", "max_memory_allocated", "memory_reserved", "reset_peak_memory_stats")
    },
}


def accelerator_type() -> str | None:
    """Returns the device type behind `torch.accelerator`, which came with torch 2.6."""
    try:
        device = torch.accelerator.current_accelerator()
    except (AttributeError, RuntimeError):  # torch 2.6 raises where there is none
        return None
    return device.type if device else None


class Family:
    family: ClassVar[str]  # its name as a target
    families: ClassVar[tuple[str, ...]]  # every name that it answers to, its own first; by default also `accelerator`
    device_type: ClassVar[str]  # as torch.device takes it; by default the family
    priority: ClassVar[int] = DEFAULT_PRIORITY  # `auto` takes the highest that is offered
    numbered: ClassVar[bool] = True  # a machine may have several
    single_process: ClassVar[bool] = False  # one process holds all the devices of the family, and no other can
    collectives: ClassVar[str | None] = ""  # its torch.distributed backend, or None; by default the registered one
    not_in_module: ClassVar[tuple[str, ...]] = ()  # functions that its module has, but will not let us call

    def __init_subclass__(cls) -> None:
        if "family" in (own := vars(cls)):  # a new family does not inherit its parent's place among the others
            cls.families = own.get("families", (cls.family, "accelerator"))
            cls.priority, cls.numbered = own.get("priority", DEFAULT_PRIORITY), own.get("numbered", True)
            cls.device_type = getattr(cls, "device_type", cls.family)

    @classmethod
    def module(cls) -> Any:
        """torch's module for the device type, or None."""
        return getattr(torch, cls.device_type, None)

    @classmethod
    def offered(cls) -> bool:
        """Returns whether torch offers this family here. It must not take hold of a device."""
        return bool(cls._ask("is_available"))

    @classmethod
    def why_absent(cls) -> str:
        return f"torch {torch.__version__} finds no {cls.family} device"

    @classmethod
    def indexable(cls) -> int:
        """Returns how many devices a target such as `cuda:*` stands for."""
        count = cls._ask("device_count") if cls.numbered else None
        return 1 if count is None else int(count)

    @classmethod
    def count(cls) -> int:
        """Returns what `indexable` does, but without taking hold of a device."""
        return cls.indexable()

    @classmethod
    def name_of(cls, index: int) -> str:
        return f"{cls.device_type}:{index}"

    @classmethod
    def distributed_backend(cls) -> str:
        """Returns the name to give `init_process_group`."""
        dist = torch.distributed
        if not dist.is_available():
            raise Skip(f"torch {torch.__version__} is built without torch.distributed, so the links are not verified")
        registered = getattr(dist.Backend, "default_device_backend_map", {}).get(cls.device_type)
        name = registered if cls.collectives == "" else cls.collectives
        if name is None:
            raise Skip(f"not applicable: torch has no collectives for {cls.family}", applicable=False)
        if not dist.is_backend_available(name):
            raise Skip(f"torch {torch.__version__} is built without {name}, so the links are not verified")
        return str(name)

    @classmethod
    def _function(cls, name: str) -> Callable[..., Any] | None:
        """Returns the module's function of that name or, where the module has none, `torch.accelerator`'s."""
        if name not in cls.not_in_module and (own := getattr(cls.module(), name, None)):
            return own
        if name in ACCELERATOR_NAMES and cls.device_type == accelerator_type():
            return getattr(torch.accelerator, ACCELERATOR_NAMES[name], None)
        return None

    @classmethod
    def _ask(cls, name: str, *arguments: Any) -> Any:
        """Calls the module's function of that name. Returns None if there is none, or if it is not implemented."""
        try:
            return function(*arguments) if (function := cls._function(name)) else None
        except RuntimeError as error:
            if isinstance(error, NotImplementedError) or "is not a DeviceAllocator" in str(error):
                return None
            raise
