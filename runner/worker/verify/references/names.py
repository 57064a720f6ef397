"""Finds the custom op or the function that a name stands for, as `mine::rms` or `kernels:softmax`, and the reverse."""

import inspect
import pkgutil
import re
import sys
from typing import Any

import torch

from runner.worker.pytorch.compat import OpOverload
from runner.worker.user_modules import LIVE

# The ops in these namespaces come with torch.
TORCHS_OWN = re.compile(
    r"aten|prims?|profiler|_?quantized\w*|mkl\w*|onednn|inductor\w*|sparse|fsdp|\w*c10d\w*|_dtensor"
)


def find(target: Any) -> Any:
    """Returns the custom op, with all its overloads, or the function. Raises ValueError if there is none."""
    found = target
    try:
        if isinstance(target, str) and "::" in target:
            namespace, _, name = target.partition("::")
            found = getattr(getattr(torch.ops, namespace), name)
        elif isinstance(target, str):
            found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        why = "no such op has been defined" if "::" in target else error
        raise ValueError(f"{target} cannot be found: {why}") from None
    found = getattr(found, "_opoverload", found)  # `torch.library.custom_op` returns an object that has this.
    if isinstance(found, type) and issubclass(found, torch.autograd.Function):
        return found.apply
    if not callable(found) or isinstance(found, type):
        raise ValueError(f"{target} is a {type(found).__name__}, and not a function or a custom op")
    if type(found).__module__.startswith("triton."):
        raise ValueError(f"{target} is a Triton kernel; name the Python function that launches it")
    return found.overloadpacket if isinstance(found, OpOverload) else found


def is_op(found: Any) -> bool:
    return isinstance(found, torch._ops.OpOverloadPacket)


def is_custom(op: Any) -> bool:
    """Returns whether this is an op, or one overload of it, that comes from another library than torch."""
    return (is_op(op) or isinstance(op, OpOverload)) and not TORCHS_OWN.fullmatch(str(op).partition(".")[0])


def has_ops(namespace: str) -> bool:
    return any(name.startswith(f"{namespace}::") for name in torch._C._dispatch_get_all_op_names())


def name_for(target: Any, found: Any) -> str:
    """Returns the name of what `find` has returned for `target`."""
    if is_op(found):
        return str(found._qualified_op_name)
    if isinstance(owner := getattr(found, "__self__", None), type):
        return f"{owner.__module__}:{owner.__qualname__}.{found.__name__}"
    if isinstance(target, str) and not target.startswith(LIVE):
        return target
    if not hasattr(found, "__qualname__") or inspect.ismethod(found):
        return f"{type(found).__module__}:<{getattr(found, '__qualname__', type(found).__name__)}>"
    return f"{found.__module__}:{found.__qualname__}"


def defining_modules(name: str) -> list[str]:
    """Returns the modules whose import defines a function or a custom op, as far as that can be told."""
    owner = name.partition(":")[0]
    if "::" not in name:
        return [owner]
    if defined := _definition(name):
        return [defined._init_fn.__module__]
    modules = [owner] if owner in sys.modules else []
    for module_name, module in list(sys.modules.items()):
        values = list(vars(module).values()) if type(module) is type(sys) else ()
        if any(type(value) is torch.library.Library and value.ns == owner for value in values):
            modules.append(module_name)
    return modules


def differs_on_cpu(op: OpOverload, device_type: str) -> bool:
    """Returns whether a custom op has another implementation on the CPU than on this type of device."""
    on_cpu = _implementation(op, "cpu")
    return on_cpu is not None and on_cpu != _implementation(op, device_type)


def _implementation(op: OpOverload, device_type: str) -> object:
    """Returns the Python function that computes an op on a type of device or, failing that, its dispatch key."""
    defined = _definition(op.name())
    keys = {device_type: torch._C._dispatch_key_for_device(device_type), None: "CompositeExplicitAutograd"}
    for device, key in keys.items():
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            if not defined or device not in defined._backend_fns:
                return key
            return inspect.getclosurevars(inspect.unwrap(defined._backend_fns[device])).nonlocals.get("fn", key)
    return None


def _definition(name: str) -> Any:
    """Returns what `torch.library.custom_op` has made for an op, if that has defined it."""
    return torch._library.custom_ops.OPDEFS.get(name)
