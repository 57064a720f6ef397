"""Checks gradients against finite differences in float64, one call at a time.

The float64 reference runs the same backward formulas as the target, so it shares their mistakes. Finite differences do
not. Checking each call on its own inputs names the function, and is not misled by a `detach` between two calls.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.core.reasons.excuses import short_reason
from runner.worker.pytorch import compat
from runner.worker.pytorch.compat import OpOverload
from runner.worker.pytorch.modes import Run, name_of, tensors_in
from runner.worker.verify.float64.documented_gradients import Claim, claim_of
from runner.worker.verify.float64.finite_differences import MASK, NotDifferentiable, gradient_error
from runner.worker.verify.references import is_custom

# A gradient is wrong if its relative error is over this.
LIMIT = 1e-4
# A user's kernel may compute in float32 whatever it is given. It then needs this step, and gets this limit.
FLOAT32_STEP, FLOAT32_LIMIT = 1e-3, 1e-2
# An input with more elements than this is cut down first, since a comparison takes about ten float64 copies of it.
LARGE = 2**18
# If it cannot be cut down, it is still checked up to this many elements.
TOO_LARGE = 2**24
# The long axes of a large input are cut to about this length.
SHORT_AXIS = 64
# These functions change only the shape, the order or the dtype in which elements are seen. They have no backward
# formula of their own: autograd makes the opposite change to the gradient.
WITHOUT_FORMULA = frozenset(
    """view reshape transpose permute t flatten unflatten squeeze unsqueeze contiguous to double float clone type_as
    requires_grad""".split()  # noqa: SIM905
)


@dataclass
class GradientCheck:
    """Checks each distinct call of a float64 pass, and collects what it finds."""

    compared: int = 0  # how many calls were compared
    wrong: dict[str, float] = field(default_factory=dict)  # torch's functions with a wrong gradient, and its error
    wrong_ops: dict[str, float] = field(default_factory=dict)  # the same for custom ops
    wrong_in_model: dict[str, float] = field(default_factory=dict)  # the same for the model's own autograd Functions
    unchecked: dict[str, str] = field(default_factory=dict)  # what could not be compared, and why
    _seen: set[tuple[str, str]] = field(default_factory=set)
    _checking: bool = False  # the calls that a check makes are not checked themselves

    def refuse_float32(self, op: OpOverload) -> None:
        """Is told of each op that had to run in float32. A finite difference would be lost in that op's rounding."""
        if self._checking:
            raise NotImplementedError(f"{op} has no float64")

    def around(self, inner: Run) -> Run:
        """Wraps `inner`, which runs torch functions, so that each call is checked after it has run."""

        def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if self._checking:
                return function(*args, **kwargs)
            result = inner(function, args, kwargs)
            name = name_of(function)
            if name not in WITHOUT_FORMULA:
                changed = args[0] if name == "setitem" else result
                with compat.without_function_modes():  # the arguments are float64 and on the host already
                    if is_custom(function):
                        self._check(
                            str(function).removesuffix(".default"), function, (args, kwargs), changed, self.wrong_ops
                        )
                    else:
                        self._check(name, function, (args, kwargs), changed, self.wrong)
            return result

        return run

    @contextmanager
    def of_own_functions(self) -> Iterator[None]:
        """Within this context, each `autograd.Function` that the model defines is checked too."""

        def on_apply(function_class: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not self._checking and function_class.__module__.partition(".")[0] not in ("torch", "runner"):
                with torch.enable_grad():
                    name = function_class.__name__
                    self._check(name, function_class.apply, (args, kwargs), args, self.wrong_in_model)

        with compat.noticing_functions(on_apply):
            yield

    def _check(self, name: str, function: Any, given: Any, result: Any, mismatches: dict[str, float]) -> None:
        if not any(tensor.requires_grad for tensor in tensors_in(result)):
            return
        if compat.in_functorch():
            self.unchecked[f"gradient of {name} under torch.func"] = "a call cannot be repeated inside a transform"
            return
        self._checking = True
        try:
            key = name, _signature(name, given)
            if key not in self._seen:
                self._seen.add(key)
                self._compare(name, function, given, result, mismatches)
        finally:
            self._checking = False

    def _compare(self, name: str, function: Any, given: Any, result: Any, mismatches: dict[str, float]) -> None:
        try:
            # These hooks take the place of any that the model has set, such as those of checkpointing.
            with torch.random.fork_rng(devices=[]), torch.autograd.graph.saved_tensors_hooks(_detached, _detached):
                claim = claim_of(function, *given)
                claim = replace(claim, given=_shortened(claim.function, claim.given))
                is_users = mismatches is not self.wrong
                error = _error_of_users_kernel(claim) if is_users else _error_of(claim)
                if error is not None and error > LIMIT and name == "scaled_dot_product_attention":
                    report = partial(mismatches.setdefault, name, error)
                    error = _error_of_attention(claim, _masked_rows(*given), result, report)
        except Exception as refusal:  # this ran in float64 on the CPU, so it says nothing of the target
            why = str(refusal) if isinstance(refusal, NotDifferentiable) else f"it cannot be repeated: {refusal}"
            self.unchecked[f"gradient of {name}"] = short_reason(why)
            return
        self.unchecked |= {f"gradient of {name} {part}": why for part, why in claim.left_out.items()}
        if error is None:
            return
        self.compared += 1
        if error > LIMIT:
            mismatches[name] = max(error, mismatches.get(name, 0))


def _error_of(claim: Claim) -> float | None:
    error = gradient_error(claim)
    return gradient_error(claim, try_half_step=True) if error is not None and error > LIMIT else error


def _error_of_users_kernel(claim: Claim) -> float | None:
    """The usual step is lost in the rounding of a kernel that computes in float32, so a longer one is tried too."""
    with suppress(NotDifferentiable):
        if (error := _error_of(claim)) is None or error <= LIMIT:
            return error
    coarse = gradient_error(claim, step_size=FLOAT32_STEP)
    return 0.0 if coarse is not None and coarse <= FLOAT32_LIMIT else coarse


def _error_of_attention(claim: Claim, masked: Tensor, result: Tensor, report: Callable[[], object]) -> float | None:
    """Returns the error without the rows that are fully masked, and calls `report` if the model uses one of those.

    A finite mask such as `finfo.min` swallows the scores of such a row, and torch's gradient for it is wrong. That does
    no harm to a model that discards these rows, as one with left padding does. Only its backward call can show that.
    """

    def without_masked_rows(*args: Any, **kwargs: Any) -> Any:
        return claim.function(*args, **kwargs).masked_fill(_masked_rows(args, kwargs), 0)

    def notice_use(gradient: Tensor | None) -> None:
        if gradient is not None and gradient.masked_fill(~masked, 0).any():
            report()

    result.register_hook(notice_use)
    return gradient_error(replace(claim, function=without_masked_rows), try_half_step=True)


def _masked_rows(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Marks the rows of an attention's result in which a float mask hides every key."""
    mask = args[3] if args[3:] else kwargs.get("attn_mask")
    if mask is None or not mask.is_floating_point():
        return torch.tensor(False)
    masked: Tensor = (mask <= -MASK).all(-1, keepdim=True)
    return masked


def _shortened(function: Any, given: Any) -> Any:
    """Returns the arguments with the long axes of large tensors cut short, if the function accepts that.

    Axes that had equal lengths still have, and those that differed still differ.
    """
    tensors = [tensor for tensor in tensors_in(given) if tensor.layout is torch.strided and not tensor.is_nested]
    long = sorted({size for tensor in tensors if tensor.numel() > LARGE for size in tensor.shape if size > SHORT_AXIS})
    if not long:
        return given
    new_sizes = {size: min(size, SHORT_AXIS + 8 * rank) for rank, size in enumerate(long)}
    cut = {id(tensor): tensor[tuple(slice(new_sizes.get(size)) for size in tensor.shape)] for tensor in tensors}
    short = compat.tree_map_only(Tensor, lambda tensor: cut.get(id(tensor), tensor), given)
    try:
        args, kwargs = compat.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), short)
        function(*args, **kwargs)
    except Exception:
        if max(tensor.numel() for tensor in tensors) > TOO_LARGE:
            raise ValueError("it is too large, and does not run on a part of its inputs") from None
        return given
    return short


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach()


def _signature(name: str, given: Any) -> str:
    """Returns what a call's backward formula depends on: its options and what is broadcast, but no size or position."""

    def describe(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return [size > 1 for size in leaf.shape], leaf.requires_grad, leaf.dtype
        if isinstance(leaf, slice):
            return slice, leaf.step
        is_position = name in ("getitem", "setitem") and isinstance(leaf, int)
        return leaf if isinstance(leaf, (int, float, str)) and not is_position else type(leaf)

    return repr([describe(leaf) for leaf in compat.tree_leaves(given)])
