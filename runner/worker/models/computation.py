"""A callable and its inputs. This is all that the float64 reference and the judge of a whole pass need."""

import copy
import re
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from runner.core.contract import CannotCheck
from runner.core.trusted import trusted
from runner.worker.models import dynamo
from runner.worker.models.deep_copy import deep_copy
from runner.worker.models.inputs import Arguments, built
from runner.worker.models.outputs import select_outputs
from runner.worker.pytorch.compat import tree_map_only
from runner.worker.pytorch.modes import ContextFactory

# An empty attribute of one of these types is made anew, which is faster than a deep copy.
EMPTIED = (dict, OrderedDict, set)
# An attribute of one of these types is known to allow a deep copy.
COPYABLE = (dict, set, list, tuple, int, float, str, type(None), type, FunctionType, nn.Module)
Convert = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Computation:
    """Something that can be run again on copies of its inputs: a module, a graph or a plain function.

    `held` stays on the CPU and never runs; only its copies do. Computations are compared by identity, so that their
    float64 references can be cached.
    """

    name: str
    held: nn.Module
    given: Any  # the inputs: as `Arguments`, or as a suite's YAML describes them
    output: str | None = None  # which of the outputs to compare, as in the suite key `output`
    seed: int = 0
    builtin: bool = False  # it is one of the small models that come with this package
    _: KW_ONLY
    reference: "Computation | None" = None  # this is run in float64 in its place
    weight_names: dict[str, str] = field(default_factory=dict)  # the names that its weights have in that reference
    # Of a reference: the names for its float outputs and for its others, and the context in which its code runs.
    output_names: tuple[tuple[str, ...], tuple[str, ...]] | None = None
    surroundings: ContextFactory = nullcontext

    check_finite_differences: ClassVar[bool] = True  # whether its float64 gradients are checked too

    @property
    def is_users_model(self) -> bool:
        """Whether it is a model of the user's own, which may have closures and parts that it compiles itself."""
        return False

    def uncompiled(self) -> AbstractContextManager[dynamo.Uncompiled]:
        """Returns a context in which the parts that the model compiles itself run their original code."""
        return dynamo.uncompiled() if self.is_users_model else nullcontext(dynamo.Uncompiled())

    @staticmethod
    def of_call(name: str, function: Callable[..., Any], inputs: Arguments) -> "Computation":
        """Returns the call of any function on these inputs, which are on the CPU."""
        return Computation(name, function if isinstance(function, nn.Module) else FunctionModule(function), inputs)

    @trusted()
    def inputs(self, draw: int = 0) -> Arguments:
        """Returns new tensors on the CPU. Each `draw` has other random values; those that a suite spells out stay."""
        if isinstance(self.given, Arguments):
            return self.given.map(Tensor.clone)
        if self.given is None:
            raise ValueError(f"model {self.name!r} has no `inputs`; describe them, as in `inputs: [{{shape: [2, 8]}}]`")
        inputs = Arguments.of(built(self.given, self.seed + 7919 * draw))
        # An imported tensor is the same object each time, and the model may write to it.
        return inputs.map(lambda t: t.to(torch.float32 if t.is_floating_point() else t.dtype, copy=True))

    def results(self, module: nn.Module, inputs: Arguments) -> dict[str, Tensor]:
        """Calls `module`, a copy of the model, and returns the tensors to compare, by name."""
        try:
            found = select_outputs(inputs.call(module), self.output)
        except NotImplementedError as error:
            if not (op := re.search(r"no rule registered for HigherOrderOperator (\w+)", str(error))):
                raise
            raise CannotCheck(
                f"model {self.name!r} cannot be checked, as torch hides the ops inside its `{op[1]}`; "
                "check a version of it that does the same in plain Python"
            ) from None
        if not any(tensor.numel() for tensor in found.values()):
            raise ValueError(f"model {self.name!r} returns no tensor, so there is nothing to compare")
        return found

    def renamed(self, outputs: dict[str, Tensor], names: tuple[str, ...]) -> dict[str, Tensor]:
        """Gives a reference's outputs the names that they have in the model under test: by name, or else by order."""
        if outputs.keys() == set(names):
            return {name: outputs[name] for name in names}
        if len(outputs) != len(names):
            raise CannotCheck(
                f"the reference {self.name!r} returns [{', '.join(outputs)}], and the model [{', '.join(names)}]; "
                "select what they have in common with each one's `output`"
            )
        return dict(zip(names, outputs.values(), strict=True))

    @trusted()
    def converted(self, convert: Convert, attributes: Convert | None = None) -> nn.Module:
        """Returns a copy of `held` with each tensor passed through `convert`.

        If `attributes` is given, it converts the tensors that are neither parameters nor buffers.
        """
        memo: dict[int, Any] = {}
        for parameter in self.held.parameters():
            twin = memo[id(parameter)] = nn.Parameter(convert(parameter.detach()), parameter.requires_grad)
            vars(twin).update(vars(parameter) | vars(twin))  # a subclass has its data there
        memo |= {id(buffer): convert(buffer.detach()) for buffer in self.held.buffers() if id(buffer) not in memo}
        for part in self.held.modules():
            for value in vars(part).values():
                if isinstance(value, Tensor) and id(value) not in memo:
                    memo[id(value)] = (attributes or convert)(value.detach())
                elif type(value) in EMPTIED and not value:  # a module has a dozen tables of hooks, slow to copy
                    memo.setdefault(id(value), type(value)())
                elif not isinstance(value, (Tensor, *COPYABLE)) and (_is_packed(value) or not _can_be_copied(value)):
                    memo[id(value)] = value  # a lock, a process group or an open file is shared
        with torch.no_grad():
            module = deep_copy(self.held, memo) if self.is_users_model else copy.deepcopy(self.held, memo)
        for twin, parameter in zip(module.parameters(), self.held.parameters(), strict=False):
            twin.requires_grad_(parameter.requires_grad)  # TorchScript copies its own way, and drops this
        return module


class FunctionModule(nn.Module):
    """Wraps a plain function as a module without parameters."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        # A copy of the module shares this closure, where it would copy the object of a bound method.
        self._call = lambda *args, **kwargs: function(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return tree_map_only(is_array, torch.tensor, self._call(*args, **kwargs))


def is_array(value: Any) -> bool:
    """Another engine answers with the arrays of NumPy."""
    return type(value).__module__ == "numpy" and hasattr(value, "ndim")


def _is_packed(value: Any) -> bool:
    """Packed quantised weights are shared: nothing changes them, and a copy would unpack and pack them again."""
    return isinstance(value, torch.ScriptObject) and hasattr(value, "unpack")


def _can_be_copied(value: Any) -> bool:
    try:
        return hasattr(value, "__deepcopy__") or bool(value.__reduce_ex__(4))
    except Exception:
        return False
