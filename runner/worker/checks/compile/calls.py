"""Describes one call in a sequence of calls to a model, in a form that `verify` can run and judge."""

from dataclasses import dataclass, field, replace
from itertools import count, pairwise

import torch
from torch import Tensor, nn

from runner.core.contract import CannotCheck
from runner.core.reasons.excuses import short_reason
from runner.core.trusted import trusted
from runner.worker.checks.compile.call_log import NotTried
from runner.worker.models.inputs import Arguments
from runner.worker.models.lending import LARGE
from runner.worker.models.model import Model
from runner.worker.pytorch import compat
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.pytorch.flags import preserved_flags
from runner.worker.verify.compare import differing
from runner.worker.verify.float64 import PassOptions, in_float64
from runner.worker.verify.whole_pass import is_random

WEIGHT_FACTOR = 0.9  # To imitate an optimizer's step between two calls, each weight is multiplied by this.
CHANGED_INPUT = "changed elements of input "  # This and an input's index name the mask of what a call wrote to.
FP32_WITH_GRADIENTS = PassOptions(PRECISIONS["fp32"], gradients=True)
TensorAxis = tuple[int, int]  # the index of an input tensor, and one of its axes


@dataclass(frozen=True)
class Variation:
    """How a call differs from the suite's own call."""

    kind: str = ""  # `values`, `numbers` or `shapes`; empty for the suite's own call
    draw: int = 0  # which draw of random input values it gets
    numbers: dict[int, float] = field(default_factory=dict)  # new Python numbers, by their index in `python_numbers`
    sizes: dict[TensorAxis, int] = field(default_factory=dict)
    update_weights: bool = False  # whether the weights change before the call


@dataclass(frozen=True, eq=False)
class ModelAtCall(Model):
    """A model with the inputs of one call. Running it repeats the `earlier` calls first, to bring about their state."""

    variation: Variation = field(default_factory=Variation)
    earlier: tuple[Variation, ...] = ()
    overwritten_inputs: frozenset[int] = frozenset()  # the indices of the input tensors that the model writes to
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)  # in which inputs are drawn

    check_finite_differences = False  # They have been checked for the eager model already.

    @trusted()
    def inputs(self, draw: int = 0) -> Arguments:
        variation = self.variation
        inputs = super().inputs(draw + variation.draw)
        if variation.sizes:
            fillers = super().inputs(draw + variation.draw + 100).tensors()
            numbered = enumerate(fillers)
            inputs = inputs.map(lambda tensor: _resized(tensor, *next(numbered), variation.sizes))
        indices = count()

        def varied(number: float) -> float:
            return variation.numbers.get(next(indices), number) if _is_number(number) else number

        return Arguments(*compat.tree_map_only((int, float), varied, tuple(inputs)))

    def results(self, module: nn.Module, inputs: Arguments) -> dict[str, Tensor]:
        """Returns the outputs, the inputs that the model overwrites, and for each other input a mask of any changes."""
        tensors = inputs.tensors()
        self._repeat_earlier_calls(module, tensors)
        dense = {index: tensor for index, tensor in enumerate(tensors) if tensor.layout is torch.strided}
        with trusted():
            before = {index: tensor.detach().clone() for index, tensor in dense.items()}
        results = super().results(module, inputs)
        for index, tensor in dense.items():
            if index in self.overwritten_inputs:
                results[f"input {index} after the call"] = tensor
            else:
                with trusted():
                    results[f"{CHANGED_INPUT}{index}"] = differing(tensor.detach(), before[index])
        return results

    def describe(self) -> str:
        original, varied = replace(self, variation=Variation()).inputs(), self.inputs()
        call = f"call {len(self.earlier) + 1}"
        if self.variation.numbers:
            old, new = python_numbers(original), python_numbers(varied)
            changes = ", ".join(f"{new[index]:g} for {old[index]:g}" for index in self.variation.numbers)
            return f"{call}, with other Python numbers ({changes})"
        if self.variation.sizes:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in varied.tensors())
            return f"{call}, with other shapes ({shapes})"
        return f"{call}, with new values" if self.variation.kind else "the first call"

    def _repeat_earlier_calls(self, module: nn.Module, placed: list[Tensor]) -> None:
        for variation, following in pairwise((*self.earlier, self.variation)):
            with compat.plain_torch(), preserved_flags():
                torch.set_default_dtype(self.default_dtype)  # The reference's default, float64, draws other values.
                inputs = replace(self, variation=variation).inputs()
            _placed_like(inputs, placed).call(module)
            between_calls(module, following.update_weights)


@trusted()
def between_calls(module: nn.Module, update_weights: bool = False) -> None:
    """Does what a job does between two calls: it drops the last autograd graph, and may update the weights."""
    for submodule in module.modules():
        for name, value in (*submodule.named_buffers(recurse=False), *vars(submodule).items()):
            if isinstance(value, Tensor) and value.grad_fn is not None:
                setattr(submodule, name, value.detach())
    with torch.no_grad():
        for parameter in module.parameters():
            # A large weight must not change, since the original model and its reference share its memory.
            if update_weights and parameter.requires_grad and parameter.numel() < LARGE:
                parameter.mul_(WEIGHT_FACTOR)
    torch.clear_autocast_cache()  # Where several calls share one autocast block, the cache holds the old weights.


def rehearse(model: Model, variation: Variation, earlier: tuple[Variation, ...] = ()) -> ModelAtCall:
    """Tries a call in float64, and returns it with its `overwritten_inputs`. Raises `NotTried` if it is unusable.

    The rehearsal is on the CPU, since an index out of range would leave a GPU unusable.
    """
    call = ModelAtCall.like(model, variation=variation, earlier=earlier)
    try:
        result = in_float64(call, FP32_WITH_GRADIENTS)
    except Exception as error:
        # The reference rewords some of the model's errors as `CannotCheck`.
        original = error.__context__ if isinstance(error, CannotCheck) else None
        raise NotTried(f"the model raises {error_summary(original or error)}") from None
    if result.gives_nan:
        raise NotTried("the model gives NaN, even in float64")
    if is_random(call, result):
        raise NotTried("the model's outputs are random")
    changed = [name for name, mask in (result.discrete or {}).items() if name.startswith(CHANGED_INPUT) and mask.any()]
    return replace(call, overwritten_inputs=frozenset(int(name.removeprefix(CHANGED_INPUT)) for name in changed))


def error_summary(error: BaseException) -> str:
    return short_reason(f"{type(error).__name__}: {error}")


def python_numbers(inputs: Arguments) -> list[float]:
    """Returns the ints and floats among a model's arguments, without the bools."""
    return list(filter(_is_number, compat.tree_leaves(tuple(inputs))))


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _resized(tensor: Tensor, index: int, filler: Tensor, sizes: dict[TensorAxis, int]) -> Tensor:
    """Cuts input `index` short, or extends it with values of `filler`. Repeating its own would make exact ties."""
    for axis, old in enumerate(tensor.shape):
        if new := sizes.get((index, axis)):
            kept = torch.arange(new) % (2 * old)
            tensor = torch.cat([tensor, filler], axis).index_select(axis, kept)
            filler = filler.index_select(axis, kept % old)
    return tensor


def _placed_like(inputs: Arguments, others: list[Tensor]) -> Arguments:
    """Gives each input tensor the dtype and the device of its counterpart in `others`."""
    counterparts = iter(others)

    def placed(tensor: Tensor) -> Tensor:
        other = next(counterparts)
        return tensor.to(other.dtype).to(other.device)

    return inputs.map(placed)
