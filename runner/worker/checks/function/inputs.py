"""Turns an entry's `inputs` into the operands of a sample, and puts operands back among the other arguments."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from runner.core.contract import CannotCheck
from runner.worker.checks.kernels.table import Operand
from runner.worker.checks.kernels.values import OperandGenerator
from runner.worker.models.inputs import Arguments, built
from runner.worker.pytorch.arguments import positional_names
from runner.worker.pytorch.compat import tree_map_only
from runner.worker.pytorch.dtypes import DTYPES

Sizes = dict[str, int]  # the size of each named axis


@dataclass(frozen=True)
class Axis:
    """A size that follows a named axis."""

    name: str
    times: int


def size_of(size: int | Axis, sizes: Sizes) -> int:
    return size.times * sizes[size.name] if isinstance(size, Axis) else size


@dataclass(frozen=True, eq=False)
class Input:
    """One tensor among the arguments."""

    name: str
    aliases: tuple[str, ...]  # `mutates` may also name it by these: its argument's name and position
    shape: Sequence[int | Axis]
    dtype: torch.dtype | None  # None stands for the dtype of the case
    spec: dict[str, Any]  # as the suite describes it
    given: Tensor | None = None  # its values, unless they are drawn

    @property
    def is_float(self) -> bool:
        return self.dtype is None or self.dtype.is_floating_point

    @property
    def is_free(self) -> bool:
        """Whether it may take any values, large and tiny ones included."""
        return self.is_float and self.given is None and not self.spec.keys() & {"range", "fill", "int"}

    def operand(self, sizes: Sizes) -> Operand:
        shape = tuple(size_of(size, sizes) for size in self.shape)
        gradient = self.is_float and self.spec.get("grad", True)
        return Operand(shape, gradient=gradient, host=self.spec.get("device") == "cpu", dtype=self.dtype)

    def draw(self, generator: OperandGenerator, sizes: Sizes, values: str, dtype: torch.dtype) -> Tensor:
        """Returns its values. Floats come as float64, and its dtype on the device holds them exactly."""
        shape, dtype = self.operand(sizes).shape, self.dtype or dtype
        drawn_as = Operand(shape, dtype=dtype if self.is_float and dtype.itemsize < 8 else torch.float32)
        if self.given is not None:
            tensor = self.given
        elif "fill" in self.spec:
            tensor = torch.full(shape, self.spec["fill"], dtype=dtype)
        elif "int" in self.spec:
            low, high = (size_of(bound, sizes) for bound in self.spec["int"])
            tensor = generator.draw(Operand(shape, below=max(high - low, 1))) + low
        elif "range" in self.spec:
            low, high = self.spec["range"]
            tensor = low + (high - low) * (generator.draw(drawn_as) + 2) / 4
        else:
            tensor = generator.draw(drawn_as, values if self.is_float else "mask")
        return tensor.to(dtype).double() if self.is_float else tensor.to(dtype)


class Inputs:
    """The arguments of the function, among which the tensors are `Input`s and the named sizes are `Axis`es."""

    def __init__(self, described: list[Any] | dict[str, Any], reference: Callable[..., Any], seed: int) -> None:
        """`reference` gives the positional arguments their names. `described` may hold live tensors."""
        self._seed = seed
        self.tensors: list[Input] = []
        self.axes: dict[str, bool] = {}  # for each name, whether it is the last axis of some tensor
        if isinstance(described, dict):
            self.template = Arguments((), {key: self._read(item, key, (key,)) for key, item in described.items()})
        else:
            names = positional_names(reference)
            names += [f"input {position}" for position in range(len(names), len(described))]
            read = (self._read(item, names[at], (names[at], str(at))) for at, item in enumerate(described))
            self.template = Arguments(tuple(read), {})
        if not self.tensors:
            raise CannotCheck("`inputs` has no tensor; describe one such as {shape: [rows, width]}")

    def arguments(self, operands: Sequence[Any], sizes: Sizes) -> Arguments:
        """Returns the arguments of a call, with one operand in the place of each of `tensors`."""
        sized = tree_map_only(Axis, lambda axis: size_of(axis, sizes), tuple(self.template))
        return Arguments(*tree_map_only(Input, lambda tensor: operands[self.tensors.index(tensor)], sized))

    def elements(self, sizes: Sizes) -> int:
        return sum(math.prod(tensor.operand(sizes).shape) for tensor in self.tensors)

    def positions_of(self, names: Sequence[str]) -> set[int]:
        """Returns the positions among `tensors` of the inputs that `mutates` names."""
        positions: set[int] = set()
        for name in map(str, names):
            found = {at for at, tensor in enumerate(self.tensors) if name in (tensor.name, *tensor.aliases)}
            if not found:
                known = ", ".join(tensor.name for tensor in self.tensors)
                raise CannotCheck(f"`mutates` names {name!r}, which is no tensor among the inputs; they are {known}")
            positions |= found
        return positions

    def _read(self, item: Any, name: str, aliases: tuple[str, ...]) -> Any:
        if isinstance(item, dict) and "$object" in item and not isinstance(item := built(item, self._seed), Tensor):
            return item
        if isinstance(item, Tensor):
            return self._add(_given(item, name, aliases, {}))
        if type(item) in (list, tuple):
            return type(item)(self._read(part, f"{name}[{at}]", aliases) for at, part in enumerate(item))
        if not isinstance(item, dict):
            return item
        if "$axis" in item:
            self.axes.setdefault(item["$axis"], False)
            return Axis(item["$axis"], item["times"])
        if "$tensor" not in item:
            return {key: self._read(part, f"{name}.{key}", aliases) for key, part in item.items()}
        spec = item["$tensor"]
        if spec.keys() & {"lengths", "values", "file"}:
            return self._add(_given(built(item, self._seed), name, aliases, spec))
        spec = spec | {key: self._read(spec[key], name, aliases) for key in ("shape", "int") if key in spec}
        implied = "int64" if "int" in spec else "bool" if isinstance(spec.get("fill"), bool) else ""
        return self._add(Input(name, aliases, spec["shape"], DTYPES.get(spec.get("dtype", implied)), spec))

    def _add(self, tensor: Input) -> Input:
        self.tensors.append(tensor)
        if tensor.is_float and tensor.shape and isinstance(tensor.shape[-1], Axis) and len(tensor.shape) > 1:
            self.axes[tensor.shape[-1].name] = True
        return tensor


def _given(values: Tensor, name: str, aliases: tuple[str, ...], spec: dict[str, Any]) -> Input:
    """Returns an input with these values. As in a model, a float32 tensor takes the dtype of the case."""
    if values.is_complex() or values.layout is not torch.strided:
        raise CannotCheck(f"{name} is complex or sparse; the check `function` takes dense, real tensors")
    tensor = Input(name, aliases, tuple(values.shape), values.dtype, spec, values.detach().cpu().contiguous())
    return replace(tensor, dtype=None) if values.dtype is torch.float32 and "dtype" not in spec else tensor
