"""Carries discrete decisions, such as a ReLU's sign or a pool's winner, from the target into the reference.

Two healthy runs take some of these differently where a value is within rounding of the boundary, and one such flip
moves a gradient far more than rounding does. So the inputs of each such function are recorded on the target. The
reference keeps its own values, but takes its derivatives and its indices at the target's inputs.

That must not hide a fault. The reference moves an input only as far as rounding could explain. If an index or a rounded
value changes because the two inputs are far apart, the input counts as diverged, and is compared like an output.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from runner.core.trusted import trusted
from runner.worker.pytorch import compat
from runner.worker.pytorch.compat import without_dispatch_modes
from runner.worker.pytorch.modes import Run, name_of, unchanged
from runner.worker.verify.compare import MASK_SIZE, MAX_LIMIT, size_of
from runner.worker.verify.float64.requested_dtypes import RequestedDtypes
from runner.worker.verify.float64.signs import VECTORS, vectors_of, with_signs_of
from runner.worker.verify.references import inside_a_kernel

POOLS = [f"{kind}max_pool{n}d{more}" for kind in ("", "adaptive_") for n in (1, 2, 3) for more in ("", "_with_indices")]
# These functions pick indices. Each has the position of its argument `dim`, and whether it picks the largest first.
INDEX_FUNCTIONS = {
    "topk": (2, True),
    "sort": (1, False),
    "argsort": (1, False),
    "max": (1, True),
    "argmax": (1, True),
    "min": (1, False),
    "argmin": (1, False),
}
ROUNDING_FUNCTIONS = ("round", "floor", "ceil", "trunc", "sign")
# A flip in these functions changes a value or an index, so it matters even in a pass without gradients.
DISCONTINUOUS = frozenset(
    [
        *INDEX_FUNCTIONS,
        *ROUNDING_FUNCTIONS,
        *(name for name in POOLS if name.endswith("indices")),
        *("median", "kthvalue", "gt", "ge", "lt", "le", "eq", "ne", "long", "int", "bucketize", "searchsorted"),
    ]
)
# These functions have a jump or a kink. At a kink, a flip changes only the gradient.
NON_SMOOTH = DISCONTINUOUS | {
    *POOLS,
    *("relu", "relu6", "leaky_relu", "prelu", "rrelu", "threshold", "selu", "elu", "celu"),
    *("hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink"),
    *("clamp", "clamp_min", "clamp_max", "clip", "abs", "amax", "amin", "maximum", "minimum"),
}
# TorchScript makes no calls in Python, so its kinks are followed in the ATen ops that compute their derivatives.
DERIVATIVE_OPS = {
    *(f"{name}_backward" for name in ("threshold", "hardtanh", "leaky_relu", "elu", "hardswish", "hardsigmoid")),
    "sgn",
}
# To break a tie, a value is moved by this share of the tensor's largest value.
TIE_BREAK = 1e-12
FLOAT32_MAX = torch.finfo(torch.float32).max
# A diverged input is named with this prefix, as in "the input of argmax".
INPUT_OF = "the input of "

# A call on the target is matched to one in the reference by the function's name, its inputs' shapes, and their order.
CallKey = tuple[str, tuple[torch.Size, ...]]
# For each diverged input, by name: its values on the target, and those in the reference.
DivergedInputs = dict[str, tuple[Tensor, Tensor]]


class Decisions:
    """The record of a pass's discrete decisions. `record` fills it on the target, and `follower` replays it.

    `slack` is how far the reference may move an input, as a share of its largest value. With `of_ops`, decisions are
    recorded and followed at each ATen op, and otherwise at each call of a torch function in Python.
    """

    def __init__(self, slack: float, gradients: bool = True, of_ops: bool = False) -> None:
        self.of_ops = of_ops
        # A model may turn autocast on only where it finds an accelerator, which the reference would not see.
        self.requested = RequestedDtypes()
        self._slack = slack
        if of_ops:
            self._names = DISCONTINUOUS | DERIVATIVE_OPS
        else:
            self._names = (NON_SMOOTH if gradients else DISCONTINUOUS) | VECTORS.keys()
        # For each call: its float inputs, followed by the indices that it picked. Of a factorisation, only its vectors.
        self._recorded: dict[CallKey, list[list[Tensor]]] = defaultdict(list)
        self._always_reported: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self._recorded)

    def with_slack(self, slack: float) -> "Decisions":
        """Returns the same record, to be followed with another slack."""
        other = copy.copy(self)
        other._slack = slack
        return other

    def always_reporting(self, names: Iterable[str]) -> "Decisions":
        """Returns the same record, whose follower reports these inputs as diverged however close they are."""
        other = copy.copy(self)
        other._always_reported = frozenset(names)
        return other

    def record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a function on the target, and records the call if it takes a discrete decision."""
        self.requested.note_autocast()
        key = self._key(function, args, kwargs)
        if not key:
            return function(*args, **kwargs)
        name = key[0]
        with trusted():
            tensors = [arg.detach().clone() for arg in args if _is_float(arg)]
        result = function(*args, **kwargs)
        indices = result[-1] if isinstance(result, tuple) else result
        with trusted():
            if name in INDEX_FUNCTIONS and isinstance(indices, Tensor) and indices.dtype is torch.int64:
                tensors.append(indices.clone())
            if name in VECTORS:
                tensors = [vectors_of(name, result).detach().clone()]
        self._recorded[key].append(tensors)
        return result

    def rounds_to_integer(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Returns whether the decision of this call is to round floats, or to cast them to integers."""
        key = self._key(function, args, kwargs)
        return key is not None and key[0] in ("long", "int", *ROUNDING_FUNCTIONS)

    def on_cpu(self) -> "Decisions":
        """Moves the record from the device to the CPU, and returns it."""
        for calls in self._recorded.values():
            calls[:] = [[tensor.cpu() for tensor in tensors] for tensors in calls]
        return self

    def follower(self, diverged: DivergedInputs) -> Run:
        """Returns the code that runs each function of one reference pass. It adds what has diverged to `diverged`."""
        calls_by_key: Counter[CallKey] = Counter()
        calls_by_name: Counter[str] = Counter()

        def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            key = self._key(function, args, kwargs)
            if key is None or calls_by_key[key] >= len(self._recorded.get(key, ())):
                return function(*args, **kwargs)
            name, recorded = key[0], self._recorded[key][calls_by_key[key]]
            calls_by_key[key] += 1
            calls_by_name[name] += 1
            if name in VECTORS:
                return with_signs_of(name, function(*args, **kwargs), recorded[0])
            if name in DERIVATIVE_OPS:
                at = 0 if name == "sgn" else 1  # a backward op takes the incoming gradient first
                with without_dispatch_modes():
                    moved = self._moved_towards(args[at], recorded[at])
                return function(*args[:at], moved, *args[at + 1 :], **kwargs)
            label = INPUT_OF + name
            if calls_by_name[name] > 1:
                label += f" (call {calls_by_name[name]})"
            return self._follow(name, function, args, kwargs, recorded, label, diverged)

        return run if self else unchanged

    def _key(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallKey | None:
        """Returns None for a call that takes no decision that can be followed."""
        name = name_of(function)
        if name in ("to", "to_copy") and any(_is_integer_dtype(value) for value in (*args[1:], kwargs.get("dtype"))):
            name = "long"
        if name not in self._names or inside_a_kernel():  # A kernel and its reference take other steps.
            return None
        if name in VECTORS:
            shapes = tuple(arg.shape for arg in args if isinstance(arg, Tensor))
        else:
            shapes = tuple(arg.shape for arg in args if _is_float(arg))
        return (name, shapes) if shapes and not compat.in_functorch() else None

    def _follow(
        self,
        name: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        recorded: list[Tensor],
        label: str,
        diverged: DivergedInputs,
    ) -> Any:
        """Calls the function twice: at the target's inputs for derivatives and indices, and at ours for values."""
        always_reported = label in self._always_reported
        remaining = iter(recorded)
        with without_dispatch_modes():  # simulated rounding must not make or break a tie
            moved = [self._moved_towards(arg, next(remaining)) if _is_float(arg) else None for arg in args]
            far_apart = _inputs_if_far_apart(moved, args, always_reported) if name in DISCONTINUOUS else None
            picked = next(remaining, None)
            if picked is not None and moved[0] is not None and moved[0].ndim:
                moved[0] = _with_ties_broken(name, moved[0], picked, args, kwargs)

        moved_args = [arg if new is None else _SwapValues.apply(arg, new) for arg, new in zip(args, moved, strict=True)]
        own_args = [arg.detach().clone() if _is_float(arg) else arg for arg in args]
        followed = function(*moved_args, **kwargs)
        own = function(*own_args, **kwargs)
        with without_dispatch_modes():
            if far_apart and (always_reported or _decision_differs(name, followed, own)):
                diverged[label] = far_apart

        if isinstance(followed, tuple):
            return type(followed)([_with_own_values(*pair) for pair in zip(followed, own, strict=True)])
        result = followed if name in ROUNDING_FUNCTIONS else _with_own_values(followed, own)
        works_in_place = own is own_args[0]
        return args[0].copy_(result) if works_in_place else result

    def _moved_towards(self, own: Tensor, target: Tensor) -> Tensor:
        """Returns the target's values, clamped to lie within the slack of the reference's own."""
        own = own.detach()
        reach = self._slack * _scale_of(own)
        return torch.where(target.isnan(), own, target.double().clamp(own - reach, own + reach))


def _is_mask(values: Tensor) -> Tensor:
    """Marks the elements that are masks, such as -1e9. If all are that large, only those past float32 count."""
    sizes = values.abs()
    has_ordinary_values = ((sizes > 0) & (sizes < MASK_SIZE)).any()
    return ~(sizes < (MASK_SIZE if has_ordinary_values else FLOAT32_MAX))


def _scale_of(values: Tensor) -> Tensor | float:
    """Returns the size that each element's slack is relative to: the tensor's largest value that is not a mask.

    A mask is relative to its own size instead, unless only float64 can hold it.
    """
    largest = size_of(values).peak
    if largest < MASK_SIZE:
        return largest
    sizes = values.abs()
    largest_unmasked = size_of(values.masked_fill(_is_mask(values), 0)).peak
    return sizes.where(sizes <= FLOAT32_MAX, 0).clamp_min(largest_unmasked)


def _decision_differs(name: str, followed: Any, own: Any) -> bool:
    """Returns whether following the target has changed an index, a mask or a rounded value."""
    pairs = zip(followed, own, strict=True) if isinstance(own, tuple) else [(followed, own)]
    return any(
        isinstance(a, Tensor) and (name in ROUNDING_FUNCTIONS or not _is_float(a)) and not a.equal(b) for a, b in pairs
    )


def _inputs_if_far_apart(
    moved: list[Tensor | None], args: tuple[Any, ...], always: bool
) -> tuple[Tensor, Tensor] | None:
    """Returns the target's float inputs and the reference's, each flattened into one tensor with its masks zeroed.

    It returns None if they are no further apart than the widest limit, unless `always`.
    """
    found = torch.cat([values.flatten() for values in moved if values is not None])
    own = torch.cat([arg.detach().flatten() for arg in args if _is_float(arg)])
    is_mask = _is_mask(own)
    found.masked_fill_(is_mask, 0)
    own.masked_fill_(is_mask, 0)
    return (found, own) if always or found.dist(own) > MAX_LIMIT * own.norm() else None


def _with_ties_broken(
    name: str, values: Tensor, picked: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    """Gives the elements that the target picked a tiny lead, so that they win ties. No other pick changes."""
    dim_position, largest_first = INDEX_FUNCTIONS[name]
    ranks_many = name in ("topk", "sort", "argsort")
    dim = -1 if ranks_many else None
    dim = kwargs.get("dim", args[dim_position] if args[dim_position:] else dim)
    if ranks_many:  # the argument after `dim` is `largest` or `descending`
        largest_first = args[dim_position + 1] if args[dim_position + 1 :] else largest_first
        largest_first = kwargs.get("largest", kwargs.get("descending", largest_first))

    flat = values.flatten() if dim is None else values
    dim = dim or 0
    if flat is not values:
        picked = picked.flatten()
    elif picked.ndim != flat.ndim:
        picked = picked.unsqueeze(dim)
    if kwargs.get("stable") or not picked.numel() or picked.min() < 0 or picked.max() >= flat.shape[dim]:
        return values

    # The first pick gets the largest lead.
    trailing_axes = [1] * (flat.ndim - 1 - dim % flat.ndim)
    leads = torch.arange(picked.shape[dim], 0, -1).view(-1, *trailing_axes).expand_as(picked)
    lead = torch.zeros_like(flat).scatter(dim, picked, leads.to(flat.dtype))
    scale = flat.abs().nan_to_num(0, 0, 0).clamp_min(_scale_of(flat))
    step = scale.where(scale > 0, 1) * (TIE_BREAK if largest_first else -TIE_BREAK)
    return (flat + lead * step).view(values.shape)


class _SwapValues(torch.autograd.Function):
    """Returns the second tensor's values, and sends their gradient to the first tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def _with_own_values(followed: Any, own: Any) -> Any:
    """Returns the target's indices and masks, and the reference's own float values with the target's derivative."""
    return _SwapValues.apply(followed, own) if _is_float(followed) else followed


def _is_integer_dtype(value: object) -> bool:
    return isinstance(value, torch.dtype) and not (value.is_floating_point or value.is_complex)


def _is_float(value: object) -> bool:
    """A strided nested tensor does not count, since it has no shape."""
    if not isinstance(value, Tensor) or (value.is_nested and value.layout is torch.strided):
        return False
    return value.is_floating_point()
