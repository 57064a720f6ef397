from runner.core.contract import Context, Failure, Values, check
from runner.worker.checks.shared.xla_launch import launch, layouts, this_host
from runner.worker.checks.shared.xla_ordinals import faults


@check("tpu-ordinals")
def tpu_ordinals(ctx: Context) -> Values:
    """Launches through torch-xla in each process layout, and checks which ordinal gets which device."""
    host = this_host()
    ctx.report(devices=host.devices)
    passed: list[str] = []
    for layout in layouts():
        ctx.progress(layout.value)
        if found := faults(layout, host, launch(layout)):
            raise Failure("\n".join(f"{layout.value}: {fault}" for fault in found))
        passed.append(layout.value)
        ctx.report(layouts=passed)
    return {}
