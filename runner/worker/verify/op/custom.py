"""Makes the calls of a user's kernel look like those of an op, so that the same code judges, repeats and saves them.

A custom op needs only other traits. A Python function, and the backward pass of either, gets a `FunctionOp`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Kwargs, map_arguments, tensors_among
from runner.worker.pytorch.compat import OpOverload
from runner.worker.verify.op.limits.sensitivity import Kind, Results
from runner.worker.verify.op.row import Row
from runner.worker.verify.op.traits import OpTraits, Role, conventions, traits_of
from runner.worker.verify.references import (
    THREAD,
    Kernel,
    Reference,
    Source,
    computing_reference,
    differs_on_cpu,
    is_custom,
    kernel_of,
)

# A backward call has one more argument. It lists the gradient, or None, of each output and then of each input tensor.
UPSTREAM = "upstream"
# A kernel may round after each step of its reference, as a fused layer does. No row of the table applies to it.
TRAITS_OF_A_KERNEL: Kwargs = {
    **vars(Row(fused_layer=True, custom=True)),
    **conventions(""),
    "name": "",
    "role": Role.COMPUTES,
    "kind": Kind.SUMMING,
    "private": frozenset(),
    "gradient_mask": "",
    "per_tensor": False,
    "is_solver": False,
}


def traits_on(op: OpOverload, device: torch.device) -> OpTraits:
    """Like `traits_of`, but a custom op is checked if it has a user's reference, or another kernel on the CPU."""
    traits = traits_of(op)
    if traits.role is Role.FOREIGN and (kernel_of(op) or _cpu_is_reference(op, device.type)):
        return traits_of_custom_op(op)
    return traits


@cache
def traits_of_custom_op(op: OpOverload) -> OpTraits:
    return OpTraits(
        **{field.name: getattr(traits_of(op), field.name) for field in fields(OpTraits)} | TRAITS_OF_A_KERNEL
    )


@cache
def _cpu_is_reference(op: OpOverload, device_type: str) -> bool:
    return is_custom(op) and torch.Tag.nondeterministic_seeded not in op.tags and differs_on_cpu(op, device_type)


class _Computed(NamedTuple):
    """What a function's reference has returned, and the storages that it has written."""

    returned: Any
    written: set[int]


@dataclass(frozen=True)
class FunctionOp:
    """One way of calling a kernel. It takes all the arguments by position, and lists in the place of tuples."""

    kernel: Kernel
    names: tuple[str, ...]
    positional: int  # The kernel takes the other arguments by keyword.
    tuples: tuple[str, ...]  # These arguments are tuples.
    autocast: tuple[str, torch.dtype] | None
    # If this is set, the op is the call's backward pass, and returns these gradients. Each has the positions of one
    # tensor among those of the call, as a tensor may be passed more than once.
    gradients: tuple[tuple[int, ...], ...] = ()

    tags: ClassVar[tuple[torch.Tag, ...]] = ()

    def name(self) -> str:
        return "backward of " * bool(self.gradients) + self.kernel.name.replace("::", ".")

    __str__ = name

    def __call__(self, *args: Any) -> Any:
        with THREAD.having(running=(*THREAD.running, self.kernel)):
            return self._run(self._run_kernel, args)

    @property
    def reference(self) -> Reference:
        def compute(op: Any, args: Args, kwargs: Kwargs, context: Any) -> _Computed:
            with computing_reference(self.kernel.halves) as written:
                return _Computed(self._run(self.kernel.run_reference, args), written)

        return Reference(Source.USER, compute)

    @cached_property
    def traits(self) -> OpTraits:
        """Any argument counts as written, since a function does not declare which are."""
        common: Kwargs = TRAITS_OF_A_KERNEL | {"is_backward": bool(self.gradients)}
        return _FunctionTraits(
            **common,
            op=self,  # type: ignore[arg-type]
            packet=self.name(),
            arguments=(*self.names, UPSTREAM) if self.gradients else self.names,
            defaults={},
            written=() if self.gradients else self.names,
            fresh=(True,),
        )

    def tensor_names(self, args: Args) -> list[str]:
        """Names each tensor among the kernel's own arguments, as `x` or `weights[2]`."""

        def names(name: str, value: Any) -> list[str]:
            if isinstance(value, (list, tuple)):
                return [found for at, item in enumerate(value) for found in names(f"{name}[{at}]", item)]
            return [name] if isinstance(value, Tensor) else []

        return [found for name, value in zip(self.names, args, strict=False) for found in names(name, value)]

    def gradient_names(self, args: Args) -> list[str]:
        names = self.tensor_names(args)
        return ["grad_" + names[first].replace("[", "_").replace("]", "") for first, *_ in self.gradients]

    def random_upstream(self, args: Args) -> list[Tensor | None]:
        """Makes up the last argument of a backward call, for which it has to run the kernel."""
        generator = torch.Generator().manual_seed(0)
        outputs = compat.tree_leaves(replace(self, gradients=())(*map_arguments(copy_with_layout, args)))
        floats = (one if isinstance(one, Tensor) and one.is_floating_point() else None for one in outputs)
        return [None if one is None else torch.randn(one.shape, generator=generator).to(one) for one in floats]

    def _run_kernel(self, args: Args, kwargs: Kwargs) -> Any:
        with torch.autocast(*self.autocast) if self.autocast else nullcontext():
            return self.kernel.function(*args, **kwargs)

    def _run(self, function: Callable[[Args, Kwargs], Any], args: Args) -> Any:
        def call(given: Args) -> Any:
            pairs = list(zip(self.names, given, strict=True))
            pairs = [(name, tuple(value) if name in self.tuples else value) for name, value in pairs]
            return function([value for _, value in pairs[: self.positional]], dict(pairs[self.positional :]))

        if not self.gradients:
            return call(args)
        # Autograd's own thread for the device may be waiting for this check.
        with compat.with_autograd(), torch.autograd.set_multithreading_enabled(False):
            *own, upstream = map_arguments(copy_with_layout, args)
            tensors = list(tensors_among(own))
            leaves = [tensors[first].requires_grad_() for first, *_ in self.gradients]
            for leaf, positions in zip(leaves, self.gradients, strict=True):
                shared = leaf.clone() if leaf.is_contiguous() else leaf  # Autograd lets no leaf be overwritten.
                for position in positions:
                    tensors[position] = shared
            remaining = iter(tensors)
            returned = call(map_arguments(lambda value: next(remaining) if isinstance(value, Tensor) else value, own))
            ends = zip([*compat.tree_leaves(returned), *tensors], upstream, strict=False)
            given = [(end, gradient) for end, gradient in ends if gradient is not None and end.requires_grad]
            if not given:
                raise RuntimeError("its result has no gradient")
            outputs, gradients = zip(*given, strict=True)
            return list(torch.autograd.grad(outputs, leaves, gradients, materialize_grads=True))


class _FunctionTraits(OpTraits):
    op: Any

    def split(self, arguments: Kwargs) -> tuple[list[Any], Kwargs]:
        return [arguments[name] for name in self.arguments], {}

    def results(self, args: Args, kwargs: Kwargs, returned: Any) -> Results:
        """An argument is compared if the reference writes it. A kernel may use any other as a scratch buffer."""
        returned, written = returned if isinstance(returned, _Computed) else (returned, None)
        if self.op.gradients:
            found = dict(zip(self.op.gradient_names(args), returned, strict=True))
        else:
            outputs = enumerate(compat.tree_leaves(returned))
            found = {"output" if isinstance(returned, Tensor) else f"output {at}": value for at, value in outputs}
            for name, tensor in zip(self.op.tensor_names(args), tensors_among(args), strict=True):
                if written is None or compat.storage_key(tensor) in written:
                    found[name] = tensor
        return {name: value.detach() for name, value in found.items() if isinstance(value, Tensor)}


def half_dtypes_inside(traits: OpTraits) -> set[torch.dtype]:
    """Returns the half dtypes in which a kernel may compute whatever its arguments are: autocast's, and any cast's."""
    kernel, autocast = kernel_of(traits.op), getattr(traits.op, "autocast", None)
    return {*(kernel.halves if kernel else ()), *(autocast[1:] if autocast else ())}


def copy_with_layout(value: Any) -> Any:
    """Copies a tensor with its strides, on which a fault may depend. Any other value is returned as it is."""
    if not isinstance(value, Tensor):
        return value
    if value.is_contiguous():
        return value.detach().clone()
    span = 1 + sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    return value.detach().as_strided([span], [1]).clone().as_strided(value.shape, value.stride()).detach()
