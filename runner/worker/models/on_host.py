"""Runs a model on the CPU even though its code names another device, as in `.cuda()` or `device="cuda"`."""

import re
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from runner.worker.models.copies import on_copies
from runner.worker.pytorch import compat
from runner.worker.pytorch.flags import preserved_flags
from runner.worker.pytorch.modes import Calls, Run, unchanged
from runner.worker.pytorch.tensors import HOST

LEGACY_TYPE = re.compile(r"torch\.\w+\.(\w+Tensor)")  # such as torch.cuda.FloatTensor
BACKWARDS = (Tensor.backward, torch.autograd.backward)


def _on_fetched(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return on_copies(unchanged, function, args, kwargs, fetched)


def on_host(run: Run = _on_fetched) -> Calls:
    """Returns a mode that redirects every device to the CPU. `run` must pass each argument through `fetched`."""
    return Calls(partial(_run_on_host, run))


def _run_on_host(run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return function(*args, **kwargs)
    if function in BACKWARDS:
        return _backward_within(on_host(run), function, args, kwargs)
    if name == "record_stream":
        return None
    if (generator := kwargs.get("generator")) is not None and generator.device != HOST:
        return run(wraps(function)(partial(_drawn_on, generator.device, function)), args, kwargs)
    if name in ("cuda", "xpu", "hpu", "mtia", "pin_memory", compat.out_of_tree_name()):
        return run(Tensor.cpu, args[:1], {})
    if function is Tensor.to and args[1:] and isinstance(args[1], (str, int, torch.device)):
        args = (args[0], HOST, *args[2:])
    if function is Tensor.type and args[1:] and (legacy := LEGACY_TYPE.search(str(args[1]))):
        args = (args[0], f"torch.{legacy[1]}", *args[2:])
    if kwargs.get("device") is not None and str(kwargs["device"]) != "meta":
        kwargs = kwargs | {"device": HOST}
    return run(function, args, kwargs)


def _backward_within(mode: Calls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Runs a backward pass with the mode on, which it is not inside its own handler.

    Hooks, checkpoints and custom functions run the model's code again during that pass.
    """
    if function is Tensor.backward:
        kwargs = {"grad_tensors" if key == "gradient" else key: value for key, value in kwargs.items()}
    else:  # newer releases of torch hand over this call as well, unless it names edges of the graph and not tensors
        roots, inputs = compat.tree_map_only(Tensor, get_gradient_edge, (args, kwargs.get("inputs")))
        args, kwargs = roots, kwargs | {"inputs": inputs}
    with mode:
        torch.autograd.backward(*args, **kwargs)


def _drawn_on(device: torch.device, function: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """Draws from a device's generator and fetches the result. Its numbers repeat only there, and only in float32."""

    def sent(tensor: Tensor) -> Tensor:
        return tensor.to(device, torch.float32 if tensor.is_floating_point() else None)

    changes = {
        "device": device,
        "dtype": torch.float32 if kwargs.get("dtype") is torch.float64 else kwargs.get("dtype"),
    }
    with preserved_flags(), compat.without_dispatch_modes():
        torch.set_default_dtype(torch.float32)
        options = {key: changes.get(key, value) for key, value in kwargs.items()}
        drawn: Tensor = function(*compat.tree_map_only(Tensor, sent, args), **options).cpu()
    return args[0].copy_(drawn) if function.__name__.endswith("_") else drawn


def fetched(value: Any) -> Any:
    """Copies a tensor to the CPU if the model keeps it on a device, as in a global or a plain attribute."""
    return value.cpu() if isinstance(value, Tensor) and not (value.is_cpu or value.is_meta) else value
