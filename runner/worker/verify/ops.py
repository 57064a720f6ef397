"""The op checker: holds each op that reaches the target against float64 on that op's own inputs, as it runs.

No error is inherited from the ops before it, so the limits are a few roundings in any dtype. Nothing is kept, and the
op's results are handed on untouched.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import IEEE, Arithmetic
from runner.core.excuses import Finding, WhyNot
from runner.core.trusted import is_trusted
from runner.worker import compat
from runner.worker.verify.blame import Verdict, blame
from runner.worker.verify.compare import Excused, Measure, within, worst
from runner.worker.verify.op_arguments import described, tensors_among
from runner.worker.verify.op_call import Excuses
from runner.worker.verify.op_check import Check
from runner.worker.verify.op_info import OpInfo, Role, info_of
from runner.worker.verify.op_source import Source, Sources

TRIES = 3  # calls of one signature, while each is on zeros or otherwise proves nothing
MAX_FAULTS = 8
# Exponents and factors that have kernels of their own.
SPECIAL = {0, 0.5, -0.5, 1, -1, 2, -2, 3, math.inf, -math.inf}


@dataclass(frozen=True)
class OpFault:
    op: str
    call: str  # with its dtypes, shapes and strides
    measures: tuple[Measure, ...]  # of the results that are wrong
    source: Source
    verdict: Verdict | None = None
    findings: tuple[Finding | None, ...] = ()  # the same as `measures`, for the table of known faults

    @classmethod
    def of(cls, check: Check, source: Source) -> "OpFault":
        """This runs the op again, to find whose fault it is."""
        call = described(check.info, check.args, check.kwargs)
        return cls(check.info.packet, call, check.wrong, source, blame(check), tuple(check.findings))

    def lines(self) -> list[str]:
        return [self.call, *(f"  {measure}" for measure in self.measures[:3]), *filter(None, [self.source.code()])]


class OpChecker(compat.DispatchMode):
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
        self._sources = Sources()
        self.compared: Counter[str] = Counter()  # calls, by op
        self.why_not: dict[str, WhyNot] = {}  # for each op of which some call could not be compared
        self.excused: dict[tuple[str, WhyNot], Excused] = {}  # the first of each op and reason
        self.faults: list[OpFault] = []  # the first of each op
        self.closest = within("nothing", 0, 0)

    @property
    def unchecked(self) -> dict[str, str]:
        return {op: str(why) for op, why in self.why_not.items()}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass, such as DTensor, first turns the call into ops on plain tensors
        with compat.conjugates_for(args):
            return self._run(op, args, kwargs or {})

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_trusted() or not hasattr(op, "overloadpacket"):
            return op(*args, **kwargs)
        info = info_of(op)
        if info.role is Role.COMPOSITE and not any(tensor.is_nested for tensor in tensors_among(args)):
            with self:  # it gets here whole under inference_mode
                return compat.run_composite(op, args, kwargs)
        if info.role in (Role.NOTHING, Role.COMPOSITE) or not (device := self._device_of(args, kwargs)):
            return op(*args, **kwargs)
        if info.role is not Role.COMPUTES:
            self.why_not.setdefault(info.packet, info.role.why_not)
            return op(*args, **kwargs)
        self._sources.note_forward()
        key = signature(op, args, kwargs)
        if not self._wanted(info, key):
            return op(*args, **kwargs)
        self._tries[key] += 1
        check = Check(info, args, kwargs, device, self._arithmetic, excuses=self._excuses)
        check.judge(returned := op(*args, **kwargs))
        self._record(check, key)
        return returned

    def _wanted(self, info: OpInfo, key: Any) -> bool:
        if self.faults and (len(self.faults) >= MAX_FAULTS or any(fault.op == info.packet for fault in self.faults)):
            return False
        return self._every or self._tries[key] < TRIES

    def _device_of(self, args: Any, kwargs: dict[str, Any]) -> torch.device | None:
        devices = [tensor.device for tensor in tensors_among((*args, *kwargs.values()))]
        if (made_on := kwargs.get("device")) or not devices:
            devices.append(made_on or torch.device("cpu"))
        if any(device.type == "meta" for device in devices):  # there are shapes, and no values
            return None
        return next((device for device in devices if self._holds(device)), None)

    def _record(self, check: Check, key: Any) -> None:
        name = check.info.packet
        for excused in check.excused:
            self.excused.setdefault((name, excused.why), excused)
        if check.why_not:
            self.why_not.setdefault(name, check.why_not)
            return
        if check.wrong:
            self.faults.append(OpFault.of(check, self._sources.here()))
        if check.measures:
            self.compared[name] += 1
            self.closest = worst(self.closest, *check.measures)
        if check.telling:
            self._tries[key] = TRIES


def signature(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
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
