"""Describes a call in plain data: where it was made, what it reads, and its options."""

import hashlib
import linecache
import math
import re
import sys
from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from runner.core.secrets.redaction import Redactor
from runner.core.stored.trace import Growth, Result, Role, checksum
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Kwargs, holds_tensor
from runner.worker.pytorch.flags import ATTENTION_KERNELS, switch
from runner.worker.pytorch.switches import VARIABLES, switches
from runner.worker.verify.explain import CallSites
from runner.worker.verify.op import OpTraits
from runner.worker.verify.op import Role as OpRole
from runner.worker.watch.ranks.sketches import is_plain, to_bytes

# These say where or by which kernel a result is computed, and not what it is. The dtype is kept with the result.
NO_OPTIONS = frozenset(
    ["device", "dtype", "layout", "memory_format", "pin_memory", "non_blocking", "generator", "half_to_float"]
) | {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
FILLS = ("fill_value", "value", "s")  # An integer under one of these names may be a token, so it is not kept.
MASKS, MASKED = ("attn_mask", "attn_bias", "bias", "self"), -5000  # A score below this number is masked.
MAX_LISTED = 16  # An option keeps this many items of a list.
WRAPPERS = re.compile(r"(^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(\.|$)")

# An op that is not named here gets its growth from its traits. The first pattern that matches counts.
GROWTH = {
    Growth.UNBOUNDED: "addcdiv|_fused_ada.*|_?linalg_(?!vector_norm|cross).*|cholesky.*|_amp_.*",
    Growth.JUMPS: "(hard.*|.*shrink|leaky_relu|rrelu.*|elu|_prelu_kernel|grid_sampler.*|multi.*margin_loss)_backward"
    "|heaviside|threshold|copysign|_?fake_quantize.*|bernoulli|poisson|binomial|_standard_gamma",
    Growth.ADDS: "add|sub|rsub|lerp|cat|stack|where|maximum|minimum|(mse|smooth_l1|huber)_loss_backward",
    Growth.SCALES: "mul|div|neg|abs|clone|copy|_to_copy|norm|linalg_vector_norm|native_dropout.*",
    Growth.STEEP: "reciprocal|r?sqrt|pow|log(2|10|1p|it)?|xlogy|a?tan2?|acosh?|asin|atanh|erfinv|(cum)?prod|.*entropy.*"
    "|.*(attention|_norm)(?!.*backward).*",
    Growth.EXPONENTIAL: "exp.*|sinh?|cosh?|polar|(_safe|_masked)?_softmax",
    Growth.SUMS: "(nan|cum)?sum|.*_add|.*backward.*|_?index_put.*|col2im|_fft.*|embedding|index|index_select|gather"
    "|.*_copy|take|masked_select",
}


class Site(NamedTuple):
    module: str = ""
    file: str = ""
    line: int = 0
    code: int = 0


class Sites:
    """Finds the module and the line of a call. A backward op gets those of its forward op."""

    def __init__(self) -> None:
        self._stack = CallSites()  # It is told of no forward op, so it always looks at the stack.
        self._by_node: dict[int, Site] = {}
        self._names: WeakKeyDictionary[nn.Module, dict[int, str]] = WeakKeyDictionary()

    def here(self) -> Site:
        node = compat.running_node_number()
        if node is not None and not torch.is_grad_enabled():
            return self._by_node.get(node, Site())
        found = self._stack.here()
        return site_at(self._name(found.modules), found.file, found.line)

    def note_forward(self, call: Result) -> None:
        """Keeps the site of a call that has just returned, for its backward pass."""
        if torch.is_grad_enabled():
            self._by_node.setdefault(compat.last_node_number(), Site(call.module, call.file, call.line, call.code))

    def _name(self, modules: tuple[nn.Module, ...]) -> str:
        """Returns the innermost module's path and class, the same with or without DDP and torch.compile."""
        own = [one for one in modules if not isinstance(one, nn.parallel.DistributedDataParallel)]
        if not own:
            return ""
        root, names = own[-1], None
        if isinstance(root, Hashable):  # A dataclass has no hash.
            names = self._names.get(root)
        if names is None:
            names = {id(module): WRAPPERS.sub("", name).rstrip(".") for name, module in root.named_modules()}
            if isinstance(root, Hashable):
                self._names[root] = names
        path = next(names[id(module)] for module in own if id(module) in names)
        return f"{path} ({type(own[0]).__name__})" if path else type(own[0]).__name__


@cache
def site_at(module: str, file: str, line: int) -> Site:
    return Site(module, redacted(file), line, checksum(linecache.getline(file, line).strip()))


@cache
def redacted(text: str) -> str:
    redact = Redactor()
    redact.learn_words(sys.argv)
    return redact(text)


@cache
def growth_of(traits: OpTraits) -> Growth:
    if traits.jumps or (traits.steps and traits.name != "div"):
        return Growth.JUMPS
    if traits.product and not traits.is_backward:
        return Growth.PRODUCT
    named = (growth for growth, names in GROWTH.items() if re.fullmatch(names, traits.name))
    return next(named, Growth.ORDINARY if traits.op.namespace == "aten" else Growth.STEEP)


def growth_of_call(traits: OpTraits, bound: Kwargs) -> Growth:
    if traits.name == "div" and bound.get("rounding_mode"):
        return Growth.JUMPS
    if traits.name == "div" and isinstance(divisor := bound.get("other"), Tensor) and divisor.numel() > 1:
        # An update such as Adam's divides each element by its own size, which may be rounding noise.
        return Growth.UNBOUNDED if divisor.shape == getattr(bound["self"], "shape", None) else Growth.STEEP
    return growth_of(traits)


def role_of(traits: OpTraits, bound: Kwargs) -> Role:
    drops_out = not traits.is_backward and any(map(bound.get, ("dropout", "dropout_p")))
    if traits.role is OpRole.RANDOM or (drops_out and bound.get("train", True)):
        return Role.RANDOM
    return Role.COPY if traits.casts else Role.OP


def has_masked_row(traits: OpTraits, bound: Kwargs) -> Tensor | None:
    """Returns whether a softmax or an attention has a wholly masked row, as 1.0 or 0.0 that stays on the device."""
    if traits.is_backward or not ("attention" in traits.name or traits.name in ("_softmax", "_safe_softmax")):
        return None
    mask = next((bound[name] for name in MASKS if isinstance(bound.get(name), Tensor)), None)
    if mask is None or not (is_plain(mask) and mask.is_floating_point() and mask.numel()):
        return None
    return (mask.detach().amax(bound.get("dim", -1)) < MASKED).any().float()


@cache
def unread_arguments(traits: OpTraits) -> frozenset[str]:
    """Returns the arguments whose values a call does not use. They may be uninitialised memory."""
    schema = compat.schema_of(traits.op)
    outs = {argument.name for argument in schema.arguments if argument.kwarg_only and argument.name in traits.written}
    fills = traits.role is OpRole.RANDOM and traits.written == ("self",)
    if traits.overwrites or traits.reads_only_shape or traits.name.startswith("new_") or fills:
        outs.add(traits.arguments[0])
    return frozenset(outs)


def options_of(values: Kwargs) -> Kwargs:
    """Returns the numbers, switches and words among a call's arguments, or in an optimizer's group."""
    wanted = (item for item in values.items() if item[0] not in NO_OPTIONS and not holds_tensor(item[1]))
    return {
        str(name): _plain(value)
        for name, value in wanted
        if value is not None and not (name in FILLS and type(value) is int)
    }


def _plain(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value[:MAX_LISTED]]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str):  # Only a plain word is kept, such as a mode's name. Any other text may be data.
        is_word = re.fullmatch(r"[a-zA-Z_-]{0,16}", value)
        return redacted(value) if is_word else f"text {checksum(value):04x}"
    return value if isinstance(value, int) else str(value) if isinstance(value, complex) else type(value).__name__


def generator_state(generator: torch.Generator | None, device: torch.device) -> str:
    """Returns a hash of the state from which a random op is about to draw. Reading it does not wait for the device."""
    if generator is not None or device.type == "cpu":
        state = (generator or torch.default_generator).get_state()
    elif read := getattr(getattr(torch, device.type, None), "get_rng_state", None):
        state = read(device)
    else:
        return device.type
    return hashlib.sha256(to_bytes(state)).hexdigest()[:8]


def settings(device: torch.device, environment: dict[str, str]) -> dict[str, str]:
    """Returns the settings of this process that can change a result."""
    found = {
        "device": device.type,
        "threads": torch.get_num_threads(),
        "vector instructions": torch.backends.cpu.get_cpu_capability(),
        "default dtype": torch.get_default_dtype(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        **{f"{name} attention": getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in ATTENTION_KERNELS},
        **switches("cpu"),
        **switches(device.type),
        "backends.mkldnn.matmul.fp32_precision": switch("backends.mkldnn.matmul.fp32_precision"),
        **{name: value for name, value in environment.items() if VARIABLES.fullmatch(name) or name == "PYTHONHASHSEED"},
    }
    if name_of := getattr(getattr(torch, device.type, None), "get_device_name", None):
        found["device"] = f"{device.type} ({name_of(device.index)})"
    return {name: redacted(str(value)) for name, value in found.items() if value is not None}
