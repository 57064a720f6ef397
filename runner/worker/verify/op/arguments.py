"""Helpers that walk over an op's arguments and results, and describe them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from runner.core.reasons.excuses import Cause
from runner.worker.pytorch.dtypes import dtype_name
from runner.worker.verify.op.limits.sensitivity import Results
from runner.worker.verify.op.traits import OpTraits
from runner.worker.verify.references import Args, Kwargs, NoReference

# At most this many elements of a sparse call are made dense, which bounds the memory that its check takes.
MAX_DENSE_ELEMENTS = 2**22
SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
# A call's description shows at most this many tensors of a list.
MAX_LISTED = 3

Change = Callable[[Any], Any]  # It takes one argument of an op, and returns the value to use instead.


def map_arguments(change: Change, value: Any) -> Any:
    """Applies `change` to each leaf, and turns tuples into lists. It is many times faster than a pytree."""
    if isinstance(value, dict):
        return {key: map_arguments(change, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [map_arguments(change, item) for item in value]
    return change(value)


def clone_tensors(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    return map_arguments(lambda value: value.clone() if isinstance(value, Tensor) else value, (args, kwargs))


def tensors_among(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yields the tensors among these values, including those inside lists and tuples."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_among(value)


def tensors_of_call(args: Args, kwargs: Kwargs) -> Iterator[Tensor]:
    return tensors_among((*args, *kwargs.values()))


def written_tensors(traits: OpTraits, args: Args, kwargs: Kwargs) -> list[Tensor]:
    if not traits.written:
        return []
    return list(tensors_among(map(traits.bind(args, kwargs).get, traits.written)))


def holds_tensor(value: Any) -> bool:
    return next(tensors_among([value]), None) is not None


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout in SPARSE_LAYOUTS


def describe_call(traits: OpTraits, args: Args, kwargs: Kwargs) -> str:
    """Returns a text such as `aten.mm(bf16[8, 4] strides [4, 1], bf16[4, 2] strides [1, 4])`."""
    parts = [*map(_describe, args), *(f"{key}={_describe(value)}" for key, value in kwargs.items())]
    return f"{str(traits.op).removesuffix('.default')}({', '.join(parts)})"


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        if value.is_nested:
            return f"nested {dtype_name(value.dtype)}"
        text = f"{dtype_name(value.dtype)}{list(value.shape)}"
        if value.layout is not torch.strided:
            return f"{str(value.layout).removeprefix('torch.')} {text}"
        return f"{text} strides {list(value.stride())}" if value.ndim else text
    if isinstance(value, (list, tuple)):
        if len(value) > MAX_LISTED and isinstance(value[0], Tensor):
            value = [*value[:MAX_LISTED], "..."]
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    return f"{value:g}" if type(value) is float else str(value)


def named_results(traits: OpTraits, args: Args, kwargs: Kwargs, returned: Any) -> Results:
    """Returns the tensors that a call returned or wrote, under names such as `output`, `output 1` and `self[2]`."""
    if len(traits.fresh) > 1:
        outputs = enumerate(zip(returned, traits.fresh, strict=False))
        found = {f"output {number}": value for number, (value, is_fresh) in outputs if is_fresh}
    else:
        found = {"output": returned} if any(traits.fresh) else {}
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


def inputs_of(traits: OpTraits, args: Args, kwargs: Kwargs) -> list[Any]:
    """Returns a call's arguments in the order of the schema, without those like `out` that only receive a result."""
    bound = traits.bind(args, kwargs)
    return [bound[name] for name in traits.arguments if name not in traits.written or name not in kwargs]


def dense(tensor: Tensor) -> Tensor:
    """Returns a tensor's values as an ordinary strided tensor. A nested tensor is flattened."""
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        raise NoReference("it gives a quantized tensor")
    if is_sparse(tensor) and tensor.numel() > MAX_DENSE_ELEMENTS:
        raise NoReference(cause=Cause.TOO_LARGE)
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def copy_into(tensor: Tensor, values: Tensor) -> None:
    """Does what `tensor.copy_(values)` does, but also accepts an expanded tensor."""
    index = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    tensor[index].copy_(values[index])
