"""The lookup from an op to its reference. The first of these that applies is used:

1. For a call on sparse tensors, the op's meaning on dense ones (`sparse.py`).
2. What is registered for the op: a definition (`definitions/`), a quantised op (`quantised.py`) or dropout (below).
3. For a user's kernel, the function that the user has given (`custom.py`).
4. The op's own float64 kernel on the CPU, failing that torch's decomposition, and failing that float32 (`kernel.py`).

To give any other op a reference, call `registry.register` before the op is first checked.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch.arguments import Args, Kwargs
from runner.worker.pytorch.compat import OpOverload, tree_map_only
from runner.worker.pytorch.dtypes import FP4
from runner.worker.pytorch.modes import name_of
from runner.worker.verify.references import definitions, quantised, sparse  # noqa: F401 (they register references)
from runner.worker.verify.references.custom import computing_reference, in_order_of_schema, kernel_of
from runner.worker.verify.references.kernel import run_kernel
from runner.worker.verify.references.registry import Context, Reference, Source, arguments_by_name, register, registered

OWN_KERNEL = Reference(
    Source.KERNEL, lambda op, args, kwargs, context: run_kernel(op, args, kwargs, context.on_float32)
)


def reference_of(op: OpOverload, on_sparse: bool = False) -> Reference:
    """Returns the reference for a call of this op. `on_sparse` says that the call takes or makes a sparse tensor."""
    if on_sparse and (reference := registered(op, sparse=True)):
        return reference
    if not isinstance(op, OpOverload):  # What stands for a user's function brings its reference along.
        return getattr(op, "reference", OWN_KERNEL)
    return registered(op) or (FROM_THE_USER if kernel_of(op) else OWN_KERNEL)


def _by_the_user(op: OpOverload, args: Args, kwargs: Kwargs, context: Context) -> Any:
    kernel = kernel_of(op)
    assert kernel
    with computing_reference(kernel.halves):
        return kernel.run_reference(*in_order_of_schema(op, args, kwargs))


FROM_THE_USER = Reference(Source.USER, _by_the_user)


def is_quantised_op(op: OpOverload) -> bool:
    return reference_of(op).source is Source.QUANTISED


def is_scaled_product(op: OpOverload) -> bool:
    return name_of(op).startswith(("scaled_mm", "scaled_grouped_mm")) and reference_of(op).source is Source.DEFINITION


def run_in_float64(
    op: OpOverload, args: Args, kwargs: Kwargs, on_float32: Callable[[OpOverload], None], coarseness: float = 0.0
) -> Any:
    """Runs one op of a whole float64 pass. The last two arguments are described in `Context`.

    Unlike the check of a single call, this prefers the op's own kernel to its definition. A scaled product is the
    exception, since its kernels neither add nor answer in float64.
    """
    if is_quantised_op(op) or kernel_of(op):
        return reference_of(op).compute(op, args, kwargs, Context(coarseness=coarseness))
    if is_scaled_product(op):
        return _scaled_product(op, args, kwargs)
    return run_kernel(op, args, kwargs, on_float32)


def _scaled_product(op: OpOverload, args: Args, kwargs: Kwargs) -> Tensor:
    """Computes a product of fp8 or fp4 matrices by its definition. The result is float64, unless it is to be fp8."""

    def widened(tensor: Tensor) -> Tensor:
        if tensor.dtype is FP4:
            return tensor.view(torch.uint8)
        return tensor.double() if tensor.is_floating_point() else tensor

    operands = tree_map_only(Tensor, widened, (args, kwargs))
    result: Tensor = reference_of(op).compute(op, operands[0], operands[1], Context())
    default = torch.float64 if "grouped" in name_of(op) else args[0].dtype
    dtype = arguments_by_name(op, args, kwargs)["out_dtype"] or default
    if dtype.itemsize > 1:
        return result
    return result.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def _dropout(op: OpOverload, args: Args, kwargs: Kwargs, context: Context) -> tuple[Tensor, None]:
    """Applies the mask that the device returned. The mask itself is random, so it is not compared."""
    tensor, rate, training = args
    scale = 1 / (1 - rate) if training is not False and rate < 1 else 1
    return tensor * context.actual["output 1"] * scale, None


register("aten::native_dropout.*", Reference(Source.DROPOUT, _dropout))
