"""Whose fault a wrong result is: run the op again, then on the other devices, then with a setting changed."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from runner.core.reasons.blame import Blame
from runner.worker.pytorch.switches import CAREFUL, VARIABLES, switch, switched
from runner.worker.verify.explain.saved_call import SavedCall, right_in_a_new_process, saved_call_with
from runner.worker.verify.op import ALIGNMENT, CallCheck, is_sparse, laid_out

REPEATS = 3
CROWDED = 0.1  # of a device's memory: with less free, one more context on each sibling could end another rank


@dataclass(frozen=True)
class Attribution:
    blame: Blame
    evidence: str
    switch: str = ""  # the switch under torch with which the call is right, if one is to blame

    def __str__(self) -> str:
        return f"blame {self.blame.value}: {self.evidence}"


def find_blame(check: CallCheck) -> Attribution | None:
    """For a check that found its op wrong. None if the call cannot be run again."""
    device = check.device
    repeats = [_right_on(check, device) for _ in range(REPEATS)]
    if right := repeats.count(True):
        return Attribution(Blame.TRANSIENT, f"the same call on {device} was then right {right} of {REPEATS} times")
    if None in repeats:
        return None
    wrong_on = [str(device)]
    for sibling in _siblings(device):
        if right_there := _right_on(check, sibling):
            return Attribution(
                Blame.DEVICE, f"the call is wrong each time on {', '.join(wrong_on)}, and right on {sibling}"
            )
        wrong_on += [str(sibling)] * (right_there is False)
    alone = "; no other device could be tried" * (len(wrong_on) == 1 and device.type != "cpu")
    kernel = f"the call is wrong each time on {', '.join(wrong_on)}, with torch {torch.__version__}{alone}"
    return _variable(check) or _switch(check) or Attribution(Blame.KERNEL, kernel)


def saved_call_of(check: CallCheck) -> SavedCall:
    """The call as it was before the op ran."""
    again = check.again(check.device, _copier(check.device))
    return saved_call_with(check, again.args, again.kwargs)


def _right_on(check: CallCheck, device: torch.device) -> bool | None:
    """None if that cannot be told, as when the device is busy or has no memory to spare."""
    with suppress(Exception):
        again = check.again(device, _copier(device))
        draws = torch.Tag.nondeterministic_seeded in check.traits.op.tags
        others = {"devices": [device], "device_type": device.type} if device.type != "cpu" else {"devices": []}
        with torch.random.fork_rng(enabled=draws, **others):
            again.judge(check.traits.op(*again.args, **again.kwargs))
        return False if again.wrong else None if again.why_not else True
    return None


def _copier(device: torch.device) -> Callable[[Tensor, bool], Tensor]:
    def copy(tensor: Tensor, written: bool) -> Tensor:
        place = device if tensor.device.type == device.type else tensor.device
        if is_sparse(tensor):
            return tensor.detach().cpu().to(place, copy=True)
        if place == tensor.device and not written and not (tensor.is_cpu and tensor.is_shared()):
            return tensor.detach()
        # By way of the host, since the link between two devices may be broken too.
        return laid_out(tensor.detach().cpu(), tensor.stride(), int(tensor.storage_offset()) % ALIGNMENT, place)

    return copy


def _siblings(device: torch.device) -> list[torch.device]:
    if device.index is None or not hasattr(module := getattr(torch, device.type, None), "device_count"):
        return []
    count = module.device_count()  # type: ignore[union-attr]
    others = [torch.device(device.type, (device.index + step) % count) for step in range(1, count)]
    with suppress(Exception):  # not every device says
        free, total = module.mem_get_info(device.index)  # type: ignore[union-attr]
        return others[:1] if free < CROWDED * total else others
    return others


def _variable(check: CallCheck) -> Attribution | None:
    if not (suspects := sorted(filter(VARIABLES.fullmatch, os.environ))):
        return None
    with suppress(Exception):
        saved = saved_call_of(check)
        if not right_in_a_new_process(saved, suspects) or right_in_a_new_process(saved, ()) is not False:
            return None
        one = next((name for name in suspects if not suspects[1:] or right_in_a_new_process(saved, [name])), None)
        names = [one] if one else suspects
        settings = " and ".join(f"{name}={os.environ[name]}" for name in names)
        return Attribution(Blame.SETTING, f"the call is right without {settings}")
    return None


def _switch(check: CallCheck) -> Attribution | None:
    for path, careful in CAREFUL.get(check.device.type, {}).items():
        if switch(path) not in (None, careful):
            with suppress(RuntimeError), switched(path, careful):  # the user may have frozen the switches
                if _right_on(check, check.device):
                    setting = f"torch.{path} = {careful}"
                    return Attribution(Blame.SETTING, f"the call is right with {setting}", path)
    return None
