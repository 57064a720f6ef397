"""The table of known faults, as the worker uses it: for a backend, and as excuses."""

from collections.abc import Iterator, Sequence
from importlib import metadata

import torch

from runner.core.contract import Context
from runner.core.reasons.blame import Blame
from runner.core.reasons.excuses import Cause, Finding, WhyNot
from runner.machine.known_faults import KnownFault, Platform, explaining, resembling
from runner.worker.backends import Backend
from runner.worker.verify.checker.tally import OpFault
from runner.worker.verify.compare import Excuse


def platform_of(backend: Backend) -> Platform:
    versions = {"torch": str(torch.__version__)}
    if "xla" in backend.families:
        versions["torch-xla"] = metadata.version("torch-xla")
    # A TPU answers to `xla` too, and an AMD GPU to `cuda`, but neither inherits the other's faults.
    hardware = frozenset({backend.family} | {"accelerator"} & set(backend.families))
    return Platform(hardware, backend.describe(backend.device)["name"], versions)


def known_excuses(platform: Platform, finding: Finding) -> Iterator[Excuse]:
    for fault, bound in resembling(platform, finding):
        if not fault.objection(platform):
            yield Excuse(WhyNot(Cause.KNOWN_FAULT, str(fault), fault.name), up_to=bound)


def known_fault_in(ctx: Context, faults: Sequence[OpFault]) -> KnownFault | None:
    """The known fault that the first wrong op shows. It becomes the value `known_fault` if all the ops show one."""
    platform = platform_of(ctx.backend)
    known = [
        explaining(platform, fault.findings) if fault.verdict and fault.verdict.blame is Blame.KERNEL else None
        for fault in faults
    ]
    if known[0] and all(known):
        ctx.report(known_fault=known[0].name)
    return known[0]
