"""The op checker: holds each op that reaches the target against float64 on that op's own inputs, as it runs.

No error is inherited from the ops before it, so the limits are a few roundings in any dtype. Nothing is kept, and the
op's results are handed on untouched.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import IEEE, Arithmetic
from runner.core.trusted import is_trusted
from runner.worker.pytorch import compat
from runner.worker.verify.checker.tally import OpTally
from runner.worker.verify.explain import CallSites
from runner.worker.verify.op import CallCheck, Excuses, OpTraits, Role, tensors_among, traits_of

MAX_TRIES = 3  # calls of one signature, while each is on zeros or otherwise proves nothing
# Exponents and factors that have kernels of their own.
SPECIAL = {0, 0.5, -0.5, 1, -1, 2, -2, 3, math.inf, -math.inf}


class OpChecker(OpTally, compat.DispatchMode):
    """A context manager. `holds` says whether a device is under test; `every` checks calls that repeat, too."""

    def __init__(
        self,
        holds: Callable[[torch.device], bool],
        arithmetic: Arithmetic = IEEE,
        every: bool = False,
        excuses: Excuses = lambda mismatch: (),
    ) -> None:
        super().__init__()
        self._holds, self._arithmetic, self._every, self._excuses = holds, arithmetic, every, excuses
        self._tries: Counter[Any] = Counter()
        self._sources = CallSites()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass, such as DTensor, first turns the call into ops on plain tensors
        with compat.conjugates_for(args):
            return self._run(op, args, kwargs or {})

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_trusted() or not hasattr(op, "overloadpacket"):
            return op(*args, **kwargs)
        traits = traits_of(op)
        if traits.role is Role.COMPOSITE and not any(tensor.is_nested for tensor in tensors_among(args)):
            with self:  # it gets here whole under inference_mode
                return compat.run_composite(op, args, kwargs)
        if traits.role in (Role.NOTHING, Role.COMPOSITE) or not (device := self._device_of(args, kwargs)):
            return op(*args, **kwargs)
        if traits.role is not Role.COMPUTES:
            self.why_not.setdefault(traits.packet, traits.role.why_not)
            return op(*args, **kwargs)
        self._sources.note_forward()
        key = call_signature(op, args, kwargs)
        if not self._wanted(traits, key):
            return op(*args, **kwargs)
        self._tries[key] += 1
        check = CallCheck(traits, args, kwargs, device, self._arithmetic, excuses=self._excuses)
        check.judge(returned := op(*args, **kwargs))
        self.add(check, self._sources.here)
        if check.informative:
            self._tries[key] = MAX_TRIES
        return returned

    def _wanted(self, traits: OpTraits, key: Any) -> bool:
        if self.has_enough_faults(traits.packet):
            return False
        return self._every or self._tries[key] < MAX_TRIES

    def _device_of(self, args: Any, kwargs: dict[str, Any]) -> torch.device | None:
        devices = [tensor.device for tensor in tensors_among((*args, *kwargs.values()))]
        if (made_on := kwargs.get("device")) or not devices:
            devices.append(made_on or torch.device("cpu"))
        if any(device.type == "meta" for device in devices):  # there are shapes, and no values
            return None
        return next((device for device in devices if self._holds(device)), None)


def call_signature(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """What makes a call distinct: dtypes, shapes, layouts and options. Most floats are left out, as a step size
    changes with every call."""
    return op, _signature(args), _signature(kwargs.values())


def _signature(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(map(_sign, values))


def _sign(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.is_nested or value.layout is not torch.strided:
            return value.dtype, value.layout, value.numel()
        return value.dtype, value.shape, value.stride(), value.storage_offset() % 8, value.device
    if isinstance(value, (list, tuple)):
        return _signature(value)
    if isinstance(value, float) and value in SPECIAL:
        return value
    return value if isinstance(value, (int, str, torch.dtype, torch.memory_format)) else type(value)
