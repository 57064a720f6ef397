"""Following NaN and infinity from the op that made them, to see whether they matter.

Many never do: a mask ends in a softmax, 0/0 in a `where`, and a loss scaler skips the step whose gradients overflowed.
The job may also hand one to code that we cannot see, such as NumPy's `nanmean`. So one is a fault only when it reaches
the loss, a weight or the choice of a token. One that no op takes up is only noted.
"""

import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from runner.worker import compat
from runner.worker.verify.op_arguments import WRITE_ONLY, tensors_among
from runner.worker.verify.op_info import OpInfo
from runner.worker.verify.op_source import Source

if TYPE_CHECKING:
    from runner.worker.watch.faults import Faults

NAN, ABOVE, BELOW = "NaN", "an infinity", "a negative infinity"  # the worst first
READING = "_local_scalar_dense"  # the op behind `item`
CHOOSING = ("argmax", "multinomial")  # these choose a token from scores, in which a negative infinity is a mask
RANKING = ("topk", "max")  # these do so only if the job goes on to use the indices that they return
ORDERING = ("lt", "le", "gt", "ge", "sort", "argmin", *CHOOSING)  # an infinity has its place in an order, a NaN none
LOSSES = re.compile(r"\w+_loss(2d)?(_forward)?|binary_cross_entropy(_with_logits)?")
LOSS, WEIGHT, TOKEN = "the loss", "a weight", "the choice of a token"
LARGE = 1e4  # memory that nothing has set often holds larger numbers than this, and a model's first step seldom does
COPYING = ("_to_copy", "copy", "clone")  # what these move may be memory that nothing has set yet
PARTIAL = re.compile("index_|scatter|put|masked_")  # and so may what these leave as it was

_numbers = count()


@dataclass(eq=False)
class Origin:
    op: str
    call: str
    what: str
    source: Source
    device: torch.device
    made: bool  # by arithmetic; otherwise it was written on purpose, or was there already
    backward: bool
    meant: bool = False  # the op was given it as a number, as for a mask
    right: bool | None = None  # whether the op was found right
    unbroken: bool = True  # every result before it had been looked at
    from_large: bool = False  # the op was given large numbers
    in_loss: bool = False  # it has come out of one of torch's loss functions
    spread: bool = False
    taken_up: bool = False
    number: int = field(default_factory=_numbers.__next__)

    @property
    def computed(self) -> bool:
        """Whether arithmetic made it, and not merely a cast of what may be memory that nothing has set."""
        return self.made and (self.spread or self.op.removeprefix("aten.").removesuffix("_") not in COPYING)

    @property
    def loose(self) -> bool:
        """Whether it is worth a note if the job ends now."""
        left = not self.backward and self.what != BELOW and not self.taken_up
        return self.computed and left and self.right is not False


class Trails:
    """Tells `faults` what each origin reaches, and `changed` of an origin that may now be loose, or no longer."""

    def __init__(self, faults: "Faults", changed: Callable[[Origin], None]) -> None:
        self._faults, self._found, self._changed = faults, faults.not_finite, changed
        self._origins: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()  # by storage
        self._choices: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()  # indices that were chosen among NaN
        self._weights: WeakSet[Any] = WeakSet()  # the storages of parameters, by which `weight.data` is known
        self.unbroken = True

    def carried(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[Origin]:
        """Before an op runs: where the NaN and infinities that it is given came from, the likeliest cause first."""
        for tensor in args:
            if isinstance(tensor, Tensor) and tensor.requires_grad and _is_parameter(tensor):
                self._weights.add(tensor.untyped_storage())
        for tensor in _dense(_read(info, args, kwargs)) if self._choices and not compat.in_backward() else ():
            if chosen := self._choices.get(tensor.untyped_storage()):
                self._found(chosen, TOKEN)
        if not self._origins:
            return []
        given = [(self._origins.get(t.untyped_storage()), t) for t in _floats(_read(info, args, kwargs))]
        kinds = [(origin, kind_of(tensor)) for origin, tensor in given if origin and tensor.numel()]
        for origin, kind in kinds:
            if info.name == READING and kind and origin.in_loss:  # a loss that has no backward pass
                self._found(origin, LOSS)
            elif info.name in CHOOSING and kind == ABOVE and origin.made and not origin.backward:
                self._found(origin, TOKEN)
            # A tensor that is finite after all is a slice that leaves it out.
            elif origin.loose and (not kind or (kind != NAN and info.name in ORDERING)) and not _printing():
                self._update(origin, taken_up=True)
        origins = (origin for origin, kind in kinds if kind)
        return sorted(origins, key=lambda origin: (not origin.made, origin.number))

    def follow(
        self,
        info: OpInfo,
        args: Any,
        kwargs: dict[str, Any],
        results: Iterable[Tensor],
        carried: Sequence[Origin],
        new: Callable[[str, bool], Origin],
        known: bool,
    ) -> None:
        """After it has run. `new` makes an origin here, given what it is and whether this op made it.

        `known` says that what it has overwritten was finite, unless `args` or `carried` show otherwise.
        """
        results = list(results)
        floats = list(_floats(results))
        bad = [(tensor, kind) for tensor in floats if (kind := kind_of(tensor))]
        if not bad:
            for origin in carried if floats and not (info.name == "masked_select" and _printing()) else ():
                self._update(origin, taken_up=True)
            for tensor in floats if info.written else ():
                self._overwritten(tensor)
            return
        what = min((kind for _, kind in bad), key=(NAN, ABOVE, BELOW).index)
        if carried and not (what == NAN and all(origin.meant and origin.what != NAN for origin in carried)):
            origin = carried[0]
            self._update(origin, spread=origin.spread or info.name not in COPYING)
        else:
            numbers = compat.tree_leaves((args, kwargs))
            meant = any(isinstance(number, float) and not math.isfinite(number) for number in numbers)
            untouched = [tensor for tensor in _floats(_read(info, args, kwargs)) if not _among(tensor, floats)]
            finite = (known or not info.written) and not any(map(kind_of, untouched))
            origin = new(what, bool(carried) or (finite and not meant))
            origin.meant, origin.unbroken = meant and not origin.made, self._unbroken()
            origin.from_large = origin.made and any(map(_is_large, untouched))
            self._changed(origin)
        if carried and origin.made and not origin.backward and LOSSES.fullmatch(info.name):
            origin.in_loss |= bad[0][0].numel() == 1
        if info.name in RANKING and what == NAN and len(results) == 2 and not origin.backward:
            self._choices[results[1].untyped_storage()] = origin
        for tensor, _ in bad:
            self._origins[tensor.untyped_storage()] = origin
            if info.written and self._is_weight(tensor) and _harms(origin, info):
                self._found(origin, WEIGHT)

    def of_loss(self, loss: Tensor, new: Callable[[str, bool], Origin]) -> float:
        """Returns its size."""
        size = abs(float(loss.detach().real))
        if math.isfinite(size):
            self._faults.finite_loss()
            return size
        origin = self._origin_of(loss, new)
        scaled = loss.dtype is torch.float16 and "Mul" in type(loss.grad_fn).__name__ and not origin.spread
        if scaled and not math.isnan(size):  # a loss scaler of the job's own, which will lower its scale
            self._update(origin, taken_up=True)
        else:
            self._faults.loss_not_finite(origin)
        return 0

    def of_scores(self, scores: Tensor, new: Callable[[str, bool], Origin]) -> None:
        """To choose among scores hides a NaN, and in a job without a loss this is the last place where it shows."""
        for tensor in _floats([scores]):
            if kind_of(tensor) == NAN and not (origin := self._origin_of(tensor, new)).backward:
                self._found(origin, TOKEN)

    def _is_weight(self, tensor: Tensor) -> bool:
        return (tensor.requires_grad and tensor.is_leaf) or tensor.untyped_storage() in self._weights

    def _origin_of(self, tensor: Tensor, new: Callable[[str, bool], Origin]) -> Origin:
        if not (origin := self._origins.get(tensor.untyped_storage())):
            origin = new(kind_of(tensor) or NAN, False)
            origin.unbroken = self._unbroken()
        return origin

    def _overwritten(self, tensor: Tensor) -> None:
        """An op has put finite values in a part of some memory, and perhaps over all that was not finite there."""
        origin = self._origins.get(storage := tensor.untyped_storage())
        if origin and origin.loose:
            whole = tensor.detach().as_strided([storage.nbytes() // tensor.itemsize], [1], 0)
            self._update(origin, taken_up=not kind_of(whole))

    def _unbroken(self) -> bool:
        return self.unbroken and not (torch.distributed.is_available() and torch.distributed.is_initialized())

    def _update(self, origin: Origin, **changes: bool) -> None:
        before = origin.loose
        vars(origin).update(changes)
        if origin.loose != before:
            self._changed(origin)


def kind_of(tensor: Tensor) -> str | None:
    """Its worst value, if that is not finite."""
    tensor = tensor.detach()
    if math.isfinite(tensor.sum().item()):
        return None
    high = tensor.amax().item()
    if not math.isfinite(high):
        return NAN if math.isnan(high) else ABOVE if high > 0 else BELOW
    return None if math.isfinite(tensor.amin().item()) else BELOW


def _harms(origin: Origin, info: OpInfo) -> bool:
    """A weight may hold an infinite mask on purpose, and may start as memory that nothing has set."""
    if info.name in WRITE_ONLY:
        return origin.computed and origin.what != BELOW
    return origin.made or origin.what == NAN


def _is_parameter(tensor: Tensor) -> bool:
    """Whether it is a dense parameter, or a view of one."""
    whole = tensor if tensor._base is None else tensor._base
    return isinstance(whole, torch.nn.Parameter) and tensor.layout is torch.strided


def _is_large(tensor: Tensor) -> bool:
    return bool(tensor.numel()) and max(abs(end.item()) for end in tensor.detach().aminmax()) > LARGE


def _dense(values: Iterable[Any]) -> Iterable[Tensor]:
    return (tensor for tensor in tensors_among(values) if tensor.layout is torch.strided and not tensor.is_nested)


def _floats(values: Iterable[Any]) -> Iterable[Tensor]:
    return (tensor for tensor in _dense(values) if tensor.is_floating_point() and tensor.itemsize > 1)  # not float8


def _read(info: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [*args[info.name in WRITE_ONLY :], *(value for name, value in kwargs.items() if name != "out")]


def _among(tensor: Tensor, results: Iterable[Tensor]) -> bool:
    return compat.storage_key(tensor) in map(compat.storage_key, results)


def _printing() -> bool:
    """torch picks out a tensor's finite values to choose how to print it, which takes nothing up."""
    frame = sys._getframe()
    while frame.f_back and not frame.f_code.co_filename.endswith("_tensor_str.py"):
        frame = frame.f_back
    return frame.f_back is not None
