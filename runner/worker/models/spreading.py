"""`device_map: auto`: a model's layers spread evenly over the target's devices, as transformers would spread them."""

from contextlib import suppress

from torch import nn

from runner.core.contract import CannotCheck, Skip
from runner.worker.backends import Backend


def spread(backend: Backend, module: nn.Module) -> nn.Module:
    devices = sorted(backend.devices(), key=lambda device: device != backend.device)  # inputs go to the first
    if len(devices) < 2 or backend.compiles_each_shape:
        return backend.place(module)
    from accelerate import dispatch_model, infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    whole = list(getattr(module, "_no_split_modules", None) or _repeated_layers(module))
    room = get_balanced_memory(module, dict.fromkeys(range(len(devices)), _memory_of(backend)), whole)
    places = infer_auto_device_map(module, room, whole)
    if left := next((name for name, place in places.items() if not isinstance(place, int)), None):
        raise CannotCheck(f"`device_map: auto` finds no room for {left} on the {len(devices)} devices")
    return dispatch_model(module, {name: str(devices[int(place)]) for name, place in places.items()}, force_hooks=True)


def _memory_of(backend: Backend) -> int:
    """Returns the device's whole memory and not what is free, so that every pass of a case gets the same map."""
    with suppress(Skip):
        return backend.memory().limit
    return 2**60


def _repeated_layers(module: nn.Module) -> set[str]:
    """Returns the classes of the stacked layers. Each adds its input to its output, so it must stay on one device."""
    lists = (part for part in module.modules() if isinstance(part, (nn.ModuleList, nn.Sequential)))
    return {type(layer).__name__ for part in lists for layer in part} - {type(module).__name__}
