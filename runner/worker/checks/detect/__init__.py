import os

from runner.accelerators.targets import answers_for_machine
from runner.core.contract import Context, Failure, Values, check
from runner.core.documents.scalars import fold
from runner.machine.libraries import loaded_libraries
from runner.machine.packages import installed_version
from runner.machine.reconcile import DeviceGap, reconcile, weigh
from runner.worker.checks.detect.backends import (
    backend_states,
    bf16_support,
    describe_hardware,
    device_counts,
    device_counts_after_failure,
    explain_gap,
    untested_backends,
)
from runner.worker.checks.detect.hosting import hosting_mismatch
from runner.worker.checks.detect.packages import report_accelerate, require_numpy_round_trip


@check("detect")
def detect(ctx: Context) -> Values:
    """Reports the machine's hardware, compares it with what torch sees, and runs a kernel on the target."""
    _report_software(ctx)
    try:
        backend = ctx.backend
    except Failure:
        _report_backends(ctx, device_counts_after_failure(str(ctx.target)))
        raise
    backend.probe()
    hardware, values = describe_hardware(backend, ctx.machine, ctx.broken_devices)
    ctx.report(**values, bf16=bf16_support(backend), libraries=loaded_libraries())

    counts = device_counts()
    whole_machine = answers_for_machine(ctx.target)
    unusable, doubts = weigh(_report_backends(ctx, counts), whole_machine, backend.family)
    failures = [explain_gap(gap, counts) for gap in unusable]
    warnings = [doubt.text for doubt in doubts]
    broken = [f"{device} does not work: {why}" for device, why in ctx.broken_devices.items()]
    if whole_machine:
        failures += broken
        warnings += untested_backends(backend, counts, str(ctx.target))
    else:
        warnings += broken
    for warning in warnings:
        ctx.warn(warning)
    report_accelerate(ctx, xla_works="xla" in counts)
    cpu_on_purpose = hardware.kind == "cpu" and not whole_machine
    if not cpu_on_purpose and (mismatch := hosting_mismatch(ctx.machine["platforms"], hardware)):
        failures.append(mismatch)
    if failures:
        raise Failure("\n".join(failures), devices=ctx.broken_devices if whole_machine else ())
    require_numpy_round_trip()
    return {}


def _report_software(ctx: Context) -> None:
    asked = {fold(name): version for name in ctx.asked.get("packages", ()) if (version := installed_version(name))}
    ctx.report(platform=ctx.machine["platforms"][0], packages=ctx.machine["packages"] | asked)
    for conflict in ctx.machine.get("conflicts", ()):
        ctx.warn(f"{conflict}; install releases that belong together")


def _report_backends(ctx: Context, counts: dict[str, int]) -> list[DeviceGap]:
    """Reports the state of each backend, and returns the gaps between the machine's devices and torch's."""
    gaps = reconcile(ctx.machine, counts, os.environ)
    ctx.report(backends=backend_states(counts, gaps), auto=next(iter(counts), None))
    return gaps
