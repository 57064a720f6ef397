"""Walking over an op's arguments and results, and describing them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from runner.core.reasons.excuses import Cause
from runner.worker.pytorch.dtypes import dtype_name
from runner.worker.verify.op.limits.sensitivity import Results
from runner.worker.verify.op.traits import OpTraits
from runner.worker.verify.references import NoReference

MOST_DENSE = 2**22  # elements of a sparse call that are made dense
SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
MAX_LISTED = 3  # tensors of a list
WRITE_ONLY = ("copy", "fill", "zero")  # what their first argument held does not matter


def map_arguments(change: Callable[[Any], Any], value: Any) -> Any:
    """An op's arguments are single values and flat lists, so this is many times faster than a pytree."""
    if isinstance(value, dict):
        return {key: map_arguments(change, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [map_arguments(change, item) for item in value]
    return change(value)


def tensors_among(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_among(value)


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout in SPARSE


def describe_call(traits: OpTraits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Such as `aten.mm(bf16[8, 4] strides [4, 1], bf16[4, 2] strides [1, 4])`."""

    def text(value: Any) -> str:
        if isinstance(value, Tensor):
            if value.is_nested:
                return f"nested {dtype_name(value.dtype)}"
            if value.layout is not torch.strided:
                return f"{str(value.layout).removeprefix('torch.')} {dtype_name(value.dtype)}{list(value.shape)}"
            return f"{dtype_name(value.dtype)}{list(value.shape)}" + f" strides {list(value.stride())}" * bool(
                value.ndim
            )
        if isinstance(value, (list, tuple)):
            many = len(value) > MAX_LISTED and isinstance(value[0], Tensor)
            return f"[{', '.join(map(text, value[: MAX_LISTED if many else None]))}{', ...' * many}]"
        return (
            dtype_name(value)
            if isinstance(value, torch.dtype)
            else f"{value:g}"
            if type(value) is float
            else str(value)
        )

    parts = [*map(text, args), *(f"{key}={text(value)}" for key, value in kwargs.items())]
    return f"{str(traits.op).removesuffix('.default')}({', '.join(parts)})"


def named_results(traits: OpTraits, args: Any, kwargs: dict[str, Any], returned: Any) -> Results:
    """What it returned and what it wrote, by name."""
    several = len(traits.fresh) > 1
    values = zip(returned, traits.fresh, strict=False) if several else [(returned, any(traits.fresh))]
    found = {f"output {number}" if several else "output": value for number, (value, new) in enumerate(values) if new}
    if traits.written:
        bound = traits.bind(args, kwargs)
        found |= {name: bound.get(name) for name in traits.written}
    results = {}
    for name, value in found.items():
        if isinstance(value, (list, tuple)):
            results.update({f"{name}[{at}]": item for at, item in enumerate(value) if isinstance(item, Tensor)})
        elif isinstance(value, Tensor):
            results[name] = value
    return results


def inputs_of(traits: OpTraits, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """All of its arguments in their order, but for those that only receive a result."""
    bound = traits.bind(args, kwargs)
    return [bound[name] for name in traits.arguments if name not in traits.written or name not in kwargs]


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        raise NoReference("it gives a quantized tensor")
    if is_sparse(tensor) and tensor.numel() > MOST_DENSE:
        raise NoReference(cause=Cause.TOO_LARGE)
    return tensor if tensor.layout is torch.strided else tensor.to_dense()
