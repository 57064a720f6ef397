"""Finds whose fault a wrong op is, by repeating the call with one thing changed at a time.

The call is first repeated as it was: if it is now right, the fault is transient. It is then run on the machine's other
devices of the same type: if it is right on one, the device is to blame. Last, it is run without the environment
variables that choose kernels, and with each of torch's switches at its most careful value: if that helps, the setting
is to blame. A call that stays wrong throughout is the kernel's fault.

A kernel that adds with atomics has another error in each run. If such a kernel is just over its limit in some runs and
just under it in others, the machine is not at fault, and the call is excused.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass

import torch

from runner.core.reasons.blame import Blame
from runner.core.reasons.excuses import Cause, WhyNot
from runner.worker.pytorch.cards import may_try
from runner.worker.pytorch.switches import CAREFUL, VARIABLES, switch, switched
from runner.worker.verify.compare import Excuse, Measure, worst
from runner.worker.verify.explain.saved_call import fresh_check, right_in_a_new_process, saved_call_of
from runner.worker.verify.op import CallCheck
from runner.worker.verify.references import kernel_of

# A wrong call is repeated this many times on its own device, to see whether the fault is transient.
REPEATS = 3
# If the errors of those repeats differ, it is repeated up to this many more times, to see how far they spread.
ORDER_REPEATS = 16
# The order of adding may make an error this many times that of another order. The value is empirical.
ORDER_SPREAD = 3
# If less than this share of the device's memory is free, only one other device is tried. The others are probably as
# full, and creating one more context on each could make another rank run out of memory. The value is empirical.
MIN_FREE_MEMORY = 0.1


@dataclass(frozen=True)
class Attribution:
    """Says who is to blame for a wrong result, and what shows it."""

    blame: Blame
    evidence: str
    switch: str = ""  # If one of torch's switches is to blame, this is its path, such as `backends.cudnn.enabled`.

    def __str__(self) -> str:
        return f"blame {self.blame.value}: {self.evidence}"


def find_blame(check: CallCheck) -> Attribution | None:
    """Returns who is to blame for the wrong op that `check` found, or None if the call cannot be repeated.

    If only the order of adding is to blame, it excuses the mismatch in `check`, and returns None.
    """
    device = check.device
    repeats = [_repeated_on(check, device) for _ in range(REPEATS)]
    if _varies(repeats) and _is_within_spread(check):
        check.excuse(Excuse(WhyNot(Cause.VARYING_ORDER)))
        return None
    verdicts = list(map(_is_right, repeats))
    if (right := verdicts.count(True)) and check.traits.custom:
        why = "as with a race, memory that it does not write, or a result that it keeps"
        return _blame_library(check, f"the same call on {device} was then right {right} of {REPEATS} times, {why}")
    if right:
        return Attribution(Blame.TRANSIENT, f"the same call on {device} was then right {right} of {REPEATS} times")
    if None in verdicts:
        return None

    wrong_on = str(device)
    for other in _other_devices(device):
        right_there = _right_on(check, other)
        if right_there:
            return Attribution(Blame.DEVICE, f"the call is wrong each time on {wrong_on}, and right on {other}")
        if right_there is False:
            wrong_on += f", {other}"

    evidence = f"the call is wrong each time on {wrong_on}, with torch {torch.__version__}"
    if wrong_on == str(device) and device.type != "cpu":
        evidence += "; no other device could be tried"
    otherwise = Attribution(Blame.KERNEL, evidence)
    if check.traits.custom:
        otherwise = _blame_library(check, f"the call is wrong each time on {wrong_on}")
    return _blame_variable(check) or _blame_switch(check) or otherwise


def _blame_library(check: CallCheck, evidence: str) -> Attribution:
    """Blames a user's kernel. Such a kernel is far more often the cause of a result that varies than the device is."""
    kernel = kernel_of(check.traits.op)
    library = re.split(r"[.:]", kernel.name if kernel else check.traits.packet)[0]
    reference = kernel.reference_name if kernel else "its kernel for the CPU"
    return Attribution(Blame.KERNEL, f"{evidence}; it belongs to {library}, not to torch, and differs from {reference}")


def _varies(repeats: list[Measure | None]) -> bool:
    """Returns whether two right repeats, or two wrong ones, have different errors. A passing fault causes neither."""
    errors = {(repeat.ok, repeat.error) for repeat in repeats if repeat and not repeat.defect}
    return len(errors) > len({ok for ok, _ in errors})


def _is_within_spread(check: CallCheck) -> bool:
    """Returns whether the call is right in some order of adding, with an error that is not far under the wrong one."""
    severity = worst(*check.wrong).severity
    if severity > ORDER_SPREAD:
        return False
    repeats = (_repeated_on(check, check.device) for _ in range(ORDER_REPEATS))
    return any(repeat and repeat.ok and severity <= ORDER_SPREAD * repeat.severity for repeat in repeats)


def _repeated_on(check: CallCheck, device: torch.device) -> Measure | None:
    """Runs the call on `device` and returns its worst measure. There is none on a busy or full device."""
    with suppress(Exception):
        repeat = fresh_check(check, device)
        is_random = torch.Tag.nondeterministic_seeded in check.traits.op.tags
        generators = {"devices": [device], "device_type": device.type} if device.type != "cpu" else {"devices": []}
        with torch.random.fork_rng(enabled=is_random, **generators):
            repeat.judge(check.traits.op(*repeat.args, **repeat.kwargs))
        if repeat.wrong or not repeat.why_not:
            return worst(*repeat.measures)
    return None


def _is_right(repeat: Measure | None) -> bool | None:
    return repeat.ok if repeat else None


def _right_on(check: CallCheck, device: torch.device) -> bool | None:
    return _is_right(_repeated_on(check, device))


def _other_devices(device: torch.device) -> list[torch.device]:
    module = getattr(torch, device.type, None)
    if device.index is None or module is None or not hasattr(module, "device_count"):
        return []
    count = module.device_count()
    others = [torch.device(device.type, (device.index + step) % count) for step in range(1, count)]
    others = list(filter(may_try, others))
    with suppress(Exception):  # Not every type of device reports its free memory.
        free, total = module.mem_get_info(device.index)
        if free < MIN_FREE_MEMORY * total:
            return others[:1]
    return others


def _blame_variable(check: CallCheck) -> Attribution | None:
    """Looks for environment variables that make the call wrong.

    Libraries read most of these variables only as they load, so each trial needs a new process.
    """
    suspects = sorted(filter(VARIABLES.fullmatch, os.environ))
    if not suspects:
        return None
    with suppress(Exception):
        call = saved_call_of(check)
        if not right_in_a_new_process(call, suspects):
            return None
        if right_in_a_new_process(call, ()) is not False:  # The new process helped, and not the missing variables.
            return None
        if len(suspects) > 1:
            suspects = next(([name] for name in suspects if right_in_a_new_process(call, [name])), suspects)
        settings = " and ".join(f"{name}={os.environ[name]}" for name in suspects)
        return Attribution(Blame.SETTING, f"the call is right without {settings}")
    return None


def _blame_switch(check: CallCheck) -> Attribution | None:
    for path, careful in CAREFUL.get(check.device.type, {}).items():
        if switch(path) in (None, careful):
            continue
        with suppress(RuntimeError), switched(path, careful):  # Setting a switch raises if the user has frozen it.
            if _right_on(check, check.device):
                return Attribution(Blame.SETTING, f"the call is right with torch.{path} = {careful}", path)
    return None
