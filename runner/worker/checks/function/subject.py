"""The function under test with its reference and its inputs, and the description of one call of it."""

import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from runner.core.contract import CannotCheck
from runner.worker.checks.function.inputs import Inputs, Sizes
from runner.worker.checks.function.shapes import describe
from runner.worker.models.computation import is_array
from runner.worker.models.outputs import select_outputs
from runner.worker.pytorch.compat import tree_map_only
from runner.worker.pytorch.dtypes import Precision
from runner.worker.user_modules import LIVE, make_importable

Function = Callable[..., Any]
Named = dict[str, Any] | Function  # `import` and `path` as the suite gives them, or the function itself
PLAIN = "guarded"  # the layout of most calls: contiguous and aligned, between guards
VALUES = {"hundreds": "large", "faint": "tiny", "negative": "negative", "level": "nearly equal", "zeros": "zero"}


@dataclass(frozen=True)
class Trial:
    """One call of the function."""

    sizes: Sizes
    layout: str = PLAIN
    values: str = "unit"  # a range of the sweep's
    only: str = ""  # If this names an input, the others have `unit` values.
    backward: bool = True
    again: bool = False  # The call follows one on other values in the same memory, whose results are still in use.

    @property
    def manner(self) -> list[str]:
        """What sets the call apart from a plain one."""
        layout, _, which = self.layout.partition(" ")
        inputs = {"": "inputs", "first": "first input", "rest": "inputs after the first"}
        words = []
        if self.layout != PLAIN:
            words.append(f"{layout} {inputs.get(which, which)}")
        if self.values != "unit":
            words.append(f"{VALUES[self.values]} values" + (f" in {self.only}" if self.only else ""))
        if not self.backward:
            words.append("no gradients")
        if self.again:
            words.append("a second call on new values in the same memory")
        return words

    def __str__(self) -> str:
        return ", ".join([describe(self.sizes), *self.manner])


@dataclass
class Subject:
    function: Function
    reference: Function
    name: str  # of the function
    inputs: Inputs
    mutable: set[int]  # the positions of the tensors that `mutates` lists
    precision: Precision
    # The first call finds out the rest.
    differentiable: set[str] = field(default_factory=set)  # the function's outputs that have a gradient
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # of the reference's outputs, in the case's dtype
    interpreted: bool = False  # whether Triton only interprets the kernels
    compiled: bool = False  # whether the function uses `torch.compile`

    @property
    def library(self) -> str:
        return self.name.replace(":", ".").partition(".")[0]

    def outputs_of(self, function: Function, operands: Sequence[Tensor], sizes: Sizes) -> dict[str, Tensor]:
        """Calls the function or its reference, and returns the tensors that it gives, by their positions or keys."""
        operands = [_Alias.apply(operand) if operand.requires_grad else operand for operand in operands]
        returned = _in_order(self.inputs.arguments(operands, sizes).call(function))
        for kind in (int, float, is_array):  # Python's numbers and NumPy's arrays are compared too.
            returned = tree_map_only(kind, partial(torch.tensor, device=operands[0].device), returned)
        outputs = list(select_outputs(returned).values())
        if len(outputs) == 1:
            return {"output": outputs[0]}
        return {f"output {number}": output for number, output in enumerate(outputs)}

    def label(self, result: str) -> str:
        """Returns the name of a result, such as `gradient of operand 1`, with its input's name in it."""
        before, operand, position = result.partition("operand ")
        return before + self.inputs.tensors[int(position)].name if operand else result


class _Alias(torch.autograd.Function):
    """Returns a tensor with the same memory that is no leaf, as in a model, so that autograd lets it be overwritten."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def _in_order(returned: Any) -> Any:
    return dict(sorted(returned.items(), key=lambda item: str(item[0]))) if isinstance(returned, dict) else returned


def resolve(named: Named, folders: Sequence[str], imports: Sequence[str] = ()) -> tuple[Function, str]:
    """Returns a function and its name, after importing the modules `imports`."""
    if not isinstance(named, dict):
        return named, _name_of(named)
    name = named["import"]
    make_importable([*folders, *named["path"]], name)
    try:
        for module in imports:
            import_module(module)
        if "::" in name:
            found: Any = reduce(getattr, name.replace("::", ".").split("."), torch.ops)
        else:
            found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        advice = "; list the module that registers it under `imports`" if "::" in name else ""
        raise CannotCheck(f"{name} cannot be imported: {error}{advice}") from None
    if isinstance(found, type) or not callable(found):
        raise CannotCheck(f"{name} is no function; for an autograd Function, write {name}.apply")
    return found, _name_of(found) if name.startswith(LIVE) else name


def _name_of(function: Function) -> str:
    function = getattr(function, "func", function)  # as in a `partial`
    if type(function).__module__.startswith("torch.") and (op := re.search(r"\w+(::|\.)\w+", str(function))):
        return op[0].replace(".", "::")  # An op prints as `mine.rms`, and its definition as `<CustomOpDef(mine::rms)>`.
    owner = getattr(function, "__self__", None)  # The `apply` of an autograd Function is torch's own.
    home = owner if isinstance(owner, type) else function
    return f"{getattr(home, '__module__', '')}:{getattr(home, '__qualname__', type(function).__name__)}"
