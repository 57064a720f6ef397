"""Discrete decisions, such as a ReLU's sign or a pool's winner, carried from the target into the reference.

Two healthy runs take some of these differently where a value is within rounding of the boundary, and one such flip
moves a gradient far more than rounding does. So the reference keeps its own values, but takes derivatives and
indices at the target's inputs. It follows the target only as far as rounding could explain, and where that would hide
a large error, the input itself is compared.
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

POOLS = [f"{kind}max_pool{n}d{more}" for kind in ("", "adaptive_") for n in (1, 2, 3) for more in ("", "_with_indices")]
# A flip in these changes a value or an index, so they matter without gradients too.
PICKING = {"topk": (2, True), "sort": (1, False), "argsort": (1, False)}  # the place of `dim`; whether largest first
PICKING |= {name: (1, "max" in name) for name in ("max", "min", "argmax", "argmin")}
ROUNDING = ("round", "floor", "ceil", "trunc", "sign")
DISCONTINUOUS = frozenset(
    [
        *PICKING,
        *ROUNDING,
        *(name for name in POOLS if name.endswith("indices")),
        *("median", "kthvalue", "gt", "ge", "lt", "le", "eq", "ne", "long", "int", "bucketize", "searchsorted"),
    ]
)
NON_SMOOTH = DISCONTINUOUS | {
    *POOLS,
    *("relu", "relu6", "leaky_relu", "prelu", "rrelu", "threshold", "selu", "elu", "celu"),
    *("hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink"),
    *("clamp", "clamp_min", "clamp_max", "clip", "abs", "amax", "amin", "maximum", "minimum"),
}
# TorchScript makes no calls in Python, so its kinks are followed in the ops that take their slopes.
SLOPES = {f"{name}_backward" for name in ("threshold", "hardtanh", "leaky_relu", "elu", "hardswish", "hardsigmoid")}
SLOPES |= {"sgn"}
TIE_BREAK = 1e-12  # of a tensor's largest value
FLOAT32_MAX = torch.finfo(torch.float32).max
INPUT_OF = "the input of "
Key = tuple[str, tuple[torch.Size, ...]]
DivergedInputs = dict[str, tuple[Tensor, Tensor]]  # inputs of decisions: the target's, and the reference's own


class Decisions:
    """For each such function on the target, in the order of the calls: its float inputs, and the indices it picked."""

    def __init__(self, slack: float, gradients: bool = True, of_ops: bool = False) -> None:
        self.of_ops = of_ops  # they are recorded and followed at each op, and not at each call in Python
        self._slack = slack  # as a share of a tensor's largest value
        self.asked = RequestedDtypes()  # a model may turn autocast on only where it finds an accelerator
        self._names = (
            DISCONTINUOUS | SLOPES if of_ops else (NON_SMOOTH if gradients else DISCONTINUOUS) | VECTORS.keys()
        )
        self._seen: dict[Key, list[list[Tensor]]] = defaultdict(list)
        self._noting: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self._seen)

    def within(self, slack: float) -> "Decisions":
        other = copy.copy(self)
        other._slack = slack
        return other

    def noting(self, names: Iterable[str]) -> "Decisions":
        """Its follower hands over these inputs, however close they are to the target's."""
        other = copy.copy(self)
        other._noting = frozenset(names)
        return other

    def record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.asked.note_autocast()
        if not (key := self._key(function, args, kwargs)):
            return function(*args, **kwargs)
        with trusted():
            seen = [arg.detach().clone() for arg in args if _is_float(arg)]
        result = function(*args, **kwargs)
        indices = result[-1] if isinstance(result, tuple) else result
        if key[0] in PICKING and isinstance(indices, Tensor) and indices.dtype is torch.int64:
            with trusted():
                seen.append(indices.clone())
        if key[0] in VECTORS:
            with trusted():
                seen = [vectors_of(key[0], result).detach().clone()]
        self._seen[key].append(seen)
        return result

    def fetched(self) -> "Decisions":
        """Bring the record from the device to the CPU."""
        for calls in self._seen.values():
            calls[:] = [[tensor.cpu() for tensor in tensors] for tensors in calls]
        return self

    def follower(self, diverged: DivergedInputs) -> Run:
        """Runs functions for one reference pass. `diverged` gets the inputs that changed a result by being far off."""
        calls: Counter[Key] = Counter()
        numbers: Counter[str] = Counter()

        def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            key = self._key(function, args, kwargs)
            if key is None or calls[key] >= len(self._seen.get(key, ())):
                return function(*args, **kwargs)
            calls[key] += 1
            numbers[name := key[0]] += 1
            label = INPUT_OF + name + f" (call {numbers[name]})" * (numbers[name] > 1)
            return self._follow(name, function, args, kwargs, self._seen[key][calls[key] - 1], label, diverged)

        return run if self else unchanged

    def _key(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Key | None:
        name = name_of(function)
        if name in ("to", "to_copy") and any(_is_whole(value) for value in (*args[1:], kwargs.get("dtype"))):
            name = "long"
        if name not in self._names:
            return None
        shapes = tuple(arg.shape for arg in args if (isinstance(arg, Tensor) if name in VECTORS else _is_float(arg)))
        return (name, shapes) if shapes and not compat.in_functorch() else None

    def _follow(
        self,
        name: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        theirs: list[Tensor],
        label: str,
        diverged: DivergedInputs,
    ) -> Any:
        if name in VECTORS:
            return with_signs_of(name, function(*args, **kwargs), theirs[0])
        if name in SLOPES:
            at = int(name != "sgn")  # after the gradient that comes in
            with without_dispatch_modes():
                moved_to = self._towards(args[at], theirs[at])
            return function(*args[:at], moved_to, *args[at + 1 :], **kwargs)
        remaining = iter(theirs)
        with without_dispatch_modes():  # simulated rounding must not make or break a tie
            values = [self._towards(arg, next(remaining)) if _is_float(arg) else None for arg in args]
            far = _if_far(values, args, label in self._noting) if name in DISCONTINUOUS else None
            if (picked := next(remaining, None)) is not None and values[0] is not None and values[0].ndim:
                values[0] = _favouring(name, values[0], picked, args, kwargs)
        moved = [arg if value is None else _Valued.apply(arg, value) for arg, value in zip(args, values, strict=True)]
        copies = [arg.detach().clone() if _is_float(arg) else arg for arg in args]
        followed, own = function(*moved, **kwargs), function(*copies, **kwargs)
        with without_dispatch_modes():
            if far and (label in self._noting or _changes(name, followed, own)):
                diverged[label] = far
        if isinstance(followed, tuple):
            return type(followed)([_valued(*pair) for pair in zip(followed, own, strict=True)])
        result = followed if name in ROUNDING else _valued(followed, own)
        return args[0].copy_(result) if own is copies[0] else result

    def _towards(self, own: Tensor, theirs: Tensor) -> Tensor:
        own = own.detach()
        reach = self._slack * _scale(own)
        return torch.where(theirs.isnan(), own, theirs.double().clamp(own - reach, own + reach))


def _masks(values: Tensor) -> Tensor:
    sizes = values.abs()
    return ~(sizes < (MASK_SIZE if ((sizes > 0) & (sizes < MASK_SIZE)).any() else FLOAT32_MAX))


def _scale(values: Tensor) -> Tensor | float:
    """The largest value, which a mask must not set for the others. One that only float64 holds is never moved."""
    if (peak := size_of(values).peak) < MASK_SIZE:
        return peak
    sizes = values.abs()
    return sizes.where(sizes <= FLOAT32_MAX, 0).clamp_min(size_of(values.masked_fill(_masks(values), 0)).peak)


def _changes(name: str, followed: Any, own: Any) -> bool:
    """Whether the reference goes on with a result of the target's that is not its own."""
    pairs = zip(followed, own, strict=True) if isinstance(own, tuple) else [(followed, own)]
    return any(isinstance(a, Tensor) and (name in ROUNDING or not _is_float(a)) and not a.equal(b) for a, b in pairs)


def _if_far(moved: list[Tensor | None], args: tuple[Any, ...], always: bool) -> tuple[Tensor, Tensor] | None:
    """The target's float inputs and the reference's, each as one tensor without its masks."""
    pairs = [(value, arg.detach()) for value, arg in zip(moved, args, strict=True) if value is not None]
    found, own = (torch.cat([tensor.flatten() for tensor in side]) for side in zip(*pairs, strict=True))
    masks = _masks(own)
    found, own = found.masked_fill_(masks, 0), own.masked_fill_(masks, 0)
    return (found, own) if always or found.dist(own) > MAX_LIMIT * own.norm() else None


def _favouring(name: str, values: Tensor, picked: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The values, with their ties broken as the target broke them. No other pick changes."""
    place, largest = PICKING[name]
    dim = kwargs.get("dim", args[place] if args[place:] else -1 if name in ("topk", "sort", "argsort") else None)
    if name in ("topk", "sort", "argsort"):
        largest = kwargs.get("largest", kwargs.get("descending", args[place + 1] if args[place + 1 :] else largest))
    flat = values.flatten() if dim is None else values
    dim = dim or 0
    picked = picked.flatten() if flat is not values else picked if picked.ndim == flat.ndim else picked.unsqueeze(dim)
    if kwargs.get("stable") or not picked.numel() or picked.min() < 0 or picked.max() >= flat.shape[dim]:
        return values
    count = picked.shape[dim]
    ranks = torch.arange(count, 0, -1).view(-1, *[1] * (flat.ndim - 1 - dim % flat.ndim)).expand_as(picked)
    bonus = torch.zeros_like(flat).scatter(dim, picked, ranks.to(flat.dtype))
    scale = flat.abs().nan_to_num(0, 0, 0).clamp_min(_scale(flat))
    return (flat + bonus * (scale.where(scale > 0, 1) * (TIE_BREAK if largest else -TIE_BREAK))).view(values.shape)


class _Valued(torch.autograd.Function):
    """The first tensor's place in the autograd graph, with the second's values."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def _valued(followed: Any, own: Any) -> Any:
    """Indices and masks are the target's; float values are the reference's own."""
    return _Valued.apply(followed, own) if _is_float(followed) else followed


def _is_whole(value: Any) -> bool:
    return isinstance(value, torch.dtype) and not (value.is_floating_point or value.is_complex)


def _is_float(value: Any) -> bool:
    if not isinstance(value, Tensor) or (value.is_nested and value.layout is torch.strided):  # which has no shape
        return False
    return value.is_floating_point()
