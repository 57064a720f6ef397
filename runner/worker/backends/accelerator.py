"""Any device that joins torch from outside its tree, such as Ascend, Cambricon, Moore Threads and Gaudi."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar

import torch

from runner.accelerators.hardware import tables
from runner.core.contract import Skip
from runner.worker.backends.base import Backend, Memory
from runner.worker.backends.family import accelerator_type
from runner.worker.pytorch import compat
from runner.worker.pytorch.flags import set_switch, switch

IN_TREE = ("cpu", "cuda", "mps", "xpu", "xla")


class OutOfTree(Backend):
    priority = 10  # under a vendor's own backend for the same device
    known: ClassVar[dict[str, Any]] = {}  # its row of hardware.yaml, if it is a well-known type

    @classmethod
    def offered(cls) -> bool:
        package = cls.known.get("package")
        if package and cls.module() is None and find_spec(package.partition(".")[0]):
            import_module(package)  # older releases do not load themselves when torch is imported
        if hasattr(cls.module(), "is_available") and super().offered():
            return True
        with suppress(Exception):  # if it counts devices that it calls unavailable, opening one shows what is wrong
            return cls.module() is not None and bool(cls._ask("device_count"))
        return False

    @classmethod
    def why_absent(cls) -> str:
        if cls.module() is None and "package" in cls.known:
            return f"{cls.known['package']} is not installed"
        return super().why_absent()

    def memory(self) -> Memory:
        memory, held = super().memory(), torch.ones(1, device=self.device)
        counts = self._query("memory_allocated")  # some answer 0 whatever the device holds
        del held
        return memory if counts else replace(memory, used=None, peak=None)

    @contextmanager
    def float32(self, fast: bool = False) -> Iterator[None]:
        with super().float32(fast), ExitStack() as stack:
            for path in self.known.get("fast_float32", ()):
                before = switch(path)
                if before is not None:  # this release of the vendor's package has the switch
                    stack.callback(set_switch, path, bool(before))
                    set_switch(path, fast)
            yield

    def compiler(self) -> str:
        kind = self.device.type
        if own := next((name for name in (f"{kind}_backend", kind) if name in torch.compiler.list_backends(())), None):
            return own
        if not compat.inductor_serves(kind):
            raise Skip(f"not applicable: torch.compile has no backend for {kind}", applicable=False)
        return "inductor"


def out_of_tree() -> list[type[Backend]]:
    """Returns a backend for each well-known type, and for whichever type this torch has been given."""
    known = tables()["out_of_tree"]
    names = dict.fromkeys([*registered_types(), *known])
    return [type(name.title(), (OutOfTree,), {"family": name, "known": known.get(name, {})}) for name in names]


def registered_types() -> list[str]:
    """Returns the out-of-tree slot's type, and torch's accelerator: Gaudi and MTIA have slots of their own."""
    slot = compat.out_of_tree_name()
    names = dict.fromkeys([slot if hasattr(torch, slot) else None, accelerator_type()])
    return [name for name in names if name and name not in IN_TREE]
