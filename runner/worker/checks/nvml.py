from runner.core.contract import Context, Failure, Skip, Values, check
from runner.machine.device import devices_of
from runner.machine.nvidia import condition, off_the_bus


@check("nvml")
def nvml(ctx: Context) -> Values:
    """Asks NVIDIA's driver for the errors after which a GPU must be reset or replaced. It opens no GPU."""
    faults = {address: ["fell off the bus"] for address in off_the_bus()}
    visible = [device for device in devices_of(ctx.machine, "cuda") if not device.withheld]
    if not visible and not faults:
        raise Skip("not applicable: there is no NVIDIA GPU here", applicable=False)
    answer = condition()
    cards = {f"gpu{card['index']}": card for card in answer.get("cards", ())}
    faults = {name: card["fatal"] for name, card in cards.items() if card["fatal"]} | faults
    ctx.report(gpus=len(cards))
    for name, card in cards.items():
        for doubt in card["doubts"]:
            ctx.warn(f"{name} {doubt}")
    if faults:
        ctx.report(fault=next(iter(faults.values()))[0])
        raise Failure("\n".join(f"{name} {fault}" for name in faults for fault in faults[name]), devices=faults)
    if not cards:
        raise Skip(f"NVML does not answer: {answer.get('error', 'its library or its driver is not there')}")
    return {}
