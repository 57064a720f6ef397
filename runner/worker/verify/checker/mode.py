"""The op checker: a dispatch mode that compares each op on the target with float64, on that op's own inputs.

An op inherits no error from the ops before it, so its limit is only a few roundings in any dtype. The checker keeps no
tensor, and returns each op's results untouched.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from runner.accelerators.arithmetic import IEEE, Arithmetic
from runner.core.trusted import is_trusted
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, tensors_among, tensors_of_call
from runner.worker.pytorch.compat import OpOverload
from runner.worker.verify.checker.kernel_gradients import BackwardPlan
from runner.worker.verify.checker.kernels import active_checker
from runner.worker.verify.checker.tally import OpTally
from runner.worker.verify.explain import CallSite, CallSites
from runner.worker.verify.op import CallCheck, Excuses, FunctionOp, OpTraits, Role, traits_of, traits_on
from runner.worker.verify.references import inside_a_kernel, kernel_of

# Calls of one signature are checked until one proves something, which a call on zeros does not. This is the most tries.
MAX_TRIES = 3
# torch has separate kernels for these exponents and factors, so each makes a signature of its own.
SPECIAL_SCALARS = {0, 0.5, -0.5, 1, -1, 2, -2, 3, math.inf, -math.inf}


class OpChecker(OpTally, compat.DispatchMode):
    """A context manager that checks the ops which run inside it, and counts what it finds.

    `holds` says whether a device is under test. By default only one call of each signature is checked; with `every`,
    all calls are. `excuses` offers the caller's own excuses for a mismatch.
    """

    def __init__(
        self,
        holds: Callable[[torch.device], bool],
        arithmetic: Arithmetic = IEEE,
        every: bool = False,
        excuses: Excuses = lambda mismatch: (),
    ) -> None:
        super().__init__()
        self._under_test = holds
        self._arithmetic = arithmetic
        self._every_call = every
        self._excuses = excuses
        self._tries: Counter[Hashable] = Counter()
        self._call_sites = CallSites()
        # Each of these plans holds a copy of a call's inputs, until its backward pass has run or its graph is freed.
        self._waiting: dict[Hashable, WeakSet[BackwardPlan]] = defaultdict(WeakSet)

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type[Tensor]], args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A subclass such as DTensor first turns the call into ops on plain tensors.
        with compat.conjugates_for(args):
            return self._dispatch(op, args, kwargs or {})

    def _dispatch(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_trusted() or not hasattr(op, "overloadpacket"):  # A higher-order op such as `cond` has no packet.
            return op(*args, **kwargs)
        traits = traits_of(op)
        if traits.role is Role.COMPOSITE and not any(tensor.is_nested for tensor in tensors_among(args)):
            # Under inference_mode a composite op gets here whole. Entering the mode again shows the ops inside it.
            with self:
                return compat.run_composite(op, args, kwargs)
        if traits.role in (Role.NOTHING, Role.COMPOSITE) or not (device := self._device_under_test(args, kwargs)):
            return op(*args, **kwargs)
        traits = traits_on(op, device)
        if traits.role is not Role.COMPUTES:
            if not inside_a_kernel():  # Otherwise the check of that kernel covers it.
                self.why_not.setdefault(traits.packet, traits.role.why_not)
            return op(*args, **kwargs)
        if kernel := kernel_of(op):
            kernel.called = True
        self._call_sites.note_forward()
        signature = call_signature(op, args, kwargs)
        return self._checked(signature, traits, args, kwargs, device, lambda: op(*args, **kwargs))

    def check_call(self, op: FunctionOp, args: Args, run: Callable[[], Any], dispatched: bool) -> Any:
        """Checks a call of a user's kernel. See `using_references`."""
        with compat.without_function_modes():
            device, signature = self._device_under_test(args, {}), call_signature(op, args, {})
        return run() if dispatched or not device else self._checked(signature, op.traits, args, {}, device, run)

    def plan_backward(self, op: FunctionOp, args: Args) -> BackwardPlan:
        """Asks for the gradients of a call of a user's kernel, unless enough calls like it are checked or waiting."""
        with compat.without_function_modes():
            device, signature = self._device_under_test(args, {}), call_signature(op, args, {})
        waiting = self._waiting[signature]
        if not device or not self._is_due(signature, op.traits) or (len(waiting) >= MAX_TRIES and not self._every_call):
            return BackwardPlan()
        site = replace(self._call_sites.here(), backward=True)

        def judge(args: Args, gradients: Any) -> None:
            if active_checker() is self:
                self._checked(signature, op.traits, args, {}, device, lambda: gradients, site)

        plan = BackwardPlan(judge)
        waiting.add(plan)
        return plan

    def _is_due(self, signature: Hashable, traits: OpTraits) -> bool:
        return not self.has_enough_faults(traits.packet) and (self._every_call or self._tries[signature] < MAX_TRIES)

    def _checked(
        self,
        signature: Hashable,
        traits: OpTraits,
        args: Args,
        kwargs: dict[str, Any],
        device: torch.device,
        run: Callable[[], Any],
        site: CallSite | None = None,
    ) -> Any:
        """Returns what `run` does, and checks that if the call is due."""
        if not self._is_due(signature, traits):
            return run()
        self._tries[signature] += 1
        arithmetic = self.arithmetic_for(traits, args, device)
        check = CallCheck(traits, args, kwargs, device, arithmetic, excuses=self._excuses)
        returned = run()
        check.judge(returned)
        # A kernel's call is above the dispatcher. Its repeats must not meet the modes, or autograd.
        with compat.plain_torch() if traits.custom and check.wrong else nullcontext():
            self.add(check, lambda: site or self._call_sites.here())
        if check.informative:
            self._tries[signature] = MAX_TRIES
        return returned

    def arithmetic_for(self, traits: OpTraits, args: Any, device: torch.device) -> Arithmetic:
        """Returns the arithmetic in which this call is allowed to compute."""
        return self._arithmetic

    def _device_under_test(self, args: Any, kwargs: dict[str, Any]) -> torch.device | None:
        """Returns the first device under test that the call reads from or creates a tensor on."""
        devices = [tensor.device for tensor in tensors_of_call(args, kwargs)]
        if created_on := kwargs.get("device"):
            devices.append(created_on)
        elif not devices:
            devices.append(torch.device("cpu"))
        if any(device.type == "meta" for device in devices):  # Meta tensors have shapes, but no values.
            return None
        return next((device for device in devices if self._under_test(device)), None)


def call_signature(op: OpOverload | FunctionOp, args: Any, kwargs: dict[str, Any]) -> tuple[object, ...]:
    """Returns what makes a call distinct from others: its op, dtypes, shapes, layouts and options.

    Most floats are left out, since one such as an optimizer's step size changes with every call.
    """
    return op, _signatures(args), _signatures(kwargs.values())


def _signatures(values: Iterable[Any]) -> tuple[object, ...]:
    return tuple(map(_signature, values))


def _signature(value: Any) -> object:
    if isinstance(value, Tensor):
        if value.is_nested or value.layout is not torch.strided:
            return value.dtype, value.layout, value.numel()
        return value.dtype, value.shape, value.stride(), value.storage_offset() % 8, value.device
    if isinstance(value, (list, tuple)):
        return _signatures(value)
    if isinstance(value, float) and value in SPECIAL_SCALARS:
        return value
    return value if isinstance(value, (int, str, torch.dtype, torch.memory_format)) else type(value)
