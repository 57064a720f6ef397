"""Plants a fault in an op through a dispatch mode. `runner selftest`, `runner.testing` and the tests all use this.

`torch.compile` declines to run under a mode, so a fault that compiled code must meet is planted by planting.py.
"""

from collections.abc import Callable
from typing import Any

from runner.core.trusted import is_trusted
from runner.worker.pytorch.compat import OpOverload
from runner.worker.pytorch.modes import Ops


def replacing(name: str | None, wrong: Callable[..., Any], when: Callable[..., object] | None = None) -> Ops:
    """Returns a mode in which `wrong(op, *args, **kwargs)` runs in place of the op `name`, except inside `trusted()`.

    `name` is such as `mm`, or None for every op. `when(*args, **kwargs)` picks the calls to replace; by default, all.
    """

    def run(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = name in (None, op.overloadpacket.__name__)
        if named and not is_trusted() and (when is None or when(*args, **kwargs)):
            return wrong(op, *args, **kwargs)
        return op(*args, **kwargs)

    return Ops(run)
