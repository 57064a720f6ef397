"""Looks wrong ops up in the table of torch's own known faults.

The table's module is imported only when it is used. It needs a YAML parser, which slows the start of a worker, and
which the Python of a watched job may not have.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from runner.core.contract import Context
from runner.core.reasons.blame import Blame
from runner.core.reasons.excuses import Cause, Finding, WhyNot
from runner.worker.verify.compare import Excuse

if TYPE_CHECKING:
    from runner.machine.known_faults import KnownFault, Platform
    from runner.worker.backends import Backend
    from runner.worker.verify.checker.tally import OpFault


def platform_of(backend: "Backend") -> "Platform":
    """Returns the backend's hardware and versions, by which the table's rows are chosen."""
    from importlib import metadata

    from runner.machine.known_faults import Platform

    versions = {"torch": str(torch.__version__)}
    if "xla" in backend.families:
        versions["torch-xla"] = metadata.version("torch-xla")
    # Only the backend's own family counts. A TPU also answers to `xla` and an AMD GPU to `cuda`, but neither has the
    # faults that are recorded under those names.
    hardware = {backend.family}
    if "accelerator" in backend.families:
        hardware.add("accelerator")
    return Platform(frozenset(hardware), backend.describe(backend.device)["name"], versions)


def known_excuses(platform: "Platform", finding: Finding) -> Iterator[Excuse]:
    """Yields an excuse for each known fault that resembles the finding, up to the error that the fault explains."""
    from runner.machine.known_faults import resembling

    for fault, bound in resembling(platform, finding):
        if not fault.objection(platform):
            yield Excuse(WhyNot(Cause.KNOWN_FAULT, str(fault), fault.name), up_to=bound)


def known_fault_in(ctx: Context, faults: Sequence["OpFault"]) -> "KnownFault | None":
    """Returns the known fault that explains the first wrong op.

    The case gets the value `known_fault` only if every wrong op has such an explanation.
    """
    from runner.machine.known_faults import explaining

    platform = platform_of(ctx.backend)
    known = [explaining(platform, fault.findings) if fault.blame is Blame.KERNEL else None for fault in faults]
    if known[0] and all(known):
        ctx.report(known_fault=known[0].name)
    return known[0]
