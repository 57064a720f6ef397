"""The workers of a health check: each is watched for hangs, keeps off busy devices, and gets a second chance."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from runner.core.process.protocol import Ending, Reply
from runner.core.process.watchdog import Patience
from runner.core.reasons.trouble import WHEN_REPEATED, Trouble
from runner.engine.pool import Env, Key, Pool, Target
from runner.engine.world import World
from runner.suite.plan import DEFAULT_TIMEOUT, Case

SLOW_SHARE = 1 / 3  # of the patience: a worker that passes after a stall of this length is slow
REPEAT_SHARE = 0.1  # of the patience: after a hang, a stall of this length in a new process is the same hang


@dataclass(frozen=True)
class Terms:
    patience: float  # the seconds without a sign of life that make a hang, unless the suite's `timeout` is longer
    users: Callable[[], dict[str, str]] = dict  # who held each card before any worker started, by its UUID
    allowance: int | None = None  # the bytes to take of each device. None leaves a busy one alone


class WaryPool(Pool):
    def __init__(self, machine: Callable[[], dict[str, Any]], stopped: Callable[[], object], terms: Terms) -> None:
        super().__init__(machine, stopped, World())
        self._terms = terms
        self._repeating: dict[str | None, str] = {}  # by target, the trouble for which work is being repeated
        self._opened_before: set[str] = set()

    def opened(self) -> list[tuple[str, Target]]:
        return [(str(name), target) for (name, _), target in list(self._targets.items())]

    @contextmanager
    def repeating(self, name: str | None, trouble: str) -> Iterator[None]:
        """Marks the target's work within it as a second try after that trouble."""
        self._repeating[name] = trouble
        try:
            yield
        finally:
            del self._repeating[name]

    def run(self, case: Case, env: Env, progress: Callable[[str], None], group: Env, broken: dict[str, str]) -> Reply:
        reply = super().run(case, env, progress, group, broken)
        return reply if _has_own_timeout(case) else self._noting_slowness(reply, case.entry.check.lasts(case.options))

    def _noting_slowness(self, reply: Reply, lasts: float = 0.0) -> Reply:
        if reply.ending is Ending.RETURNED and reply.longest_stall > SLOW_SHARE * self._terms.patience + lasts:
            reply.trouble = Trouble.SLOW
            reply.warnings.append(f"slow: no sign of life for {reply.longest_stall:.0f} s")
        return reply

    def _conditions(self, name: str | None, case: Case | None) -> dict[str, Any]:
        seconds = self._terms.patience * (REPEAT_SHARE if self._repeating.get(name) == Trouble.HANG else 1)
        first = case is None and _device(name) not in self._opened_before
        if case is None:
            self._opened_before.add(_device(name))
        elif _has_own_timeout(case):
            seconds = max(seconds, case.entry.timeout)
        else:
            seconds += case.entry.check.lasts(case.options)
        on_cpu = name == "cpu" or any(name == opened and computes_on_cpu(target) for opened, target in self.opened())
        sharing = {"users": self._terms.users(), "allowance": self._terms.allowance, "first": first}
        return {"patience": asdict(Patience(seconds, on_cpu)), "sharing": sharing}

    def _open(self, key: Key, timeout: float) -> Target:
        before = self._targets.get(key)
        target = self._excuse_hang_if_busy(super()._open(key, timeout))
        self._noting_slowness(target.reply)
        if target.reply.trouble in WHEN_REPEATED and target.reply.begun and not self._stopped():
            if key[0] in self._repeating:
                target = replace(target, reply=repeated(target.reply, target.reply))
            else:
                self.rest(key[0], dict(key[1]))
                with self.repeating(key[0], target.reply.trouble):
                    again = self._excuse_hang_if_busy(super()._open(key, timeout))
                target = replace(again, reply=repeated(target.reply, again.reply))
        if before and "busy" in before.facts:
            target.facts["busy"] = before.facts["busy"]
        if not target.usable:  # a context on a job's device must not last until the end of the run
            self.rest(key[0], dict(key[1]))
        self._targets[key] = target
        return target

    def _excuse_hang_if_busy(self, target: Target) -> Target:
        """Turns a hang on a busy device into `busy`: beside a job that fills the queue, a wait proves nothing."""
        if "busy" in target.facts and target.reply.trouble == Trouble.HANG:
            target.reply.trouble = Trouble.BUSY
        return target


def repeated(first: Reply, second: Reply) -> Reply:
    """Merges the reply of a crash, a hang or a device's error with that of the same request in a new process."""
    seconds, told = first.seconds + second.seconds, first.message.partition("\n")[0]
    if second.trouble in WHEN_REPEATED.values():  # the device did not even open again
        return replace(first, trouble=WHEN_REPEATED[first.trouble], seconds=seconds)
    if second.trouble in WHEN_REPEATED and second.begun:
        message = f"{second.message}\nand so it was before, in another process: {told}"
        return replace(second, trouble=WHEN_REPEATED[second.trouble], message=message, seconds=seconds)
    if second.ending is Ending.RETURNED:
        warnings = [f"passed when repeated, after: {told}", *second.warnings]
        return replace(second, warnings=warnings, stderr=first.stderr + second.stderr, seconds=seconds)
    return replace(second if second.ending is Ending.FAILED else first, seconds=seconds)


def computes_on_cpu(target: Target) -> bool:
    """Returns whether it opened as the CPU, or as torch-xla's CPU runtime."""
    return target.usable and "accelerator" not in target.families


def _has_own_timeout(case: Case) -> bool:
    """Returns whether the suite says how long the case may take."""
    return case.entry.timeout != DEFAULT_TIMEOUT + case.entry.check.lasts(case.options)


def _device(name: str | None) -> str:
    """Returns a key for a target's device. `cuda`, `auto:*` and `cuda:0` may all be the first device."""
    if name == "cpu":
        return "cpu"
    index = f"{name}".partition(":")[2]
    return index if index.isdigit() else "0"
